"""Runs a case's command with a time limit, and leaves none of its processes behind."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from timetrial.common import interrupts

#: Between SIGTERM and SIGKILL, for `run` to save a checkpoint and `bench` its records.
GRACE_SEC = 30.0
_POLL_SEC = 0.1
_TAIL_BYTES = 2**16
_LONGEST_REASON = 400
_ERROR_LINE = re.compile(
    r"^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]*(?:Error|Exception)\b.*))", re.M
)


class Stop:
    """The signal that asked the suite to stop, or 0."""

    signal = 0

    def __call__(self, number: int, frame: object = None) -> None:
        self.signal = self.signal or number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """For a hang-up too, which no longer reaches a case in a session of its own."""
        hangs_up = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # Not under nohup.
        with interrupts.handled_by(self), contextlib.ExitStack() as stack:
            if hangs_up and signal.getsignal(signal.SIGTERM) is self:
                stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, self))
            yield


def run(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    log: Path,
    limit_sec: float,
    stop: Stop,
) -> str | None:
    """Returns why it failed, or None."""
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"can't start {command[0]}: {error.strerror}"
    deadline = time.monotonic() + limit_sec
    try:
        while process.poll() is None and not stop.signal and time.monotonic() < deadline:
            time.sleep(_POLL_SEC)
        exit_code = process.poll()
    finally:
        _end(process)
    if exit_code is None and stop.signal:
        return f"interrupted by {signal.Signals(stop.signal).name}"
    if exit_code is None:
        return f"over its time limit of {limit_sec:g} s"
    if exit_code < 0:
        return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exit status {exit_code}: {_cause(log)}" if exit_code else None


def _end(process: "subprocess.Popen[bytes]") -> None:
    """The whole group, and the descendants that left it, as torchrun's workers do."""
    descendants = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
        _signal_group(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SEC)
    _signal_group(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # It has ended already.
        os.killpg(group, number)


def _cause(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    errors = ["".join(parts) for parts in _ERROR_LINE.findall(text)]
    # torchrun adds an error of its own, which names no cause.
    lines = [line for line in errors if "ChildFailedError" not in line] or text.strip().splitlines()
    return lines[-1].strip()[:_LONGEST_REASON] if lines else "no output"
