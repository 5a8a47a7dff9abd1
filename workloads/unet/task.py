"""Repairing undersampled MRI slices: fastMRI's knees, a brain template, or a user's volumes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.datasets import conversions, mri, split_files
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.examples import Reordered
from timetrial.workloads import twinned
from timetrial.workloads.unet.built_in import OFFICIAL, TWIN

_TRAIN, _HELD_OUT = "knee_singlecoil_train", "knee_singlecoil_val"
_VALIDATION_FILES = 100
_MOST_COLUMNS = 1024
# Neighbouring slices are alike, so the twin holds out a slab, with a gap on each side.
_SLAB, _GAP = range(70, 86), 5


class Task(twinned.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = twinned.Official(
        folders=("fastmri",),
        expected=f"{_TRAIN}/ and {_HELD_OUT}/. fastmri.med.nyu.edu gives access to them.",
        test_target=0.740633,
        test_examples=3_581,
    )
    twin_data = twinned.Twin(
        "nilearn",
        "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz",
        fixes=("image_size",),
    )
    libraries, extra = ("h5py",), "mri"
    figure_names = ("loss", "ssim")
    most_eval_rows = 64

    def holds_official(self, folder: Path) -> bool:
        return (folder / _TRAIN).is_dir() and (folder / _HELD_OUT).is_dir()

    def open_official(self, folder: Path) -> twinned.Splits:
        (train, others), (held_out, more) = (_volumes(folder / n) for n in (_TRAIN, _HELD_OUT))
        validation, test = held_out[:_VALIDATION_FILES], held_out[_VALIDATION_FILES:]
        files = {"train": train, "validation": validation} | ({"test": test} if test else {})
        return self._splits(folder, files, others + more)

    def open_own(self, folder: Path) -> twinned.Splits:
        found = split_files.find(folder, None)
        if found.splits:
            files, others = {}, list(found.others)
            for split, (home,) in found.splits.items():
                files[split], more = _volumes(home)
                others += more
            return self._splits(folder, files, others)
        paths, others = _volumes(folder)
        if len(paths) < 2 or len({s for p in paths for s in split_files.splits_in(p.name)}) > 1:
            raise UsageError(
                f"{folder} has {split_files.named(paths, folder)}. Put the volumes for training in "
                "a folder train/, and those for validation in val/."
            )
        # Whole volumes are held out, since the slices of one are alike.
        files = {"train": [p for n, p in enumerate(paths) if n % 10], "validation": paths[::10]}
        return self._splits(
            folder, files, others, {"validation": "every tenth volume is held out: "}
        )

    def open_twin(self, file: Path) -> twinned.Splits:
        size = self.shape.image_size
        tiles = conversions.arrays("mni152", [file], lambda: _tiles(file, size), size)
        validation = Reordered(mri.Simulated(tiles["validation"]))
        return twinned.Splits(mri.Simulated(tiles["train"]), validation)

    def made_up(self, examples: int) -> twinned.Splits:
        size = self.shape.image_size
        slices = mri.Simulated(np.random.RandomState(0).random_sample((4, size, size)))
        ready = Arrays(**slices.read_fixed(range(len(slices))))
        return twinned.Splits(ready, ready)

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        return {name: float(scores[name].mean(dtype=np.float64)) for name in self.figure_names}

    def properties(self) -> dict[str, Any]:
        return super().properties() | {
            "num_channels": self.shape.channels,
            "num_pool_layers": self.shape.levels,
            "use_tanh": False,
            "use_layer_norm": False,
            "center_fractions": (mri.CENTRE_SHARE,),
            "accelerations": (mri.ACCELERATION,),
        }

    def _splits(
        self,
        root: Path,
        files: dict[str, list[Path]],
        others: list[Path],
        remarks: Mapping[str, str] = {},
    ) -> twinned.Splits:
        splits: dict[str, Any] = {}
        contents = {}
        for name, paths in files.items():
            draws = published_draws() if self.is_official and name != "train" else None
            splits[name] = mri.Volumes(paths, self.shape.image_size, draws)
            contents[name] = remarks.get(name, "") + split_files.named(paths, root)
            if measured := splits[name].measured:
                contents[name] += (
                    f"; SSIM's range is that of the values in {split_files.named(measured, root)}, "
                    "for want of a fitting attribute `max`"
                )
        return twinned.Splits(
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
    draws = np.ones(_MOST_COLUMNS)
    for column, draw in json.loads(
        Path(__file__).with_name("eval_draws.json").read_bytes()
    ).items():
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
