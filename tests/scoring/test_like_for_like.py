"""What must not pass for a difference: the evals' cadence, batches a call, and an emulation."""

import math

import numpy as np
import pytest
import synthetic_runs as runs
from synthetic_runs import compare, find, write_trial

from timetrial.scoring import frames, wording

CROSSINGS = [215, 222, 268, 274, 321, 329]
CURVES = {
    "convex": lambda left: 0.8 * ((1 - left) ** -0.3 - 1),
    "concave": lambda left: 0.1 * (1 - (1 - left) ** 3),
    "cliff": lambda left: 0.5 if left > 0 else -0.01,
}


def write_curves(experiment, shape, every, scale=1.0, **options):
    for study, crossing in enumerate(CROSSINGS):
        steps = [1, *range(every, 401, every)]
        above = (CURVES[shape](1 - step / (scale * crossing)) for step in steps)
        evals = [(s / 10, runs.TARGET * math.exp(a)) for s, a in zip(steps, above, strict=True)]
        write_trial(experiment, evals, study=study, rules__eval_every_steps=every, **options)


@pytest.mark.parametrize("shape", CURVES)
def test_the_same_curves_at_two_cadences_get_no_direction(tmp_path, shape):
    for workload in "ab":
        write_curves(tmp_path / "base", shape, 5, workload=workload)
        write_curves(tmp_path / "new", shape, 50, workload=workload)
    for key in ("seconds", "steps", "tokens"):
        found = find(tmp_path, key, "base")
        compared, mean = found.workloads[0].compared[key]["new"], found.means["new"]
        assert compared.is_paired and compared.interval.low < 0 < compared.interval.high
        assert mean.interval.low < 1 < mean.interval.high


def test_evals_at_one_share_of_the_steps_are_one_cadence(tmp_path):
    for name, every, scale in (("base", 10, 1), ("new", 5, 0.5)):
        write_curves(tmp_path / name, "convex", every, scale)
    base, new = find(tmp_path, "steps").workloads[0].samples["steps"].values()
    assert base.against(new) is base


def test_a_loss_between_evals_gets_no_direction_from_them(tmp_path):
    for name, every in (("base", 5), ("new", 50)):
        for study, crossing in enumerate(CROSSINGS):
            evals = runs.learning_curve(crossing, 225 if every == 5 else 250, every)
            write_trial(tmp_path / name, evals, study=study, rules__eval_every_steps=every)
    found = compare(tmp_path, "loss")
    assert found.is_paired and found.effect > 0 > found.interval.low


@pytest.mark.parametrize("key", ["seconds", "steps"])
def test_smooth_curves_at_one_cadence_resolve_less_than_a_gap(tmp_path, key):
    write_curves(tmp_path / "base", "convex", 20)
    write_curves(tmp_path / "new", "convex", 20, scale=1.03)
    found = compare(tmp_path, key)
    assert wording.verdict(found) == "slower"
    assert found.interval.low < math.log(1.03) < found.interval.high


def test_entries_that_tie_at_an_eval_are_shown_at_their_crossings(tmp_path):
    for steps in (260, 290):
        write_trial(tmp_path / str(steps), runs.learning_curve(steps, 300, every=50))
    found = find(tmp_path)
    shown = [sample.median for sample in found.workloads[0].samples["seconds"].values()]
    assert shown == pytest.approx([26, 29], rel=0.01)
    trials = frames.of_board(found.board).trials
    assert (list(trials.interpolated_time_sec), list(trials.time_to_target_sec)) == (
        shown,
        [30, 30],
    )


def write_batches(experiment, per_call, calls):
    """Four studies on one learning curve, whatever the batches a call. A batch has 100 tokens."""
    options = {"workload__model": {"context": 25}, "execution__batch_size": 4}
    options |= {"rules__budget_steps": calls, "submission__sha256": str(per_call) * 64}
    for study in range(4):
        evals = runs.learning_curve(200 + 10 * study, calls * per_call, every=30)[1:]
        folder = write_trial(experiment, evals, study=study, **options)
        rows = ((round(t * 10), t, ppl) for t, ppl in evals)
        lines = (f"{n // per_call},{t},{n * 100},{np.log(ppl)},{ppl}\n" for n, t, ppl in rows)
        (folder / "eval_measurements.csv").write_text(runs.HEADER + "".join(lines))


def test_steps_count_batches_and_so_does_a_budget(tmp_path):
    write_batches(tmp_path / "base", 1, 300)
    write_batches(tmp_path / "new", 3, 100)
    write_batches(tmp_path / "thrice", 3, 300)
    found = find(tmp_path, baseline="base")
    (workload,) = found.workloads
    assert [one.effect for one in workload.compared["steps"].values()] == [0, 0]
    assert workload.compared["loss"]["new"].effect == 0
    assert workload.compared["loss"]["thrice"].doubt == "different budgets"
    assert workload.samples["loss"]["thrice"].measure.basis == "at the budget of 900 steps"
    assert list(frames.of_board(found.board).trials.steps[::4]) == [300, 300, 900]
    assert (
        "new draws up to 3 batches a call" in wording.notes(workload.samples["steps"].values())[0]
    )


EMULATED = {"precision__mode": "tf32", "precision__realisation": "emulated_tf32"}


@pytest.mark.slow
def test_an_emulated_mode_has_no_verdict_or_score_in_seconds(tmp_path, capsys):
    for workload in "ab":
        runs.write_studies(tmp_path / "runs/base", [40, 41, 42, 43], workload=workload)
        runs.write_studies(tmp_path / "runs/new", [20, 21, 22, 23], workload=workload, **EMULATED)
    runs.score(tmp_path / "runs", tmp_path, "--baseline=base")
    assert runs.read_table(tmp_path / "scores.csv") == {"base": {"score": pytest.approx(1)}}
    tables = [(tmp_path / name).read_text() for name in ("tables.md", "tables.tex")]
    for page in (capsys.readouterr().out, *tables):
        assert "none: emulated" in page and "none: tf32 is emulated" in page
        assert "1.93x" not in page
    assert "not resolved: tf32 is emulated" in (tmp_path / "report.html").read_text()
    found = find(tmp_path / "runs", "steps", "base")
    assert wording.mean(found.means["new"])[0] == "1.93x on 2"
    (effect,) = found.workloads[0].effects
    doubts = [effect.changes[key].doubt for key in ("steps", "seconds", "pace")]
    assert doubts == ["", "tf32 is emulated", "tf32 is emulated"]


@pytest.mark.slow
def test_runs_that_are_all_emulated_get_every_output(tmp_path):
    for workload in "ab":
        runs.write_studies(tmp_path / "runs/a", [20], workload=workload, **EMULATED)
    runs.score(tmp_path / "runs", tmp_path)
    assert (tmp_path / "scores.csv").read_text() == "submission,score\n"
    assert "none: emulated" in (tmp_path / "report.html").read_text()
