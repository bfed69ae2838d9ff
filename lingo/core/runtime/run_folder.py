"""A run's folder: its record, format version and lock, and what it may hold. No TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from lingo.core import formats, locks
from lingo.core.data.readers import folders, marks
from lingo.core.json_text import ToJson
from lingo.core.params import Params, assets, hints, settings
from lingo.core.runtime import files
from lingo.errors import DataError, UserError

Choice = Literal["best", "last"] | int
"""A choice among a run's checkpoints: the best, the last, or the one of a given step."""
CHECKPOINT_NAME = re.compile(r"ckpt-(\d{8,})")
BASE_NAME = re.compile(r"base-[0-9a-f]{16}")
"""Matches the name of a base: the bundle of frozen weights that checkpoints share."""
BEST_FILE = "best_checkpoint"
"""The file in `train/` that names the checkpoint that the trainer found best."""

POLL_SECONDS = 0.3
"""How often a job that waits for a trainer looks at its folder."""

_WRITTEN_WITHOUT_A_RUN = (
    *(f"control/{name}" for name in locks.FILE_NAMES),
    *("control/log.txt", "control/assets/*", "control/sets.npz"),
    *("profile/profile.txt", "profile/plugins/profile/*", "profile/events.out.tfevents.*"),
    *("export/saved_model/*", "export/huggingface/*", "export/model*.tflite"),
    "inference_graphs/inference.pbtxt",
)
"""Patterns of the files that an aborted start, a profile or an export may leave without a run."""
_CHECKPOINT_FILE = re.compile(r"ckpt-(\d+)\.(index|meta|data-\d+-of-\d+)")
_JOB_FILE = re.compile(r"(best_)?checkpoint|(metrics|predictions)\.jsonl|events\.out\.tfevents\..*")

_HARMLESS_NAMES = ("*.log", "*.out", "*.err", "log.txt", "stdout*", "stderr*", "*.toml")
"""What starting a job leaves in its folder: the logs of shells and schedulers, and its config."""
_CURE = "Give --logdir a new or empty folder of its own, such as runs/first."


@dataclasses.dataclass(frozen=True)
class Record:
    """The contents of `control/run.json`: the model, overrides, seed and data of a run."""

    model: str
    imports: list[str]
    overrides: list[tuple[str, str]]
    seed: int
    data: dict[str, str]
    """The fingerprint of each task's training data."""
    held_out: dict[str, str] = dataclasses.field(default_factory=dict)
    """The fingerprint of each held-out set that the trainer has scored. Format 1 has none."""
    derived: list[str] | None = None
    """The keys of the overrides that lingo worked out itself, or None in an older record."""
    format_version: int = formats.RUN


