"""What is read from a user's folders of images, what is named, and what is refused."""

import hashlib
import struct
import zlib

import family_samples as samples
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from timetrial.common.errors import UsageError
from timetrial.datasets import decoded

SIDE = 24
USUAL = "train/a train/b val/a val/b"


def noise(name, most=255, channels=(3,)):
    draws = np.random.RandomState(zlib.crc32(name.encode()))
    kind = np.uint16 if most > 255 or not channels else np.uint8
    return draws.randint(0, most + 1, (SIDE, SIDE, *channels)).astype(kind)


def save(folder, name, values=None, **options):
    values = noise(name) if values is None else values
    Image.fromarray(values).save(samples.write(folder / "own" / name, b""), **options)


def tree(folder, classes=USUAL, values=noise, ending="png", count=2):
    for name in (f"{each}/{n}" for each in classes.split() for n in range(count)):
        save(folder, f"{name}.{ending}", values(name))


def own(folder, classes=2):
    sizes = {"num_validation_examples": None, "num_eval_train_examples": None}
    model = {"classes": classes, "augment": False}
    return samples.opened(samples.workload(folder, "resnet", model, **sizes)).data


def pictures(split):
    return split.read_fixed(range(len(split)))["inputs"]


def stroke(colour):
    def values(name):
        alpha = noise(name)[..., :1] // 128 * 255
        return np.concatenate((np.full((SIDE, SIDE, 3), colour, np.uint8), alpha), axis=2)

    return values


