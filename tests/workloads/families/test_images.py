"""ImageNet's layouts and recipe, and a user's folders."""

import collections
import io
import os
import random
import subprocess
import sys
import types

import built_ins
import family_samples as samples
import numpy as np
import psutil
import pytest
import trials
from family_samples import picture, write
from models import KEY, as_numpy
from PIL import Image
from trials import FRAMEWORKS

from timetrial.common.errors import UsageError
from timetrial.datasets import tfrecords
from timetrial.datasets.images import pixels, randaugment
from timetrial.datasets.images.recipe import Recipe
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads.families.vision.data import MEAN, STD

ALL = {"num_validation_examples": None, "num_eval_train_examples": None}
AT_224 = Recipe(224, 1000, None)


def records(path, numbers):
    rows = ({"image": [picture(n)], "label": [n % 3], "file_name": [b"x"]} for n in numbers)
    return samples.write_records(path, rows)


def as_tfds(folder):
    home, by_class = folder / "imagenet2012/5.1.0", sorted(range(30), key=lambda n: n % 3)
    records(home / "imagenet2012-train.tfrecord-00000-of-00002", by_class[:11])
    records(home / "imagenet2012-train.tfrecord-00001-of-00002", by_class[11:])
    records(home / "imagenet2012-validation.tfrecord-00000-of-00001", range(30, 45))
    return home


def official(folder, data_dir, family="resnet", **paths):
    return samples.opened(
        samples.workload(folder, family, data=None, **ALL), data_dir, **paths
    ).data


def own(folder, **model):
    return samples.opened(samples.workload(folder, "resnet", model, **ALL)).data


def test_folders_and_records_give_the_same_batches(tmp_path):
    samples.images(tmp_path / "a/imagenet/pytorch")
    write(tmp_path / "a/imagenet/pytorch/train/n00.tar", "a stray archive")
    as_tfds(tmp_path / "b")
    folders, tfds = (official(tmp_path, tmp_path / name) for name in "ab")
    np.testing.assert_equal(*(TrainBatches(d.train, 8, seed=1).batch(5) for d in (folders, tfds)))
    for data in (folders, tfds):
        batch = data.validation.read_fixed(range(15))
        assert batch["inputs"].mean((1, 2)).argmax(1).tolist() == batch["targets"].tolist()
        assert data.departures == ("not the full data that tiny is defined on",)


def test_the_test_split_comes_from_its_flag(lab):
    samples.images(lab.path / "imagenet")
    v2 = "v2/imagenet_v2/matched-frequency/3.0.0/imagenet_v2-test.tfrecord-00000-of-00001"
    records(lab.path / v2, range(50, 57))
    flags = {"workload": samples.workload(lab.path, "resnet", data=None), "data_dir": lab.path}
    assert (
        lab.run("pytorch", imagenet_v2_data_dir=lab.path / "v2", max_global_steps=1, **flags) == 0
    )
    (row,) = trials.rows(lab.trial("pytorch"))
    assert (row["validation/num_examples"], row["test/num_examples"]) == ("13", "7")
    assert float(row["test/loss"]) > 0 and 0 <= float(row["test/accuracy"]) <= 1
    with pytest.raises(UsageError, match="--imagenet_v2_data_dir has no"):
        official(lab.path, lab.path, imagenet_v2_data_dir=str(lab.path / "elsewhere"))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.unlink(), "lacks imagenet2012-train.tfrecord-00001-of-00002"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "00001-of-00002: .*truncated"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"JFIF", b"JFIX")), "altered"),
        (lambda file: samples.write_records(file, [{"pixels": [b"x"]}]), "pixels, and no image"),
    ],
)
def test_a_bad_record_file_is_named(tmp_path, harm, message):
    harm(as_tfds(tmp_path / "data") / "imagenet2012-train.tfrecord-00001-of-00002")
    with pytest.raises(UsageError, match=message):
        official(tmp_path, tmp_path / "data")


def test_a_cold_record_reads_little_more_than_itself_from_the_disk(tmp_path):
    path = samples.write_records(tmp_path / "records", [{"image": [b"x" * 110_000]}] * 40)
    offsets, process = tfrecords.offsets(path)[3::10], psutil.Process()
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = process.io_counters().read_bytes
    size = sum(len(tfrecords.read_at(path, offset)) for offset in offsets)
    if not (read := process.io_counters().read_bytes - before):
        pytest.skip("needs a temporary folder on a disk")
    assert read < 1.2 * size


