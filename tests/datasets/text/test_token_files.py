"""nanoGPT's and llm.c's files of token ids."""

import io
import json
import pickle

import data_samples as samples
import numpy as np
import pytest
from data_samples import write

from timetrial.common.errors import UsageError
from timetrial.datasets.text import tokenization
from timetrial.datasets.text.sources import token_files

END = 50256
TRAIN = [token for index in range(100) for token in [index * 500] * (1 + index % 7) + [END]]
VALIDATION = [token for index in range(40) for token in [index + 9] * 2 + [END]]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, small_shards):
    monkeypatch.setattr(token_files, "_BLOCK_TOKENS", 64)
    monkeypatch.setattr(tokenization, "_download", None)  # Ids need no tokenizer from the hub.


def bare(ids, dtype="<u2"):
    return np.array(ids, dtype).tobytes()


def shard(ids, magic=20240520, version=1):
    return bare([magic, version, len(ids)] + [0] * 253, "<i4") + bare(ids)


def prepare(source, *flags, tokenizer=None):
    return samples.run_prepare(source, source.parent / "data", *flags, tokenizer=tokenizer)


def stored(data):
    return samples.all_tokens(data.train), samples.all_tokens(data.validation)


def documents(folder):
    manifest = json.loads((folder / "token_manifest.json").read_text())
    return manifest["train"]["num_documents"], manifest["validation"]["num_documents"]


@pytest.fixture
def nano(tmp_path):
    for name, ids in {"train": TRAIN, "val": VALIDATION, "test": [7] * 50}.items():
        write(tmp_path / f"nano/{name}.bin", bare(ids))
    write(tmp_path / "nano/readme.md", "# Notes")
    write(tmp_path / "nano/prepare.py", "import tiktoken")
    return tmp_path / "nano"


@pytest.mark.parametrize("tokenizer", [None, "gpt2"])
def test_nanogpts_files_keep_their_tokens_and_splits(nano, tmp_path, tokenizer):
    data = prepare(nano, tokenizer=tokenizer)
    assert stored(data) == (TRAIN, VALIDATION)
    assert (data.source, data.tokenizer, data.vocab_size) == ("files", "gpt2", 50257)
    assert data.complete and documents(tmp_path / "data") == (100, 40)


def test_beside_their_text_they_are_read_only_on_request(nano):
    write(nano / "input.txt", "First Citizen")
    assert samples.read(nano) == ["First Citizen"]
    assert stored(prepare(nano, "--format=tokens")) == (TRAIN, VALIDATION)


def test_shards_lose_their_headers_and_nothing_else(tmp_path):
    train, validation = ([END, *ids[:-1]] for ids in (TRAIN, VALIDATION))
    write(tmp_path / "llmc/fineweb_val_000000.bin", shard(validation))
    write(tmp_path / "llmc/fineweb_train_000002.bin", shard(train[5:]))
    write(tmp_path / "llmc/fineweb_train_000001.bin", shard(train[:5]))
    assert stored(prepare(tmp_path / "llmc")) == (train, validation)
    assert documents(tmp_path / "data") == (100, 40)


def test_without_a_validation_file_the_last_tenth_is_held_out(tmp_path):
    ids = list(range(1000))
    write(tmp_path / "llmc/a_train_1.bin", shard(ids[:950]))
    write(tmp_path / "llmc/a_train_2.bin", shard(ids[950:]))
    assert stored(prepare(tmp_path / "llmc")) == (ids[:900], ids[900:])


def test_a_subset_is_the_start_of_each_split(nano):
    data = prepare(nano, "--max_tokens=200")
    share = 200 * len(VALIDATION) // len(TRAIN + VALIDATION)
    assert stored(data) == (TRAIN[: 200 - share], VALIDATION[:share]) and not data.complete


@pytest.mark.parametrize("checkpoint", [3, 15])
def test_an_interrupted_copy_continues(nano, tmp_path, capsys, checkpoint):
    samples.interrupt(nano, tmp_path / "data", checkpoint=checkpoint, tokenizer=None)
    assert stored(prepare(nano)) == (TRAIN, VALIDATION)
    assert "Continuing" in capsys.readouterr().err


def test_character_level_ids_are_not_called_gpt2(tmp_path, capsys):
    ids = [index % 65 for index in range(300)]
    write(tmp_path / "char/train.bin", bare(ids))
    write(tmp_path / "char/val.bin", bare(ids[:70]))
    meta = write(tmp_path / "char/meta.pkl", pickle.dumps({"vocab_size": 65, "stoi": {"a": 0}}))
    with pytest.raises(UsageError, match="gives a vocabulary of 65"):
        prepare(meta.parent, tokenizer="gpt2")
    data = prepare(meta.parent)
    assert (data.tokenizer, data.vocab_size, stored(data)) == (str(meta), 65, (ids, ids[:70]))
    assert "separator none" in capsys.readouterr().out
    assert prepare(meta.parent, tokenizer=meta).fingerprint == data.fingerprint

    write(meta, pickle.dumps({"vocab_size": 65, "encode": len}))
    with pytest.raises(UsageError, match=r"it would load builtins\.len"):
        prepare(meta.parent)


def as_npy(ids):
    np.save(file := io.BytesIO(), np.array(ids, "<u2"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.bin", bare(TRAIN)[:-1], "odd number of bytes"),
        ("train.bin", bare(TRAIN, "<u4"), "32 or 64 bits"),
        ("train.bin", bare(TRAIN, "<i8"), "32 or 64 bits"),
        ("train.bin", as_npy(TRAIN), "is a NumPy"),
        ("train.bin", b"Only some words.\n" * 10, "seems to hold text"),
        ("train.bin", bare([*TRAIN, 50257]), "holds the id 50,257"),
        ("val.bin", b"", "0 validation documents"),
        ("a_train_1.bin", shard(TRAIN)[:-2], f"header counts {len(TRAIN)} tokens"),
        ("a_train_1.bin", shard(TRAIN) + b"\0\0", f"header counts {len(TRAIN)} tokens"),
        ("a_train_1.bin", shard(TRAIN, version=2), "version 2"),
        ("train.bin", shard(TRAIN, 20240801, 7), "20240801 and version 7"),
        ("a_train_1.bin", shard(TRAIN, magic=0), "add --format=tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_refused(nano, name, content, message):
    write(nano / name, content)
    with pytest.raises(UsageError, match=message):
        prepare(nano)


def test_flags_that_contradict_the_files_are_refused(nano, tmp_path):
    for flag, message in {
        "--tokenizer=bytes": "the tokenizer bytes has 256",
        "--text_field=body": "doesn't apply to token files",
        f"--source={write(tmp_path / 'a.txt', 'Words.')}": "token files and text",
    }.items():
        with pytest.raises(UsageError, match=message):
            prepare(nano, flag)
    assert not (tmp_path / "data").exists()
