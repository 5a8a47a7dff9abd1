"""Steps, tokens and loss: where each is read, and what can be compared."""

import math

import pytest
import synthetic_runs as runs
from synthetic_runs import compare, find, load, only_result, sample_of, write_trial

from timetrial.common.errors import UsageError
from timetrial.scoring import wording

NO_TARGET = {"rules__target": None, "rules__budget_steps": 100}


def of_losses(*pairs):
    return [(seconds, math.exp(loss)) for seconds, loss in pairs]


def write_finals(experiment, losses, **options):
    """A study for each final loss. None diverges after a good start."""
    for study, loss in enumerate(losses):
        evals = of_losses((1, 5), (8, 1)) if loss is None else of_losses((1, 5), (10, loss))
        status = "diverged" if loss is None else None
        write_trial(experiment, evals, study=study, status=status, **NO_TARGET | options)


def losses(root):
    (workload,) = find(root, "loss").workloads
    return workload.label("loss"), {n: s.median for n, s in workload.samples["loss"].items()}


def test_seconds_steps_and_tokens_are_interpolated_in_the_loss(tmp_path):
    write_trial(tmp_path, [(1, 200.0), (18, 20.0), (20, 5.0)])
    result = only_result(load(tmp_path))
    assert list(sample_of(result, "steps").studies[0]) == pytest.approx([190, 180, 200])
    assert sample_of(result, "tokens").median == pytest.approx(19_000)
    assert sample_of(result, "seconds").median == pytest.approx(19)
    assert result.time_sec == 20


def test_a_rising_metric_is_interpolated_too(tmp_path):
    write_trial(tmp_path, [(9, 0.8), (10, 1.2)], **runs.user_workload())
    assert sample_of(only_result(load(tmp_path)), "steps").median == pytest.approx(92.5)


@pytest.mark.parametrize(
    ("evals", "reading"),
    [
        ([(2, 20.0), (20, 5.0)], [110, 20, 200]),
        ([(20, 5.0)], [200, 0, 200]),
        ([(18, math.nan), (20, 5.0)], [200, 180, 200]),
        ([(18, 20.0)], [math.inf, 180, math.inf]),
    ],
)
def test_what_the_evals_leave_open_stays_in_the_interval(tmp_path, evals, reading):
    write_trial(tmp_path, evals)
    found = sample_of(only_result(load(tmp_path)), "steps")
    assert list(found.studies[0]) == pytest.approx(reading)


def test_fewer_steps_can_take_more_seconds_and_more_tokens(tmp_path):
    runs.write_budget_studies(tmp_path / "base", [300, 305, 310, 315])
    slow = {"steps_per_sec": 4, "execution__batch_size": 64}
    runs.write_budget_studies(tmp_path / "new", [170, 175, 180, 185], **slow)
    keys = ("seconds", "steps", "tokens", "loss")
    found = [wording.verdict(compare(tmp_path, key)) for key in keys]
    assert found == ["slower", "faster", "slower", "better"]
    assert compare(tmp_path, "steps").speedup == pytest.approx(307.5 / 177.5, rel=1e-3)
    assert "batch_size" in compare(tmp_path, "loss").differences


def test_the_time_budget_bears_only_on_seconds(tmp_path):
    evals = runs.learning_curve(300, 400, steps_per_sec=1)
    write_trial(tmp_path, evals, steps_per_sec=1, rules__budget_steps=400, status="reached")
    result = only_result(load(tmp_path))
    assert (result.time_sec, result.is_complete) == (math.inf, True)
    assert sample_of(result, "steps").median == pytest.approx(300)
    assert "past the budget" not in runs.warnings_of(load(tmp_path))
    assert "only after the time budget" in wording.notes([sample_of(result)])[0]
    assert wording.notes([sample_of(result, "steps")]) == []


def test_shared_seconds_cost_only_the_verdict_on_seconds(tmp_path):
    shared = {"execution__parallel_trials": 2, "non_standard": ["seconds are shared by 2 trials"]}
    runs.write_budget_studies(tmp_path / "base", [300, 305, 310, 315])
    runs.write_budget_studies(tmp_path / "new", [170, 175, 180, 185], **shared)
    assert wording.full_verdict(compare(tmp_path)) == "not resolved: seconds are shared"
    assert wording.summary(compare(tmp_path, "steps")) == "1.73x faster (1.61 to 1.86, 97%)"
    samples = find(tmp_path).workloads[0].samples
    assert [samples[key]["new"].is_standard for key in ("seconds", "loss")] == [False, True]


