"""A small training split of each kind that is read from files, and a hash of its batches."""

import hashlib

import family_samples as samples
import numpy as np

from timetrial.common import trees
from timetrial.datasets import mri, speech
from timetrial.datasets.clicks import parsing, rows
from timetrial.datasets.loader import TrainBatches

CLICK_ROW = parsing.Columns(2, 2).row


def images(folder, family="resnet"):
    return samples.opened(samples.workload(folder, family)).data.train


def volumes(folder):
    samples.volumes(folder)
    return mri.Volumes(sorted(folder.glob("train/*.h5")), 17)


def utterances(folder):
    for n in range(20):
        np.save(folder / f"{n}_audio.npy", np.arange(100 + n) * (n + 1))
        np.save(folder / f"{n}_targets.npy", np.arange(1 + n % 5, dtype=np.int32) + n)
    return speech.Preprocessed([f"{folder}/{n}" for n in range(20)], 128, 8)


def clicks(folder, sizes=(1000, 300, 9001), run_length=rows.RUN_LENGTH):
    """A row's first number is its index."""
    table = np.zeros(sum(sizes), CLICK_ROW)
    table["dense"][:, 0] = table["ids"][:, 1] = np.arange(len(table))
    table["label"] = np.arange(len(table)) % 2
    parts = enumerate(np.split(table, np.cumsum(sizes)[:-1]))
    found = rows.Rows([samples.write(folder / str(n), x.tobytes()) for n, x in parts], CLICK_ROW)
    found.run_length = run_length
    return found


KINDS = {
    "crops": images,
    "mixup": lambda folder: images(folder, "vit"),
    "mri": volumes,
    "speech": utterances,
    "clicks": clicks,
}


def batches(examples, size=12):
    """Over several epochs, whole and as the second of two ranks."""
    loader = TrainBatches(examples, size, seed=7)
    return [
        loader.batch(n, *share) for n in range(6) for share in ((), (np.arange(size // 2, size), 2))
    ]


def digest(batch_list):
    hashed = hashlib.sha256()
    for name, array in trees.named_leaves(batch_list):
        hashed.update(f"{name} {array.shape} {array.dtype}".encode() + array.tobytes())
    return hashed.hexdigest()[:16]
