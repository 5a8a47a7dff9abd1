"""The command itself runs in the test of the walk-through."""

import dataclasses

import pytest

from timetrial.common.errors import CommandError
from timetrial.runners import dispatch
from timetrial.runners.commands import calibrate
from timetrial.workloads.families.lm.workload import SOTU_LM

WORKLOAD = dataclasses.replace(SOTU_LM, step_hint=102)


def run(at_target=7.0, at_end=6.0, training_sec=100.0, eval_sec=0.1):
    return calibrate.Run({1: 250.0, 75: at_target, 102: at_end}, training_sec, eval_sec)


def test_the_worst_seed_sets_the_target_and_the_slowest_the_budget():
    runs = [run(7.0, training_sec=101), run(7.1201), run(6.5)]
    calibrated, note = calibrate.derive(WORKLOAD, runs, budget_factor=1.5)
    assert (calibrated.target, calibrated.budget_sec, calibrated.eval_period_sec) == (
        7.13,
        160,
        4.1,
    )
    assert (note["target_step"], note["ppl_at_target_step"]) == (75, [7.0, 7.1201, 6.5])


@pytest.mark.parametrize(("eval_sec", "period_sec", "warns"), [(1, 12, False), (10, 25, True)])
def test_slow_evals_lengthen_the_period_up_to_a_quarter(eval_sec, period_sec, warns, capsys):
    calibrated, _ = calibrate.derive(WORKLOAD, [run(eval_sec=eval_sec)], 1.5)
    assert calibrated.eval_period_sec == period_sec
    assert ("num_validation_examples" in capsys.readouterr().err) == warns


def test_a_baseline_that_learns_nothing_sets_no_target():
    with pytest.raises(CommandError, match="no better than at step 1"):
        calibrate.derive(WORKLOAD, [run(), run(300.0)], 1.5)


def test_a_baseline_that_overfits_gets_a_warning(capsys):
    calibrate.derive(WORKLOAD, [run(at_end=8.0)], 1.5)
    assert "overfitting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--num_seeds=1", "at least 2"),
        ("--budget_factor=0.5", "at least 1"),
        ("--output=tiny.toml", "exists already"),
        ("--output=absent/out.toml", "can't write"),
        ("--output=out.json", "ends in .toml"),
    ],
)
def test_a_mistake_is_refused_before_any_run(lab, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(lab.path)
    assert dispatch.main(["calibrate", f"--workload={lab.workload()}", flag]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in lab.path.iterdir()] == ["tiny.toml"]


def test_seeds_that_disagree_get_a_warning(capsys):
    calibrate.derive(WORKLOAD, [run(5.49, 5.0), run(5.60, 5.0)], 1.5)
    assert "disagree" not in capsys.readouterr().err
    calibrate.derive(WORKLOAD, [run(value, 5.0) for value in (19.6, 13.1, 16.9)], 1.5)
    assert "the seeds disagree: their ppl at step 75 is 13.1, 16.9, 19.6" in capsys.readouterr().err
