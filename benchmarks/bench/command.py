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
from timetrial.benchmarks.bench.bench_flags import Request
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
    rows = matrix.build(request)
    try:
        for row in rows:
            _save(row)
    except CommandError as error:
        raise UsageError(str(error)) from None
    is_open_ended = request.repeats or request.other_python
    limit_sec = request.time_limit_sec or (math.inf if is_open_ended else _DEFAULT_LIMIT_SEC)
    interrupted = None
    try:
        with interrupts.unwinding():
            _run_rounds(rows, request, deadline=start + limit_sec)
    except SystemExit as stop:
        interrupted = cast(int, stop.code)
        for row in (row for row in rows if row.status == "out_of_time"):
            row.reason = "interrupted before its first sample"
            _save(row)
    pythons = {row.folder: row.python for row in rows}
    sides = [[row.record() for row in rows if row.folder == folder] for folder in pythons]
    for (folder, python), records in zip(pythons.items(), sides, strict=True):
        if request.other_python:
            print(f"\n{folder.name.upper()}: {python}", end="")
        print(f"\n{table.render(records)}\n\nRecords: {folder}")
    if interrupted:
        return interrupted
    own_failed = any(row.has_failed and row.case.contender in ("ours", "empty") for row in rows)
    if not all(any(record["status"] == "ok" for record in side) for side in sides):
        return 1
    if request.other_python:
        print()
        return max(compare_command.report(sides[0], sides[1]), own_failed)
    return int(own_failed)


def _run_rounds(rows: Sequence[Row], request: Request, deadline: float) -> None:
    """Saves each row whenever it changes, so that an interruption costs one sample at most."""
    order = list(enumerate(sorted(rows, key=lambda row: row.case.urgency)))
    with tempfile.TemporaryDirectory(prefix="timetrial-", ignore_cleanup_errors=True) as scratch:
        for round_number in range(request.rounds):
            # There and back, so that a machine that drifts favours no row.
            for index, row in order[::-1] if round_number % 2 else order:
                if row.can_run and time.monotonic() < deadline:
                    _sample(row, round_number, Path(scratch, str(index)), request, deadline)


def _save(row: Row) -> None:
    with storage_errors(f"can't write to {row.folder}"):
        result_files.write(row.folder, row.name, row.record())


def _sample(row: Row, round_number: int, scratch: Path, request: Request, deadline: float) -> None:
    is_first = round_number == 0
    measurement = dataclasses.replace(
        row.measurement,
        fingerprints=is_first and row.case.contender != "empty",
        traces=is_first and bool(request.profile),
    )
    scratch.mkdir(exist_ok=True)
    # A row's first process compiles from nothing. Its later ones read what that one compiled.
    cache = None if request.reuse_compile_cache else scratch / "cache"
    start = time.monotonic()
    folder = scratch / f"round_{round_number}"
    outcome = launching.run(row.python, measurement, row.platform, folder, cache, deadline - start)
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
        f"round {round_number + 1} of {request.rounds}, {row.case}: {summary} "
        f"({time.monotonic() - start:.0f} s)",
        file=sys.stderr,
        flush=True,
    )
