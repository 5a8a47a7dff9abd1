"""The cache and the data on a mount that has no file locks."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import data_samples
import decoded_samples
import numpy as np
import psutil
import pytest

from timetrial.datasets import conversions, locks

HOLDER = """
import errno, fcntl, pathlib, sys
from timetrial.datasets import locks

def refuse(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = refuse
with locks.held(pathlib.Path(sys.argv[1]), print):
    print("held", flush=True)
    sys.stdin.read()
"""


class Waited(Exception):
    pass


def give_up():
    raise Waited


@pytest.fixture(autouse=True)
def no_locks(request, monkeypatch):
    def refuse(*arguments):
        number = getattr(request, "param", errno.ENOLCK)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "_POLL_SEC", 0.01)


@pytest.mark.parametrize("no_locks", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], indirect=True)
def test_of_several_that_convert_at_once_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(tmp_path / "cache"))
    source, calls, together = data_samples.write(tmp_path / "a", "a"), [], threading.Barrier(6)

    def convert():
        calls.append(time.sleep(0.1))
        return {"numbers": np.arange(5)}

    def rank(number):
        together.wait()
        return conversions.arrays("kind", [source], convert)["numbers"].tolist()

    with ThreadPoolExecutor(6) as ranks:
        assert list(ranks.map(rank, range(6))) == [[0, 1, 2, 3, 4]] * 6
    assert len(calls) == len(os.listdir(tmp_path / "cache/converted")) == 1


def test_text_is_prepared_and_leaves_no_lock(tmp_path):
    source = data_samples.write_json_lines(tmp_path / "a.jsonl", texts := data_samples.texts())
    data = data_samples.run_prepare(source, tmp_path / "data")
    assert data_samples.stored_split(data) == data_samples.expected_split(texts)
    assert not [name for name in os.listdir(tmp_path / "data") if "lock" in name]


def test_a_suspended_holder_keeps_the_lock_and_a_killed_one_loses_it(tmp_path, monkeypatch):
    command = [sys.executable, "-c", HOLDER, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            holder.send_signal(signal.SIGSTOP)
            while psutil.Process(holder.pid).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            with monkeypatch.context() as patch, pytest.raises(Waited):
                patch.setattr(locks, "STALE_SEC", 0)
                with locks.held(tmp_path / "lock", give_up):
                    pass
        finally:
            holder.kill()
    with locks.held(tmp_path / "lock", give_up):
        pass
    assert not os.listdir(tmp_path)


def test_another_machines_claim_counts_until_it_goes_stale(tmp_path, monkeypatch):
    claim = data_samples.write(tmp_path / ".lock.claim-elsewhere-1-0", "")
    with pytest.raises(Waited), locks.held(tmp_path / "lock", give_up):
        pass
    with locks.held(tmp_path / "lock", lambda: monkeypatch.setattr(locks, "STALE_SEC", 0)):
        assert not claim.exists()


def test_a_holder_renews_its_claim_and_notices_if_it_was_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SEC", 0.01)
    with pytest.raises(OSError, match="took over"), locks.held(tmp_path / "lock", give_up):
        (claim,), contents = tmp_path.glob(".lock.claim-*"), set()
        for _ in range(6000):
            if len(contents := contents | {claim.read_bytes()}) == 3:
                claim.unlink()
                break
            time.sleep(0.01)


def test_volumes_are_read_without_hdf5s_lock(tmp_path, monkeypatch):
    monkeypatch.undo()
    expected = decoded_samples.volumes(tmp_path).read_fixed([0])
    with (path := tmp_path / "train/0.h5").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # So that any attempt at a lock fails.
        np.testing.assert_equal(decoded_samples.mri.Volumes([path], 17).read_fixed([0]), expected)


def test_a_download_gets_the_lock_of_the_hubs_cache(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def download(repository, name):
        with hub.utils.WeakFileLock(tmp_path / "blob.lock", timeout=30):
            return data_samples.write(tmp_path / name, "{}")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert data_samples.tokenization._download("some/one") == tmp_path / "tokenizer.json"
