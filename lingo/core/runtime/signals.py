"""SIGINT and SIGTERM: a request to stop while there is work to save, and an exit otherwise."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.02  # A wrapper such as `timeout` passes on a signal that we have had already.


class Interrupted(BaseException):
    """A signal ended the work. Like KeyboardInterrupt, it is not an Exception."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


class StopSignals:
    """While entered, the first signal only sets `received`. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self.received: int | None = None

    def RaiseIfReceived(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    @contextlib.contextmanager
    def Deferred(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Only the main thread is told of signals.
            return
        # Python runs a handler only between its own instructions, so not during a long step. A
        # thread that reads the wake-up socket hears of each signal at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        watcher = threading.Thread(target=_Watch, args=(reader,), daemon=True)
        watcher.start()
        old_socket = signal.set_wakeup_fd(writer.fileno())
        old_handlers = {number: signal.signal(number, self._Note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(old_socket)
            writer.close()
            watcher.join()
            reader.close()

    def _Note(self, number: int, frame: object) -> None:
        self.received = self.received or number


def _Watch(reader: socket.socket) -> None:
    first = None
    while data := reader.recv(1):
        if data[0] not in _SIGNALS:
            continue
        if first is None:
            first = time.monotonic()
            _Say("Stopping after this step. Press Ctrl-C again to leave at once, without saving.")
        elif data[0] == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""  # The progress bar hides it.
            os.write(2, f"{show_cursor}Left at once. The last checkpoint is whole.\n".encode())
            os._exit(128 + signal.SIGINT)


def _Say(message: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C may have ended the reader of a pipe.
        print(message, file=sys.stderr, flush=True)


def RaiseOnSignals() -> None:
    """Makes both signals raise Interrupted, outside `StopSignals.Deferred`."""

    def Raise(number: int, frame: object) -> None:
        raise Interrupted(number)

    for number in _SIGNALS:
        signal.signal(number, Raise)
