"""Running suites: mostly of a stand-in for Python that plays a command, and once for real."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tomli_w
from trials import command

from timetrial.benchmarks import result_files
from timetrial.benchmarks.suite import launching
from timetrial.common import processes
from timetrial.common.storage import Folder
from timetrial.runners import dispatch
from timetrial.runners.trials import provenance

STAND_IN = """
import json, os, pathlib, signal, subprocess, sys, time

out = pathlib.Path(sys.argv[-1].removeprefix("--output_dir="))
with open("calls", "a") as calls:
    print(out.name, file=calls)
act = os.environ.get("ACT")
if act in ("hang", "leave a child"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    nap = [sys.executable, "-c", "import time; time.sleep(600)"]
    sessions = (False, True) if act == "hang" else (False,)
    pids = [os.getpid(), *(subprocess.Popen(nap, start_new_session=s).pid for s in sessions)]
    pathlib.Path("pids.new").write_text(json.dumps(pids))
    os.rename("pids.new", "pids")
    time.sleep(600 * (act == "hang"))
if act == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
if act == "nothing":
    sys.exit()
failing = act == "flaky" and not os.path.exists("fixed")
out.mkdir(parents=True, exist_ok=True)
for row in ("ours", "plain"):
    record = {
        "format_version": 1,
        "status": "failed" if failing else "ok",
        "dimensions": {"contender": row},
        "metrics": {"tokens_per_sec": 100.0, "mfu": None},
        "provenance": {"packages": {}, "git": {"commit": "abc"}, "devices": {"platform": "cpu"}},
    }
    (out / f"{row}_{os.getpid()}.record.json").write_text(json.dumps(record))
if failing:
    sys.exit("error: the disk is on fire\\nmore words")
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def case(name, act="", **keys):
    return {"name": name, "command": "bench", "python": "env", "env": {"ACT": act}} | keys


class Desk:
    def __init__(self, path):
        self.path, self.output = path, str(path / "out")
        (path / "stand_in.py").write_text(STAND_IN)
        start = f'#!/bin/sh\nexec "{sys.executable}" -S stand_in.py "$@"\n'
        script(path / "env/bin/python", start)

    def arguments(self, *cases):
        (self.path / "s.toml").write_text(tomli_w.dumps({"case": cases}))
        return ["suite", str(self.path / "s.toml"), f"--output_dir={self.output}", "--run_id=r"]

    def run(self, *cases, flags=()):
        return dispatch.main([*self.arguments(*cases), *flags])

    @property
    def folder(self):
        return Folder.at(self.output) / "s/r"

    def outcomes(self):
        return {
            n: (r["status"], r["reason"]) for n, r in result_files.read_all(self.folder).items()
        }

    def lines(self):
        return [json.loads(line) for line in self.folder.read_bytes("metrics.jsonl").splitlines()]

    def calls(self):
        return (self.path / "calls").read_text().split()

    def check_processes_ended(self):
        for pid in json.loads((self.path / "pids").read_text()):
            wait_until(lambda pid=pid: has_ended(pid))


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def desk(tmp_path):
    folder = tmp_path / "my suites [1]"
    folder.mkdir()
    return Desk(folder)


@pytest.mark.parametrize("bucket", [False, True])
def test_a_failure_stops_nothing_and_a_retry_adds_no_duplicate(desk, bucket, capsys):
    if bucket:
        desk.output = f"memory://suites/{desk.path.parent.name}"
    cases = [case("flaky", "flaky"), case("gpu", gpus=1), case("good", matrix={"steps": [1]})]
    assert desk.run(*cases) == 1
    assert desk.outcomes() == {
        "flaky": ("failed", "exit status 1: the disk is on fire"),
        "gpu": ("skipped", "it needs 1 GPU, and this machine has 0"),
        "good_steps-1": ("ok", None),
    }
    assert "1 ok, 1 failed, 1 skipped" in capsys.readouterr().out
    assert b"more words" in desk.folder.read_bytes("flaky.log")
    speeds = [(x["metrics"]["case_ok"], x["metrics"].get("tokens_per_sec")) for x in desk.lines()]
    assert speeds == [(0, None), (0, None), (None, None), (1, 100), (1, 100)]

    (desk.path / "fixed").touch()
    assert desk.run(*cases) == 0
    assert desk.calls() == ["flaky", "good_steps-1", "flaky"]
    assert len(desk.outcomes()) == 3
    lines = desk.lines()
    assert all(line.keys() == {"metrics", "dimensions"} for line in lines)
    assert [line["metrics"].get("tokens_per_sec") for line in lines] == [100, 100, None, 100, 100]
    expected = {"suite": "s", "run_id": "r", "name": "good", "steps": 1, "contender": "plain"}
    assert lines[-1]["dimensions"].items() >= expected.items()


def test_a_result_is_not_replaced_or_passed_off_when_its_case_changes(desk, capsys):
    assert desk.run(case("a")) == 0
    assert desk.run(case("a", time_limit_sec=999)) == 0
    assert desk.run(case("a", flags={"steps": 2})) == 2
    assert "has changed since it passed" in capsys.readouterr().err
    assert desk.run(case("a", flags={"steps": 2}), flags=["--run_id=next"]) == 0
    assert desk.calls() == ["a", "a"]


def test_a_result_kept_from_other_packages_is_pointed_out(desk, capsys, monkeypatch):
    assert desk.run(case("a")) == 0
    monkeypatch.setattr(provenance, "_packages", lambda: {"torch": "99"})
    assert desk.run(case("a")) == 0
    assert "have changed since" in capsys.readouterr().err


def test_every_way_to_fail_has_its_reason(desk):
    run = {"workload": "sotu_lm", "submission_path": "adamw", "tuning_ruleset": "self"}
    run["framework"] = "jax"
    status = desk.run(
        case("crash", "crash", command="run", flags=run),
        case("orphan", command="infer", trial="crash"),
        case("absent", python="no/such/python", command="run", flags=run),
        case("unserved", command="infer", trial="absent"),
        case("silent", "nothing"),
        case("slow", at_least={"tokens_per_sec": 101}),
        case("fast", at_most={"tokens_per_sec": 99}),
        case("within", at_least={"tokens_per_sec": 100}, at_most={"tokens_per_sec": 100}),
        case("unmeasured", at_least={"mfu": 0.4}),
        case("typo", at_least={"token_per_sec": 1}),
    )
    expected = {
        "crash": ("failed", "killed by signal 9"),
        "orphan": ("failed", "it serves the trial of crash"),
        "absent": ("skipped", "there is no Python at no/such/python"),
        "unserved": ("skipped", "it serves the trial of absent"),
        "silent": ("failed", "it left no result"),
        "slow": ("failed", "tokens_per_sec is 100, under 101"),
        "fast": ("failed", "tokens_per_sec is 100, over 99"),
        "within": ("ok", ""),
        "unmeasured": ("failed", "mfu has no value"),
        "typo": ("failed", "`at_least` has an unknown metric"),
    }
    found = {n: (s, (why or "")[: len(expected[n][1])]) for n, (s, why) in desk.outcomes().items()}
    assert (status, found) == (1, expected)


def test_a_time_limit_ends_every_process_of_the_case(desk, monkeypatch):
    class Clock:
        """Stands still until the case has started its processes."""

        sleep = time.sleep

        def monotonic():
            return 100.0 * (desk.path / "pids").exists()

    monkeypatch.setattr(processes, "time", Clock)
    monkeypatch.setattr(processes, "GRACE_SEC", 0.2)
    assert desk.run(case("stuck", "hang", time_limit_sec=7), case("next")) == 1
    assert desk.outcomes() == {
        "stuck": ("failed", "over its time limit of 7 s"),
        "next": ("ok", None),
    }
    desk.check_processes_ended()


def test_a_case_that_passes_leaves_no_process_to_slow_the_next(desk):
    assert desk.run(case("untidy", "leave a child")) == 0
    desk.check_processes_ended()


def test_sigterm_ends_the_case_and_starts_no_other(desk):
    script(desk.path / "sleeper", '#!/bin/sh\necho "[$$]" > pids.new\nmv pids.new pids\nsleep 600')
    arguments = desk.arguments(case("long", python="./sleeper"), case("never"))
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, text=True) as suite:
        wait_until((desk.path / "pids").exists)
        suite.terminate()
        assert "1 not started" in suite.communicate(timeout=300)[0]
    assert suite.returncode == 128 + signal.SIGTERM
    assert desk.outcomes() == {"long": ("failed", "interrupted by SIGTERM")}
    desk.check_processes_ended()


