"""Runs a function in a child process that can neither hang nor crash its caller.

LoadGen waits for ever for an unanswered sample, and can't be interrupted or unwound.
"""

import contextlib
import faulthandler
import multiprocessing
import os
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
    context = multiprocessing.get_context("spawn")
    pulse = Pulse()
    ours, theirs = context.Pipe()
    scratch = tempfile.TemporaryDirectory(prefix="timetrial-", ignore_cleanup_errors=True)
    child = context.Process(target=_serve, args=(theirs, pulse, error_log, scratch.name))
    child.start()
    theirs.close()
    # Not among the process's arguments: if it died before reading them, `start` would never return.
    threading.Thread(target=_send, args=(ours, (function, arguments)), daemon=True).start()
    try:
        _wait(ours, pulse, stall_limit_sec)
        try:
            reply = ours.recv()
        except (EOFError, ConnectionError):
            child.join(stall_limit_sec)
            raise CommandError(_crash(child.exitcode, pulse.status)) from None
    finally:
        child.kill()
        child.join()
        scratch.cleanup()
        if error_log.exists() and not error_log.stat().st_size:
            error_log.unlink()
    if isinstance(reply, CommandError):
        raise reply
    return reply


def _send(connection: Connection, work: Any) -> None:
    with contextlib.suppress(OSError):  # The child has gone, which `call` reports.
        connection.send(work)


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


def _crash(exit_code: int | None, status: str) -> str:
    if exit_code is None or exit_code >= 0:
        return f"the model's process ended with status {exit_code} during {status}."
    hint = " Memory may have run out: lower --batch_size." if exit_code == -signal.SIGKILL else ""
    name = signal.Signals(-exit_code).name
    return f"the model's process was killed by {name} during {status}.{hint}"


def _serve(connection: Connection, pulse: Pulse, error_log: Path, scratch: str) -> None:
    # This process never cleans up, so it must leave no temporary file and no named semaphore.
    tempfile.tempdir = scratch
    tqdm.set_lock(threading.RLock())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent has it too, and ends this process.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with error_log.open("w", encoding="utf-8") as log:
        faulthandler.enable(log)
        try:
            function, arguments = connection.recv()
            reply = function(pulse, *arguments)
        except CommandError as error:
            reply = error
        except Exception as error:
            traceback.print_exception(error, file=log)
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            reply = CommandError(f"the model failed during {pulse.status}. {cause}")
        faulthandler.disable()
    sys.stdout.flush()
    connection.send(reply)
    os._exit(0)  # LoadGen's destructors hang or abort while a test is unfinished.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
