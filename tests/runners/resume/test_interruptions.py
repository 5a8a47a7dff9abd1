"""Real signals to a real process, and what the clock and the logs make of them."""

import contextlib
import json
import signal
import textwrap

import plugin_kit
import pytest
import resume_kit
import trials

from timetrial.common import interrupts
from timetrial.runners.backends import pytorch as pytorch_backend
from timetrial.runners.base.clock import Clock
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import scheduling
from timetrial.runners.sweeps.request import Request
from timetrial.runners.trials import trial as trial_runner

# Training goes on from what prepare_for_eval returns, so each extra call would show.
SHRINKS = """
def prepare_for_eval(current_param_container, optimizer_state, model_state, **unused):
    current_param_container.out_norm.weight.data *= 0.9
    return optimizer_state, current_param_container, model_state
"""


def unbroken_and_flags(lab, framework, extra=""):
    plugin = plugin_kit.write(lab.path, framework, resume_kit.FAULTS + extra)
    assert lab.run(framework, submission_path=plugin, experiment_name="unbroken") == 0
    unbroken = resume_kit.ending(lab.trial(framework, "unbroken"))
    return unbroken, {"submission_path": plugin, "resume_last_run": True}


def assert_logged_once(trial):
    rows = resume_kit.rows(trial, "measurements.csv")
    assert [int(row["own"]) for row in rows if row["own"]] == list(range(10))
    assert [int(row["global_step"]) for row in rows if row["score"]] == [1, 5, 10]


