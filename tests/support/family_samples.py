"""Small data sets in the layouts that users have, and a tiny workload of each family on them."""

import io
import types

import h5py
import numpy as np
import soundfile
import tomli_w
import trials
from PIL import Image

from timetrial.workloads import families, registry
from timetrial.workloads.family import named

WORDS = ("red", "green", "blue", "black", "white", "grey")


def picture(number, size=(40, 30), kind="JPEG", mode="RGB"):
    """Its class, `number % 3`, is its brightest channel."""
    pixels = np.random.RandomState(number).randint(0, 128, (6, 8, 3), np.uint8)
    pixels[..., number % 3] += 127
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size).convert(mode).save(file, kind)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_records(path, examples):
    """With TensorBoard's writer and TFDS's schema."""
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    with write(path, b"").open("wb") as file:
        for features in examples:
            example = tf_example_pb2.Example()
            for name, values in features.items():
                kind = {"S": "bytes_list", "f": "float_list", "i": "int64_list"}[
                    np.array(values).dtype.kind
                ]
                flat = values if kind == "bytes_list" else np.ravel(values).tolist()
                getattr(example.features.feature[name], kind).value.extend(flat)
            RecordWriter(file).write(example.SerializeToString())
    return path


def images(folder):
    for number in range(45):
        write(
            folder / ("train" if number < 30 else "val") / f"n0{number % 3}" / f"{number:02}.JPEG",
            picture(number),
        )


def write_volume(path, seed, slices=7, shape=(32, 28), size=18):
    draws = np.random.RandomState(seed)
    whole = 1e-5 * draws.random_sample((slices, *shape))
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(whole, (1, 2)), norm="ortho"), (1, 2))
    top, left = ((side - size) // 2 for side in shape)
    with h5py.File(write(path, b""), "w") as file:
        file["kspace"] = kspace.astype(np.complex64)
        file["reconstruction_esc"] = np.float32(whole[:, top : top + size, left : left + size])
        file.attrs["max"] = whole.max()


def volumes(folder):
    for number in range(5):
        write_volume(folder / ("train" if number < 3 else "validation") / f"{number}.h5", number)


def tables(folder, header, row, ending="csv"):
    for split, numbers in (("train", range(64)), ("validation", range(64, 80))):
        write(
            folder / f"{split}.{ending}",
            "".join(f"{line}\n" for line in (header, *map(row, numbers))),
        )


def clicks(folder):
    tables(
        folder,
        "clicked,age,price,colour,shop",
        lambda n: f"{int(n % 3 == 0)},{n % 3},{-n / 8},{WORDS[n % 6]},{n % 7}",
    )


def molecules(folder):
    def row(n):
        smiles = "C" * (1 + n % 5) + ("O", "N", "c1ccccc1")[n % 3]
        smiles = "F" * (n >= 64) + smiles  # So that the splits share no molecule.
        return f"{smiles},{int(n % 3 == 0)},{('0', '1', '')[n % 5 % 3]}"

    tables(folder, "smiles,alcohol,long", row)


def sentence(number):
    return " ".join(np.random.RandomState(number).choice(WORDS, 1 + number % 5))


def sentences(folder):
    def row(n):
        # So that the splits share no pair.
        return f"{sentence(n).upper()}{' RED' * (n >= 64)}\t{sentence(n)}"

    tables(folder, "source\ttarget", row, "tsv")


def tone(number, rate=16_000):
    times = np.arange(int(rate * (0.4 + 0.02 * (number % 5)))) / rate
    noise = np.random.RandomState(number).standard_normal(len(times))
    return 0.2 * np.sin(2000 * (1 + number % 6) * times) + 0.02 * noise


def recordings(folder):
    for number in range(80):
        soundfile.write(write(folder / "sound" / f"{number}.wav", b""), tone(number), 16_000)
    tables(folder, "path,text", lambda n: f"sound/{n}.wav,{WORDS[n % 6]}")


_SPEECH = {
    "vocab_size": 32,
    "width": 96,  # Or the front end, which is always fp32, would have most of the FLOPs.
    "samples": 8000,
    "label_width": 8,
    "batch_norm_decay": 0.9,
}
#: Each family's base, the writer of its data, and its model's settings.
TINY = {
    "resnet": (
        "imagenet_resnet",
        images,
        {"blocks": [2, 1], "classes": 3, "image_size": 24, "width": 4},
    ),
    "vit": (
        "imagenet_vit",
        images,
        {
            "image_size": 16,
            "patch": 4,
            "width": 16,
            "heads": 2,
            "layers": 1,
            "mlp_width": 32,
            "classes": 3,
            "dropout_rate": 0.1,
        },
    ),
    "unet": (
        "fastmri",
        volumes,
        {"channels": 8, "levels": 1, "image_size": 17, "dropout_rate": 0.1},
    ),
    "dlrm": (
        "criteo1tb",
        clicks,
        {
            "vocab_size": 64,
            "dense_features": 2,
            "categorical_features": 2,
            "bottom_widths": [16, 8],
            "top_widths": [32, 16],
            "dropout_rate": 0.1,
        },
    ),
    "gnn": ("ogbg", molecules, {"embed_width": 8, "hidden_widths": [16], "steps": 2, "outputs": 2}),
    "translation": (
        "wmt",
        sentences,
        {"vocab_size": 64, "width": 16, "heads": 2, "layers": 1, "mlp_width": 32, "length": 16},
    ),
    "conformer": ("librispeech_conformer", recordings, _SPEECH | {"heads": 2, "layers": 1}),
    "deepspeech": (
        "librispeech_deepspeech",
        recordings,
        _SPEECH | {"width": 104, "lstm_layers": 1, "ffn_layers": 1},
    ),
}


def workload(folder, family, model=(), data="own", **changes):
    """Writes tiny.toml, and its data unless that is there. With no `data`, it takes AlgoPerf's."""
    if family in TINY:
        base, writer, settings = TINY[family]
    else:  # A new family, on its own data.
        base, data, settings = families.twin_of(named(family)).name, None, {}
    table = trials.TINY | {
        "base": base,
        "reference_precision": "fp32",
        "model": settings | dict(model),
    }
    if data and not (folder / data).exists():
        writer(folder / data)
    table |= changes | ({"data": {"dir": data}} if data else {})
    return write(
        folder / "tiny.toml", tomli_w.dumps({k: v for k, v in table.items() if v is not None})
    )


def opened(file, data_dir="", **paths):
    """The task, its data, and its metrics on that data."""
    task = registry.find_task(str(file))
    data = task.open(task.locate(str(data_dir)), paths)
    return types.SimpleNamespace(
        task=task, data=data, metrics=lambda x: task.compute_metrics(data, x)
    )
