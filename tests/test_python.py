"""`import timetrial`."""

import runpy
import subprocess
import sys

import numpy as np
import plugin_kit
import pytest
import trials

import timetrial

pytestmark = pytest.mark.slow


@pytest.fixture
def flags(lab):
    places = {"data_dir": lab.data_dir, "experiment_dir": lab.path / "runs"}
    return places | {"framework": "pytorch", "submission_path": "adamw", "workload": lab.workload()}


def test_a_script_needs_no_guard_and_never_loads_a_framework(lab, flags):
    script = lab.path / "script.py"
    script.write_text(f"""
import sys, timetrial
flags = { {name: str(value) for name, value in flags.items()}!r}
first, again = (timetrial.run(budget_steps=3, rng_seed=0, **flags) for _ in range(2))
assert first["final"]["validation/loss"] == again["final"]["validation/loss"]
runs = timetrial.load(flags["experiment_dir"])
print(*runs.trials.entry, {{"torch", "jax"}} & sys.modules.keys())
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["adamw_fp32 adamw_fp32_2 set()"], done.stderr


def test_on_eval_runs_in_the_caller_off_the_clock_and_can_stop_the_trial(lab, flags):
    steps = []

    def on_eval(row):
        steps.append(row["global_step"])
        assert trials.rows(lab.path / row["folder"])[-1]["score"] == str(row["score"])
        return row["global_step"] == 5

    hparams = {"learning_rate": np.float32(0.5)}
    result = timetrial.run(hparams=hparams, on_eval=on_eval, budget_steps=50, **flags)
    assert (steps, result["status"], result["stopped_by_caller"]) == ([1, 5], "stopped", True)
    # The clock didn't run between the last eval, which the caller saw, and the end.
    assert result["time_buckets_sec"]["training"] == result["final"]["score"]
    assert result["provenance"]["hyperparameters"] == {"learning_rate": 0.5}


def test_several_trials_give_a_list(flags):
    results = timetrial.run(grid={"learning_rate": [0.1, 0.2]}, budget_steps=2, **flags)
    assert [result["provenance"]["hyperparameters"]["learning_rate"] for result in results] == [
        0.1,
        0.2,
    ]


def test_mistakes_and_failures_are_raised(lab, flags):
    with pytest.raises(timetrial.Error, match="Did you mean '--budget_steps'"):
        timetrial.run(budget_step=3, **flags)
    with pytest.raises(timetrial.Error, match="unknown hyperparameter 'rate'"):
        timetrial.run(hparams={"rate": 1}, **flags)
    assert not list(lab.path.glob("runs/**/trial_*"))
    flags["submission_path"] = plugin_kit.write(lab.path, "pytorch", "def on_step(*unused): 1 / 0")
    with pytest.raises(timetrial.Error, match="ZeroDivisionError"):
        timetrial.run(**flags)


def test_the_optuna_example_prunes_and_its_trials_are_one_entry(lab, flags):
    search = runpy.run_path(str(trials.ROOT / "examples" / "optuna_search.py"))["search"]
    study = search(trials=5, steps=20, **flags)
    pruned = [trial.state.name == "PRUNED" for trial in study.trials]
    found = timetrial.load(lab.path / "runs").trials
    assert any(pruned) and found.entry.tolist() == ["adamw_fp32"] * 5
    assert found.learning_rate.tolist() == [trial.params["learning_rate"] for trial in study.trials]
    assert found.final_validation_loss.min() == study.best_value
    assert [steps < 20 for steps in found.steps] == pruned
