"""`timetrial infer` on real trials of the tiny workload."""

import json
import re
import shutil

import numpy as np
import pytest
from trials import FRAMEWORKS, Lab, timetrial

from timetrial.benchmarks import result_files
from timetrial.benchmarks.infer import accuracy, engine, loadgen, supervisor, trained
from timetrial.common.storage import Folder
from timetrial.datasets.text.shards import TokenStream
from timetrial.runners import dispatch

QUICK = ["--min_duration_sec=0.1", "--batch_size=2"]
# No machine is slow enough to miss these.
EASY = ["--target_qps=2000", "--ttft_limit_ms=600000", "--tpot_limit_ms=600000"]


@pytest.fixture(scope="module")
def trial_of(tmp_path_factory, sotu_data):
    lab = Lab(tmp_path_factory.mktemp("trials"), sotu_data)

    def trial_of(framework):
        if not lab.trial(framework).exists():
            assert lab.run(framework) == 0
        return lab.trial(framework)

    return trial_of


@pytest.fixture
def trial(trial_of, tmp_path):
    """A copy to damage."""
    return shutil.copytree(trial_of("pytorch"), tmp_path / "my trial [1]")


@pytest.fixture
def infer(tmp_path, monkeypatch, capsys):
    """The command without its child process, which would import the framework again."""
    monkeypatch.setattr(supervisor, "call", lambda f, *args, **_: f(supervisor.Pulse(), *args))
    monkeypatch.setattr(loadgen, "_RATE_PROBE_SEC", 0.05)

    def infer(*arguments):
        capsys.readouterr()
        status = dispatch.main(["infer", f"--output_dir={tmp_path}/out", *map(str, arguments)])
        return status, *capsys.readouterr()

    return infer


def only_record(location):
    (record,) = result_files.read_all(Folder.at(location)).values()
    return record


def check_one_rate(printed, record, location, key):
    """The summary, the record and LoadGen's log give the same tokens/s."""
    logs = Folder.at(location) / record["loadgen"]["logs"]
    detail = logs.read_bytes("mlperf_log_detail.txt").decode()
    logged = re.search(rf'"key": "{key}", "value": ([^,]+),', detail)[1]
    assert re.search(r"^Tokens/s +(\S+)$", printed, re.M)[1] == logged
    assert record["metrics"]["tokens_per_sec"] == float(logged)
    assert b"Result is : VALID" in logs.read_bytes("mlperf_log_summary.txt")


@pytest.mark.slow
def test_offline_in_a_process_of_its_own(trial_of, tmp_path):
    experiment = trial_of("pytorch").parent  # The only trial under a folder is found.
    flags = [*QUICK, "--precision=BF16", "--uncached_baseline", "--output_dir=~/out"]
    done = timetrial("infer", experiment, *flags, env={"HOME": str(tmp_path)})
    assert (done.returncode, done.stderr) == (0, "")
    record = only_record(tmp_path / "out")
    check_one_rate(done.stdout, record, tmp_path / "out", "result_tokens_per_second")
    metrics = record["metrics"]
    assert (record["status"], record["failures"], metrics["ttft_p99_ms"]) == ("ok", [], None)
    assert metrics["speedup_over_uncached"] == (
        metrics["tokens_per_sec"] / metrics["uncached_tokens_per_sec"]
    )
    assert record["dimensions"]["trained_precision"] == "fp32"
    assert record["provenance"]["precision"]["matmul_error"] > 1e-3
    assert record["provenance"]["packages"]["mlcommons-loadgen"]
    assert record["checkpoint"]["step"] == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "trained_in", "served_by"),
    [("server", "jax", "pytorch"), ("interactive", "jax", "jax")],
)
def test_the_latency_scenarios(infer, trial_of, scenario, trained_in, served_by):
    bucket = f"memory://infer/{scenario}"
    flags = [f"--scenario={scenario}", f"--framework={served_by}", f"--output_dir={bucket}"]
    status, out, _ = infer(trial_of(trained_in), *QUICK, *EASY, *flags)
    assert status == 0
    record = only_record(bucket)
    check_one_rate(out, record, bucket, "result_completed_tokens_per_second")
    assert record["dimensions"]["scenario"] == scenario
    assert record["dimensions"]["target_qps"] == 2000
    for name in ("ttft", "tpot"):
        assert 0 < record["metrics"][f"{name}_p50_ms"] <= record["metrics"][f"{name}_p99_ms"]
    judged = record["accuracy"]
    assert (judged["first_tokens_true"], judged["token_counts_true"]) == (True, True)
    assert (judged["agreement"], judged["tokens"]) == (1, 8 * record["loadgen"]["samples"])


