"""A resume with another plug-in than the one that began the trial."""

import shutil
import tomllib
from pathlib import Path

import plugin_kit
import pytest
import trials

from timetrial.runners import dispatch

LAZY = "def step(workload, state, model, *unused): state['optimizer'].state[model]['new']"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def resume(lab, framework, old="", new="", extra="", **flags):
    plugin = plugin_kit.write(lab.path, framework, extra)
    assert old in plugin.read_text()
    plugin.write_text(plugin.read_text().replace(old, new))
    return lab.run(framework, submission_path=plugin, resume_last_run=True, **flags)


def test_saved_settings_win_and_the_run_says_so(lab, capsys):
    assert resume(lab, "pytorch", experiment_name="whole") == 0
    assert resume(lab, "pytorch", max_global_steps=5) == 0
    assert resume(lab, "pytorch", "else 0.1", "else 0.7") == 0
    assert "such as a learning rate, win over the edited" in capsys.readouterr().err
    assert trials.losses(lab.trial("pytorch")) == trials.losses(lab.trial("pytorch", "whole"))
    result = trials.result(lab.trial("pytorch"))
    assert "the plug-in changed during the trial" in result["non_standard"]
    assert [row["preemption_count"] for row in trials.rows(lab.trial("pytorch"))] == ["0", "0", "1"]
    assert "else 0.7" in (lab.trial("pytorch") / "source_1/plugin.py").read_text()


@pytest.mark.parametrize(
    ("framework", "edit", "message"),
    [
        ("pytorch", {"old": "optim.SGD", "new": "optim.RMSprop"}, "was SGD, and is now RMSprop"),
        ("pytorch", {"old": '"optimizer"', "new": '"sgd"'}, "was SGD, and is now missing"),
        ("pytorch", {"extra": LAZY}, "its step raised KeyError: 'new'"),
        ("jax", {"old": "sgd(0.1, momentum=0.9)", "new": "lion(0.1)"}, "optimizer_state[0] was"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_is_touched(
    lab, capsys, framework, edit, message
):
    assert resume(lab, framework, max_global_steps=1) == 0
    before = contents(lab.trial(framework))
    assert resume(lab, framework, **edit) == 2
    assert message in capsys.readouterr().err
    assert contents(lab.trial(framework)) == before


def test_so_is_the_first_releases(lab, capsys):
    stored = Path(__file__).parent / "format_version_1"
    shutil.copytree(stored / "runs", lab.path, dirs_exist_ok=True)
    plugin = lab.path / "edited.py"
    plugin.write_text((stored / "with_pytorch.py").read_text().replace("AdamW", "Adamax"))
    flags = {"workload": stored / "stored.toml", "submission_path": plugin, "eval_every_steps": 5}
    assert lab.run("pytorch", experiment_name="old", resume_last_run=True, **flags) == 2
    assert "was AdamW, and is now Adamax" in capsys.readouterr().err


@pytest.mark.slow
def test_calibrate_derives_its_file_again_but_not_for_another_baseline(lab, capsys):
    flags = [f"--workload={lab.workload(step_hint=12)}", f"--data_dir={lab.data_dir}"]
    flags += [f"--experiment_dir={lab.path}/runs", "--num_seeds=2", "--resume_last_run"]
    output = lab.path / "tiny_calibrated.toml"
    assert dispatch.main(["calibrate", *flags]) == 0
    runs = contents(lab.path / "runs")

    assert dispatch.main(["calibrate", *flags, "--budget_factor=50"]) == 0
    assert dispatch.main(["calibrate", *flags, "--submission_path=muon", "--overwrite"]) == 2
    assert "is a run of another baseline" in capsys.readouterr().err
    note = tomllib.loads(output.read_text())["calibration"]
    assert (note["submission"], note["budget_factor"]) == ("adamw", 50)
    assert contents(lab.path / "runs") == runs
