"""How fast text is prepared and loaded: `python scripts/data_speed.py`."""

import importlib.metadata
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from absl import flags
from goals import Result, in_child, report, run_prepare, run_script

from timetrial.common.errors import require
from timetrial.common.flags import parse
from timetrial.common.storage import Folder
from timetrial.datasets.loader import TrainBatches
from timetrial.datasets.text import manifest, tokenization, verification
from timetrial.datasets.text.shards import open_dataset
from timetrial.datasets.text.sources import sotu
from timetrial.datasets.text.windows import TokenWindows

_USAGE = """
Usage: python scripts/data_speed.py [flags]

Measures `timetrial prepare` against the GPT-2 tokenizer alone, and the loader. Its files go in
TMPDIR. The exit status is 1 if a goal is missed.
"""
_DOCUMENT_CHARS = 4700  # About the mean of FineWeb-Edu.
_SPARSE_TOKENS = 9_000_000_000
_CONTEXT, _BATCH_SIZE = 1024, 64


def measure_prepare(folder: Path, megabytes: float, ending: str) -> Iterator[Result]:
    tokenizer_file = tokenization.locate("gpt2")[1]
    rates, peaks = [], []
    for size in (megabytes, 10 * megabytes):
        source = folder / f"{size:g}MB.{ending}"
        in_child(_write_corpus, source, size)
        rate, peak = _run_prepare(source, tokenizer_file, folder / f"{size:g}MB")
        rates.append(rate)
        peaks.append(peak)
        yield Result(f"prepare {size:g} MB with start-up, M tokens/s", rate / 1e6)
        yield Result(f"prepare {size:g} MB, peak memory in GB", peak / 1e9, below=1.5)
    alone = in_child(_tokenizer_rate, tokenizer_file, megabytes)
    yield Result("tokenizer alone at its best batch size, M tokens/s", alone / 1e6)
    yield Result("prepare's share of that rate, on the larger input", rates[1] / alone, 0.7)
    yield Result("peak memory at ten times the input, ratio", peaks[1] / peaks[0], below=1.2)


def _documents(megabytes: float) -> Iterator[str]:
    """Passages of the State of the Union addresses, from random places."""
    text = "\n".join(map(str, sotu.open_source().parts[0].read()))
    places = random.Random(0)
    for _ in range(int(megabytes * 1e6 / _DOCUMENT_CHARS)):
        start = places.randrange(len(text) - _DOCUMENT_CHARS)
        yield text[start : start + _DOCUMENT_CHARS]


def _write_corpus(path: Path, megabytes: float) -> None:
    documents = _documents(megabytes)
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents)
        return
    pyarrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    with parquet.ParquetWriter(path, pyarrow.schema({"text": pyarrow.string()})) as writer:
        while group := list(itertools.islice(documents, 1000)):
            writer.write_table(pyarrow.table({"text": group}))


def _run_prepare(source: Path, tokenizer_file: Path, data_dir: Path) -> tuple[float, int]:
    """The whole command's tokens per second, and its peak memory in bytes."""
    flags = f"--source={source}", f"--tokenizer={tokenizer_file}", f"--data_dir={data_dir}"
    elapsed_sec, peak_bytes = run_prepare(*flags)
    result = manifest.Manifest.read(Folder.at(data_dir))
    return (result.train.num_tokens + result.validation.num_tokens) / elapsed_sec, peak_bytes


def _tokenizer_rate(tokenizer_file: Path, megabytes: float) -> float:
    """The batch call alone, on text in memory, without even taking the ids out of its results."""
    library = tokenization.library_tokenizer(json.loads(tokenizer_file.read_bytes()))
    documents = list(_documents(megabytes))
    rates = []
    for size in (128, 512, 2048):
        batches = [documents[start : start + size] for start in range(0, len(documents), size)]
        start_sec = time.perf_counter()
        tokens = sum(sum(map(len, tokenization.encode_batch(library, batch))) for batch in batches)
        rates.append(tokens / (time.perf_counter() - start_sec))
    return max(rates)


def measure_loader(folder: Path, num_tokens: int = _SPARSE_TOKENS) -> Iterator[Result]:
    _write_sparse_dataset(folder, num_tokens)
    time.sleep(verification.CLOCK_TICK_SEC)  # Files newer than this are hashed at every open.
    start = time.perf_counter()
    open_dataset(str(folder))
    yield Result(f"first open of {num_tokens / 1e9:g} G tokens, hashing all, s", _since(start))

    start = time.perf_counter()
    batches = TrainBatches(TokenWindows(open_dataset(str(folder)).train, _CONTEXT), _BATCH_SIZE, 0)
    batches.batch(70_000)
    yield Result("open again and read batch 70,000, s", _since(start), below=2)

    start = time.perf_counter()
    tokens = sum(batches.batch(n)["targets"].size for n in range(1000))
    yield Result("loader, 64 x 1025, one thread, M tokens/s", tokens / _since(start) / 1e6, 5)


def _write_sparse_dataset(folder: Path, num_tokens: int) -> None:
    folder.mkdir()
    splits = []
    for split, total in (("train", num_tokens), ("validation", 2**20)):
        paths = []
        for index, start in enumerate(range(0, total, manifest.SHARD_TOKENS)):
            paths.append(folder / manifest.shard_name(split, index))
            with paths[-1].open("wb") as file:
                file.truncate(2 * min(manifest.SHARD_TOKENS, total - start))
        splits.append(manifest.Split(1, total, verification.describe(paths)))
    description = manifest.Manifest("files", {}, "", True, "gpt2", 50257, 50256, *splits)
    description.write(Folder.at(folder))


def _since(start: float) -> float:
    return time.perf_counter() - start


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_enum("only", None, ["prepare", "loader"], "Measure one.", flag_values=values)
    flags.DEFINE_enum("format", "parquet", ["parquet", "jsonl"], "The input.", flag_values=values)
    flags.DEFINE_float("megabytes", 40, "The smaller input's text.", 1, flag_values=values)
    parse(values, argv, _USAGE)
    print(f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB of memory")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIMETRIAL_CACHE_DIR"] = f"{scratch}/cache"
        measurements = []
        if values.only != "loader":
            require("tokenizers", "data")
            print(f"tokenizers {importlib.metadata.version('tokenizers')}, {values.format} input")
            measurements.append(measure_prepare(Path(scratch), values.megabytes, values.format))
        if values.only != "prepare":
            measurements.append(measure_loader(Path(scratch, "sparse")))
        return report(itertools.chain(*measurements))


if __name__ == "__main__":
    run_script(main)