class RunFolder:
    """The folder that `--logdir` names. It can be moved, as nothing in it holds its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.control = path / "control"
        self.train = path / "train"
        self.overridden = path / "overridden"
        self.params_file = self.control / "params.txt"
        self.analysis_file = self.control / "model_analysis.txt"
        self.assets = self.control / "assets"
        self.sets_file = self.control / "sets.npz"
        self.log_file = self.control / "log.txt"
        self._record_file = self.control / "run.json"

    def __str__(self) -> str:
        return str(self.path)

    @property
    def has_checkpoints(self) -> bool:
        return any(self.train.glob("ckpt-*.index"))

    @property
    def is_read_only(self) -> bool:
        return not os.access(self.path, os.W_OK)

    def CheckIsSafeToWrite(self, data_dir: Path | None) -> None:
        """Refuses the data's folder, and one that holds the user's files but no run."""
        is_archived = self.latest_archive is not None and (self.latest_archive / "control").is_dir()
        has_record = self._record_file.is_file() or self.params_file.is_file()
        is_new = not (has_record or self.has_checkpoints or is_archived)
        CheckIsApartFromData(self.path, data_dir, is_new=is_new)
        if is_new:
            # The files beside an export's description have whatever names its task gives them.
            exported = ["export/*"] if (self.path / "export/model.json").is_file() else []
            CheckHoldsNoForeignFiles(self.path, [*_WRITTEN_WITHOUT_A_RUN, *exported])

    def ReadRecord(self) -> Record | None:
        """Returns the run's record, or None for a new folder or one that Lingvo wrote."""
        if not self._record_file.is_file():
            return None
        try:
            fields = json.loads(self._record_file.read_text("utf-8-sig"))
            formats.RefuseNewer(self, fields["format_version"], formats.RUN)
            return hints.CheckFields({"held_out": {}, "derived": None} | fields, Record)
        except formats.NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, hints.TypeMismatch):
            raise DataError(
                f"{self._record_file} is damaged. Delete it, and name the run's --model and "
                "overrides again."
            ) from None

    def ReadParams(self) -> list[settings.Setting]:
        """The lines of `params.txt`, if there is one."""
        return settings.ReadFile(self.params_file) if self.params_file.is_file() else []

    def WriteRecord(self, record: Record, params_text: str) -> None:
        if self.params_file.exists() and not self._record_file.exists():
            # Another program, such as Lingvo, wrote these params, so a copy is kept.
            files.WriteText(
                self.control / "params.original.txt", self.params_file.read_text("utf-8")
            )
        fields = dataclasses.asdict(record)
        files.WriteText(self._record_file, ToJson(fields, indent=2) + "\n")
        files.WriteText(self.params_file, params_text)

    def WriteAssets(self, params: Params) -> None:
        """Keeps the files that `params` refer to, such as a vocabulary."""
        with files.Writing(self.assets):
            for path in assets.Save(params, self.assets):
                files.Sync(path)

    @property
    def latest_archive(self) -> Path | None:
        """The folder to which `Archive` last moved this run, or None."""
        numbered = [path for path in self.path.glob("earlier/*") if path.name.isdecimal()]
        return max(numbered, key=lambda path: int(path.name), default=None)

    def Archive(self) -> Path:
        """Moves the run to `earlier/<n>`, to make way for a new one, and returns that folder.

        Files that lingo did not write stay where they are.
        """
        locks.CheckHeld()
        latest = self.latest_archive
        target = self.path / "earlier" / str(int(latest.name) + 1 if latest else 1)
        (target / "control").mkdir(parents=True)
        for job in [*self.path.glob("eval_*"), *self.path.glob("decoder_*"), self.train]:
            _MoveJobFiles(job, target / job.name)
        _MoveCheckpoints(self.train, target / self.train.name)
        for path in [self._record_file, self.params_file, self.analysis_file, self.sets_file]:
            if path.exists():
                path.replace(target / path.relative_to(self.path))
        if self.assets.is_dir():  # The new run may need them too.
            shutil.copytree(self.assets, target / self.assets.relative_to(self.path))
        return target

    @contextlib.contextmanager
    def Locked(self) -> Iterator[None]:
        """Keeps other trainers out. The lock of one that has died is taken over."""
        made = [p for p in (self.control, self.path, *self.path.parents) if not p.exists()]
        lock = contextlib.ExitStack()
        try:
            self.control.mkdir(parents=True, exist_ok=True)
            lock.enter_context(locks.Holding(self.control))
        except BlockingIOError:
            raise UserError(
                f"Another trainer is running in {self}. Stop it, or choose another --logdir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self}: {error.strerror}. Check --logdir.") from None
        try:
            yield
        finally:
            lock.close()
            if made and not self._record_file.exists():  # It never became a run.
                with contextlib.suppress(OSError):
                    (self.control / "lock").unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    @property
    def has_live_trainer(self) -> bool:
        return locks.IsHeld(self.control)


def ReadMetrics(job: Path) -> list[dict[str, Any]]:
    """Returns the rows of a job's `metrics.jsonl`, without a last line that is incomplete."""
    path = job / "metrics.jsonl"
    *lines, _ = path.read_bytes().split(b"\n") if path.is_file() else [b""]
    return [json.loads(line) for line in lines]


def Steps(train: Path) -> list[int]:
    """Returns the steps whose checkpoint files exist, oldest first."""
    matches = (CHECKPOINT_NAME.fullmatch(path.stem) for path in train.glob("ckpt-*.index"))
    return sorted(int(match[1]) for match in matches if match)


def BaseFiles(train: Path) -> list[Path]:
    """The files of every base, each index after its data."""
    return sorted(path for path in train.glob("base-*.*") if BASE_NAME.fullmatch(path.stem))


def BestStep(train: Path) -> int | None:
    """The step that the trainer found best, if it chose one and that checkpoint is there."""
    path = train / BEST_FILE
    match = CHECKPOINT_NAME.fullmatch(path.read_text("utf-8").strip()) if path.is_file() else None
    return int(match[1]) if match and int(match[1]) in Steps(train) else None


