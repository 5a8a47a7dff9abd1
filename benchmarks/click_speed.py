"""How fast click logs are converted and read: `python -m timetrial.benchmarks.click_speed`."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags

from timetrial.benchmarks.figures import Figure, in_child, report, run_prepare, run_script
from timetrial.common import machine
from timetrial.common.flags import parse
from timetrial.datasets.clicks import parsing, rows
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads import families

_USAGE = """
Usage: python -m timetrial.benchmarks.click_speed [--rows=N]

Converts made-up rows in Criteo's format, and then ten times as many, and reads batches from them.
Its files go in TMPDIR. The exit status is 1 if a goal is missed.
"""
_DISTINCT_ROWS = 50_000
_NEEDED_M_ROWS_PER_SEC = 0.3


def write_logs(folder: Path, count: int) -> None:
    """Two files. Each column's values are log-uniform over as many as Criteo's has."""
    draws, size = np.random.RandomState(0), min(count // 2, _DISTINCT_ROWS)
    numbers = np.hstack((draws.randint(0, 2, (size, 1)), draws.geometric(0.02, (size, 13))))
    ranks = (np.array(parsing.CRITEO_RANGES) ** draws.random_sample((size, 26))).astype(np.int64)
    lines = zip(numbers.tolist(), (ranks * 2654435761 % 2**32).tolist(), strict=True)
    text = "".join("\t".join([*map(str, a), *(f"{n:08x}" for n in b)]) + "\n" for a, b in lines)
    folder.mkdir()
    for name in ("day_0_00", "day_23_19"):
        with (folder / name).open("w") as file:
            file.writelines([text] * (count // 2 // size))


def measure(scratch: Path, count: int) -> Iterator[Figure]:
    seconds, peaks = [], []
    for size in (count, 10 * count):
        in_child(write_logs, folder := scratch / str(size), size)
        elapsed_sec, peak_bytes = run_prepare("--workload=criteo1tb", f"--data_dir={folder}")
        seconds.append(elapsed_sec)
        peaks.append(peak_bytes)
        yield Figure(f"convert {size:,} rows with start-up, M rows/s", size / elapsed_sec / 1e6)
        yield Figure(f"convert {size:,} rows, a process's peak memory in GB", peak_bytes / 1e9)
    yield Figure("time at ten times the rows, ratio", seconds[1] / seconds[0], below=11)
    yield Figure("peak memory at ten times the rows, ratio", peaks[1] / peaks[0], below=1.2)

    definition = families.built_in()["criteo1tb"]
    train = families.task_for(definition).open(str(folder)).train
    train.run_length = rows.RUN_LENGTH  # As for the whole data.
    batches, start = TrainBatches(train, definition.batch_size, seed=0), time.perf_counter()
    read = sum(len(batches.batch(n)["targets"]) for n in range(10))
    rate = read / (time.perf_counter() - start) / 1e6
    yield Figure("read from the page cache, one thread, M rows/s", rate, _NEEDED_M_ROWS_PER_SEC)


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_integer("rows", 1_000_000, "Of the smaller input.", 2, flag_values=values)
    parse(values, argv, _USAGE)
    print(machine.cpu_kind())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIMETRIAL_CACHE_DIR"] = f"{scratch}/cache"
        return report(measure(Path(scratch), values.rows))


if __name__ == "__main__":
    run_script(main)
