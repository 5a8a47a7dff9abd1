"""fastMRI's volumes and masks, and a user's."""

import built_ins
import family_samples as samples
import h5py
import numpy as np
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets import mri
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads.families.unet import metrics, workload

TARGET = "reconstruction_esc"
ALL = {"num_validation_examples": None, "num_eval_train_examples": None}


def test_the_published_mask_keeps_its_columns():
    for width, count in built_ins.values("fastmri")["columns_kept_by_width"].items():
        assert mri.kept_columns(workload.published_draws()[: int(width)]).sum() == count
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
    kspace = kspace * mri.kept_columns(workload.published_draws()[:368])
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


def changed(name, change):
    def harm(path):
        with h5py.File(path, "a") as file:
            file[name] = change(file.pop(name)[()])

    return harm


def with_value(value):
    def change(values):
        values[5, 0, 0] = value
        return values

    return change


def without_kspace(path):
    with h5py.File(path, "a") as file:
        del file["kspace"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "1.h5 is not a whole HDF5 file"),
        (without_kspace, "1.h5 needs a complex `kspace`"),
        (lambda path: samples.write_volume(path, 0, size=12), "1.h5 has a side of 12"),
        (changed("kspace", lambda x: x * 30), "1.h5, the image of `kspace` is 30 times as bright"),
        (changed(TARGET, lambda x: x * 1j), "1.h5 has a complex `reconstruction_esc`"),
        (changed(TARGET, lambda x: x.astype("S8")), "1.h5 needs a complex `kspace` and a real"),
        (changed("kspace", with_value(np.nan)), "slice 5 of .*1.h5 has values in `kspace` that"),
        (changed(TARGET, with_value(np.inf)), "slice 5 of .*1.h5 has values in `reconstr.*finite"),
    ],
)
def test_a_bad_volume_is_named(tmp_path, harm, message):
    file = samples.workload(tmp_path, "unet")
    harm(tmp_path / "own/train/1.h5")
    with pytest.raises(UsageError, match=message):
        samples.opened(file)


def write_whole_numbers(folder, scale=1, offset=0, attribute="fits", first_slice=None):
    """Rounded, so that the files have the same values on every machine."""
    for seed, split in enumerate(("train", "val")):
        images = np.random.RandomState(seed).randint(0, 1024, (3, 20, 20)) + offset
        if first_slice is not None:
            images[0] = first_slice
        kspace = np.fft.fftshift(
            np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2)
        )
        with h5py.File(samples.write(folder / "own" / split / "a.h5", b""), "w") as file:
            file["kspace"] = ((np.round(kspace + 0.01 + 0.01j) + 0) * scale).astype("c8")
            file[TARGET] = np.float32(images * scale)
            if attribute is not None:
                file.attrs["max"] = images.max() * scale if attribute == "fits" else attribute


def own(folder, **how):
    if not (folder / "own").exists():
        write_whole_numbers(folder, **how)
    return samples.opened(samples.workload(folder, "unet", **ALL)).data


def similarity(data):
    """Of each slice to its undersampled image, a little brightened."""
    batch = data.validation.read_fixed(range(3))
    return metrics.ssim(batch["inputs"] + np.float32(0.02), batch)


@pytest.mark.parametrize(
    ("scale", "attribute", "first_slice"),
    [
        *((3e-7, attribute, None) for attribute in (None, "n/a", [1.0, 2.0], np.nan, 1.0)),
        (3e-7, "fits", 0),
        (3e-7, "fits", 500),
        (1e-28, "fits", None),
        (1e25, None, None),
    ],
)
def test_ssim_is_the_same_in_any_unit(tmp_path, scale, attribute, first_slice):
    plain = own(tmp_path / "a", first_slice=first_slice)
    scaled = own(tmp_path / "b", scale=scale, attribute=attribute, first_slice=first_slice)
    assert similarity(scaled) == pytest.approx(similarity(plain), abs=1e-4)
    assert 0.1 < similarity(plain)[1] < 0.7 and similarity(plain)[0] < 0.9999
    assert plain.scores_as_before == (first_slice is None) and not scaled.scores_as_before
    assert not plain.departures


def test_ssim_of_values_far_from_0_takes_their_span(tmp_path):
    plain, raised = own(tmp_path / "a"), own(tmp_path / "b", offset=50_000)
    assert similarity(raised) == pytest.approx(similarity(plain), abs=0.01)
    assert "SSIM's range is that of the values in val/a.h5" in raised.contents["validation"]


def test_an_earlier_trial_keeps_its_fingerprint_and_its_ssim(tmp_path):
    """The values are those of release 0.2.0."""
    data = own(tmp_path, scale=2.0**-12, attribute=None, first_slice=0)
    earlier = data.of_revision(2)
    assert earlier.fingerprint[:16] == "f6881000c8e81c32" != data.fingerprint[:16]
    assert similarity(earlier) == pytest.approx([0.2, 0.4246, 0.4849], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        (changed("kspace", lambda x: x.astype(">c16")), True),
        (changed(TARGET, lambda x: x.astype(np.float64)), True),
        (changed("kspace", with_value(0)), False),
        (changed(TARGET, with_value(0)), False),
    ],
)
def test_the_fingerprint_is_of_every_value_and_not_of_its_type(tmp_path, change, is_same):
    file = samples.workload(tmp_path, "unet")
    before = samples.opened(file).data.fingerprint
    change(tmp_path / "own/train/1.h5")
    assert (samples.opened(file).data.fingerprint == before) == is_same


def test_volumes_are_checked_once_and_other_files_are_named(tmp_path, capsys):
    for name in ("0.h5", "1.h5", "later/2.h5"):
        samples.write_volume(tmp_path / "own" / name, int(name[-4]))
    for checks in (2, 0):
        data = own(tmp_path)
        assert capsys.readouterr().err.count("Checking") == checks
    assert data.contents == {"train": "1.h5", "validation": "every tenth volume is held out: 0.h5"}
    assert data.left_out == ("1 file or folder that is no .h5 file of a split: later/.",)
    assert data.train.place(6) == f"slice 6 of {tmp_path}/own/1.h5"


@pytest.mark.parametrize("names", [["a.h5"], ["test.h5", "train.h5", "val.h5"]])
def test_no_volume_is_trained_on_by_a_guess(tmp_path, names):
    for name in names:
        samples.write_volume(tmp_path / "own" / name, 0)
    with pytest.raises(UsageError, match="Put the volumes for training in a folder train/"):
        own(tmp_path)