def test_runs_without_a_target_are_judged_on_their_final_loss(tmp_path, capsys):
    write_finals(tmp_path / "runs/base", [3.0, 3.1, 3.2, 3.3])
    write_finals(tmp_path / "runs/new", [2.0, 2.1, 2.2, 2.3])
    runs.score(tmp_path / "runs", tmp_path, "--baseline=base")
    printed = capsys.readouterr()
    assert "validation loss at the budget of 100 steps" in printed.out
    assert "-1.00 better (-1.30 to -0.70, 97%)" in printed.out
    assert "miss" not in printed.out and not printed.err
    assert (tmp_path / "scores.csv").read_text() == "submission,score\n"


def test_runs_without_a_target_change_nothing_in_algoperfs_files(tmp_path):
    runs.write_studies(tmp_path / "runs/a", [10, 20])
    runs.score(tmp_path / "runs", tmp_path / "before")
    write_trial(tmp_path / "runs/a", runs.hit_at(9), study=2, precision__mode="bf16", **NO_TARGET)
    write_finals(tmp_path / "runs/b", [2.0])
    runs.score(tmp_path / "runs", tmp_path / "after")
    for name in ("scores.csv", "time_to_targets.csv"):
        assert (tmp_path / "after" / name).read_text() == (tmp_path / "before" / name).read_text()
    assert "lm [no target]" in (tmp_path / "after/tables.md").read_text().replace("\\", "")


@pytest.mark.parametrize(
    ("new", "median", "verdict"),
    [
        ([2.0, 2.1, 2.2, None], "2.1500", "not resolved"),
        ([2.0, None, None, None], "diverged", "not resolved"),
        ([None] * 4, "diverged", "worse"),
    ],
)
def test_a_run_that_diverged_stays_in_as_the_worst(tmp_path, new, median, verdict):
    write_finals(tmp_path / "base", [3.0, 3.1, 3.2, 3.3])
    write_finals(tmp_path / "new", new)
    assert wording.median(find(tmp_path).workloads[0].samples["loss"]["new"]) == median
    assert wording.verdict(compare(tmp_path, "loss")) == verdict


def test_a_divergence_after_the_hit_keeps_the_time_and_loses_the_loss(tmp_path):
    write_trial(tmp_path, runs.hit_at(5), status="diverged", rules__budget_steps=100)
    board = load(tmp_path)
    assert (only_result(board).time_sec, sample_of(only_result(board), "loss").median) == (
        5,
        math.inf,
    )
    assert "diverged after it met the target" in runs.warnings_of(board)


def test_runs_that_stopped_at_the_target_are_read_at_a_common_step(tmp_path, capsys):
    write_trial(tmp_path / "runs/base", of_losses((9, 3.0), (11, 2.8), (30, 2.0)))
    write_trial(tmp_path / "runs/new", of_losses((5, 3.0), (10, 2.25)))
    write_trial(tmp_path / "runs/crashed", of_losses((1, 4.0)), status="failed")
    label, found = losses(tmp_path / "runs")
    assert label == "loss after 100 steps, where the first run ended"
    assert found == pytest.approx({"base": 2.9, "new": 2.25, "crashed": math.inf})
    runs.score(tmp_path / "runs", tmp_path, "--metric=loss")
    printed = capsys.readouterr().out
    assert "These are not final losses" in printed and "unknown (incomplete)" in printed


def test_the_common_point_is_in_tokens_if_batch_sizes_differ(tmp_path):
    write_trial(tmp_path / "base", of_losses((10, 2.6), (20, 2.0)))
    write_trial(tmp_path / "new", of_losses((5, 2.25)), execution__batch_size=32)
    label, found = losses(tmp_path)
    assert label.startswith("loss after 10,000 tokens")
    assert found == pytest.approx({"base": 2.6, "new": 2.25})


