"""Repairing undersampled MRI slices: fastMRI's knees, a brain template, or a user's volumes."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.common.metrics import Metric
from timetrial.datasets import conversions, mri, split_files
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.examples import Data, Reordered
from timetrial.workloads import data_sources
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.unet import metrics
from timetrial.workloads.families.unet.config import UNetConfig
from timetrial.workloads.family import DataFlags, Family, SmallCase
from timetrial.workloads.task import DataChoice, Task

_TRAIN, _HELD_OUT = "knee_singlecoil_train", "knee_singlecoil_val"
_VALIDATION_FILES = 100
_MOST_COLUMNS = 1024
# Neighbouring slices are alike, so the twin holds out a slab, with a gap on each side.
_SLAB, _GAP = range(70, 86), 5


def _has_official(folder: Path) -> bool:
    return (folder / _TRAIN).is_dir() and (folder / _HELD_OUT).is_dir()


def _read_official(task: Task[UNetConfig], folder: Path, flags: DataFlags) -> Data:
    (train, others), (held_out, more) = (_volumes(folder / n) for n in (_TRAIN, _HELD_OUT))
    validation, test = held_out[:_VALIDATION_FILES], held_out[_VALIDATION_FILES:]
    files = {"train": train, "validation": validation} | ({"test": test} if test else {})
    return _splits(task, folder, files, others + more)


def _read_own(task: Task[UNetConfig], folder: Path) -> Data:
    found = split_files.find(folder, None)
    if found.splits:
        files, others = {}, list(found.others)
        for split, (home,) in found.splits.items():
            files[split], more = _volumes(home)
            others += more
        return _splits(task, folder, files, others)
    paths, others = _volumes(folder)
    if len(paths) < 2 or len({s for p in paths for s in split_files.splits_in(p.name)}) > 1:
        raise UsageError(
            f"{folder} has {split_files.named(paths, folder)}. Put the volumes for training in "
            "a folder train/, and those for validation in val/."
        )
    # Whole volumes are held out, since the slices of one are alike.
    files = {"train": [p for n, p in enumerate(paths) if n % 10], "validation": paths[::10]}
    return _splits(task, folder, files, others, {"validation": "every tenth volume is held out: "})


def _read_twin(task: Task[UNetConfig], file: Path) -> Data:
    size = task.config.image_size
    tiles = conversions.arrays("mni152", [file], lambda: _tiles(file, size), size)
    validation = Reordered(mri.Simulated(tiles["validation"]))
    return Data(mri.Simulated(tiles["train"]), validation)


def _synthetic(config: UNetConfig, count: int) -> Data:
    size = config.image_size
    slices = mri.Simulated(np.random.RandomState(0).random_sample((4, size, size)))
    ready = Arrays(**slices.read_fixed(range(len(slices))))
    return Data(ready, ready)


def _properties(config: UNetConfig) -> dict[str, object]:
    return {
        "num_channels": config.channels,
        "num_pool_layers": config.levels,
        "use_tanh": False,
        "use_layer_norm": False,
        "center_fractions": (mri.CENTRE_SHARE,),
        "accelerations": (mri.ACCELERATION,),
    }


def _splits(
    task: Task[UNetConfig],
    root: Path,
    files: dict[str, list[Path]],
    others: list[Path],
    remarks: Mapping[str, str] = {},
) -> Data:
    splits: dict[str, Any] = {}
    contents = {}
    for name, paths in files.items():
        draws = published_draws() if task.data.source and name != "train" else None
        splits[name] = mri.Volumes(paths, task.config.image_size, draws)
        contents[name] = remarks.get(name, "") + split_files.named(paths, root)
        if measured := splits[name].measured:
            contents[name] += (
                f"; SSIM's range is that of the values in {split_files.named(measured, root)}, "
                "for want of a fitting attribute `max`"
            )
    return Data(
        **splits,
        scores_as_before=all(each.scores_as_before for each in splits.values()),
        contents=contents,
        left_out=split_files.passed_over(others, root, "no .h5 file of a split"),
    )


def published_draws() -> np.ndarray:
    """The one mask of all of fastMRI's evals, on which AlgoPerf's target rests.

    The file has the draws of TensorFlow's `stateless_uniform` with the seed (0, 0) that are below
    0.2, by column. No other can keep its column.
    """
    stored = json.loads(Path(__file__).with_name("eval_draws.json").read_bytes())
    draws = np.ones(_MOST_COLUMNS)
    for column, draw in stored.items():
        draws[int(column)] = draw
    return draws


def _volumes(folder: Path) -> tuple[list[Path], list[Path]]:
    """The volumes, and all else in the folder."""
    entries = split_files.listed(folder, hidden_too=True)
    found = [
        path
        for path in entries
        if path.suffix.lower() in (".h5", ".hdf5") and not split_files.is_hidden(path.name)
    ]
    if not found:
        names = split_files.named(entries, folder)
        raise UsageError(f"{folder} has no .h5 files. It has {names or 'nothing'}.")
    return found, sorted({*entries} - {*found})


def _tiles(file: Path, size: int) -> dict[str, np.ndarray]:
    """Squares from the axial slices, half a side apart, that are mostly brain."""
    volume = np.asarray(require("nibabel", "laptop").load(file).dataobj.get_unscaled())
    windows = np.lib.stride_tricks.sliding_window_view(volume.T, (size, size), (1, 2))
    tiles = windows[:, :: size // 2, :: size // 2].reshape(len(windows), -1, size, size)
    numbers = np.arange(len(tiles))
    is_apart = (numbers < _SLAB.start - _GAP) | (numbers >= _SLAB.stop + _GAP)
    splits = {"train": tiles[is_apart], "validation": tiles[_SLAB][::2]}
    return {name: each[(each > 0).mean((2, 3)) > 0.5] for name, each in splits.items()}


FAMILY = Family(
    package=__package__,
    config=UNetConfig,
    data={
        "fastmri": data_sources.algoperf(
            _read_official,
            is_in=_has_official,
            folders=("fastmri",),
            expected=f"{_TRAIN}/ and {_HELD_OUT}/. fastmri.med.nyu.edu gives access to them.",
            test_target=0.740633,
            test_examples=3_581,
        ),
        # The proxy's tiles are smaller.
        **dict.fromkeys(
            ("mni152", "mni152_small"),
            data_sources.packaged(
                _read_twin,
                "nilearn",
                "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz",
                fixes=("image_size",),
            ),
        ),
        None: data_sources.own_folder(_read_own),
    },
    synthetic=_synthetic,
    compute_metrics=metrics.compute_metrics,
    metric_names=("loss", "ssim"),
    libraries=("h5py",),
    extra="mri",
    max_eval_rows=lambda config: 64,
    properties=_properties,
    supports_remat=True,
    small_case=SmallCase(
        config={"channels": 16, "levels": 1, "image_size": 32}, random_settings=("dropout_rate",)
    ),
)
OFFICIAL = algoperf_task(
    name="fastmri",
    family=FAMILY,
    config=UNetConfig(channels=32, levels=4, image_size=320, dropout_rate=0.0),
    data=DataChoice("fastmri"),
    metric=Metric("ssim", higher_is_better=True),
    target=0.723653,
    budget_sec=2_745,
    eval_period_sec=110,
    step_hint=18_094,
    batch_size=32,
    eval_batch_size=256,
    num_train_examples=34_742,
    num_validation_examples=3_554,
    num_eval_train_examples=3_584,
)
TWIN = Task(
    name="mni_unet",
    family=FAMILY,
    metric=OFFICIAL.metric,
    config=UNetConfig(channels=8, levels=2, image_size=48, dropout_rate=0.0),
    data=DataChoice(
        "mni152", fingerprint="20265b02b538b829f50d9aafa78c90768764819f514573005e9698dca0dadd7b"
    ),
    target=0.652,
    budget_sec=210,
    eval_period_sec=1.8,
    step_hint=800,
    batch_size=8,
    eval_batch_size=16,
    num_validation_examples=96,
    num_eval_train_examples=16,
    group="laptop",
)
# Small batches of fresh examples: the gradients' noise sets the pace, and nothing overfits.
PROXY = proxy_task(
    TWIN,
    name="fastmri_proxy",
    config=dataclasses.replace(TWIN.config, image_size=16),
    data=DataChoice(
        "mni152_small",
        fingerprint="bbfc19f9636b0bbfb2d6d53cc6604487be493ef9118468a289365b8de42b3fd0",
    ),
    target=0.652,
    steps=3000,
    batch_size=4,
    eval_batch_size=64,
    num_validation_examples=512,
    num_eval_train_examples=64,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
