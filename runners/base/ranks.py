"""The host channel between a trial's processes. It never waits for a device."""

import contextlib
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
#: How long a failing trial waits for ranks that may be dead.
_FAREWELL_SEC = 5


class Ranks:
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

    def abort(self, error: BaseException, report: Callable[[BaseException], int]) -> NoReturn:
        """Ends the process from any thread, whatever the main one is stuck in."""
        status = report(error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    def close(self) -> None:
        """Leaves in good order."""


class Cluster(Ranks):
    """Several processes, of which none outlives another's failure.

    A rank that waits for a device collective can't be interrupted, so a thread watches for a
    failure and ends the process.
    """

    def __init__(self, rank: int, size: int, is_server: bool) -> None:
        """`is_server` is for the process that holds the notes."""
        super().__init__()
        self.rank, self.size, self._is_server = rank, size, is_server
        self._leaving, self._following = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def post(self, key: str, message: str) -> None:
        """Leaves a note for all ranks, unless the key has one already."""
        raise NotImplementedError

    def read(self, key: str) -> str | None:
        raise NotImplementedError

    def abort(self, error: BaseException, report: Callable[[BaseException], int]) -> NoReturn:
        """Ends every rank. The frameworks' own shutdown would wait for the others."""
        self._leaving.set()
        if self._following.is_set():  # This error only follows from another rank's.
            self._watcher.join()
        status = report(error)
        with contextlib.suppress(RuntimeError):
            reason = f"rank {self.rank} failed: {type(error).__name__}: {error}"
            self.post("failure", f"{status} {reason}")
        self._exit(status)

    def close(self) -> None:
        self.gather(None)
        self._leaving.set()
        self._watcher.join()
        self.gather(None)

    def _watch(self) -> None:
        while not self._leaving.wait(_POLL_SEC):
            try:
                failure = self.read("failure")
            except RuntimeError as error:
                failure = f"1 lost the other ranks: {error}"
            # This rank may be about to fail for the same cause, and then reports it itself.
            if failure and not self._leaving.wait(_POLL_SEC):
                self._following.set()
                status, _, reason = failure.partition(" ")
                try:
                    print(f"error: {reason}", file=sys.stderr)
                    self.on_abort(reason)
                finally:
                    self._exit(int(status))

    def _exit(self, status: int) -> NoReturn:
        """Rank 0 records the cause before the others leave. Their server leaves last."""
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            if self.is_leader:
                self.post("recorded", "yes")
            self._wait_for(["recorded"])
            self.post(f"left/{self.rank}", "yes")
            if self._is_server:
                self._wait_for([f"left/{rank}" for rank in range(self.size)])
                time.sleep(2 * _POLL_SEC * (self.size > 1))
        finally:
            os._exit(status)

    def _wait_for(self, keys: list[str]) -> None:
        deadline = time.monotonic() + _FAREWELL_SEC
        while not all(map(self.read, keys)) and time.monotonic() < deadline:
            time.sleep(_POLL_SEC / 5)
