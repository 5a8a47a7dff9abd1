"""`timetrial bench`."""

import math
import time
from collections.abc import Sequence
from types import FrameType

from timetrial.benchmarks.bench import bench_flags, lineup, rounds, table
from timetrial.benchmarks.bench.rows import Row
from timetrial.benchmarks.compare import command as compare_command
from timetrial.common import interrupts
from timetrial.common.errors import CommandError, UsageError

# Leaves time to end the last process and print, within ten minutes.
_DEFAULT_LIMIT_SEC = 580


class _Signalled(BaseException):
    pass


def main(argv: Sequence[str]) -> int:
    start = time.monotonic()
    request = bench_flags.parse(argv)
    plan = lineup.draw_up(request)
    try:
        for row in plan.rows:
            rounds.save(row)
    except CommandError as error:
        raise UsageError(str(error)) from None
    is_open_ended = request.repeats or request.other_python
    limit_sec = request.time_limit_sec or (math.inf if is_open_ended else _DEFAULT_LIMIT_SEC)
    schedule = rounds.Schedule(
        plan.platform,
        repeats=request.repeats or (6 if request.other_python else 3),
        deadline=start + limit_sec,
        reuse_compile_cache=bool(request.reuse_compile_cache),
        profile=bool(request.profile),
    )
    signal = _run_until_signalled(plan.rows, schedule)
    for folder in plan.folders:
        rows = [row for row in plan.rows if row.folder == folder]
        if request.other_python:
            print(f"\n{folder.name.upper()}: {rows[0].python}", end="")
        print(f"\n{table.render([row.record() for row in rows])}\n\nRecords: {folder}")
    if signal:
        return 128 + signal
    own_failed = any(r.has_failed and r.case.contender in ("ours", "empty") for r in plan.rows)
    measured = {str(row.folder) for row in plan.rows if row.status == "ok"}
    if len(measured) < len(plan.folders):
        return 1
    if request.other_python:
        print()
        a, b = ([row.record() for row in plan.rows if row.folder == f] for f in plan.folders)
        return max(compare_command.report(a, b), own_failed)
    return int(own_failed)


def _run_until_signalled(rows: Sequence[Row], schedule: rounds.Schedule) -> int:
    """Returns the signal that cut the rounds short, or 0."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise _Signalled(number)

    try:
        with interrupts.handled_by(stop):
            rounds.run(rows, schedule)
    except _Signalled as signalled:
        for row in (row for row in rows if row.status == "out_of_time"):
            row.reason = "interrupted before its first sample"
            rounds.save(row)
        return signalled.args[0]
    return 0