@pytest.mark.parametrize(
    ("answer", "visible", "status", "reason"),
    [
        ("echo GPU 0; echo GPU 1", "0,1", "failed", "it ran on a cpu"),
        ("echo GPU 0; echo GPU 1", "1", "skipped", "this machine has 1"),
        ("echo No devices were found; exit 6", "0,1", "skipped", "this machine has 0"),
        ("echo Driver/library version mismatch; exit 18", "0,1", "failed", "version mismatch"),
    ],
)
def test_only_a_lack_of_gpus_skips(desk, monkeypatch, answer, visible, status, reason):
    script(desk.path / "bin/nvidia-smi", f"#!/bin/sh\n{answer}\n")
    monkeypatch.setenv("PATH", str(desk.path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert desk.run(case("a", gpus=2)) == int(status == "failed")
    assert desk.outcomes()["a"][0] == status
    assert reason in desk.outcomes()["a"][1]


def test_tpu_chips_are_told_from_googles_other_devices(desk, monkeypatch):
    for slot, device in enumerate(("0x006f", "0x006f", "0x0042")):
        script(desk.path / f"pci/{slot}/vendor", "0x1ae0\n")
        script(desk.path / f"pci/{slot}/device", f"{device}\n")
    monkeypatch.setattr(launching, "_PCI_DEVICES", desk.path / "pci")
    assert desk.run(case("a", tpus=4)) == 0
    assert desk.outcomes()["a"] == ("skipped", "it needs 4 TPU chips, and this machine has 2")


def test_nothing_runs_in_a_dry_run_or_after_a_mistake(desk, capsys):
    assert desk.run(case("a", matrix={"steps": [1, 2]}), flags=["--dry_run"]) == 0
    assert "bench --steps=2 " in capsys.readouterr().out
    assert desk.run(case("a"), case("b", flags={"stpes": 1})) == 2
    assert desk.run(case("a"), flags=["--run_id=../up"]) == 2
    assert desk.run(case("a"), flags=[f"--output_dir={desk.path}/s.toml/out"]) == 2
    assert not (desk.path / "calls").exists() and not (desk.path / "out").exists()


@pytest.mark.slow
def test_real_commands_train_serve_and_measure(lab):
    desk = Desk(lab.path)
    tiny = {"workload": lab.workload().name, "framework": "pytorch"}  # Beside the suite's file.
    train = tiny | {"submission_path": "adamw", "tuning_ruleset": "self", "max_global_steps": 2}
    train |= {"data_dir": str(lab.data_dir), "num_studies": 1}
    bench = tiny | {"precision": "fp32", "contenders": "ours", "repeats": 1, "steps": 2}
    cases = [
        {"name": "train", "command": "run", "flags": train, "matrix": {"precision": ["bf16"]}},
        {"name": "serve", "command": "infer", "trial": "train", "flags": {"min_duration_sec": 0.1}},
        {"name": "speed", "command": "bench", "flags": bench | {"skip_evals": True}},
    ]
    assert desk.run(*cases) == 0, desk.outcomes()
    trained, served, measured = lines = desk.lines()
    assert all(line["metrics"]["tokens_per_sec"] > 0 for line in lines)
    assert (trained["metrics"]["steps"], trained["metrics"]["reached_target"]) == (2, 0)
    assert (served["dimensions"]["scenario"], served["dimensions"]["precision"]) == (
        "offline",
        "bf16",
    )
    assert measured["dimensions"]["contender"] == "ours"

    # A trial that is trained again makes what was measured on it stale.
    desk.folder.remove("train_bf16.record.json")
    assert desk.run(cases[0] | {"python": "env", "env": {"ACT": "crash"}}, *cases[1:]) == 1
    statuses = {name: status for name, (status, _) in desk.outcomes().items()}
    assert statuses == {"train_bf16": "failed", "serve_bf16": "failed", "speed": "ok"}