def test_odd_images_are_read_properly(tmp_path):
    colour, deep, turned = (200, 120, 40), io.BytesIO(), io.BytesIO()
    plain = Image.new("RGB", (30, 30), colour)
    for name, kind, mode in (
        ("0.JPEG", "JPEG", "CMYK"),
        ("1.JPEG", "PNG", "RGBA"),
        ("2", "JPEG", "L"),
    ):
        plain.convert(mode).save(write(tmp_path / "own/train/a" / name, b""), kind)
    Image.fromarray(np.full((30, 30), 100 * 257, np.uint16)).save(deep, "PNG")
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.linear_gradient("L").save(turned, "JPEG", exif=exif)
    files = {"train/a/3.png": deep.getvalue(), "train/b/4.jpg": turned.getvalue()}
    junk = dict.fromkeys(("train/a/.DS_Store", "train/a/Thumbs.db", "train/b/NOTES.TXT"), b"junk")
    for name, content in (files | junk | {"Val/a/5.jpg": picture(0)}).items():
        write(tmp_path / "own" / name, content)
    train = own(tmp_path, augment=False).train
    images = train.read_fixed(range(len(train)))["inputs"]
    expected = [colour, colour, (135,) * 3, (100,) * 3, (128,) * 3]
    assert images.mean((1, 2)) == pytest.approx(np.array(expected), abs=2)
    assert images[4, 0].mean() > 240


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/n00/cut.jpg", picture(0, (200, 200))[:-900], "decode .*cut.jpg: .*truncated"),
        ("val/n01/page.jpg", b"<html>", "page.jpg is not an image"),
        ("val/other/0.jpg", picture(0), "other is a class that the training split doesn't have"),
        ("train/fourth/0.jpg", picture(0), "Set `classes = 4`"),
    ],
    ids=["truncated", "no image", "unknown class", "too many classes"],
)
def test_a_mistake_is_named_before_training(tmp_path, name, content, message):
    own(tmp_path)
    write(tmp_path / "own" / name, content)
    with pytest.raises(UsageError, match=message):
        own(tmp_path)


def test_classes_without_splits_keep_theirs_as_images_are_added(tmp_path):
    def held_out(count):
        for n in range(count):
            write(tmp_path / "own" / str(n % 3) / f"{n}.png", picture(n, kind="PNG"))
        data = own(tmp_path)
        assert len(data.train) + len(data.validation) == count
        return {
            x.tobytes() for x in data.validation.read_fixed(range(len(data.validation)))["inputs"]
        }

    assert set() < held_out(40) < held_out(90)


def test_an_eval_scales_the_short_side_and_takes_the_centre():
    content = picture(1, (500, 375), "PNG")
    scaled = Image.open(io.BytesIO(content)).resize((341, 256), Image.Resampling.BILINEAR)
    found = pixels.square(
        content, AT_224, lambda *size: pixels.central_box(224, 0.875, *size), False
    )
    assert abs(np.int16(found) - np.asarray(scaled.crop((58, 16, 282, 240)))).max() <= 1


def test_random_crops_follow_the_recipe():
    boxes = np.array([pixels.random_box(random.Random(n), 400, 400) for n in range(2000)])
    across, down = (boxes[:, 2:] - boxes[:, :2]).T
    shares, aspects = across * down / 400**2, across / down
    assert boxes.min() == 0 and boxes.max() == 400
    assert 0.079 < shares.min() < 0.085 and 0.95 < shares.max() <= 1
    assert 0.74 < aspects.min() < 0.76 and 1.32 < aspects.max() < 1.35
    assert abs(np.log(aspects).mean()) < 0.01
    assert pixels.random_box(random.Random(0), 3000, 30) == (1480, 0, 1520, 30)


@pytest.mark.parametrize("size", [(500, 375), (2001, 1503)])
def test_the_fast_decoder_sees_what_pillow_does(size):
    content = picture(2, size)
    for seed in range(4):
        box = pixels.random_box(random.Random(seed), *size)
        plain = (
            Image.open(io.BytesIO(content)).crop(box).resize((224, 224), Image.Resampling.BILINEAR)
        )
        found = pixels.square(content, AT_224, lambda *_, box=box: box, True)
        assert abs(np.int16(found) - np.asarray(plain)).mean() < 1


