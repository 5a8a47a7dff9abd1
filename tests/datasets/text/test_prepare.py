import errno
import re
import shutil
import signal
import subprocess
import sys
import types

import data_samples as samples
import pytest
from data_samples import fail_at, interrupt

from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.datasets.text import draft
from timetrial.datasets.text.shards import has_dataset, open_dataset
from timetrial.runners.commands import prepare as prepare_command

pytestmark = pytest.mark.usefixtures("small_shards")
TEXTS = samples.texts(90)


@pytest.fixture
def source(tmp_path):
    for index, name in enumerate("abc"):
        samples.write_json_lines(tmp_path / f"text/{name}.jsonl", TEXTS[30 * index :][:30])
    return tmp_path / "text"


@pytest.fixture
def reference(source, tmp_path):
    samples.run_prepare(source, tmp_path / "reference")
    return samples.contents(tmp_path / "reference")


def test_documents_are_split_by_hash_and_copies_stay_together(tmp_path):
    documents = [*TEXTS, "", *TEXTS[::-1]]
    data = samples.run_prepare(samples.write_json_lines(tmp_path / "a.jsonl", documents), tmp_path)
    train, validation = samples.stored_split(data)
    assert (train, validation) == samples.expected_split(TEXTS + TEXTS[::-1])
    assert validation and not set(train) & set(validation)
    assert (data.source, data.complete) == ("files", True)


def test_the_fingerprint_depends_on_the_tokens_alone(source, tmp_path, bucket):
    joined = samples.write_json_lines(tmp_path / "joined.jsonl", TEXTS, field="body")
    shorter = samples.write_json_lines(tmp_path / "shorter.jsonl", TEXTS[1:])
    fingerprint = samples.run_prepare(source, tmp_path / "first").fingerprint
    assert samples.run_prepare(joined, bucket, "--text_field=body").fingerprint == fingerprint
    assert samples.run_prepare(shorter, tmp_path / "other").fingerprint != fingerprint


@pytest.mark.parametrize(("spare", "count"), [(0, 52), (-1, 51), (0, 90), (-1, 89), (9, 90)])
def test_max_tokens_keeps_the_whole_documents_that_fit(source, tmp_path, spare, count):
    limit = sum(len(text.encode()) + 1 for text in TEXTS[: count + (spare < 0)]) + spare
    data = samples.run_prepare(source, tmp_path / "data", f"--max_tokens={limit / 1000}e3")
    assert samples.stored_split(data) == samples.expected_split(TEXTS[:count])
    assert data.complete == (count == len(TEXTS))


def test_an_interrupted_run_continues(source, reference, tmp_path, capsys):
    interrupt(source, tmp_path / "data")
    assert not has_dataset(str(tmp_path / "data"))
    with pytest.raises(UsageError, match="unfinished"):
        open_dataset(str(tmp_path / "data"))
    samples.run_prepare(source, tmp_path / "data")
    kept = sum(len(text.encode()) + 1 for text in TEXTS[:45])
    assert f"Continuing after {kept:,} tokens" in capsys.readouterr().err
    assert samples.contents(tmp_path / "data") == reference


