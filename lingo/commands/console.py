"""What the user sees: messages, errors without tracebacks, and the exit status."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import platform
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import lingo
from lingo.core.runtime import signals, tf_errors
from lingo.errors import RunError, UserError

_log = logging.getLogger(lingo.__name__)
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *lingo.__path__, "<")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # Nobody is reading. That must not stop a run.
            # Looked up each time, because the progress bar stands in for it while it shows.
            print(label + record.getMessage(), file=sys.stderr, flush=True)


def Guard(command: Callable[[], None]) -> int:
    """Runs a command, and turns the way that it ends into a message and an exit status."""
    with _LoggingToTerminal():
        try:
            with signals.Raising():
                command()
        except signals.Interrupted as stop:
            return stop.exit_status
        except Exception as error:
            status, message = _Explain(error)
            _log.error("%s", message)
            return status
    return 0


@contextlib.contextmanager
def _LoggingToTerminal() -> Iterator[None]:
    """Puts the logger back afterwards, for a program that calls `trainer.main` and goes on."""
    level, propagate, handlers = _log.level, _log.propagate, _log.handlers
    _log.setLevel(logging.DEBUG)
    _log.propagate, _log.handlers = False, [_Terminal(logging.INFO)]
    try:
        yield
    finally:
        _log.setLevel(level)
        _log.propagate, _log.handlers = propagate, handlers


def SayEachOnce() -> None:
    """Leaves a message out if it has been shown since this call."""
    said: set[str] = set()

    def IsNew(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in said
        said.add(record.getMessage())
        return is_new

    for handler in _log.handlers:
        handler.addFilter(IsNew)


def Print(text: str) -> None:
    """Writes a line or several to standard output, whose reader, such as `head`, may have left."""
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8 in any locale.
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
        print(text.removesuffix("\n"), flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:  # Or Python's own last flush would complain.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _Explain(error: Exception) -> tuple[int, str]:
    text = str(getattr(error, "message", error)).strip()
    if isinstance(error, UserError):
        return 2, text + UserFrame(error)
    if mistake := tf_errors.Mistake(error):
        return 2, mistake
    if isinstance(error, (RunError, OSError)):
        return 1, text + UserFrame(error)
    # TensorFlow's own complaint about a shape or dtype, in a layer whose path is in the message.
    misfits = ("ValueError", "TypeError", "NotImplementedError", "InvalidArgumentError")
    if hasattr(error, "layer_path") and type(error).__name__ in misfits:
        return 2, text + UserFrame(error)
    if hasattr(error, "error_code"):  # An op has failed. The stack would show only the loop.
        return 1, tf_errors.Explain(error) + UserFrame(error)
    return 1, "".join(traceback.format_exception(error)).rstrip()


def UserFrame(error: BaseException) -> str:
    """A line that says where in the user's own code the error arose, if it did there."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""


class LogFile(logging.Handler):
    """Holds the messages until it is known that the run's folder may be written to."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._lines: list[str] = []
        _log.addHandler(self)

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


def StartTensorFlow(*, verbose: bool, device: str | None = None, onednn: bool = False) -> None:
    """Imports TensorFlow and opens its devices, without its noise unless `verbose`."""
    if "tensorflow" not in sys.modules:  # It reads these once.
        if onednn and platform.machine() == "x86_64":
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        # malloc hands each large tensor back to the system, which zeroes it anew at every step.
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 22))  # Else it is 64 GB.
        # Importing and tracing make millions of objects that last, which the collector would
        # otherwise walk again and again.
        gc.set_threshold(100_000)
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with contextlib.nullcontext() if verbose else SilencedStderr():
        import tensorflow as tf

        if device == "cpu":
            tf.config.set_visible_devices([], "GPU")
        gpus = tf.config.get_visible_devices("GPU")
    if not verbose:
        tf.get_logger().setLevel(logging.ERROR)
    if device == "gpu" and not gpus:
        raise UserError("--run_locally=gpu, but TensorFlow finds no GPU. --logtostderr shows why.")


@contextlib.contextmanager
def SilencedStderr() -> Iterator[None]:
    """TensorFlow's C++ prints some lines before it reads its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
