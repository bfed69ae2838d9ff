"""Shows a run's messages on standard error and in its log, and words the user's errors."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from lingo.core.runtime import tf_errors
from lingo.errors import UserError

_log = logging.getLogger("lingo")
_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<",
)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # Nobody is reading. That must not stop a run.
            # Looked up each time, because the progress bar stands in for it while it shows.
            print(label + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def Shown() -> Iterator[None]:
    """Shows lingo's messages on standard error, unless the logger `lingo` has a handler already."""
    if _log.handlers:
        yield
        return
    level, propagate = _log.level, _log.propagate
    _log.setLevel(logging.DEBUG)
    _log.propagate, _log.handlers = False, [_StandardError(logging.INFO)]
    try:
        yield
    finally:
        _log.setLevel(level)
        _log.propagate, _log.handlers = propagate, []


def SayEachOnce() -> None:
    """Leaves a message out if it has been shown since this call."""
    said: set[str] = set()

    def IsNew(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in said
        said.add(record.getMessage())
        return is_new

    for handler in _log.handlers:
        handler.addFilter(IsNew)


class LogFile(logging.Handler):
    """Writes messages to a run's log. It holds them back until `Open` gives it the path."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._lines: list[str] = []

    def __enter__(self) -> LogFile:
        _log.addHandler(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):  # The caller shows the error, but not in this file.
            self.emit(logging.makeLogRecord({"levelname": "ERROR", "msg": str(error)}))
        _log.removeHandler(self)

    def Open(self, path: Path) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        if self._path:
            with (
                contextlib.suppress(OSError),
                self._path.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.writelines(self._lines)
                self._lines.clear()


def UserErrorMessage(error: Exception) -> str | None:
    """Returns the message of an error that the user can mend, or None for any other error."""
    if not isinstance(error, UserError) and (failed_check := tf_errors.BadInputMessage(error)):
        return failed_check
    # TensorFlow's own complaint about a shape or dtype, in a layer whose path is in the message.
    kinds = ("ValueError", "TypeError", "NotImplementedError", "InvalidArgumentError")
    is_in_layer = hasattr(error, "layer_path") and type(error).__name__ in kinds
    if isinstance(error, UserError) or is_in_layer:
        return str(getattr(error, "message", error)).strip() + UserFrame(error)
    return None


def UserFrame(error: BaseException) -> str:
    """Returns a line that says where in the user's code the error arose, or else ""."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if not user_frames:
        return ""
    frame = user_frames[-1]
    return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"


@contextlib.contextmanager
def SilencedStderr() -> Iterator[None]:
    """Silences standard error, where TensorFlow's C++ prints before it reads its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
