"""Decoding in worker processes: the batches, the memory that they lie in, and the lifetimes."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import decoded_samples as kinds
import family_samples as samples
import numpy as np
import psutil
import pytest

from timetrial.common import machine
from timetrial.common.errors import CommandError, UsageError
from timetrial.datasets import decoded, mri, shared_memory, workers
from timetrial.datasets.examples import Data, Reordered
from timetrial.datasets.images import examples as images
from timetrial.datasets.loader import TrainBatches

#: The fingerprints and the batches of release 0.2.0, which its trials need to resume exactly.
RELEASED = {
    "crops": ("f1dc6142ae231aa5", "803b2b0b9805648d"),
    "mixup": ("f1dc6142ae231aa5", "58596a5569aa72f8"),
    "speech": ("3e0ae5ac15f15e3c", "26def09118498a22"),
    "clicks": (None, "60cd084de52cacbd"),
}


def start(count=2):
    pool = workers.Workers()
    pool.count = count
    return contextlib.closing(pool)


@pytest.fixture(scope="module")
def pool():
    with start() as pool:
        yield pool


def moved(examples, pool):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoded, "FEWEST_FOR_WORKERS", 1)
        examples.use_workers(pool)
    return examples


def processes_of(pool):
    return [psutil.Process(process.pid) for process, _ in pool._running]


def in_pairs(batch):
    """Mixup's images as that release had them: each beside the one before it."""
    own, before = batch["inputs"]
    return batch | {"inputs": (own, np.concatenate((before, own[:-1])))}


@pytest.mark.parametrize("kind", RELEASED)
def test_batches_are_those_of_the_release(tmp_path, pool, kind):
    examples = kinds.KINDS[kind](tmp_path).of_revision(1)
    # Only converted clicks have a fingerprint.
    fingerprint = None if kind == "clicks" else examples.sampled_fingerprint[:16]
    for _ in ("on threads", "in workers"):
        batches = kinds.batches(examples, 5000 if kind == "clicks" else 12)
        found = kinds.digest([*map(in_pairs, batches)] if kind == "mixup" else batches)
        assert (fingerprint, found) == RELEASED[kind]
        assert moved(examples, pool).reads_in_parallel


def test_slices_are_the_same_in_workers(tmp_path, pool):
    slices = kinds.volumes(tmp_path)
    here = kinds.digest(kinds.batches(slices))
    assert kinds.digest(kinds.batches(moved(slices, pool))) == here and slices.is_in_workers


def test_the_trial_decodes_no_split_itself_and_workers_load_no_framework(
    tmp_path, pool, monkeypatch
):
    data = moved(samples.opened(samples.workload(tmp_path, "vit")).data, pool)
    monkeypatch.setattr(images.Images, "decode", None)
    for split in (data.train, data.eval_train, data.validation):
        assert np.size(split.read_fixed(range(5))["targets"]) in (5, 10)
    libraries = " ".join(m.path for each in processes_of(pool) for m in each.memory_maps())
    assert "/PIL/" in libraries and "torch" not in libraries and "jaxlib" not in libraries
    assert "memfd:timetrial" in libraries and "/dev/shm" not in libraries


def test_mixup_has_each_image_once_and_one_more_for_each_device(tmp_path):
    batches = TrainBatches(kinds.images(tmp_path, "vit"), 12, seed=0)
    own, before = batches.batch(1, devices=4)["inputs"]
    assert own.base is before.base and own.base.nbytes == 16 * own[0].nbytes
    np.testing.assert_equal(before, own[[11, 2, 5, 8]])


def test_memory_is_used_again_only_once_nothing_refers_to_it(tmp_path, pool):
    import torch

    utterances = moved(kinds.utterances(tmp_path), pool)

    def audio(first):
        return utterances.read_fixed(range(first, first + 3))["inputs"][0]

    tensor = torch.from_numpy(audio(0)[1:])
    expected = tensor.clone()
    addresses = {audio(n).ctypes.data for n in range(1, 12)}
    assert len(addresses) == 1 and torch.equal(tensor, expected)


def test_a_plug_in_may_keep_any_number_of_batches(tmp_path, pool, monkeypatch):
    monkeypatch.setattr(shared_memory, "_MOST_LENT", 4)
    utterances = moved(kinds.utterances(tmp_path), pool)
    gc.collect()
    before = psutil.Process().num_fds()
    kept = [utterances.read_fixed([n % 20]) for n in range(60)]
    assert psutil.Process().num_fds() <= before + 10
    assert [batch["inputs"][1][0] for batch in kept] == [100 + n % 20 for n in range(60)]


