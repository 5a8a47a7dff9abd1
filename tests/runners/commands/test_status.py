"""`timetrial status` and `cancel` on this machine, and the Slurm flags that need no cluster."""

import json
import re
import subprocess
import time

import plugin_kit
import pytest
import trials

from timetrial.common.errors import CommandError
from timetrial.runners import dispatch
from timetrial.runners.base.options import Options
from timetrial.runners.slurm import allocation, node


def status(folder, capsys):
    capsys.readouterr()
    assert dispatch.main(["status", str(folder)]) == 0
    return capsys.readouterr().out


def test_finished_failed_and_killed_trials_are_told_apart(lab, capsys):
    assert lab.run("pytorch", experiment_name="done") == 0
    plugin = plugin_kit.write(lab.path, "pytorch", "def on_step(workload, n): 1 / (n - 3)")
    with pytest.raises(ZeroDivisionError):
        lab.run("pytorch", experiment_name="failed", submission_path=plugin)
    assert lab.run("pytorch", experiment_name="killed", budget_steps=1000) == 0
    killed = lab.trial("pytorch", "killed")
    (killed / "result.json").unlink()
    assert re.search(r"killed\S+ +running +10 +ppl \S+ +0:\d\d:\d\d\n", status(lab.path, capsys))

    owner = json.loads((killed / "owner_0.json").read_text())
    owner["process"]["started"] -= 100  # Another process has its number now.
    (killed / "owner_0.json").write_text(json.dumps(owner))
    shown = status(lab.path, capsys)
    ppl = trials.result(lab.trial("pytorch", "done"))["final"]["validation/ppl"]
    assert re.search(rf"done\S+ +finished +10 +ppl {ppl:.5g} ", shown)
    assert re.search(r"failed\S+ +failed .* ZeroDivisionError", shown)
    assert shown.endswith("1 finished, 1 stopped, 1 failed.\n")
    assert dispatch.main(["status", str(lab.path / "nothing")]) == 2


@pytest.mark.slow
def test_a_local_sweep_shows_its_queue_and_can_be_cancelled(lab, capsys):
    flags = {"tuning_ruleset": "external", "grid": "dropout_rate=[0.0,0.1,0.2]"}
    flags |= {"max_global_steps": None, "budget_steps": 10**6, "eval_every_steps": 500}
    extra = "def on_step(w, n): assert w.dropout_rate or n < 3"
    flags["submission_path"] = plugin_kit.write(lab.path, "pytorch", extra)
    with subprocess.Popen(trials.command("run", *lab.flags("pytorch", **flags))) as sweep:
        while not (lab.trial("pytorch", number=2) / "checkpoint_1").exists():
            assert sweep.poll() is None
            time.sleep(0.1)
        shown = status(lab.path / "run", capsys)
        assert dispatch.main(["cancel", str(lab.path / "run")]) == 0
    assert shown.endswith("1 running, 1 queued, 1 failed.\n")
    assert sweep.returncode == 143
    assert status(lab.path, capsys).endswith("1 stopped, 1 failed.\n")
    assert not (lab.path / ".timetrial").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"executor": None, "slurm_gpus": 4}, "--slurm_gpus needs --executor=slurm"),
        ({"slurm_time": "4h"}, "must be minutes"),
        ({"slurm_time": "4:00"}, "must be minutes"),
        ({"slurm_options": "--time=5"}, "Use --slurm_time"),
        ({"slurm_options": "-p gpu"}, "write '-p' as --name"),
        ({"slurm_account": "a\n#SBATCH --nodes=99"}, "would misread"),
        ({"slurm_log_dir": "logs_%j"}, "without %"),
        ({"slurm_image": "missing.sif"}, "no image at"),
        ({"parallel_trials": 2}, "takes no --parallel_trials"),
    ],
)
def test_a_wrong_slurm_flag_is_refused(lab, capsys, flags, message):
    assert lab.run("pytorch", **{"executor": "slurm"} | flags) == 2
    assert message in capsys.readouterr().err


def test_the_flags_become_sbatchs_options(monkeypatch):
    given = {"slurm_gpus": 4, "slurm_nodes": 2, "slurm_time": "1-0:30:01", "slurm_account": "lab"}
    options = Options(framework="pytorch", slurm_options="--qos=high --hold", **given)
    assert allocation.sbatch_options(options) == {
        **{"account": "lab", "time": "1471", "nodes": "2", "ntasks-per-node": "1"},
        **{"gpus-per-node": "4", "cpus-per-task": "16", "requeue": True, "signal": "TERM@600"},
        **{"qos": "high", "hold": True},
    }
    assert (allocation.ranks_per_node(options), allocation.devices(options)) == (4, 8)
    for name in ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "x")
    assert allocation.kept_variables(options).keys() - {"SLURM_CONF"} == {"SBATCH_PARTITION"}
    assert "%" not in str(allocation.log_home(Options(experiment_dir="100%")))


def test_a_job_that_never_gets_further_isnt_queued_for_ever(tmp_path):
    for has_progressed in (False, False, True, False, False):
        node._check_progress(tmp_path / "tally", has_progressed)
    with pytest.raises(CommandError, match="3 times in a row"):
        node._check_progress(tmp_path / "tally", False)