@pytest.mark.parametrize(
    ("most", "expected"),
    [
        (65535, lambda x: x >> 8),
        (4095, lambda x: x >> 4),
        (255, lambda x: x),
        (1, lambda x: x * 255),
    ],
)
def test_16_bit_images_fill_the_range_whatever_bits_they_use(tmp_path, most, expected):
    tree(tmp_path, values=lambda name: noise(name, most, ()) // (1 + (name == "train/a/1")))
    data, first = own(tmp_path), noise("train/a/0", most, ())
    np.testing.assert_equal(pictures(data.train)[0, ..., 1], expected(first))
    assert pictures(data.train)[1].max() < 128  # A darker image stays darker.
    assert data.scores_as_before == (most == 65535)


@pytest.mark.parametrize("colour", [0, 255])
def test_a_drawing_in_the_alpha_channel_is_seen(tmp_path, colour):
    tree(tmp_path, values=stroke(colour))
    data, alpha = own(tmp_path), stroke(colour)("train/a/0")[..., 3]
    np.testing.assert_equal(pictures(data.train)[0, ..., 0], np.where(alpha, colour, 128))
    assert not data.scores_as_before


def deep_colour(path, values):
    """Pillow writes no PNG with 16 bits of each colour."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    header = b"IHDR" + struct.pack(">IIBBBBB", SIDE, SIDE, 16, 2, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + rows, b"IEND"))))


def test_an_image_that_would_be_blank_is_refused(tmp_path):
    tree(tmp_path, values=lambda name: noise(name, 4095, ()))
    for name, values, message in (
        ("hot.png", noise("", 65535, ()), "a/0.png would be blank: .* up to the 6.* of .*hot.png"),
        ("mask.png", noise("", 1, ()), "mask.png would be blank: its values go from 0 to 1"),
        ("grey.png", stroke(128)(""), "grey.png is blank on a grey ground"),
        ("float.tif", np.float32(noise("", 1, ())), "float.tif: .*no known range"),
    ):
        save(tmp_path, f"val/b/{name}", values)
        with pytest.raises(UsageError, match=message):
            own(tmp_path)
        (tmp_path / "own/val/b" / name).unlink()
    deep_colour(tmp_path / "own/train/a/0.png", noise("", 65535))
    np.testing.assert_equal(pictures(own(tmp_path).train)[0], noise("", 65535) >> 8)
    deep_colour(tmp_path / "own/train/a/0.png", noise("", 4095))
    with pytest.raises(UsageError, match=r"0\.png would be black"):
        own(tmp_path)


def test_a_tag_of_the_wrong_type_is_no_obstacle(tmp_path):
    tree(tmp_path)
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[282] = 2  # The resolution as text.
    tags[274], tags[282] = 3, "72"
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags.tobytes(8)
    dark_top = np.repeat(np.arange(SIDE, dtype=np.uint8) * 10, SIDE).reshape(SIDE, SIDE)
    save(tmp_path, "train/b/turned.jpg", dark_top, exif=exif)
    save(tmp_path, "train/b/unturned.jpg", dark_top, exif=b"Exif\0\0damaged tags")
    assert pictures(own(tmp_path).train)[-2:, 0, 0, 0].tolist() == pytest.approx([230, 0], abs=5)


@pytest.mark.parametrize(
    ("classes", "count", "message"),
    [
        ("seg_train/a seg_train/b seg_test/a seg_test/b", 2, "seg_test/, seg_train/, named like"),
        ("fit/a fit/b check/a check/b", 2, "check/, fit/ all hold a/, b/"),
        ("train/x/a train/x/b train/y/a train/y/b val/x/a", 3, "x/, y/ all hold a/, b/"),
        ("a b b/val", 2, "b/val is named like a split"),
        (f"{USUAL} val", 2, "in no class's folder: 0.png, 1.png"),
        (f"{USUAL} val/A", 2, "val/A is a class that the training split doesn't have"),
        (f"{USUAL} train/c", 2, "3 classes: a/, b/, c/. Set `classes = 3`"),
        ("photos/a photos/b", 2, "two or more classes. It has photos/"),
    ],
)
def test_folders_that_leave_a_doubt_are_refused(tmp_path, classes, count, message):
    tree(tmp_path, classes)
    with pytest.raises(UsageError, match=message):
        own(tmp_path, count)


def test_a_class_that_is_only_in_validation_is_refused(tmp_path):
    tree(tmp_path, f"{USUAL} val/c")
    samples.write(tmp_path / "own/train/c/notes.txt", "")
    with pytest.raises(UsageError, match="train/c has no images, and the split 'validation' has"):
        own(tmp_path, 3)


@pytest.mark.parametrize(
    ("target", "message"),
    [("..", "one folder"), ("../b", "one folder"), ("gone", "leads nowhere"), ("more", "link")],
)
def test_a_link_that_loops_doubles_or_dangles_is_refused(tmp_path, target, message):
    tree(tmp_path)
    (tmp_path / "own/train/a/more").symlink_to(target)
    with pytest.raises(UsageError, match=message):
        own(tmp_path)


def test_every_file_is_used_or_named(tmp_path):
    tree(tmp_path, "train/a train/a/deeper train/b train/c val/c extra test")
    tree(tmp_path / "elsewhere", "more")
    (tmp_path / "own/train/b/more").symlink_to(tmp_path / "elsewhere/own/more")
    frames = {"save_all": True, "append_images": [Image.fromarray(noise(""))]}
    save(tmp_path, "val/c/stack.tif", **frames)
    for name in ("train/a/notes.txt", "train/.DS_Store"):
        samples.write(tmp_path / "own" / name, "")
    data = own(tmp_path, 4)
    assert data.contents == {
        "train": "train/, 3 of the model's 4 classes: a 4, b 4, c 2",
        "validation": "val/, 1 of the model's 4 classes: a 0, b 0, c 3",
    }
    assert data.validation.read_fixed(range(3))["targets"].tolist() == [2, 2, 2]
    assert data.left_out == (
        "3 files or folders that are no image of a split's class: extra/, test/, "
        "train/a/notes.txt.",
        "1 file or folder that is hidden: train/.DS_Store.",
        "The frames after the first, in 1 of the images: val/c/stack.tif.",
    )


def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path):
    tree(tmp_path, "a b", lambda name: noise(f"{name[0]}{int(name[2:]) // 2}"), count=20)
    data = own(tmp_path)
    train, validation = ({x.tobytes() for x in pictures(s)} for s in (data.train, data.validation))
    assert (
        len(data.train) + len(data.validation) == 39
        and not train & validation
        and len(train | validation) == 20
    )
    assert data.left_out[0].endswith("the same picture as a held-out image: a/10.png.")
    assert not data.departures and not data.scores_as_before


def test_a_copy_in_a_given_split_is_found_in_any_format(tmp_path):
    tree(tmp_path)
    save(tmp_path, "val/b/copy.bmp", noise("train/b/1"))
    data = own(tmp_path)
    assert data.departures == ("1 of 5 validation examples are also in training",)
    assert "val/b/copy.bmp" in data.remarks[0] and "train/b/1.png" in data.remarks[0]


@pytest.mark.slow
def test_the_fingerprint_is_of_every_pixel_and_label_and_not_of_the_format(tmp_path, capsys):
    def opaque(name):
        return np.pad(noise(name), ((0, 0), (0, 0), (0, 1)), constant_values=255)

    tree(tmp_path / "other", values=opaque, ending="tif", count=50)
    tree(tmp_path, count=50)
    found = [own(tmp_path).fingerprint]
    assert own(tmp_path / "other").fingerprint == found[0] and capsys.readouterr().err
    assert own(tmp_path).fingerprint == found[0] and not capsys.readouterr().err
    edited = noise("train/a/10")
    edited[5, 5, 0] ^= 1
    save(tmp_path, "train/a/10.png", edited)
    found.append(own(tmp_path).fingerprint)
    (tmp_path / "own/train/a/9.png").rename(tmp_path / "own/train/b/-.png")  # The order stays.
    assert len({*found, own(tmp_path).fingerprint}) == 3


def test_labels_in_the_cache_follow_a_class_that_is_added_to_training(tmp_path):
    tree(tmp_path / "a")
    own(tmp_path / "a", 3)
    tree(tmp_path / "a", "train/0")
    tree(tmp_path / "b", f"{USUAL} train/0")
    assert own(tmp_path / "a", 3).fingerprint == own(tmp_path / "b", 3).fingerprint


@pytest.mark.slow
def test_workers_find_what_threads_do(tmp_path, monkeypatch):
    for name in "ab":
        tree(tmp_path / name, values=lambda name: noise(name, 4095, ()))
    on_threads = own(tmp_path / "a")
    monkeypatch.setattr(decoded, "FEWEST_FOR_WORKERS", 1)
    monkeypatch.setattr(decoded, "_SCANNED_AT_ONCE", 3)
    monkeypatch.setattr(decoded.Decoded, "_decode_here", None)
    assert own(tmp_path / "b").fingerprint == on_threads.fingerprint


def with_link(folder):
    tree(folder, ending="bmp")
    tree(folder / "elsewhere", "more", ending="bmp")
    (folder / "own/train/a/more").symlink_to(folder / "elsewhere/own/more")


#: In formats whose bytes depend on no compressor. The hashes are those of release 0.2.0.
RELEASED = {
    "plain": (
        lambda f: tree(f, f"{USUAL} train/a/deeper test/b", ending="bmp", count=30),
        "376eb158e079 7c1575063e27",
    ),
    "12 bits": (
        lambda f: tree(f, values=lambda n: noise(n, 4095, ()), ending="tif"),
        "ba10c63c5bac c4bdde14de89",
    ),
    "alpha": (lambda f: tree(f, values=stroke(7), ending="tga"), "8ddae3a864c9 bc86a3f5c245"),
    "copies": (
        lambda f: tree(f, "a b", lambda n: noise(n[:3]), "bmp", 20),
        "487a4c00e680 edf943fb936c",
    ),
    "link": (with_link, "b8e5c1e76469 992615fe366b"),
}


def as_stored(data):
    read = [split.read_fixed(range(len(split))) for split in (data.train, data.validation)]
    content = b"".join(batch[key].tobytes() for batch in read for key in ("inputs", "targets"))
    return f"{data.fingerprint[:12]} {hashlib.sha256(content).hexdigest()[:12]}"


@pytest.mark.parametrize("kind", RELEASED)
def test_an_earlier_trial_keeps_its_fingerprint_and_its_images(tmp_path, kind):
    write, expected = RELEASED[kind]
    write(tmp_path)
    data = own(tmp_path)
    assert as_stored(data.of_revision(2)) == expected
    assert data.scores_as_before == (kind == "plain")