def test_a_kill_in_the_middle_of_a_save_changes_nothing(lab):
    """JAX's turn is in the test of two hosts."""
    framework = "pytorch"
    unbroken, flags = unbroken_and_flags(lab, framework)
    trial = lab.trial(framework)
    fault = {"FAULT": "SIGKILL checkpoint_10/.*arrays 0"}
    killed = trials.timetrial("run", *lab.flags(framework, **flags), env=fault)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert list(trial.glob("checkpoint_10/.*arrays*.partial"))
    assert resume_kit.steps(trial) == [1, 5]
    before = resume_kit.rows(trial)
    assert len(before) == 3
    (trial / ".measurements.csv.0a1b2c3d.partial").touch()

    assert lab.run(framework, **flags) == 0
    assert resume_kit.ending(trial) == unbroken
    assert_logged_once(trial)
    assert resume_kit.rows(trial)[:2] == before[:2]
    assert all(file.name.count("1-") for file in (trial / "checkpoint_10").iterdir())
    assert not list(trial.rglob("*.partial"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_the_step_that_it_arrives_in(lab, monkeypatch, capsys, name):
    unbroken, flags = unbroken_and_flags(lab, "pytorch", SHRINKS)
    trial = lab.trial("pytorch")
    # After an ordinary step, and then after one that an eval is due for.
    for step in (3, 5):
        monkeypatch.setenv("FAULT", f"{name} {step - 1} 0")
        assert lab.run("pytorch", **flags) == 128 + getattr(signal, name)
        assert trials.result(trial)["status"] == "interrupted"
        assert resume_kit.steps(trial)[-1] == step
    assert "Add --resume_last_run to continue." in capsys.readouterr().out
    monkeypatch.delenv("FAULT")
    assert lab.run("pytorch", **flags) == 0
    assert resume_kit.ending(trial) == unbroken
    assert_logged_once(trial)
    assert trials.result(trial)["preemption_count"] == 2


def test_an_eval_cut_short_is_redone_without_preparing_twice(lab, monkeypatch):
    during_prepare = """
plain_prepare = prepare_for_eval
def prepare_for_eval(global_step, **arguments):
    seen.append(global_step)
    if WHERE == "99" and global_step == 5:
        strike()
    return plain_prepare(**arguments)
"""
    unbroken, flags = unbroken_and_flags(lab, "pytorch", SHRINKS + during_prepare)
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "SIGTERM 99 0")
        assert lab.run("pytorch", **flags) == 143
    assert list(trials.losses(lab.trial("pytorch"))) == [1]
    assert lab.run("pytorch", **flags) == 0
    assert plugin_kit.seen == [1, 5, 10] * 2
    assert resume_kit.ending(lab.trial("pytorch")) == unbroken


@pytest.mark.parametrize(
    ("compiling", "scores", "recompile"),
    [
        ([], [20, 24, 59], 0),
        ([(0, 10), (2, 3), (9, 12)], [20, 24, 47], 12),
        ([(0, 31)], [20, 24, 29], 30),
    ],
)
def test_the_clock_continues_and_a_resume_is_spared_only_its_compiling(
    lab, monkeypatch, compiling, scores, recompile
):
    @contextlib.contextmanager
    def timing_compilation(self):
        yield (spans := [])
        spans += compiling

    def run(first_step_sec):
        monkeypatch.setenv("FIRST", str(first_step_sec))
        ticks = "import os\ndef on_step(*_): seen.append(1 if seen else int(os.environ['FIRST']))"
        plugin = plugin_kit.write(lab.path, "pytorch", ticks)
        options = run_flags.parse(lab.flags("pytorch", submission_path=plugin, resume_last_run=1))
        (job,) = scheduling.jobs_of(Request.of(options))
        return trial_runner.run(job, Clock(lambda: 1000.0 + sum(plugin_kit.seen))).result

    monkeypatch.setattr(pytorch_backend.Backend, "timing_compilation", timing_compilation)
    run(first_step_sec=20)
    resume_kit.rewind(lab.trial("pytorch"), 5)
    result = run(first_step_sec=31)
    assert [float(row["score"]) for row in trials.rows(lab.trial("pytorch"))] == scores
    assert (result["time_buckets_sec"]["recompile"], result["wall_time_sec"]) == (recompile, 59)


@pytest.mark.parametrize(
    ("framework", "source", "compiles"),
    [
        ("pytorch", "", False),
        ("pytorch", "double = torch.compile(lambda x: 2 * x, backend='eager')", True),
        ("jax", "", True),
    ],
)
def test_each_framework_reports_when_it_compiles(lab, framework, source, compiles):
    calls = """
        def on_step(*unused):
            with torch.compiler.set_stance("default"):
                double(torch.ones(1))
    """
    source += textwrap.dedent(calls) * bool(source)
    flags = {"submission_path": plugin_kit.write(lab.path, framework, source), "skip_evals": True}
    for steps in (1, 2):
        assert lab.run(framework, max_global_steps=steps, resume_last_run=True, **flags) == 0
    assert (trials.result(lab.trial(framework))["time_buckets_sec"]["recompile"] > 0) == compiles


def test_only_a_second_ctrl_c_some_time_later_gives_up(monkeypatch):
    stop, times = interrupts.StopRequest(), iter([0.0, 0.1, 5.0])
    monkeypatch.setattr(interrupts, "time", type("Time", (), {"monotonic": times.__next__}))
    stop(signal.SIGINT)
    stop(signal.SIGINT)  # A launcher's echo of the first.
    stop(signal.SIGTERM)
    assert stop.signal == signal.SIGINT
    with pytest.raises(KeyboardInterrupt):
        stop(signal.SIGINT)


@pytest.mark.slow
def test_a_sweep_stops_at_a_signal_and_then_skips_its_finished_trials(lab):
    (lab.path / "points.json").write_text(json.dumps([{"learning_rate": r} for r in (0.1, 0.2)]))
    flags = {
        "submission_path": plugin_kit.write(lab.path, "pytorch", resume_kit.FAULTS),
        "tuning_ruleset": "external",
        "tuning_search_space": lab.path / "points.json",
        "num_tuning_trials": 2,
        "resume_last_run": True,
    }
    first, second = (lab.trial("pytorch", number=n) for n in (1, 2))
    stopped = trials.timetrial(
        "run", *lab.flags("pytorch", **flags), env={"FAULT": "launcher-SIGTERM 6 0"}
    )
    assert stopped.returncode == 143, stopped.stderr
    assert resume_kit.steps(first) == [1, 5, 7]
    assert not second.exists()

    assert lab.run("pytorch", hparam_end_index=1, **flags) == 0
    files = {file: file.stat().st_mtime_ns for file in first.rglob("*")}
    # Without a seed, which the finished trial then supplies.
    rest = trials.timetrial("run", *lab.flags("pytorch", rng_seed=None, **flags))
    assert rest.returncode == 0, rest.stderr
    assert "1 of 2 trials are finished, and skipped" in rest.stdout
    assert files == {file: file.stat().st_mtime_ns for file in first.rglob("*")}
    assert trials.result(second)["provenance"]["seed"]["rng_seed"] == 0
