"""Streams the user's files through a task's handler, a batch at a time."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.data.readers import folders
from lingo.core.model.predict_handler import OutputFile, PredictHandler, RunSubgraph
from lingo.core.runtime import tf_errors
from lingo.core.serving.outputs import OutputWriter
from lingo.errors import DataError, NamingFiles, UserError

_log = logging.getLogger(__name__)

_WINDOW_BATCHES = 16
"""How many batches are read ahead and sorted by length, which bounds the memory."""


class _Example(NamedTuple):
    name: str
    stem: Path
    """The path of its output files within the output folder, without a suffix."""
    value: Any
    keeps_refusal: bool = False
    """Whether a refusal is its result, and does not count as a failure."""
    refusal: str = ""
    """Why the handler would not read it, in which case it has no value."""


class Prediction:
    """One pass over some inputs. A bad one is logged and counted, and the rest go on.

    Args:
        handler: The task's predict handler.
        inputs: Files and folders.
        prompts: Texts.
        output_dir: Where results that are files go. If one would replace a file that lingo did not
            write, `Lines` raises a UserError before it writes any.
        arrays: Inputs that are in memory already.
        keep_refused: Whether a refused prompt gets a line with an `error`, in place of a DataError.
    """

    def __init__(
        self,
        handler: PredictHandler,
        inputs: Sequence[Path],
        prompts: Sequence[str] = (),
        output_dir: Path | None = None,
        arrays: Iterable[Any] = (),
        keep_refused: bool = False,
    ) -> None:
        if output_dir and handler.output_files == "never":
            raise UserError(
                "--output_dir has no effect: this model's results are not files. They are the "
                "lines on standard output, which `> results.jsonl` keeps."
            )
        if not output_dir and handler.output_files == "required":
            raise UserError("This model's results are files. Name their folder with --output_dir.")
        self.failures = 0
        self.first_failure = ""
        self._handler = handler
        self._output_dir = output_dir
        self._given: list[_Example] = []
        for number, prompt in enumerate(prompts, 1):
            example = _Example(prompt, Path("prompt"), None, keep_refused)
            try:
                self._given.append(example._replace(value=handler.ReadPrompt(prompt)))
            except DataError as error:
                if keep_refused:
                    reason = str(error).replace("--prompt", "The prompt", 1)
                    self._given.append(example._replace(refusal=reason))
                    continue
                if len(prompts) == 1:
                    raise
                raise DataError(f"{error} This is prompt {number:,} of {len(prompts):,}.") from None
        for index, array in enumerate(arrays):
            name = f"arrays[{index}]"
            value = handler.ReadArray(np.asarray(array), name)
            self._given.append(_Example(name, Path(f"array_{index}"), value))
        self._files: Iterable[tuple[Path, Path]] = (x for path in inputs for x in self._Find(path))
        self._taken: set[str] = set()
        if output_dir:  # No output may replace an input, so all must be known before the first.
            self._files = list(self._files)
        for path, _ in self._files if output_dir else ():
            self._taken.add(_PathKey(path))
            with contextlib.suppress(UserError, OSError):  # Reading it will say what is wrong.
                self._taken.update(map(_PathKey, handler.OtherFiles(path)))
        self._tries: collections.Counter[Path] = collections.Counter()
        self._writer = OutputWriter("--output_dir")
        self._has_checked_outputs = False

    def Lines(self, run: RunSubgraph) -> Iterator[dict[str, Any]]:
        """Yields a result for each input that does not fail, in the order of the inputs."""
        examples = itertools.chain(self._given, self._Read())
        while window := self._TakeWindow(examples):
            results: list[Mapping[str, Any] | None] = [
                {"error": example.refusal} if example.refusal else None for example in window
            ]
            for indices in self._Batches(window):
                found = self._Predict([window[index] for index in indices], run)
                for index, result in zip(indices, found, strict=True):
                    results[index] = result
            for example, result in zip(window, results, strict=True):
                if result is not None:
                    yield {"input": example.name, **self._WriteFiles(example, result)}

    def _TakeWindow(self, examples: Iterator[_Example]) -> list[_Example]:
        """Returns the next examples: one batch, or several if they will be sorted by length."""
        handler = self._handler
        batches = 1 if type(handler).Length is PredictHandler.Length else _WINDOW_BATCHES
        window, room = [], batches * (handler.batch_length or math.inf)
        for example in itertools.islice(examples, batches * handler.batch_size):
            window.append(example)
            room -= 0 if example.refusal else handler.Length(example.value)
            if room <= 0:
                break
        return window

    def _Batches(self, window: list[_Example]) -> Iterator[list[int]]:
        """Yields the indices of each batch's examples, starting with the longest examples."""
        lengths = {i: self._handler.Length(x.value) for i, x in enumerate(window) if not x.refusal}
        waiting = sorted(lengths, key=lambda index: -lengths[index])
        while waiting:
            size = self._handler.batch_size
            if self._handler.batch_length:
                fitting = self._handler.batch_length // max(lengths[waiting[0]], 1)
                size = min(size, max(fitting, 1))
            yield waiting[:size]
            waiting = waiting[size:]

    def _Find(self, path: Path) -> Iterator[tuple[Path, Path]]:
        """Yields each input file, with its path within the folder that the user named."""
        if not path.is_dir():
            yield path, Path(path.name)
            return
        outputs = self._output_dir.resolve() if self._output_dir else None
        holds_outputs = outputs is not None and path.resolve() in outputs.parents
        found, skipped, first_skipped = 0, 0, None
        try:
            for file in map(Path, folders.Walk(path)):
                if not self._handler.Accepts(file) or _IsStandardOutput(file):
                    skipped, first_skipped = skipped + 1, first_skipped or file
                elif self._handler.IsPartOfAnother(file):
                    continue
                elif not (holds_outputs and outputs in file.resolve().parents):
                    found += 1
                    yield file, file.relative_to(path)
        except DataError as error:
            self._Fail(str(error))
            return
        if not found:
            self._Fail(f"{path}: it holds no file of a kind that this model reads.")
        elif skipped:
            _log.info("Passed over %d other file(s) in %s, as %s.", skipped, path, first_skipped)

    def _Read(self) -> Iterator[_Example]:
        """Yields the examples of each input file. An unreadable file counts as a failure."""
        for path, relative in self._files:
            try:
                path.stat()  # So that handlers need not report a missing file themselves.
                for name, value in self._handler.Read(path):
                    yield _Example(name, self._Stem(relative, value), value)
            except UserError as error:
                self._Fail(NamingFiles(error, [str(path)]))
            except OSError as error:
                self._Fail(f"{path}: {tf_errors.Reason(error)}.")

    def _Stem(self, path: Path, example: Any) -> Path:
        """Returns the path of an example's outputs in the output folder, without a suffix."""
        # The name may come from the user's table, and must not lead out of the output folder.
        name = Path(self._handler.OutputName(example) or "")
        if parts := [part for part in name.parts if part not in ("..", name.anchor)]:
            return path.parent.joinpath(*parts)
        return self._WithoutSuffix(path)

    def _WithoutSuffix(self, path: Path) -> Path:
        matching = [
            suffix for suffix in self._handler.suffixes if path.name.lower().endswith(suffix)
        ]
        length = max(map(len, matching), default=len(path.suffix))
        return path.with_name(path.name[: len(path.name) - length] or path.name)

    def _Predict(
        self, batch: list[_Example], run: RunSubgraph
    ) -> Sequence[Mapping[str, Any] | None]:
        """Returns each example's result, or None. A batch that fails is retried one by one."""
        try:
            results = list(self._handler.Predict([example.value for example in batch], run))
            if _HoldsNan(results):
                raise DataError(
                    "the model's answer is NaN. Look for NaN or very large values in the input."
                )
            return results
        except (UserError, tf.errors.InvalidArgumentError) as error:
            if len(batch) > 1:
                return [result for example in batch for result in self._Predict([example], run)]
            if batch[0].keeps_refusal:
                return [{"error": tf_errors.Reason(error)}]
            self._Fail(f"{batch[0].name}: {tf_errors.Reason(error)}")
            return [None]

    def _WriteFiles(self, example: _Example, result: Mapping[str, Any]) -> dict[str, Any]:
        """Writes the files in a result, and returns the result with their paths in their place."""
        outputs = {key: value for key, value in result.items() if isinstance(value, OutputFile)}
        if not self._output_dir:
            return {key: value for key, value in result.items() if key not in outputs}
        if outputs and not self._has_checked_outputs:
            # Only a result shows which suffixes the model's files have.
            self._CheckAllOutputs(self._output_dir, [file.suffix for file in outputs.values()])
            self._has_checked_outputs = True
        paths = self._ReservePaths(self._output_dir / example.stem, outputs)
        self._writer.Write({paths[key]: file.write for key, file in outputs.items()})
        return {**result, **{key: str(path) for key, path in paths.items()}}

    def _CheckAllOutputs(self, folder: Path, suffixes: Sequence[str]) -> None:
        """Refuses the folder if the output of any input has the name of a file of the user's."""
        if not folder.is_dir():
            return
        stems = (folder / stem for stem in self._AllStems())
        paths = (stem.with_name(stem.name + suffix) for stem in stems for suffix in suffixes)
        # An output that has an input's name gets a number, and so replaces nothing.
        self._writer.RefuseForeign(path for path in paths if _PathKey(path) not in self._taken)

    def _AllStems(self) -> Iterator[Path]:
        """Yields every example's stem. It reads the inputs only if they hold the names."""
        yield from (example.stem for example in self._given)
        names_its_outputs = type(self._handler).OutputName is not PredictHandler.OutputName
        for path, relative in self._files:
            if not names_its_outputs:
                yield self._WithoutSuffix(relative)
            elif path.is_file():  # A pipe can be read only once.
                with contextlib.suppress(UserError, OSError):  # _Read will say what is wrong.
                    yield from (self._Stem(relative, x) for _, x in self._handler.Read(path))

    def _ReservePaths(self, stem: Path, outputs: Mapping[str, OutputFile]) -> dict[str, Path]:
        """Reserves output paths that no other file has, such as `a.txt` or else `a-2.txt`."""
        while True:
            self._tries[stem] += 1
            name = stem.name + (f"-{self._tries[stem]}" if self._tries[stem] > 1 else "")
            paths = {key: stem.with_name(name + file.suffix) for key, file in outputs.items()}
            identities = set(map(_PathKey, paths.values()))
            is_foreign = any(map(self._writer.IsForeign, paths.values()))
            if self._taken.isdisjoint(identities) and not is_foreign:
                self._taken |= identities
                return paths

    def _Fail(self, message: str) -> None:
        self.failures += 1
        self.first_failure = self.first_failure or message
        _log.error("%s", message)


def _HoldsNan(value: Any) -> bool:
    """Whether a result, or a list of them, has NaN at any depth."""
    if isinstance(value, (float, np.floating)):
        return math.isnan(value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and bool(np.isnan(value).any())
    if isinstance(value, Mapping):
        return any(map(_HoldsNan, value.values()))
    return isinstance(value, (list, tuple)) and any(map(_HoldsNan, value))


def _IsStandardOutput(path: Path) -> bool:
    """Whether the results go to this file, as with `--inputs=. > results.jsonl`."""
    try:
        return os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


def _PathKey(path: Path) -> str:
    """Returns a key that is equal for all spellings of a path, in any case or Unicode form."""
    return unicodedata.normalize("NFD", os.path.realpath(path)).casefold()
