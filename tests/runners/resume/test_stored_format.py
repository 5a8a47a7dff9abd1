"""Trials that format version 1 wrote must open in every later release. Never write them again."""

import json
import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import resume_kit
import trials

import timetrial
from timetrial.runners import dispatch
from timetrial.runners.checkpoints import names

STORED = Path(__file__).parent / "format_version_1"


@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
def test_a_stored_trial_resumes(lab, capsys, framework):
    shutil.copytree(STORED / "runs", lab.path, dirs_exist_ok=True)
    # Under another name, so that the checkpoint's classes are not where it says.
    plugin = shutil.copy(STORED / f"with_{framework}.py", lab.path / "renamed.py")
    flags = {"workload": STORED / "stored.toml", "submission_path": plugin, "eval_every_steps": 5}
    assert lab.run(framework, experiment_name="old", resume_last_run=True, **flags) == 0
    assert "Resuming at step 5," in capsys.readouterr().out
    unbroken = json.loads((STORED / "unbroken_losses.json").read_text())[framework]
    # Another processor rounds differently.
    assert trials.losses(lab.trial(framework, "old", workload="stored")) == pytest.approx(
        {int(step): loss for step, loss in unbroken.items()}, rel=1e-5
    )


@pytest.mark.parametrize("framework", trials.SLOW_IN_JAX)
@pytest.mark.parametrize("baseline", ["adamw", "nadamw", "muon", "schedule_free_adamw"])
def test_so_does_a_stored_trial_of_each_baseline(lab, capsys, baseline, framework):
    shutil.copytree(STORED / "baselines" / baseline, lab.path / "run")
    flags = {"workload": STORED / "stored.toml", "submission_path": baseline, "eval_every_steps": 5}
    assert lab.run(framework, resume_last_run=True, **flags) == 0
    assert "Resuming at step 5," in capsys.readouterr().out
    unbroken = json.loads((STORED / "unbroken_baseline_losses.json").read_text())[baseline]
    trial = lab.trial(framework, workload="stored")
    assert trials.losses(trial) == pytest.approx(
        {int(step): loss for step, loss in unbroken[framework].items()}, rel=1e-5
    )
    assert not [mark for mark in trials.result(trial)["non_standard"] if "restore" in mark]


def test_a_stored_pytorch_trial_and_a_new_one_are_of_one_workload(lab):
    shutil.copytree(STORED / "baselines" / "adamw", lab.path / "runs" / "old")
    flags = {"workload": STORED / "stored.toml", "eval_every_steps": 5, "max_global_steps": 1}
    assert lab.run("pytorch", experiment_name="runs/new", **flags) == 0
    assert set(timetrial.load(lab.path / "runs").trials.workload) == {"stored"}


def test_stored_trials_are_scored(tmp_path):
    targets = tmp_path / "targets.json"
    easy = {"target_metric_name": "ppl", "validation_target_value": 200}
    targets.write_text(json.dumps({"workloads": {"stored": easy}}))
    arguments = [f"--submission_directory={STORED}/runs", f"--workload_targets={targets}"]
    assert dispatch.main(["score", *arguments, f"--output_dir={tmp_path}"]) == 0
    table = (tmp_path / "time_to_targets.csv").read_text()
    for trial in STORED.glob("runs/old/*/trial_1"):
        assert trials.rows(trial)[-1]["score"][:6] in table


@pytest.mark.parametrize("framework", trials.SLOW_IN_JAX)
def test_ordinary_state_needs_no_pickle_and_none_of_our_private_names(lab, framework):
    assert lab.run(framework, max_global_steps=1) == 0
    (checkpoint,) = resume_kit.checkpoints(lab.trial(framework))
    tree = checkpoint.read(0, only="state")["state.json"].decode()
    assert '"kind":"numpy"' in tree
    assert '"kind":"pickle"' not in tree
    assert set(re.findall(r'"timetrial\.([\w.]+)', tree)) <= {"submissions.pytorch_recipe"}


def test_a_class_is_found_after_its_module_has_moved(monkeypatch):
    home = types.ModuleType("shelf._src.new")
    home.State = type("State", (), {})
    monkeypatch.setitem(sys.modules, home.__name__, home)
    assert names.look_up("shelf._src.old:State") is home.State
    assert names.look_up("renamed_shelf.new:State") is home.State
    assert names.look_up("elsewhere.old:State") is None

    rival = types.ModuleType("shelf.other")
    rival.State = type("State", (), {})
    monkeypatch.setitem(sys.modules, rival.__name__, rival)
    assert names.look_up("shelf._src.old:State") is None
