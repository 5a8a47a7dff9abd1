"""fastMRI's volumes and masks, and a user's."""

import family_samples as samples
import h5py
import laid_out
import numpy as np
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets import mri
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads.unet import task


def test_the_published_mask_keeps_its_columns():
    for width, count in laid_out.values("fastmri")["columns_kept_by_width"].items():
        assert mri.kept_columns(task.published_draws()[: int(width)]).sum() == count
    assert np.flatnonzero(mri.kept_columns(np.ones(368))).tolist() == list(range(170, 199))


def test_an_official_slice_follows_the_recipe(tmp_path):
    home = tmp_path / "fastmri"
    samples.write_volume(home / "knee_singlecoil_train/file0.h5", 0)
    for n in range(102):
        samples.write_volume(home / f"knee_singlecoil_val/file{n:03}.h5", n, 1, (40, 368))
    data = samples.opened(
        samples.workload(tmp_path, "unet", {"image_size": 18}, data=None), tmp_path
    ).data
    assert [len(each) for each in (data.train, data.validation, data.test)] == [7, 100, 2]

    with h5py.File(home / "knee_singlecoil_val/file101.h5") as file:
        kspace, target, most = file["kspace"][0], file["reconstruction_esc"][0], file.attrs["max"]
    kspace = kspace * mri.kept_columns(task.published_draws()[:368])
    image = abs(np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace), norm="ortho")))[
        11:29, 175:193
    ]
    found = data.test.read_fixed([1])
    for key, values in (("inputs", image), ("targets", target)):
        expected = ((values - image.mean()) / image.std()).clip(-6, 6)
        np.testing.assert_allclose(found[key][0], expected, atol=1e-4)
    statistics = [found[key][0] for key in ("mean", "std", "volume_max")]
    assert statistics == pytest.approx([image.mean(), image.std(), most], rel=1e-4)


def test_a_slice_keeps_its_mask_in_every_epoch_of_a_seed(tmp_path):
    train = samples.opened(samples.workload(tmp_path, "unet")).data.train

    def epoch(seed, number):
        return {x.tobytes() for x in TrainBatches(train, len(train), seed).batch(number)["inputs"]}

    assert epoch(1, 0) == epoch(1, 1) != epoch(2, 0)


def test_a_plain_folder_holds_out_whole_volumes(tmp_path):
    for n in range(12):
        samples.write_volume(tmp_path / "own" / f"{n}.H5", n)
    data = samples.opened(samples.workload(tmp_path, "unet")).data
    assert (len(data.train), len(data.validation)) == (70, 14)


def test_a_blank_slice_is_finite():
    assert np.isfinite(mri.Simulated(np.zeros((1, 16, 16))).read_fixed([0])["inputs"]).all()


def without_kspace(path):
    with h5py.File(path, "a") as file:
        del file["kspace"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "1.h5 is not a whole HDF5 file"),
        (without_kspace, "1.h5 needs a complex `kspace`"),
        (lambda path: samples.write_volume(path, 0, size=12), "1.h5 has a side of 12"),
    ],
)
def test_a_bad_volume_is_named(tmp_path, harm, message):
    file = samples.workload(tmp_path, "unet")
    harm(tmp_path / "own/train/1.h5")
    with pytest.raises(UsageError, match=message):
        samples.opened(file)