def test_randaugment_has_sixteen_operations_at_their_strength():
    def after(name, seed=1):
        image = Image.linear_gradient("L").resize((224, 224)).convert("RGB")
        return np.int16(randaugment.OPERATIONS[name](image, random.Random(seed)))[..., 0]

    before = after("solarize")
    assert len(randaugment.OPERATIONS) == 16 and before[0, 0] < 2 < 253 < before[-1, 0]
    np.testing.assert_equal(after("solarize_add"), before + 110 * (before < 128))
    np.testing.assert_equal(after("posterize"), before & 0xF0)
    assert (after("translate_x")[0] == 128).sum() == 100
    assert max((after("cutout", seed) == 128).sum(1)[:100].max() for seed in range(9)) == 80
    assert len({after("rotate", seed).tobytes() for seed in range(9)}) == 2


@pytest.mark.parametrize(
    ("revision", "centre", "side"), [(2, 0.0, 80), (2, 0.5, 80), (2, 0.999, 41), (1, 0.0, 40)]
)
def test_cutout_stays_whole_at_the_top_and_left_except_in_revision_1(revision, centre, side):
    twice = iter(2 * [list(randaugment.OPERATIONS).index("cutout") / 16, centre, centre])
    draws = types.SimpleNamespace(random=lambda: next(twice))
    image = randaugment.apply(Image.new("RGB", (224, 224)), draws, revision)
    assert np.count_nonzero(np.asarray(image)[..., 0]) == side**2


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_mixup_takes_the_example_before_on_any_rank(tmp_path, framework):
    train = samples.opened(samples.workload(tmp_path, "vit")).data.train
    batches, workload = TrainBatches(train, 8, seed=3), built_ins.build("imagenet_vit", framework)
    number = next(n for n in range(40) if 0.2 < batches.batch(n)["share"][0] < 0.8)
    whole, second_half = batches.batch(number), batches.batch(number, np.arange(4, 8), 2)
    (images, _), (labels, _), share = whole["inputs"], whole["targets"], whole["share"][0]
    mixed = (share * images + (1 - share) * np.roll(images, 1, 0) - MEAN) / STD
    targets = share * np.eye(1000)[labels] + (1 - share) * np.eye(1000)[np.roll(labels, 1)]
    batch = workload.to_device(second_half)
    expected = mixed[4:] if framework == "jax" else mixed[4:].transpose(0, 3, 1, 2)
    np.testing.assert_allclose(as_numpy(batch["inputs"]), expected, atol=1e-5)
    np.testing.assert_allclose(as_numpy(batch["targets"]), targets[4:], atol=1e-6)


@pytest.mark.slow
def test_mixup_on_four_devices_is_that_on_one_and_moves_no_image_between_them():
    program = """
import jax, numpy as np
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads import families, registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.jax.adapter import narrowed

workload = registry.build(families.built_in()["imagenet_vit"], "jax", Execution("fp32", "fp32"))
batches = TrainBatches(workload.task.family.synthetic(workload.task.config, 8).train, 8, seed=3)
four, one = (batches.batch(0, devices=n) | {"share": np.full(8, 0.25)} for n in (4, 1))
finish = jax.jit(workload.model.preprocess, static_argnums=1)
for key in ("inputs", "targets"):
    np.testing.assert_array_equal(workload.to_device(four)[key], finish(narrowed(one), 1)[key])
text = finish.lower(jax.device_put(narrowed(four), workload.batch_sharding), 4).compile().as_text()
assert not any(name in text for name in ("collective-permute", "all-gather", "all-to-all"))
print(workload.device_count)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"4\n"


def test_each_visit_is_augmented_anew_and_half_are_flipped(tmp_path):
    for name in ("train/a/0.png", "train/b/0.png", "val/a/0.png"):
        Image.linear_gradient("L").rotate(90).save(write(tmp_path / "own" / name, b""), "PNG")
    batches = TrainBatches(own(tmp_path).train, 200, seed=0)
    images = batches.batch(0)["inputs"]
    np.testing.assert_equal(images, batches.batch(0)["inputs"])
    assert len({image.tobytes() for image in images}) > 180
    assert min(collections.Counter(images[:, 0, 0, 0] < images[:, 0, -1, 0]).values()) in range(
        80, 101
    )


@pytest.mark.slow
def test_jax_picks_the_statistics_as_algoperf_does():
    workload = built_ins.build("mnist_resnet", "jax")
    (params, state), batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(4))

    def call(mode, *arguments):
        outputs, new = workload.model_fn(params, batch, state, mode, KEY, *arguments)
        return outputs.tobytes(), new is not state

    (by_batch, moved), (running, _) = call(built_ins.TRAIN, True), call(built_ins.EVAL, False)
    assert moved and by_batch != running
    assert call(built_ins.TRAIN, False) == (running, False)
    assert call(built_ins.EVAL, True) == (by_batch, True)
    assert call(built_ins.TRAIN, False, False, 0.1) == (by_batch, False)
