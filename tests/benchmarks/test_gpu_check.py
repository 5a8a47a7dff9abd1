"""`make gpu-check` and its neighbours, as far as a machine with no GPU can run them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from trials import ROOT

from timetrial.benchmarks.gpu_check import checks
from timetrial.benchmarks.suite import launching
from timetrial.common import processes


def make(*arguments, cwd=ROOT):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTEST_"))}
    return subprocess.run(["make", *arguments], cwd=cwd, env=env, capture_output=True, text=True)


def gpu_check(folder):
    done = make("gpu-check", f"PYTHON={sys.executable}", f"OUTPUT_DIR={folder / 'out'}")
    (records,) = (folder / "out").iterdir()
    assert (records / "verdict.txt").read_text() in done.stdout
    outcomes = json.loads((records / "verdict.record.json").read_text())["checks"]
    return done.returncode, {each.pop("check"): each for each in outcomes}


def test_with_no_gpu_it_fails(tmp_path):
    status, outcomes = gpu_check(tmp_path)
    assert status != 0
    assert outcomes == {"GPU": {"passed": False, "detail": "none is visible, so no test ran"}}


@pytest.mark.slow
def test_with_a_gpu_that_cant_be_used_every_check_runs_and_says_why(tmp_path, nvidia_smi):
    nvidia_smi()
    status, outcomes = gpu_check(tmp_path)
    assert status != 0
    passed = [name for name, each in outcomes.items() if each["passed"]]
    assert passed == ["GPU", "resume pytorch", "resume jax"], outcomes
    assert "driver 580" in outcomes["probe jax"]["detail"]
    assert "can't use this machine's GPU" in outcomes["bench"]["detail"]
    assert outcomes["tests"]["detail"].startswith("0 passed, 0 failed")


def test_bench_gets_the_time_that_is_left(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(launching, "run", lambda *arguments: calls.append(arguments))
    assert checks.bench(checks.Bed(tmp_path, lambda: 215, processes.Stop())).passed
    assert not checks.bench(checks.Bed(tmp_path, lambda: 9, processes.Stop())).passed
    ((command, *_, limit_sec, _),) = calls
    assert (command[-1], limit_sec) == ("--time_limit_sec=200", 215)


def test_gpu_tests_that_all_skip_are_a_failure():
    command = [sys.executable, "-m", "pytest", "--gpu", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "no GPU test ran" in done.stdout


@pytest.mark.parametrize("kind", ["gpu", "tpu", "peer"])
def test_an_environment_is_whole_or_gone_and_outlives_a_failed_update(tmp_path, kind):
    shutil.copy(ROOT / "Makefile", tmp_path)
    # Stands in for Python and pip, so that nothing is asked of any registry.
    python = tmp_path / "python"
    python.write_text(
        "#!/bin/sh\ncase $1 in\n-m) mkdir -p $3/bin; cp $0 $3/bin/python; cp $0 $3/bin/pip;;\n"
        "install) test -e works;;\nesac\n"
    )
    python.chmod(0o755)
    stamp = tmp_path / f".venv-{kind}" / f".has-{kind}"
    for name in ("constraints.txt", "constraints-peer.txt", "setup.cfg"):
        (tmp_path / name).touch()

    def succeeds():
        return make(f"{kind}-env", f"PYTHON={python}", cwd=tmp_path).returncode == 0

    assert not succeeds() and not stamp.parent.exists()
    (tmp_path / "works").touch()
    assert succeeds() and stamp.exists()
    (tmp_path / "works").unlink()
    os.utime(stamp, (0, 0))
    assert not succeeds() and stamp.exists()
