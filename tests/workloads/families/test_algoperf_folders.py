"""The folders and flags that AlgoPerf's users already have."""

import importlib.util
import inspect
import os
import shlex

import data_samples
import family_samples as samples
import numpy as np
import pytest

from timetrial.common import processes
from timetrial.common.errors import UsageError
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.examples import Data, Reordered
from timetrial.datasets.text import shards
from timetrial.datasets.text.sources import algoperf
from timetrial.workloads import data_sources, families


def task_of(name):
    return families.built_in()[name]


@pytest.mark.parametrize(
    ("name", "home", "files"),
    [
        ("imagenet_resnet", "imagenet/pytorch", ["train/a/0", "val/a/0"]),
        ("imagenet_vit", "imagenet/jax", ["imagenet2012/5.1.0/0"]),
        ("fastmri", "fastmri", ["knee_singlecoil_train/0", "knee_singlecoil_val/0"]),
        ("criteo1tb", "criteo1tb", ["day_0_00"]),
        ("ogbg", "ogbg", ["ogbg_molpcba/0.1.3/0"]),
        ("wmt", "wmt", ["wmt17_translate/0"]),
        ("librispeech_conformer", "librispeech", ["train-clean-100.csv"]),
        ("librispeech_deepspeech", "librispeech", ["train-clean-100.csv"]),
    ],
)
def test_data_dir_is_any_folder_on_the_way_to_the_data(tmp_path, name, home, files):
    for file in files:
        samples.write(tmp_path / home / file, "")
    for given in (".", home.partition("/")[0], home):
        assert task_of(name).locate(str(tmp_path / given)) == str(tmp_path / home)


@pytest.mark.parametrize("given", [".", "imagenet", "imagenet/jax"])
def test_so_is_the_flag_for_imagenet_v2(tmp_path, given):
    samples.images(tmp_path / "imagenet/pytorch")
    name = "imagenet_v2/matched-frequency/3.0.0/imagenet_v2-test.tfrecord-00000-of-00001"
    record = {"image": [samples.picture(0)], "label": [0]}
    samples.write_records(tmp_path / "imagenet/jax" / name, [record] * 3)
    task, flags = task_of("imagenet_resnet"), {"imagenet_v2_data_dir": str(tmp_path / given)}
    assert len(task.open(task.locate(str(tmp_path / "imagenet")), flags).test) == 3


@pytest.mark.parametrize(
    ("name", "missing", "is_whole"),
    [
        *(("librispeech_conformer", n, n in (0, 2)) for n in (-1, 0, 2, 3)),
        ("imagenet_resnet", 1, False),
    ],
)
def test_librispeechs_validation_split_may_be_two_short(name, missing, is_whole):
    task = families.built_in()[name]
    sizes = task.num_train_examples, task.num_validation_examples - missing
    data = Data(*(Reordered(Arrays(targets=np.zeros(1)), size) for size in sizes))
    source = inspect.getclosurevars(task.data_source.open).nonlocals
    options = {"folders": (), "is_in": bool, "expected": "", "test_target": 0, "test_examples": 0}
    like = data_sources.algoperf(
        lambda *unused: data, **options, validation_slack=source["validation_slack"]
    )
    assert (like.open(task, "", {}).departures == ()) == is_whole


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """AlgoPerf's folder, with a stand-in for TensorFlow's reader."""
    for split in ("train", "val"):
        data_samples.write(tmp_path / "my data/fineweb_edu_10B" / split / "snapshot.metadata", "")
    documents = [np.array([5, 6, 7, 50256])] * 9
    monkeypatch.setattr(algoperf, "_documents", lambda folder: iter(documents))
    monkeypatch.setattr(processes, "call", lambda function, *given, name: function(*given))
    return tmp_path / "my data/fineweb_edu_10B"


def pretend_tensorflow(monkeypatch, is_installed):
    def find_spec(name, *rest, real=importlib.util.find_spec):
        return (real("os") if is_installed else None) if name == "tensorflow" else real(name, *rest)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)


@pytest.mark.parametrize("is_writable", [True, False])
def test_algoperfs_snapshots_are_converted_on_first_use(snapshots, monkeypatch, is_writable):
    pretend_tensorflow(monkeypatch, True)
    monkeypatch.setattr(os, "access", lambda path, mode: is_writable)
    home = task_of("finewebedu_lm").locate(str(snapshots))
    data = shards.open_dataset(home)
    assert (data.source, data.train.num_tokens) == ("algoperf", 36)
    assert home.startswith(str(snapshots)) == is_writable
    pretend_tensorflow(monkeypatch, False)
    assert task_of("finewebedu_lm").locate(str(snapshots.parent)) == home


def test_without_tensorflow_the_advice_converts_the_snapshots(snapshots, monkeypatch):
    pretend_tensorflow(monkeypatch, False)
    with pytest.raises(UsageError, match="needs TensorFlow") as caught:
        task_of("finewebedu_lm").locate(str(snapshots))
    pretend_tensorflow(monkeypatch, True)
    assert (
        data_samples.prepare_command.main(shlex.split(str(caught.value).splitlines()[1])[2:]) == 0
    )
    pretend_tensorflow(monkeypatch, False)
    assert task_of("finewebedu_lm").locate(str(snapshots)) == str(snapshots / "finewebedu")
