"""Checks that the other processes of a cluster are alive. It does not import TensorFlow.

TensorFlow waits for a missing peer for ever, or aborts with pages of log, so lingo asks for itself.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from lingo.core.devices.spec import HostAndPort
from lingo.errors import RunError, UserError

_log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.5
_PROBE_SECONDS = 2.0
_REFUSED = "nothing listens there"
# HTTP/2's preface and an empty SETTINGS frame, which a gRPC server answers with its own.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0"
_SETTINGS = b"\x04"


def CheckPortIsFree(address: str) -> None:
    """Refuses an address of this process at which something listens already."""
    host, port = HostAndPort(address)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((host, port))
        except OSError as error:
            # Behind a router, a process's name need not be that of one of its own interfaces.
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise PortError(address, error.strerror) from None


def PortError(address: str, reason: object = "its port is in use") -> UserError:
    return UserError(
        f"This process cannot listen on {address}: {str(reason).lower()}. Stop what holds that "
        "port, check --task, or choose another port for every process of the cluster."
    )


def Probe(address: str) -> str | None:
    """Returns None if a gRPC server answers at `address`, and otherwise the reason."""
    try:
        with socket.create_connection(HostAndPort(address), _PROBE_SECONDS) as connection:
            connection.sendall(_GREETING)
            reply = connection.recv(64)
    except (ConnectionRefusedError, ConnectionResetError):
        return _REFUSED
    except TimeoutError:
        return "it is silent"
    except OSError as error:
        return str(error.strerror or error).lower()
    return None if reply[3:4] == _SETTINGS else "what listens there is not a TensorFlow server"


class Peers:
    """Processes that this one depends on, as `{"worker 1": "host:port"}`."""

    def __init__(self, addresses: Mapping[str, str], timeout: float) -> None:
        self._addresses = {f"{name} at {address}": address for name, address in addresses.items()}
        self.timeout = timeout
        self._failing_since: dict[str, float] = {}
        self.failing: dict[str, str] = {}
        """Maps each peer that missed both of the last two calls of `Lost` to the reason."""

    def __len__(self) -> int:
        return len(self._addresses)

    @property
    def silent(self) -> dict[str, str]:
        """The `failing` peers that may still be alive, since they refused no connection."""
        return {name: why for name, why in self.failing.items() if why != _REFUSED}

    def Absent(self) -> dict[str, str]:
        """Probes all peers, and maps each that does not answer to the reason."""
        with concurrent.futures.ThreadPoolExecutor(min(len(self), 32) or 1) as pool:
            reasons = pool.map(Probe, self._addresses.values())
        return {name: why for name, why in zip(self._addresses, reasons, strict=True) if why}

    def Await(self) -> None:
        """Waits until every peer answers. Raises RunError after the timeout."""
        deadline, has_said = time.monotonic() + self.timeout, False
        while absent := self.Absent():
            if time.monotonic() > deadline:
                raise RunError(
                    f"No answer in {self.timeout:g} s from {Describe(absent)}.\nStart every "
                    "process with the same cluster and its own --task, or raise --peer_timeout."
                )
            if not has_said:
                _log.info("Waiting up to %g s for %s.", self.timeout, ", ".join([*absent][:3]))
                has_said = True
            time.sleep(_POLL_SECONDS / 2)

    def MarkHeard(self) -> None:
        """Restarts every peer's timeout, because all have just been heard from another way."""
        self._failing_since = {}

    def Lost(self, *, allow_restart: bool = False) -> dict[str, str]:
        """Probes all peers, and maps each that has exited or timed out to the reason.

        With `allow_restart`, a peer that has exited also has until the timeout to come back.
        """
        now, absent, before = time.monotonic(), self.Absent(), self._failing_since
        self._failing_since = {name: before.get(name, now) for name in absent}
        self.failing = {name: why for name, why in absent.items() if name in before}
        return {
            name: why
            for name, why in self.failing.items()
            if now - before[name] >= self.timeout or (why == _REFUSED and not allow_restart)
        }


def InputJobs(addresses: Sequence[str], timeout: float) -> Peers:
    return Peers({f"input {index}": at for index, at in enumerate(addresses)}, timeout)


def Describe(absent: Mapping[str, str]) -> str:
    named = [f"{name} ({why})" for name, why in absent.items()]
    return ", ".join(named[:3]) + (f" and {len(named) - 3} more" if named[3:] else "")


def LossMessage(lost: Mapping[str, str]) -> str:
    return (
        f"Lost {Describe(lost)}. Its own output may say why.\n"
        "The last checkpoint is whole: start the processes again to go on from it."
    )


class Watchdog:
    """Ends this process if it is left waiting for peers that are gone."""

    def __init__(self, find_lost: Callable[[], Mapping[str, str]]) -> None:
        self._find_lost = find_lost
        self._wait: object | None = None
        threading.Thread(target=self._Watch, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def Waiting(self) -> Iterator[None]:
        """Marks a wait for the peers. Outside one they may exit, as while the chief decodes."""
        outer, self._wait = self._wait, object()
        try:
            yield
        finally:
            self._wait = outer

    def _Watch(self) -> None:
        """Polls for ever, and ends the process if a peer is lost while a wait drags on."""
        while True:
            wait = self._wait
            time.sleep(_POLL_SECONDS)
            if wait and wait is self._wait and (lost := self._find_lost()) and wait is self._wait:
                _log.error("%s", LossMessage(lost))
                if os.isatty(2):
                    os.write(2, b"\x1b[?25h")  # The progress bar hides the cursor.
                os._exit(1)  # Nothing can interrupt the thread that waits within TensorFlow.