def test_runs_that_all_ran_out_of_time_are_read_at_that_time(tmp_path):
    write_trial(tmp_path / "base", of_losses((50, 4.0), (100, 3.0)))
    write_trial(tmp_path / "new", of_losses((50, 3.5), (100, 2.5)), steps_per_sec=2)
    label, found = losses(tmp_path)
    assert label.startswith("loss after 100.0 s")
    assert found == pytest.approx({"base": 3.0, "new": 2.5})


def test_losses_at_different_budgets_get_no_verdict(tmp_path):
    write_finals(tmp_path / "base", [3.0, 3.1, 3.2, 3.3])
    write_finals(tmp_path / "new", [2.0, 2.1, 2.2, 2.3], rules__budget_steps=200)
    assert wording.summary(compare(tmp_path, "loss")) == "not resolved (different budgets)"
    assert losses(tmp_path)[0] == "loss at each entry's own budget"


def test_an_accuracy_gets_its_own_verdict_and_its_best(tmp_path):
    options = runs.user_workload() | NO_TARGET
    for study in range(4):
        for name, final in (("base", 0.6), ("new", 0.8)):
            evals = [(5, 0.85), (10, final + study / 100)]
            write_trial(tmp_path / name, evals, study=study, **options)
    assert wording.summary(compare(tmp_path, "metric")) == "+0.200 better (+0.170 to +0.230, 97%)"
    assert find(tmp_path).workloads[0].samples["best"]["base"].median == 0.85


def test_a_pruned_trial_is_a_finished_miss_with_no_final_loss(tmp_path):
    budget = {"rules__budget_steps": 200}
    write_trial(
        tmp_path, of_losses((1, 2.31)), trial=1, hyperparameters={"lr": 1}, **budget, **runs.PRUNED
    )
    write_trial(tmp_path, of_losses((9, 3), (10, 2), (20, 2.5)), trial=2, **budget)
    board = load(tmp_path)
    result = only_result(board)
    assert (result.misses, result.is_complete, runs.warnings_of(board)) == ({"pruned": 1}, True, "")
    assert runs.brackets(result) == [(9, 10)]
    assert list(sample_of(result, "loss").studies[0]) == pytest.approx([2.5] * 3)


@pytest.mark.parametrize("status", ["unfinished", "failed"])
def test_a_trial_that_was_cut_short_might_have_had_any_loss(tmp_path, status):
    write_finals(tmp_path / "base", [3.0, 3.1, 3.2, 3.3])
    write_trial(tmp_path / "base", of_losses((1, 5)), trial=2, status=status, **NO_TARGET)
    write_finals(tmp_path / "new", [2.0, 2.1, 2.2, 2.3])
    assert wording.full_verdict(compare(tmp_path, "loss")) == "not resolved: finish the runs"


def test_a_log_that_lost_its_final_eval_is_refused(tmp_path):
    write_trial(tmp_path, of_losses((5, 3)), result={"final": {"global_step": 100}}, **NO_TARGET)
    with pytest.raises(UsageError, match="has an eval at step 100"):
        load(tmp_path)


def test_new_keys_at_their_defaults_pool_with_old_records(tmp_path):
    new = {"rules__budget_steps": None, "execution__nudged": False, "execution__parallel_trials": 1}
    write_trial(tmp_path, runs.hit_at(10))
    write_trial(tmp_path, runs.hit_at(20), study=1, rules__budget_tokens=None, **new)
    assert only_result(load(tmp_path)).time_sec == 15


def test_a_tuned_batch_size_makes_one_entry(tmp_path):
    for trial, size in enumerate((16, 64), 1):
        tuned = {"execution__batch_size": size, "workload__step_hint": 6400 // size}
        write_trial(
            tmp_path,
            runs.hit_at(10 * trial),
            trial=trial,
            hyperparameters={"batch_size": size},
            seed__trial_seed=7,
            **tuned,
        )
    assert only_result(load(tmp_path)).trial_counts == [2]


def test_a_measure_that_the_logs_lack_is_refused(tmp_path):
    runs.write_bare_log(tmp_path, "global_step,score,validation/ppl\n1,1,5\n")
    for key, column in (("tokens", "tokens"), ("loss", "validation/loss")):
        with pytest.raises(UsageError, match=f"needs the column '{column}'"):
            find(tmp_path, key, value=runs.TARGET)
