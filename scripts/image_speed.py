"""How fast images are loaded: `python scripts/image_speed.py`."""

import contextlib
import functools
import math
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from absl import flags
from goals import Result, in_child, report, run_script
from PIL import Image

from timetrial.common import machine, trees
from timetrial.common.errors import require
from timetrial.common.flags import parse
from timetrial.datasets.images import pixels
from timetrial.datasets.loader import TrainBatches
from timetrial.datasets.workers import Workers
from timetrial.runners.plugins.input_queue import InputQueue
from timetrial.workloads import families
from timetrial.workloads.families.vision.data import MEAN, STD

_USAGE = """
Usage: python scripts/image_speed.py [--data_dir=IMAGENET]

Measures ImageNet's training pipelines beside a plain PIL DataLoader, on Linux. The exit status is 1
if a goal is missed.
"""
#: With how many times a plain DataLoader's speed each must reach. That has no RandAugment.
_WORKLOADS = {"imagenet_resnet": 1.59, "imagenet_vit": None}
_BATCH_SIZE, _ROUNDS = 256, 3
# Each worker costs the training process a message a batch, and 12,000 images/s take about so many.
_MANY_WORKERS = 32


def write_photos(folder: Path, count: int) -> None:
    """Parts of scikit-learn's two photographs, at ImageNet's commonest size and about its bytes."""
    photos, draws = (
        require("sklearn.datasets", "graphs").load_sample_images().images,
        random.Random(0),
    )
    for number in range(count):
        left, top = draws.randrange(140), draws.randrange(52)
        path = folder / ("train" if number > 1 else "val") / f"n{number % 2}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        part = Image.fromarray(photos[number % 2][top : top + 375, left : left + 500])
        part.save(path, quality=96, subsampling=0)


class _Rates(NamedTuple):
    """Images a second."""

    by_wall_clock: float
    #: By the CPU time of the process and its workers.
    per_core: float
    by_own_cpu_time: float


def measure(folder: Path, batches: int) -> Iterator[Result]:
    """The contenders take turns, and each one's best round counts."""
    cores = machine.usable_cores()
    contenders: dict[tuple[str, int], Any] = {("plain", count): _plain for count in (0, 1)}
    contenders |= {(name, count): _ours for name in _WORKLOADS for count in (cores, _MANY_WORKERS)}
    rounds = [
        [in_child(_rates, source, *key, folder, batches) for key, source in contenders.items()]
        for _ in range(_ROUNDS)
    ]
    best = dict(zip(contenders, map(_Rates._make, np.max(rounds, axis=0).tolist()), strict=True))
    plain = max(best["plain", count].per_core for count in (0, 1))
    yield Result("plain DataLoader, with or without a worker, images/s a core", plain)
    for name, least_ratio in _WORKLOADS.items():
        rates, rules = best[name, cores], families.built_in()[name]
        yield Result(f"{name}, images/s a core", rates.per_core)
        yield Result(f"{name}, that over the plain one's", rates.per_core / plain, least_ratio)
        yield Result(f"{name}, images/s with {cores} workers", rates.by_wall_clock)
        most = best[name, _MANY_WORKERS].by_own_cpu_time
        yield Result(f"{name}, images/s of own CPU time, {_MANY_WORKERS} workers", most, 12_000)
        needed = rules.batch_size * (rules.step_hint or 0) / rules.budget_sec
        yield Result(
            f"cores for {name} at AlgoPerf's {needed:,.0f} images/s",
            math.ceil(needed / rates.per_core),
        )


def _rates(source: Any, name: str, workers: int, folder: Path, count: int) -> _Rates:
    def clocks() -> np.ndarray:
        own, children = time.process_time(), psutil.Process().children()
        whole = own + sum(sum(child.cpu_times()[:2]) for child in children)
        return np.array([time.perf_counter(), whole, own])

    with source(name, workers, folder) as batches:
        for _ in range(count // 2 + 1):  # Until the memory for batches has all been used once.
            next(batches)
        start = clocks()
        for _ in range(count):
            next(batches)
        return _Rates(*count * _BATCH_SIZE / (clocks() - start))


@contextlib.contextmanager
def _ours(name: str, count: int, folder: Path) -> Iterator[Iterator[Any]]:
    """As a trial reads. A copy of each array stands for a GPU's copy into pinned memory."""
    task = families.built_in()[name]
    train = task.open(task.locate(str(folder))).train
    with contextlib.closing(Workers()) as workers:
        workers.count = count
        train.use_workers(workers)
        batches = TrainBatches(train, _BATCH_SIZE, seed=0)
        pinned = trees.apply(np.copy, batches.batch(0))
        queue = InputQueue(
            batches.batch,
            functools.partial(trees.apply, np.copyto, pinned),
            overlaps=train.reads_in_parallel,
        )
        with contextlib.closing(queue):
            yield queue


class _Plain:
    """As torchvision's ImageFolder with RandomResizedCrop, a flip, ToTensor and Normalize."""

    def __init__(self, folder: Path) -> None:
        self._paths = sorted(map(str, folder.glob("train/*/*")))

    def __len__(self) -> int:
        return 2**20

    def __getitem__(self, index: int) -> Any:
        import torch

        draws, path = random.Random(index), self._paths[index % len(self._paths)]
        image = Image.open(path).convert("RGB")
        image = image.crop(pixels.random_box(draws, *image.size))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        if draws.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
        mean, std = torch.tensor((MEAN, STD))[..., None, None]
        return tensor.sub_(mean).div_(std), index % 2


@contextlib.contextmanager
def _plain(name: str, workers: int, folder: Path) -> Iterator[Iterator[Any]]:
    torch = require("torch", "pytorch")
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(_Plain(folder), _BATCH_SIZE, True, num_workers=workers)
    yield iter(loader)


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("data_dir", None, "Has train/ and val/. Default: synthetic files.", values)
    flags.DEFINE_integer("batches", 12, "Of 256, in each round.", 1, flag_values=values)
    parse(values, argv, _USAGE)
    print(machine.cpu_kind())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIMETRIAL_CACHE_DIR"] = f"{scratch}/cache"
        folder = Path(values.data_dir or f"{scratch}/photos").expanduser()
        if not values.data_dir:
            write_photos(folder, count=300)
            sizes = [path.stat().st_size for path in folder.rglob("*.JPEG")]
            print(f"500 x 375 JPEGs of {np.mean(sizes) / 1e3:.0f} kB")
        return report(measure(folder, values.batches))


if __name__ == "__main__":
    run_script(main)