def test_reads_from_several_threads_get_their_own_rows(tmp_path, pool):
    utterances = moved(kinds.utterances(tmp_path), pool)
    wanted = [np.arange(n % 17, n % 17 + 1 + n % 3) for n in range(200)]
    with ThreadPoolExecutor(4) as threads:
        found = [batch["inputs"][1] - 100 for batch in threads.map(utterances.read_fixed, wanted)]
    np.testing.assert_equal(found, wanted)


def test_a_bad_file_is_named_and_the_workers_go_on(tmp_path, pool):
    utterances = moved(kinds.utterances(tmp_path), pool)
    (tmp_path / "6_audio.npy").write_bytes(b"")
    with pytest.raises(UsageError, match=r"can't read .*/6_audio.npy"):
        utterances.read_fixed(range(4, 10))
    assert utterances.read_fixed([1, 2])["inputs"][1].tolist() == [101, 102]


def test_workers_share_one_copy_of_the_paths(tmp_path, pool):
    kinds.utterances(tmp_path)
    many = kinds.speech.Preprocessed([f"{tmp_path}/{n % 20}" for n in range(300_000)], 128, 8)
    before = [each.memory_full_info().uss for each in processes_of(pool)]
    assert moved(many, pool).read_fixed([299_999, 3])["inputs"][1].tolist() == [119, 103]
    after = [each.memory_full_info().uss for each in processes_of(pool)]
    assert max(np.subtract(after, before)) < 300_000 * len(str(tmp_path)) / 2


def test_only_a_kill_ends_a_worker_and_that_is_an_error(tmp_path):
    with start() as pool:
        utterances = moved(kinds.utterances(tmp_path), pool)
        first, second = processes_of(pool)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            first.send_signal(number)
        assert len(utterances.read_fixed(range(4))["inputs"][1]) == 4
        first.kill()
        for _ in range(2):
            with pytest.raises(CommandError, match="a data worker was killed by SIGKILL") as caught:
                utterances.read_fixed(range(4))
        assert caught.value.exit_status == 1
    assert not second.is_running()
    assert utterances.read_fixed([2])["inputs"][1].tolist() == [102]


def test_a_worker_that_hangs_in_a_read_ends_with_its_killed_trial(tmp_path):
    kinds.utterances(tmp_path)
    os.mkfifo(pipe := tmp_path / "20_audio.npy")
    program = f"""
from timetrial.datasets import speech, workers
utterances = speech.Preprocessed([f"{tmp_path}/{{n}}" for n in range(300)], 128, 8)
utterances.use_workers(workers.Workers())
utterances.read_fixed([20])
"""
    environment = os.environ | {workers.COUNT_VARIABLE: "2"}
    trial = subprocess.Popen([sys.executable, "-c", program], env=environment)
    with trial, pipe.open("wb"):  # It opens once a worker has the other end.
        children, deadline = psutil.Process(trial.pid).children(), time.monotonic() + 60
        trial.kill()
        while any(map(is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert [is_alive(child) for child in children] == [False, False]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_small_or_in_memory_data_starts_no_process(tmp_path):
    in_memory = Reordered(mri.Simulated(np.ones((1000, 8, 8))))
    with start() as pool:
        Data(in_memory, kinds.utterances(tmp_path)).use_workers(pool)
        assert not processes_of(pool)


@pytest.mark.parametrize(
    ("quota", "variables", "count"),
    [
        ("max 100000", {}, 48),
        ("max 100000", {"LOCAL_WORLD_SIZE": "4"}, 12),
        ("750000 100000", {"LOCAL_WORLD_SIZE": "4"}, 2),
        ("50000 100000", {"LOCAL_WORLD_SIZE": "4"}, 1),
        ("max 100000", {"LOCAL_WORLD_SIZE": "4", workers.COUNT_VARIABLE: "0"}, 0),
    ],
)
def test_ranks_share_the_cores_that_they_may_use(tmp_path, monkeypatch, quota, variables, count):
    monkeypatch.setattr(machine, "usable_cores", lambda: 48)
    monkeypatch.setattr(machine, "_CPU_QUOTA", samples.write(tmp_path / "cpu.max", quota))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert workers.Workers().count == count


def test_a_bad_count_is_refused(monkeypatch):
    monkeypatch.setenv(workers.COUNT_VARIABLE, "-1")
    with pytest.raises(UsageError, match="TIMETRIAL_DATA_WORKERS must be a whole number"):
        workers.Workers()
