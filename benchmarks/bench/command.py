"""`timetrial bench`. Each round gives every row one fresh process, one process at a time."""

import dataclasses
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from timetrial.benchmarks import result_files
from timetrial.benchmarks.bench import bench_flags, launching, matrix, table
from timetrial.benchmarks.bench.rows import Row
from timetrial.benchmarks.compare import command as compare_command
from timetrial.common import interrupts
from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.records.ownership import storage_errors

# Leaves time to end the last process and print, within ten minutes.
_DEFAULT_LIMIT_SEC = 580


def main(argv: Sequence[str]) -> int:
    start = time.monotonic()
    request = bench_flags.parse(argv)
    plan = matrix.build(request)
    try:
        for row in plan.rows:
            _save(row)
    except CommandError as error:
        raise UsageError(str(error)) from None
    is_open_ended = request.repeats or request.other_python
    limit_sec = request.time_limit_sec or (math.inf if is_open_ended else _DEFAULT_LIMIT_SEC)
    schedule = _Schedule(
        plan.platform,
        repeats=request.repeats or (6 if request.other_python else 3),
        deadline=start + limit_sec,
        reuse_compile_cache=bool(request.reuse_compile_cache),
        profile=bool(request.profile),
    )
    interrupted = None
    try:
        with interrupts.unwinding():
            _run_rounds(plan.rows, schedule)
    except SystemExit as stop:
        interrupted = cast(int, stop.code)
        for row in (row for row in plan.rows if row.status == "out_of_time"):
            row.reason = "interrupted before its first sample"
            _save(row)
    for folder in plan.folders:
        rows = [row for row in plan.rows if row.folder == folder]
        if request.other_python:
            print(f"\n{folder.name.upper()}: {rows[0].python}", end="")
        print(f"\n{table.render([row.record() for row in rows])}\n\nRecords: {folder}")
    if interrupted:
        return interrupted
    own_failed = any(r.has_failed and r.case.contender in ("ours", "empty") for r in plan.rows)
    measured = {str(row.folder) for row in plan.rows if row.status == "ok"}
    if len(measured) < len(plan.folders):
        return 1
    if request.other_python:
        print()
        a, b = ([row.record() for row in plan.rows if row.folder == f] for f in plan.folders)
        return max(compare_command.report(a, b), own_failed)
    return int(own_failed)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    platform: str
    repeats: int
    #: On the monotonic clock.
    deadline: float
    #: Use the user's own compile caches, so that no process is known to start cold.
    reuse_compile_cache: bool
    profile: bool


def _run_rounds(rows: Sequence[Row], schedule: _Schedule) -> None:
    """Saves each row whenever it changes, so that an interruption costs one sample at most."""
    order = sorted(rows, key=lambda row: row.case.urgency)
    with tempfile.TemporaryDirectory(prefix="timetrial-", ignore_cleanup_errors=True) as scratch:
        for round_number in range(schedule.repeats):
            numbered = list(enumerate(order))
            # There and back, so that a machine that drifts favours no row.
            for index, row in numbered[::-1] if round_number % 2 else numbered:
                if row.can_run and time.monotonic() < schedule.deadline:
                    _sample(row, round_number, Path(scratch, str(index)), schedule)


def _save(row: Row) -> None:
    with storage_errors(f"can't write to {row.folder}"):
        result_files.write(row.folder, row.name, row.record())


def _sample(row: Row, round_number: int, scratch: Path, schedule: _Schedule) -> None:
    is_first = round_number == 0
    measurement = dataclasses.replace(
        row.measurement,
        fingerprints=is_first and row.case.contender != "empty",
        traces=is_first and schedule.profile,
    )
    scratch.mkdir(exist_ok=True)
    # A row's first process compiles from nothing. Its later ones read what that one compiled.
    cache = None if schedule.reuse_compile_cache else scratch / "cache"
    start = time.monotonic()
    limit_sec = schedule.deadline - start
    folder = scratch / f"round_{round_number}"
    outcome = launching.run(row.python, measurement, schedule.platform, folder, cache, limit_sec)
    row.add(outcome, round_number, cold=is_first and cache is not None)
    _save(row)
    with storage_errors(f"can't write to {row.folder}"):
        if outcome.trace is not None:
            row.folder.write_bytes(f"{row.name}.trace.json.gz", outcome.trace)
        if row.has_failed:
            row.folder.write_bytes(f"{row.name}.log", outcome.log)
    summary = outcome.reason
    if outcome.status == "ok":
        summary = f"{1000 * row.samples[-1]['step_sec']:,.3f} ms a step"
    print(
        f"round {round_number + 1} of {schedule.repeats}, {row.case}: {summary} "
        f"({time.monotonic() - start:.0f} s)",
        file=sys.stderr,
        flush=True,
    )
