"""How fast images are loaded: `python -m timetrial.benchmarks.image_speed`."""

import itertools
import math
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from PIL import Image

from timetrial.benchmarks.figures import Figure, in_child, report, run_script
from timetrial.common import machine
from timetrial.common.errors import require
from timetrial.common.flags import parse
from timetrial.datasets.images import pixels, sources
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads import families
from timetrial.workloads.vision.task import MEAN, STD

_USAGE = """
Usage: python -m timetrial.benchmarks.image_speed [--data_dir=IMAGENET]

Measures ImageNet's training pipelines beside a plain PIL DataLoader, on Linux. The exit status is 1
if a goal is missed.
"""
_BATCH_SIZE, _ROUNDS = 256, 3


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


def measure(folder: Path, batches: int) -> Iterator[Figure]:
    """The contenders take turns, and each one's best round counts."""
    cores = sorted(os.sched_getaffinity(0))
    contenders: dict[str, tuple[Any, ...]] = {
        "plain DataLoader with a worker, 1 core": (_plain, 1, cores[:1]),
        "plain DataLoader without workers, 1 core": (_plain, 0, cores[:1]),
        "imagenet_resnet, 1 core": (_ours, "imagenet_resnet", cores[:1]),
        "imagenet_vit, 1 core": (_ours, "imagenet_vit", cores[:1]),
        f"imagenet_resnet, all {len(cores)} cores": (_ours, "imagenet_resnet", cores),
    }
    rounds = [
        [in_child(_rate, *c, folder, batches) for c in contenders.values()] for _ in range(_ROUNDS)
    ]
    rates = np.max(rounds, axis=0).tolist()
    for name, rate in zip(contenders, rates, strict=True):
        yield Figure(f"{name}, images/s", rate)
    yield Figure("imagenet_resnet over the better plain one", rates[2] / max(rates[:2]), 1.5)
    for name, rate in zip(("imagenet_resnet", "imagenet_vit"), rates[2:], strict=False):
        rules = families.built_in()[name]
        needed = rules.batch_size * (rules.step_hint or 0) / rules.budget_sec
        yield Figure(
            f"cores for {name} at AlgoPerf's {needed:,.0f} images/s", math.ceil(needed / rate)
        )


def _rate(source: Any, setting: Any, cores: list[int], folder: Path, count: int) -> float:
    os.sched_setaffinity(0, cores)
    batches = source(setting, folder)
    next(batches)
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    return count * _BATCH_SIZE / (time.perf_counter() - start)


def _ours(name: str, folder: Path) -> Iterator[Any]:
    task = families.task_for(families.built_in()[name])
    batches = TrainBatches(task.open(task.locate(str(folder))).train, _BATCH_SIZE, seed=0)
    return map(batches.batch, itertools.count())


class _Plain:
    """As torchvision's ImageFolder with RandomResizedCrop, a flip, ToTensor and Normalize."""

    def __init__(self, folder: Path) -> None:
        self._paths = sources.class_folders(folder)[1]["train"].paths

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


def _plain(workers: int, folder: Path) -> Iterator[Any]:
    torch = require("torch", "pytorch")
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(_Plain(folder), _BATCH_SIZE, True, num_workers=workers)
    return iter(loader)


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("data_dir", None, "Has train/ and val/. Default: made-up files.", values)
    flags.DEFINE_integer("batches", 6, "Of 256, in each round.", 1, flag_values=values)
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
