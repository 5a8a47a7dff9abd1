import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import data_samples as samples
import pytest

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets.text import verification
from timetrial.datasets.text.shards import has_dataset, open_dataset

MANIFEST, SHARD = "token_manifest.json", "train-00001.tokens"


@pytest.fixture
def source(tmp_path, small_shards):
    return samples.write_json_lines(tmp_path / "notes.jsonl", samples.texts())


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that get hashed, with receipts for small, new files too."""
    names, sha256 = [], verification._sha256
    monkeypatch.setattr(verification, "_ALWAYS_HASH_BYTES", 0)
    monkeypatch.setattr(verification, "CLOCK_TICK_SEC", 0)
    monkeypatch.setattr(verification, "_sha256", lambda p: names.append(p.name) or sha256(p))
    return names


def flip_a_bit(path):
    """In place, and with the modification time put back."""
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_format_version_1_still_opens():
    """Never make this fixture again: it stands for the data that users have on disk."""
    data = open_dataset(str(Path(__file__).parent / "format_version_1"))
    assert (data.source, data.tokenizer, data.vocab_size) == ("files", "gpt2", 50257)
    assert data.complete
    assert data.fingerprint == "d330b13b45bf5f3b7bc8679a4c0b9594d64aff596a43c0ab86e5d19072913368"
    assert (data.train.num_tokens, data.validation.num_tokens) == (176, 16)
    assert samples.all_tokens(data.train)[:8] == [43, 499, 352, 1718, 8275, 4201, 13, 50256]
    assert samples.all_tokens(data.validation)[:8] == [43, 499, 642, 1718, 7724, 4201, 13, 50256]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, lambda old: old[:-1], "train-00001.tokens has 499 bytes instead of 500"),
        (SHARD, lambda old: old[::-1], "train-00001.tokens doesn't match its checksum"),
        ("validation-00000.tokens", lambda old: old[::-1], "doesn't match its checksum"),
        (SHARD, None, "train-00001.tokens is missing"),
        (MANIFEST, lambda old: old[:100], "truncated or altered"),
        (MANIFEST, lambda old: b"[]", "truncated or altered"),
        (MANIFEST, lambda old: old.replace(b'"bytes"', b'"gpt2"'), "truncated or altered"),
        (MANIFEST, lambda old: b'{"format_version": 2}', "format version 2.*Upgrade"),
        (MANIFEST, None, "no data set in .* `timetrial prepare`"),
    ],
)
def test_damage_is_refused(source, tmp_path, bucket, cache, remote, name, change, message):
    folder = Folder.at(bucket if remote else tmp_path / "data")
    samples.run_prepare(source, folder)
    shutil.rmtree(cache)
    if change:
        folder.write_bytes(name, change(folder.read_bytes(name)))
    else:
        folder.remove(name)
    for _ in range(2):
        with pytest.raises(UsageError, match=message):
            open_dataset(str(folder))


def test_a_reformatted_manifest_and_a_moved_folder_are_the_same_data(source, tmp_path, monkeypatch):
    fingerprint = samples.run_prepare(source, tmp_path / "data").fingerprint
    path = (tmp_path / "data").rename(tmp_path / "moved [1]") / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert has_dataset("~/moved [1]")
    assert open_dataset("~/moved [1]").fingerprint == fingerprint


def test_a_receipt_saves_hashing_until_the_file_changes(source, tmp_path, hashed):
    folder = tmp_path / "data"
    samples.run_prepare(source, folder)
    before = samples.contents(folder)
    hashed.clear()
    open_dataset(str(folder))
    assert (hashed, samples.contents(folder)) == ([], before)
    flip_a_bit(folder / SHARD)
    with pytest.raises(UsageError, match="checksum"):
        open_dataset(str(folder))
    assert hashed == [SHARD]


@pytest.mark.parametrize("reason", ["expired", "file too new", "no cache"])
def test_without_a_valid_receipt_all_is_hashed(source, tmp_path, hashed, monkeypatch, reason):
    if reason == "expired":
        monkeypatch.setattr(verification, "_RECEIPT_LIFE_SEC", -1)
    elif reason == "file too new":
        monkeypatch.setattr(verification, "CLOCK_TICK_SEC", 3600)
    else:
        monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(source / "not a folder"))
    samples.run_prepare(source, tmp_path / "data")
    hashed.clear()
    open_dataset(str(tmp_path / "data"))
    assert sorted(hashed) == sorted(path.name for path in (tmp_path / "data").glob("*.tokens"))


def test_shards_are_staged_once_and_mended(source, bucket, cache, monkeypatch):
    fingerprint = samples.run_prepare(source, bucket).fingerprint
    shutil.rmtree(cache)
    fetched, open_file = [], Folder.open
    monkeypatch.setattr(Folder, "open", lambda f, name: fetched.append(name) or open_file(f, name))
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(open_dataset, [bucket] * 4))
    assert sorted(fetched) == [name for name in Folder.at(bucket).names() if name != MANIFEST]
    assert all(samples.stored_split(d) == samples.expected_split(samples.texts()) for d in opened)

    fetched.clear()
    flip_a_bit(cache / "shards" / fingerprint / SHARD)
    assert samples.stored_split(open_dataset(bucket)) == samples.expected_split(samples.texts())
    assert fetched == [SHARD]


def test_a_fuse_mount_is_staged_like_a_bucket(source, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(Folder, "is_disk", False)
    data = samples.run_prepare(source, tmp_path / "mount")
    stored = samples.contents(tmp_path / "mount")
    del stored[MANIFEST]
    assert samples.contents(cache / "shards" / data.fingerprint) == stored


def test_staging_without_a_cache_names_the_setting(source, bucket, monkeypatch):
    samples.run_prepare(source, bucket)
    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(source / "not a folder"))
    with pytest.raises(UsageError, match="TIMETRIAL_CACHE_DIR"):
        open_dataset(bucket)


def test_importing_loads_no_heavy_library():
    program = """
import sys
from timetrial.datasets import loader
from timetrial.datasets.text import prepare, shards
from timetrial.runners.commands import prepare as prepare_command
print(*{"jax", "pandas", "pyarrow", "tensorflow", "tokenizers", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
