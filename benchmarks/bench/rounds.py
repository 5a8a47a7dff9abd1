"""Takes the samples: each round gives every row one fresh process, one process at a time."""

import dataclasses
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from timetrial.benchmarks import result_files
from timetrial.benchmarks.bench import cases, launching
from timetrial.benchmarks.bench.rows import Row
from timetrial.runners.records.ownership import storage_errors


@dataclasses.dataclass(frozen=True)
class Schedule:
    platform: str
    repeats: int
    #: On the monotonic clock.
    deadline: float
    #: Use the user's own compile caches, so that no process is known to start cold.
    reuse_compile_cache: bool
    profile: bool


def run(rows: Sequence[Row], schedule: Schedule) -> None:
    """Saves each row whenever it changes, so that an interruption costs one sample at most."""
    order = sorted(rows, key=lambda row: cases.urgency(row.case))
    with tempfile.TemporaryDirectory(prefix="timetrial-", ignore_cleanup_errors=True) as scratch:
        for round_number in range(schedule.repeats):
            numbered = list(enumerate(order))
            # There and back, so that a machine that drifts favours no row.
            for index, row in numbered[::-1] if round_number % 2 else numbered:
                if row.can_run and time.monotonic() < schedule.deadline:
                    _sample(row, round_number, Path(scratch, str(index)), schedule)


def save(row: Row) -> None:
    with storage_errors(f"can't write to {row.folder}"):
        result_files.write(row.folder, row.name, row.record())


def _sample(row: Row, round_number: int, scratch: Path, schedule: Schedule) -> None:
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
    ending = launching.run(row.python, measurement, schedule.platform, folder, cache, limit_sec)
    row.add(ending, round_number, cold=is_first and cache is not None)
    save(row)
    with storage_errors(f"can't write to {row.folder}"):
        if ending.trace is not None:
            row.folder.write_bytes(f"{row.name}.trace.json.gz", ending.trace)
        if row.has_failed:
            row.folder.write_bytes(f"{row.name}.log", ending.log)
    outcome = ending.reason
    if ending.status == "ok":
        outcome = f"{1000 * row.samples[-1]['step_sec']:,.3f} ms a step"
    print(
        f"round {round_number + 1} of {schedule.repeats}, {row.case}: {outcome} "
        f"({time.monotonic() - start:.0f} s)",
        file=sys.stderr,
        flush=True,
    )
