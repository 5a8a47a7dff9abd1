"""The host channel between a trial's processes. It never waits for a device."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from timetrial.common.errors import CommandError

T = TypeVar("T")

#: How long a process waits for the others, which may be staging data or saving.
TIMEOUT_SEC = 3600
#: How long it waits for them to start.
JOIN_TIMEOUT_SEC = 600
_POLL_SEC = 0.25


class Peers:
    """One process alone. Each backend has a subclass of `Cluster` for several."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        #: Called with the reason, on another thread, before another rank's failure ends this one.
        self.on_abort: Callable[[str], object] = lambda reason: None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T, background: bool = False) -> list[T]:
        """Every rank's value, in rank order. The checkpoint thread has the `background` channel."""
        return [value]

    def from_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its CommandError."""
        outcome: Any = None
        if self.is_leader:
            try:
                outcome = work()
            except CommandError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, CommandError):
            raise outcome
        return outcome

    def close(self) -> None:
        """Leaves in good order."""


class Cluster(Peers):
    """Several processes, of which none outlives another's failure.

    A rank that waits for a device collective can't be interrupted, so a thread watches for a
    failure and ends the process.
    """

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def post_failure(self, message: str) -> None:
        raise NotImplementedError

    def read_failure(self) -> str | None:
        raise NotImplementedError

    def abort(self, exit_status: int, reason: str) -> NoReturn:
        """Ends every rank. The frameworks' own shutdown would wait for the others."""
        self._leaving.set()
        try:
            self.post_failure(f"{exit_status} rank {self.rank} failed: {reason}")
            time.sleep(6 * _POLL_SEC)  # Rank 0 may host the channel: let the others read it.
        finally:
            _exit(exit_status)

    def close(self) -> None:
        self.gather(None)
        self._leaving.set()
        self._watcher.join()
        self.gather(None)

    def _watch(self) -> None:
        while not self._leaving.wait(_POLL_SEC):
            try:
                failure = self.read_failure()
            except RuntimeError as error:
                failure = f"1 lost the other ranks: {error}"
            # This rank may be about to fail for the same cause, and then reports it itself.
            if failure and not self._leaving.wait(_POLL_SEC):
                status, _, reason = failure.partition(" ")
                try:
                    print(f"error: {reason}", file=sys.stderr)
                    self.on_abort(reason)
                finally:
                    _exit(int(status))


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
