"""Scores any detector's result files as KITTI's benchmark does. It needs no TensorFlow."""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from lingo.commands import console
from lingo.core import json_text
from lingo.core.data.readers import text
from lingo.core.data.readers.problems import Problems
from lingo.core.serving.outputs import OutputWriter
from lingo.errors import DataError, RunError, UserError
from lingo.tasks.car import kitti_files, kitti_scores, plots
from lingo.tasks.car.kitti_files import Objects

_log = logging.getLogger(__name__)
# Results that lack this share of the labels, or of val.txt, or more, are for a set of their own.
_OWN_SET_LACKS_OF_ALL, _OWN_SET_LACKS_OF_LIST = 0.25, 0.95
_SAMPLED_FRAMES, _FEWEST_TO_COMPARE = 500, 20
_CURE = (
    "Write an empty file where nothing was found. To leave those frames out, copy the others' "
    "labels to a folder of their own."
)


def ReadFrames(
    label_dir: Path, result_dir: Path, encoding: str | None = None
) -> tuple[list[Objects], list[Objects]]:
    """The labels and the results of each frame that has a result file."""
    label_dir = _Within(label_dir, "training/label_2", "label_2")
    result_dir = _Within(result_dir, "data")
    label_files = kitti_files.FilesByName(label_dir, ".txt")
    result_files = kitti_files.FilesByName(result_dir, ".txt")
    strays = [name for name in result_files if name not in label_files and not name.isdigit()]
    if strays:
        _log.warning("Passing over %s, which is not named as a frame.", result_files[strays[0]])
    if not label_files:
        raise DataError(f"{label_dir} has no label files, such as 000042.txt.")
    if len(strays) == len(result_files):
        raise DataError(f"{result_dir} has no result files, named as those in {label_dir} are.")
    sets = _KnownSets(label_dir, set(label_files), encoding)
    covered = result_files.keys() & label_files.keys()
    _RefuseMissingResults(label_dir, sets, covered)
    labels: list[Objects] = []
    results: list[Objects] = []
    problems = Problems()
    for name in sorted(result_files.keys() - strays):
        if name not in label_files:
            problems.Add(f"{result_files[name]} has no labels: there is no {label_dir / name}.txt.")
            continue
        for files, read in ((label_files, labels), (result_files, results)):
            try:
                scored = read is results
                read.append(kitti_files.ReadObjects(files[name], scored=scored, encoding=encoding))
            except DataError as error:
                problems.Add(error)
    problems.Raise()
    writes_empty_files = not all(map(len, results))
    if not (writes_empty_files or covered in sets.values()):
        left_out = [path for name, path in label_files.items() if name not in result_files]
        _RefuseLeavingOutMisses(labels, results, sorted(left_out), encoding)
    return labels, results


def _KnownSets(label_dir: Path, labelled: set[str], encoding: str | None) -> dict[Path, set[str]]:
    """The labelled frames by their folder, and those of each `val.txt` near it by that file."""
    folders = label_dir.absolute().parents[:2]
    lists = [x / name for x in folders for name in ("val.txt", "ImageSets/val.txt")]
    sets = {label_dir: labelled}
    for path in filter(Path.is_file, lists):
        sets[path] = labelled.intersection(map(str.strip, text.ReadLines(path, encoding=encoding)))
    return sets


def _RefuseMissingResults(label_dir: Path, sets: dict[Path, set[str]], scored: set[str]) -> None:
    """Refuses results that cover most of the labels, or a part of a `val.txt` near them.

    A detector may write no file where it finds nothing, and the misses there would not count.
    """
    for source, frames in sets.items():
        missing = sorted(frames - scored)
        own_set = _OWN_SET_LACKS_OF_ALL if source == label_dir else _OWN_SET_LACKS_OF_LIST
        if scored <= frames and 0 < len(missing) < own_set * len(frames):
            raise DataError(
                f"{len(missing):,} of the {len(frames):,} frames in {source} have no result file, "
                f"as {missing[0]}. {_CURE}"
            )


def _RefuseLeavingOutMisses(
    labels: Sequence[Objects],
    results: Sequence[Objects],
    left_out: list[Path],
    encoding: str | None,
) -> None:
    """Refuses results whose frames have far more objects than the labelled frames `left_out`.

    Two sets of a corpus have about as many. The frames in which a detector finds nothing do not.
    """
    types = set(Objects.Join(results).types.tolist())
    others = []
    for path in left_out[:: len(left_out) // _SAMPLED_FRAMES + 1]:
        with contextlib.suppress(DataError):  # A fault in a frame that is not scored is harmless.
            others.append(kitti_files.ReadObjects(path, encoding=encoding))
    if min(len(labels), len(others)) < _FEWEST_TO_COMPARE:
        return
    here, there = (Objects.Join(x).Are(*types).sum() / len(x) for x in (labels, others))
    if 2 * there < here:
        raise DataError(
            f"{len(left_out):,} frames have no result file, as {left_out[0]}. They have "
            f"{there:.2g} objects each and the others {here:.2g}, so they seem to be those in "
            f"which nothing was found. {_CURE}"
        )


def _Within(folder: Path, *usual: str) -> Path:
    return next((folder / name for name in usual if (folder / name).is_dir()), folder)


def _WriteCurves(scores: kitti_scores.Scores, folder: Path) -> None:
    writers: dict[Path, Callable[[Path], object]] = {
        folder / name: functools.partial(Path.write_text, data=curve, encoding="utf-8")
        for name, curve in scores.CurveFiles().items()
    }
    writers[folder / "curves.png"] = plots.KittiCurves(scores).save
    OutputWriter("--output_dir").Write(writers)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m lingo.tasks.car.score", description=__doc__)
    parser.add_argument("label_dir", type=Path, metavar="LABEL_DIR", help="KITTI's label_2")
    parser.add_argument(
        "result_dir", type=Path, metavar="RESULT_DIR", help="a file for each frame to score"
    )
    parser.add_argument("--output_dir", type=Path, help="also writes the curves and a plot there")
    parser.add_argument(
        "--encoding", metavar="NAME", help="of the labels and results (default utf-8)"
    )
    args = parser.parse_args(argv)
    logging.basicConfig(format="Warning: %(message)s")
    try:
        labels, results = ReadFrames(args.label_dir, args.result_dir, args.encoding)
        scores = kitti_scores.Score(labels, results, kitti_scores.OwnClasses(labels, results))
        if args.output_dir:
            _WriteCurves(scores, args.output_dir)
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    console.Print(f"Frames with a result file: {len(labels):,}\n\n{scores.Table()}")
    console.Print(json_text.ToJson(scores.Figures()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
