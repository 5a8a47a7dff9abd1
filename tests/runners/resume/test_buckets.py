"""Trials on a real S3 server, on a mount, and on a file system that fails at its nth write."""

import itertools
import json
import os
import signal
import uuid

import fsspec
import plugin_kit
import pytest
import resume_kit
import trials
from fsspec.implementations.memory import MemoryFileSystem
from optional_tools import lacking

from timetrial.common import storage
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners import dispatch
from timetrial.runners.records import dashboards, ownership

TRIAL = "run/tiny_pytorch/trial_1"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The URL of a new bucket on the server that `.ci/s3-server` starts."""
    endpoint = os.environ.get("TIMETRIAL_TEST_S3_ENDPOINT")
    if not endpoint:
        lacking("s3", "needs an S3 server: run the tests through .ci/s3-server")
    assert endpoint.startswith("http://127.0.0.1:") and endpoint == os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(tmp_path / "cache"))
    name = f"test-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


def score(lab, experiments):
    output = lab.path / "report"
    arguments = [f"--submission_directory={experiments}", f"--output_dir={output}"]
    assert dispatch.main(["score", *arguments]) == 0
    return (output / "report.html").read_text()


def test_train_kill_score_and_resume_on_s3(lab, bucket):
    fsspec.filesystem("s3").put(str(lab.data_dir / "sotu"), f"{bucket}/data/sotu", recursive=True)
    flags = {
        "submission_path": plugin_kit.write(lab.path, "pytorch", resume_kit.FAULTS),
        "workload": lab.workload(target=1.01),
    }
    assert lab.run("pytorch", **flags) == 0
    unbroken = resume_kit.ending(lab.trial("pytorch"))
    flags |= {"data_dir": f"{bucket}/data", "experiment_dir": f"{bucket}/runs"}
    trial = f"{bucket}/runs/{TRIAL}"

    fault = {"FAULT": "SIGKILL checkpoint_10/.*arrays 0"}
    killed = trials.timetrial("run", *lab.flags("pytorch", **flags), env=fault)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert resume_kit.steps(trial) == [1, 5]
    assert [row["global_step"] for row in resume_kit.rows(trial)] == ["1", "5", "10"]
    assert "unfinished" in score(lab, f"{bucket}/runs")
    staged = {file: file.stat().st_mtime_ns for file in lab.path.glob("cache/**/*.tokens")}
    assert staged

    flags |= {"resume_last_run": True, "save_intermediate_checkpoints": False}
    assert lab.run("pytorch", **flags) == 0
    assert resume_kit.ending(trial) == unbroken
    assert resume_kit.steps(trial) == [10]
    own = [row["own"] for row in resume_kit.rows(trial, "measurements.csv") if row["own"]]
    assert own == [str(step) for step in range(10)]
    assert staged == {file: file.stat().st_mtime_ns for file in staged}
    report = score(lab, f"{bucket}/runs")
    assert "ended at the step limit" in report and "unfinished" not in report
    result = Folder.at(trial).read_json("result.json")
    assert result["data_wait_sec"] > 0
    assert result["checkpoint_stall_sec"] == result["time_buckets_sec"]["checkpoint"] > 0


def test_s3_lets_only_one_of_two_runs_claim_a_trial(bucket):
    first = ownership.claim(Folder.at(bucket) / TRIAL, 0)
    with pytest.raises(UsageError, match="another run has just started"):
        ownership.claim(first.folder, 0)
    first.check()
    ownership.claim(first.folder, 1)
    with pytest.raises(ownership.Superseded):
        first.check()


def test_a_wrong_key_is_a_short_error_before_training(lab, bucket):
    flags = lab.flags("pytorch", experiment_dir=bucket)
    refused = trials.timetrial("run", *flags, env={"AWS_SECRET_ACCESS_KEY": "mistyped"})
    assert refused.returncode == 2
    (line,) = refused.stderr.splitlines()
    assert line.startswith(f"error: can't use {bucket}")


class FailingBucket(MemoryFileSystem):
    """Can't append or rename, and loses its connection for good at write number `fails_at`."""

    protocol = "failing"
    writes, fails_at = 0, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("failing://"))

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb", "xb")
        if mode != "rb":
            self._count()
        return super()._open(path, mode, **options)

    def rm_file(self, path):
        self._count()
        super().rm_file(path)

    def mv(self, *arguments, **options):
        raise AssertionError("a bucket can't rename")

    def _count(self):
        FailingBucket.writes += 1
        if self.fails_at is not None and self.writes >= self.fails_at:
            raise ConnectionError("the bucket has gone away")


@pytest.mark.slow
def test_a_failure_at_any_write_is_a_short_error_and_loses_nothing(lab, monkeypatch, capsys):
    fsspec.register_implementation("failing", FailingBucket, clobber=True)
    monkeypatch.setattr(dashboards, "has_tensorboard", lambda: False)
    flags = {
        "submission_path": plugin_kit.write(lab.path, "pytorch"),
        "max_global_steps": 2,
        "save_intermediate_checkpoints": False,
    }
    assert lab.run("pytorch", **flags) == 0
    unbroken = resume_kit.ending(lab.trial("pytorch"))
    for nth in itertools.count(1):
        flags["experiment_dir"] = url = f"failing://{uuid.uuid4().hex}"
        FailingBucket.writes, FailingBucket.fails_at = 0, nth
        status = lab.run("pytorch", **flags)
        FailingBucket.fails_at = None
        if status == 0:
            break
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: can't write") and "the bucket has gone away" in line
        had_checkpoint = bool(resume_kit.steps(f"{url}/{TRIAL}"))
        assert lab.run("pytorch", resume_last_run=True, **flags) == 0
        said = capsys.readouterr()
        assert (said.err, "Resuming at step" in said.out) == ("", had_checkpoint)
        assert resume_kit.ending(f"{url}/{TRIAL}") == unbroken
    assert nth > 20


def test_a_mount_sees_no_rename_and_no_append_and_may_keep_an_empty_marker(lab, monkeypatch):
    trial, plain_open = lab.trial("pytorch"), open
    assert lab.run("pytorch", experiment_name="unbroken") == 0

    def open_on_mount(file, mode="r", *arguments, **options):
        assert "a" not in mode or not str(file).startswith(str(trial))
        return plain_open(file, mode, *arguments, **options)

    monkeypatch.setattr(storage, "_on_fuse_mount", lambda path: path.startswith(str(lab.path)))
    monkeypatch.setattr("builtins.open", open_on_mount)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, lambda *paths: pytest.fail(f"renamed {paths}"))
    assert lab.run("pytorch", max_global_steps=1) == 0
    # As a kill between opening and writing leaves them.
    for file in (*trial.glob("checkpoint_1/commit_*"), trial / "result.json"):
        file.write_bytes(b"")
    assert lab.run("pytorch", resume_last_run=True, max_global_steps=5) == 0
    assert lab.run("pytorch", resume_last_run=True) == 0
    assert resume_kit.ending(trial) == resume_kit.ending(lab.trial("pytorch", "unbroken"))
    assert json.loads((trial / "result.json").read_text())["preemption_count"] == 2