def ChosenStep(train: Path, choice: Choice | None) -> int:
    """Returns the step of the chosen checkpoint. None means the best, or failing that the last."""
    steps = Steps(train)
    if not steps:
        raise DataError(f"{train.parent} has no checkpoint. Train first.")
    step = BestStep(train) if choice in (None, "best") else choice
    if not isinstance(step, int):
        return steps[-1]
    if step not in steps:
        raise DataError(
            f"{train} has no checkpoint of step {step}. Its newest are those of "
            f"{', '.join(map(str, steps[-10:]))}."
        )
    return step


def _MoveJobFiles(folder: Path, target: Path) -> None:
    """Moves a job's figures, pictures and reports, and removes its folder if that empties it."""
    if not folder.is_dir():
        return
    listed = files.Manifests().Names(folder)
    moved = [p for p in folder.iterdir() if p.name in listed or _JOB_FILE.fullmatch(p.name)]
    if listed:
        moved.append(folder / files.MANIFEST_NAME)
    for path in moved:
        target.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target / path.name)
    for subfolder in list(folder.iterdir()):  # A model with several tasks has one for each.
        if (subfolder / "predictions.jsonl").is_file():
            _MoveJobFiles(subfolder, target / subfolder.name)
    if moved and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()


def _MoveCheckpoints(folder: Path, target: Path) -> None:
    """Moves checkpoints so that, at any moment, the newest is whole in one of the two folders."""
    if not folder.is_dir():
        return
    target.mkdir(exist_ok=True)
    if any(folder.glob("damaged/ckpt-*")):
        shutil.move(folder / "damaged", target / "damaged")
    steps = {p: int(m[1]) for p in folder.iterdir() if (m := _CHECKPOINT_FILE.fullmatch(p.name))}
    last_step = max(steps.values(), default=None)
    # A checkpoint is found by its index, so that goes first.
    paths = sorted(steps, key=lambda path: path.suffix != ".index")
    newest = [path for path in paths if steps[path] == last_step]
    bases = BaseFiles(folder)
    for path in [*bases, *paths]:
        if path in newest or path in bases:
            shutil.copy2(path, target / path.name)
        else:
            shutil.move(path, target / path.name)
    for path in [*newest, *reversed(bases)]:
        path.unlink()


def CheckIsApartFromData(logdir: Path, data_dir: Path | None, *, is_new: bool) -> None:
    """Refuses a folder that is the data's, or a new one that holds the data or would be part of it.

    A run may lie among the data, as with `--data_dir=.`, because the readers pass over it.
    """
    if data_dir is None:
        return
    folder, data = logdir.resolve(), data_dir.resolve()
    if folder == data:
        other_cure = "" if is_new else " To go on with the run that is there, leave out --data_dir."
        raise UserError(f"--logdir and --data_dir are both {logdir}.\n{_CURE}{other_cure}")
    if is_new and folder in data.parents:
        raise UserError(f"--logdir={logdir} holds --data_dir={data_dir}.\n{_CURE}")
    if is_new and folder.parent == data and (splits := marks.InName(folder.name)):
        raise UserError(
            f"--logdir={logdir} would be read as the {min(splits)} set of "
            f"--data_dir={data_dir}.\n{_CURE}"
        )


def CheckHoldsNoForeignFiles(logdir: Path, own_patterns: Sequence[str]) -> None:
    """Refuses a folder with files in it, other than harmless ones and those of `own_patterns`."""
    if not logdir.is_dir():
        return
    for path in _Files(logdir):
        relative = path.relative_to(logdir).as_posix()
        if any(fnmatch(relative, pattern) for pattern in own_patterns) or _IsHarmless(path):
            continue
        raise UserError(f"--logdir={logdir} holds other files, such as {relative}.\n{_CURE}")


def _Files(folder: Path) -> Iterator[Path]:
    """The files and links below a folder, but for hidden ones and those of file managers."""
    for entry in folders.Entries(folder):
        if not entry.is_dir(follow_symlinks=False):
            yield Path(entry)
        else:
            yield from _Files(Path(entry))


def _IsHarmless(path: Path) -> bool:
    """Whether a path has a harmless name, is an empty file, or receives this command's output."""
    if any(fnmatch(path.name.lower(), pattern) for pattern in _HARMLESS_NAMES):
        return True
    if not path.is_file():
        return False
    status = path.stat()
    for descriptor in (1, 2):  # The shell may have sent this command's output there.
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return status.st_size == 0  # `| tee FILE` leaves an empty file until something is printed.
