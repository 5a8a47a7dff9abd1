"""Runs a function in a child process that can neither hang nor crash its caller.

LoadGen waits for ever for an unanswered sample, and can't be interrupted or unwound.
"""

import faulthandler
import functools
import multiprocessing
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from timetrial.common import processes
from timetrial.common.errors import CommandError

T = TypeVar("T")
_POLL_SEC = 0.5
_STATUS_BYTES = 200


class Pulse:
    """The child's sign of life and what it is doing. Shared memory, cheap enough for each step."""

    def __init__(self) -> None:
        self._beats = multiprocessing.RawValue("Q", 0)
        self._status: Any = multiprocessing.RawArray("c", _STATUS_BYTES)
        self.report("start-up")

    def beat(self) -> None:
        self._beats.value += 1

    def begin(self, stage: str) -> None:
        self.report(stage)
        self.beat()

    def report(self, status: str) -> None:
        self._status.value = status.encode("ascii")[: _STATUS_BYTES - 1]

    @property
    def beats(self) -> int:
        return self._beats.value

    @property
    def status(self) -> str:
        return self._status.value.decode("ascii")


def call(function: Callable[..., T], *arguments: Any, stall_limit_sec: float, error_log: Path) -> T:
    """`function(pulse, *arguments)`. Any way that it fails is raised here as a CommandError.

    The traceback of an error or a crash goes to `error_log`.
    """
    pulse = Pulse()
    scratch = tempfile.TemporaryDirectory(prefix="timetrial-", ignore_cleanup_errors=True)
    try:
        return processes.call(
            functools.partial(_serve, pulse, error_log, scratch.name),
            pickle.dumps((function, arguments)),  # So that a crash in their imports is logged too.
            wait=lambda connection: _wait(connection, pulse, stall_limit_sec),
            abrupt=True,  # LoadGen's destructors hang or abort while a test is unfinished.
        )
    except processes.ChildFailed as failure:
        how, killed = processes.describe(failure.exit_code), failure.exit_code == -signal.SIGKILL
        hint = " Memory may have run out: lower --batch_size." if killed else ""
        raise CommandError(f"the model's process {how} during {pulse.status}.{hint}") from None
    finally:
        scratch.cleanup()
        if error_log.exists() and not error_log.stat().st_size:
            error_log.unlink()


def _wait(connection: Connection, pulse: Pulse, stall_limit_sec: float) -> None:
    beats, since = pulse.beats, time.monotonic()
    while not connection.poll(_POLL_SEC):
        if pulse.beats != beats:
            beats, since = pulse.beats, time.monotonic()
        elif time.monotonic() - since > stall_limit_sec:
            raise CommandError(
                f"nothing happened for {stall_limit_sec:g} s during {pulse.status}, so it was "
                "stopped. If this machine is only slow, raise --stall_limit_sec."
            )


def _serve(pulse: Pulse, error_log: Path, scratch: str, work: bytes) -> Any:
    # This process never cleans up, so it must leave no temporary file and no named semaphore.
    tempfile.tempdir = scratch
    tqdm.set_lock(threading.RLock())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent has it too, and ends this process.
    with error_log.open("w", encoding="utf-8") as log:
        faulthandler.enable(log)
        try:
            function, arguments = pickle.loads(work)
            return function(pulse, *arguments)
        except CommandError:
            raise
        except (Exception, SystemExit) as error:
            traceback.print_exception(error, file=log)
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            raise CommandError(f"the model failed during {pulse.status}. {cause}") from error
        finally:
            faulthandler.disable()
            sys.stdout.flush()