KILLED_AT_A_CALL = """
import itertools, os, signal, sys
from timetrial.common import storage
from timetrial.datasets.text import draft, manifest, prepare, tokenization
from timetrial.runners.commands import prepare as prepare_command
manifest.SHARD_TOKENS, tokenization._BATCH_DOCUMENTS, prepare._CHECKPOINT_PERIOD_SEC = 500, 5, 0
draft._SCHEMA += "PRAGMA cache_size = 1; PRAGMA cache_spill = 1;"
owner, name, call = eval(sys.argv[1])
calls, original = itertools.count(1), getattr(owner, name)
def deadly(*arguments):
    if next(calls) == call:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)
setattr(owner, name, deadly)
prepare_command.main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    "moment",
    [
        "os, 'fsync', 1",
        "draft.Draft, 'checkpoint', 8",
        "draft._ShardWriter, 'write', 23",
        "os, 'replace', 2",
        "storage.Folder, 'remove', 1",
        "storage.Folder, 'remove', 2",
    ],
)
def test_a_killed_run_ends_with_the_same_files_and_no_others(source, reference, tmp_path, moment):
    flags = [f"--source={source}", f"--data_dir={tmp_path / 'data'}", "--tokenizer=bytes"]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_A_CALL, moment, *flags])
    assert killed.returncode == -signal.SIGKILL
    samples.run_prepare(source, tmp_path / "data")
    assert samples.contents(tmp_path / "data") == reference


@pytest.mark.parametrize("name", ["train-00001.tokens", "token_manifest.progress"])
@pytest.mark.parametrize("change", [lambda old: old[::-1], lambda old: old[:200]])
def test_damaged_work_is_done_again(source, reference, tmp_path, name, change):
    interrupt(source, tmp_path / "data")
    path = tmp_path / "data" / name
    path.write_bytes(change(path.read_bytes()))
    samples.run_prepare(source, tmp_path / "data")
    assert samples.contents(tmp_path / "data") == reference


@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_a_file_changed_during_a_pause_is_read_again(source, tmp_path, name):
    interrupt(source, tmp_path / "data")
    samples.write_json_lines(source / f"{name}.jsonl", samples.texts(20, seed=1))
    samples.run_prepare(source, tmp_path / "data")
    samples.run_prepare(source, tmp_path / "fresh")
    assert samples.contents(tmp_path / "data") == samples.contents(tmp_path / "fresh")


def test_mending_a_malformed_line_keeps_the_work_before_its_file(source, tmp_path, capsys):
    (source / "c.jsonl").write_text(samples.json_lines(TEXTS[60:]) + '{"text": "cut')
    with pytest.raises(UsageError, match=r"c\.jsonl, line 31: invalid JSON"):
        samples.run_prepare(source, tmp_path / "data")
    samples.write_json_lines(source / "c.jsonl", TEXTS[60:])
    data = samples.run_prepare(source, tmp_path / "data")
    kept = sum(len(text.encode()) + 1 for text in TEXTS[:60])
    assert f"Continuing after {kept:,} tokens" in capsys.readouterr().err
    assert samples.stored_split(data) == samples.expected_split(TEXTS)


def test_a_full_disk_is_a_message_and_keeps_the_work(source, reference, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CommandError, match="No space"):
        fail_at(patch, draft._ShardWriter, "write", 9, OSError(errno.ENOSPC, "No space left"))
        samples.run_prepare(source, tmp_path / "data")
    samples.run_prepare(source, tmp_path / "data")
    assert "Continuing" in capsys.readouterr().err
    assert samples.contents(tmp_path / "data") == reference


@pytest.mark.parametrize("host_is_lost", [False, True])
def test_a_failed_upload_is_finished_later(source, reference, bucket, cache, host_is_lost):
    folder = Folder.at(bucket)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CommandError, match="will continue"):
        fail_at(patch, Folder, "writing", 5, ConnectionResetError("reset"))
        samples.run_prepare(source, bucket)
    folder.write_bytes("token_manifest.json", b'{"format_v')
    if host_is_lost:
        shutil.rmtree(cache)
    samples.run_prepare(source, bucket)
    assert {name: folder.read_bytes(name) for name in folder.names()} == reference
    assert not list((cache / "preparing").iterdir())


def test_free_space_is_checked_first(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=6000))
    with pytest.raises(UsageError, match=r"needs about .*kB and has 6.00kB.*--max_tokens"):
        samples.run_prepare(source, tmp_path / "data")
    assert samples.contents(tmp_path / "data") == {}
    assert not samples.run_prepare(source, tmp_path / "data", "--max_tokens=5_000").complete


@pytest.mark.parametrize("state", ["finished", "unfinished", "manifest lost"])
def test_another_data_set_is_never_touched(source, tmp_path, state):
    folder = tmp_path / "data"
    (interrupt if state == "unfinished" else samples.run_prepare)(source, folder)
    if state == "manifest lost":
        (folder / "token_manifest.json").unlink()
    before = samples.contents(folder)
    with pytest.raises(UsageError, match="another --data_dir"):
        samples.run_prepare(source / "a.jsonl", folder)
    assert samples.contents(folder) == before


def test_changed_input_or_damaged_output_is_not_reported_as_ready(source, reference, tmp_path):
    (tmp_path / "reference/train-00000.tokens").write_bytes(b"x" * 500)
    with pytest.raises(UsageError, match="damaged"):
        samples.run_prepare(source, tmp_path / "reference")
    samples.write_json_lines(source / "d.jsonl", ["One more."])
    with pytest.raises(UsageError, match="other inputs or options"):
        samples.run_prepare(source, tmp_path / "reference")


def test_the_users_files_survive_and_may_be_the_source(source, reference):
    for name in ("manifest.json", "train-00000.bin", "token_manifest.progress.md"):
        (source / name).write_text("mine")
    before = samples.contents(source)
    interrupt(source, source)
    samples.run_prepare(source, source)
    samples.run_prepare(source, source)
    assert samples.contents(source) == before | reference


@pytest.mark.parametrize("documents", [[], [""], TEXTS[:1]])
def test_too_little_text_is_refused_and_leaves_nothing(tmp_path, documents):
    with pytest.raises(UsageError, match=r"too little text.* 0 validation documents"):
        samples.run_prepare(
            samples.write_json_lines(tmp_path / "a.jsonl", documents), tmp_path / "data"
        )
    assert samples.contents(tmp_path / "data") == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "missing --source"),
        ("--source=fineweb", "matches no file or folder, and is none of sotu, finewebedu"),
        ("--source=s3://bucket/a.txt", "is a URL"),
        ("--source=sotu --source=text", "repeated only for files"),
        ("--source=sotu --text_field=body", "doesn't apply"),
        ("--source=sotu --format=csv", "--format doesn't apply to the source sotu"),
        ("--source=tfds:name --splits=keep", "--splits doesn't apply to the source tfds"),
        ("--source=text --text_field=body", "a.jsonl, line 1: no field 'body'"),
        ("--source=text --max_tokens=0", "positive whole number"),
        ("--source=text --max_tokens=1.5", "positive whole number"),
        ("--source=text --max_tokens=nan", "positive whole number"),
        ("--source=text --max_tokens=1B", "positive whole number"),
        ("--source=text --tokenizer=mine.json", "no tokenizer file"),
        ("--source=text --tokenizer=text/a.jsonl", "not a usable tokenizer.json"),
        ("--source=text --data_dir=text/a.jsonl", "can't prepare data in"),
        ("--source=finewebedu:text", "no .parquet files"),
        ("--source=finewebedu:nowhere", "No such file"),
        ("--source=algoperf:text --tokenizer=", "needs train/ and val/"),
        ("--source=algoperf:text", "hold GPT-2 tokens already"),
    ],
)
def test_a_mistake_gets_a_short_message(source, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=re.escape(message)) as raised:
        prepare_command.main(["--data_dir=data", "--tokenizer=bytes", *flags.split()])
    assert len(str(raised.value).splitlines()) <= 2
    assert not (tmp_path / "data").exists()
