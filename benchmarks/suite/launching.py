"""Runs a case's command, and words the reason that its record gives for a failure."""

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from timetrial.common import processes

_LONGEST_REASON = 400


def run(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    log: Path,
    limit_sec: float,
    stop: processes.Stop,
) -> str | None:
    """Returns why it failed, or None."""
    log.touch()  # A log that can't be written is the folder's fault, and not the case's.
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **env}
    try:
        exit_code = processes.run(command, log, variables, limit_sec, folder, stop)
    except OSError as error:
        return f"can't start {command[0]}: {error.strerror}"
    if exit_code is None and stop.signal:
        return f"interrupted by {signal.Signals(stop.signal).name}"
    if exit_code is None:
        return f"over its time limit of {limit_sec:g} s"
    if exit_code < 0:
        return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    errors, last_line = processes.tail(log)
    cause = errors[-1] if errors else last_line or "no output"
    return f"exit status {exit_code}: {cause[:_LONGEST_REASON]}" if exit_code else None
