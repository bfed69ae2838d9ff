"""SIGINT and SIGTERM: a request to stop while there is work to save, and an exit otherwise."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.02  # A wrapper such as `timeout` passes on a signal that we have had already.


class Interrupted(KeyboardInterrupt):
    """A signal ended the work."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number
        self.result: dict[str, Any] | None = None
        """The result of training so far, if the signal stopped a training run."""


class StopSignals:
    """Defers stop signals: the first only sets `received`, and a second Ctrl-C ends a command."""

    def __init__(self) -> None:
        self.received: int | None = None

    def RaiseIfReceived(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    @contextlib.contextmanager
    def Deferred(self) -> Iterator[None]:
        # Only the command may leave at once. In a notebook, that would end the kernel.
        is_command = signal.getsignal(signal.SIGINT) is _Raise and _IsMainThread()
        with (
            _ExitingOnSecondInterrupt() if is_command else contextlib.nullcontext(),
            _HandledBy(self._Note),
        ):
            yield

    def _Note(self, number: int, frame: object) -> None:
        self.received = self.received or number


@contextlib.contextmanager
def _ExitingOnSecondInterrupt() -> Iterator[None]:
    """Makes a second Ctrl-C end the process immediately, even in the middle of a step."""
    # Python runs a handler only between its own instructions, so not during a long step. A
    # thread that reads the wake-up socket hears of each signal at once.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    watcher = threading.Thread(target=_Watch, args=(reader,), daemon=True)
    watcher.start()
    old_socket = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(old_socket)
        writer.close()
        watcher.join()
        reader.close()


def _Watch(reader: socket.socket) -> None:
    """Reads signal numbers from `reader`. Announces the first, and exits at a later Ctrl-C."""
    first = None
    while data := reader.recv(1):
        if data[0] not in _SIGNALS:
            continue
        if first is None:
            first = time.monotonic()
            _Say("Stopping after this step. Press Ctrl-C again to leave at once, without saving.")
        elif data[0] == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""  # The progress bar hides it.
            _Say(f"{show_cursor}Left at once. The last checkpoint is whole.")
            os._exit(128 + signal.SIGINT)


def _Say(message: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C may have ended the reader of a pipe.
        # Not through sys.stderr, whose lock the main thread may hold.
        os.write(2, (("\r\x1b[K" if os.isatty(2) else "") + f"{message}\n").encode())


def Raising() -> contextlib.AbstractContextManager[None]:
    """Makes both signals raise Interrupted, outside `StopSignals.Deferred`."""
    return _HandledBy(_Raise)


def _Raise(number: int, frame: object) -> None:
    raise Interrupted(number)


def _IsMainThread() -> bool:
    """Whether this is the main thread, which is the only one that can handle signals."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _HandledBy(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = _SIGNALS if _IsMainThread() else ()
    old_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in old_handlers.items():
            signal.signal(number, old)
