"""How fast click logs are converted and read: `python scripts/click_speed.py`."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil
from absl import flags
from goals import Result, in_child, report, run_prepare, run_script

from timetrial.common import machine
from timetrial.common.errors import UsageError
from timetrial.common.flags import parse
from timetrial.datasets import shuffle
from timetrial.datasets.clicks import parsing, rows
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads import families

_USAGE = """
Usage: python scripts/click_speed.py [--rows=N]

Converts synthetic rows in Criteo's format, and then ten times as many. Reads full-size batches from
sparse files of Criteo's size, on Linux. Its files go in TMPDIR, and take about 4 GB.
The exit status is 1 if a goal is missed.
"""
_DISTINCT_ROWS = 50_000
_ROW = parsing.Columns(13, len(parsing.CRITEO_RANGES)).row
_ROWS_PER_FILE = 5_000_000
_BATCHES, _MARGIN_BYTES = 4, 2**18
_GOAL_M_ROWS_PER_SEC = 2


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


def measure(scratch: Path, count: int) -> Iterator[Result]:
    seconds, peaks = [], []
    for size in (count, 10 * count):
        in_child(write_logs, folder := scratch / str(size), size)
        elapsed_sec, peak_bytes = run_prepare("--workload=criteo1tb", f"--data_dir={folder}")
        seconds.append(elapsed_sec)
        peaks.append(peak_bytes)
        yield Result(f"convert {size:,} rows with start-up, M rows/s", size / elapsed_sec / 1e6)
        yield Result(f"convert {size:,} rows, a process's peak memory in GB", peak_bytes / 1e9)
    yield Result("time at ten times the rows, ratio", seconds[1] / seconds[0], below=11)
    yield Result("peak memory at ten times the rows, ratio", peaks[1] / peaks[0], below=1.2)


def measure_reading(scratch: Path, sizes: Sequence[int], batch_size: int) -> Iterator[Result]:
    """Reads from files with so many rows, which are holes but for the rows that it reads.

    Those are real blocks, with a margin around them where a read-ahead would find more.
    """
    files = [scratch / f"{number}.rows" for number in range(len(sizes))]
    for file, size in zip(files, sizes, strict=True):
        file.touch()
        os.truncate(file, size * _ROW.itemsize)
    train = rows.Rows(files, _ROW)
    train.run_length = rows.RUN_LENGTH  # As for the whole data.
    batches = TrainBatches(train, batch_size, seed=0)
    _write_blocks(files, sizes, batch_size)

    def timed(numbers: range) -> float:
        start = time.perf_counter()
        count = sum(len(batches.batch(number)["targets"]) for number in numbers)
        return count / (time.perf_counter() - start) / 1e6

    before = _bytes_from_disk()
    cold = timed(range(_BATCHES))
    ratio = (_bytes_from_disk() - before) / (_BATCHES * batch_size * _ROW.itemsize)
    if not ratio:
        raise UsageError(f"no read in {scratch} reaches a disk. Set TMPDIR to a folder on one.")
    yield Result("bytes read for a cold batch, over its size", ratio, below=1.2)
    yield Result("read from the disk, M rows/s", cold, _GOAL_M_ROWS_PER_SEC)
    yield Result("read from the page cache, M rows/s", timed(range(_BATCHES)), _GOAL_M_ROWS_PER_SEC)


def _write_blocks(files: Sequence[Path], sizes: Sequence[int], batch_size: int) -> None:
    """Under the first batches' runs. Afterwards the page cache holds none of them."""
    starts, run = np.cumsum([0, *sizes]), rows.RUN_LENGTH
    positions = np.arange(0, _BATCHES * batch_size, run)
    firsts = shuffle.permute_runs(positions, int(starts[-1]), run, seed=0, epoch=0)
    numbers = starts.searchsorted(firsts, "right") - 1
    content = bytes([1]) * (run * _ROW.itemsize + 2 * _MARGIN_BYTES)
    for number, path in enumerate(files):
        with path.open("r+b", buffering=0) as file:
            for first in (firsts[numbers == number] - starts[number]).tolist():
                offset = file.seek(max(first * _ROW.itemsize - _MARGIN_BYTES, 0))
                file.write(content[: sizes[number] * _ROW.itemsize - offset])
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_from_disk() -> int:
    return psutil.Process().io_counters().read_bytes


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_integer("rows", 1_000_000, "Of the smaller input.", 2, flag_values=values)
    parse(values, argv, _USAGE)
    print(machine.cpu_kind())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIMETRIAL_CACHE_DIR"] = f"{scratch}/cache"
        criteo = families.built_in()["criteo1tb"]
        whole, rest = divmod(criteo.num_train_examples or 0, _ROWS_PER_FILE)
        sizes = [_ROWS_PER_FILE] * whole + [rest]
        missed = report(measure(Path(scratch), values.rows))
        return report(measure_reading(Path(scratch), sizes, criteo.batch_size)) or missed


if __name__ == "__main__":
    run_script(main)