@pytest.mark.slow
def test_both_frameworks_checkpoints_read_as_the_same_weights(trial_of):
    one, other = (trained.read_weights(trained.find(str(trial_of(f)), None)) for f in FRAMEWORKS)
    assert list(one) == list(other)
    for name in one:
        np.testing.assert_allclose(one[name], other[name], atol=1e-3)


def test_a_missed_threshold_fails_and_keeps_the_record(infer, trial, tmp_path, monkeypatch):
    monkeypatch.setitem(accuracy.THRESHOLDS, "fp32", accuracy.Threshold(-1, 1.0))
    status, _, err = infer(trial, *QUICK, "--checkpoint_step=5")
    record = only_record(tmp_path / "out")
    assert (status, record["status"], record["loadgen"]["verdict"]) == (1, "failed", "VALID")
    assert record["failures"][0] in err
    assert record["checkpoint"]["step"] == 5


def test_the_pool_is_as_large_as_the_data_allows():
    tokens = np.arange(17 * 40 + 5)
    pool = engine.prompt_pool(TokenStream([tokens]), context=16)
    assert [prompt[0] for prompt in pool] == list(range(0, 17 * 40, 17))
    assert {len(prompt) for prompt in pool} == set(range(2, 9))


def newest(trial, pattern):
    return next((trial / "checkpoint_10").glob(pattern))


def edit_provenance(trial, change):
    meta_data = json.loads((trial / "meta_data_0.json").read_text())
    change(meta_data["provenance"])
    (trial / "meta_data_0.json").write_text(json.dumps(meta_data))


DAMAGE = {
    "match its checksum. --checkpoint_step picks another: 1, 5": (
        lambda t: newest(t, "*weights.pt").write_bytes(b"cut short")
    ),
    "weights.pt is missing": lambda t: newest(t, "*weights.pt").unlink(),
    "json can't be read": lambda t: newest(t, "commit_*").write_text("{"),
    "no complete checkpoint": lambda t: [m.unlink() for m in t.glob("checkpoint_*/commit_*")],
    "none is whole JSON": lambda t: (t / "meta_data_0.json").write_text("{"),
    "flags files": lambda t: edit_provenance(t, lambda p: p.pop("workload")),
    "doesn't fit the model": (
        lambda t: edit_provenance(t, lambda p: p["workload"]["model"].update(width=32))
    ),
    "was trained on": lambda t: edit_provenance(t, lambda p: p["data"].update(fingerprint="x")),
    "there is no trial": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_trial_is_refused(infer, trial, tmp_path, message):
    DAMAGE[message](trial)
    status, _, err = infer(trial)
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
    assert not list(tmp_path.glob("out/*"))


def test_diverged_weights_are_refused(infer, trial, monkeypatch):
    from timetrial.runners.checkpoints import pytorch_files

    read, nan = pytorch_files.read_weights, {"out_norm.weight": np.full(16, np.nan)}
    monkeypatch.setattr(pytorch_files, "read_weights", lambda files: read(files) | nan)
    status, _, err = infer(trial)
    assert status == 2
    assert "out_norm.weight" in err and "diverged" in err


def test_a_folder_that_is_not_one_trial_is_refused(infer, trial):
    assert "--checkpoint_step=5" in infer(trial / "checkpoint_5")[2]
    shutil.copytree(trial, trial.with_name("another"))
    assert "holds 2 trials" in infer(trial.parent)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scenario=ofline", "Did you mean 'offline'?"),
        ("--precision=fp64", "unknown --precision"),
        ("--precision=fp8", "can't be served in fp8"),
        ("--target_qps=5", "is for --scenario=server"),
        ("--scenario=server --uncached_baseline", "is for --scenario=offline"),
        ("--scenario=server --ttft_limit_ms=nan", "must be above 0"),
        ("--scenario=server --target_qps=1e8", "at most 10,000,000 queries"),
        ("--batch_size=0", "must be above 0"),
        ("--checkpoint_step=7", "It has 1, 5, 10."),
        ("--output_dir=", "missing --output_dir"),
        ("--output_dir={trial}/result.json/out", "can't write to"),
    ],
)
def test_bad_flags_are_refused(infer, trial_of, flags, message):
    trial = trial_of("pytorch")
    status, out, err = infer(trial, *(flag.format(trial=trial) for flag in flags.split()))
    assert (status, out) == (2, "")
    assert message in err
