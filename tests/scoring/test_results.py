import json
import math
import shutil

import pytest
import synthetic_runs as runs
from synthetic_runs import hit_at, load, miss_until, only_result, warnings_of, write_trial

from timetrial.common.errors import UsageError


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_first_crossing_counts_and_equality_is_one(tmp_path):
    write_trial(tmp_path, [(1, 50.0), (2, 10.0), (3, 12.0), (4, 5.0)])
    assert runs.brackets(only_result(load(tmp_path))) == [(1, 2)]


def test_a_study_needs_one_successful_trial(tmp_path):
    write_trial(tmp_path, miss_until(99), trial=1, hyperparameters={"lr": 1})
    write_trial(tmp_path, [(1, math.nan)], trial=2, status="diverged", hyperparameters={"lr": 2})
    write_trial(tmp_path, hit_at(30), trial=3)
    result = only_result(load(tmp_path))
    assert runs.brackets(result) == [(29, 30)]
    assert result.misses == {"out of time": 1, "diverged": 1}


def test_the_fastest_trial_wins_even_with_more_rows(tmp_path):
    write_trial(tmp_path, [(40, 9.0)], trial=1, hyperparameters={"lr": 1})
    write_trial(tmp_path, [(t, 20.0 - t) for t in range(1, 11)], trial=2)
    result = only_result(load(tmp_path))
    assert result.time_sec == 10
    assert (result.trials[-1].hit.step, result.trials[-1].hit.tokens) == (100, 10_000)
    # The slower trial had no eval before its hit, so it may have crossed at any time.
    assert runs.brackets(result) == [(0, 10)]


@pytest.mark.parametrize(
    ("times", "median"),
    [([30, 10, None], 30), ([10, None, None], math.inf), ([10, None], math.inf), ([10, 20], 15)],
)
def test_the_median_includes_misses(tmp_path, times, median):
    runs.write_studies(tmp_path, times)
    assert only_result(load(tmp_path)).time_sec == median


def test_a_hit_at_the_budget_is_a_miss(tmp_path):
    write_trial(tmp_path, hit_at(100))
    board = load(tmp_path)
    assert runs.brackets(only_result(board)) == [(99, math.inf)]
    assert "only past the budget" in warnings_of(board)


@pytest.mark.parametrize("status", ["unfinished", "interrupted", "failed"])
def test_an_incomplete_trial_is_named_and_widens_the_interval(tmp_path, status):
    runs.write_studies(tmp_path, [20, 30])
    write_trial(tmp_path, miss_until(5), study=2, status=status)
    board = load(tmp_path)
    result = only_result(board)
    assert (result.time_sec, result.is_complete, result.misses) == (30, False, {status: 1})
    interval = runs.sample_of(result).interval
    assert (interval.low, interval.high) == (5, math.inf)
    assert f"study_2/lm_jax/trial_1: {status}" in warnings_of(board)
    assert ("bad rate" in warnings_of(board)) == (status == "failed")


def test_a_trial_that_wrote_nothing_still_counts(tmp_path):
    write_trial(tmp_path, hit_at(20))
    (tmp_path / "study_1/lm_jax/trial_1/log").mkdir(parents=True)
    (write_trial(tmp_path, [], study=2, status="unfinished") / "eval_measurements.csv").unlink()
    result = only_result(load(tmp_path))
    assert (result.time_sec, result.misses) == (math.inf, {"unfinished": 2})


def test_a_trial_without_evals_on_purpose_is_not_a_plain_miss(tmp_path):
    write_trial(tmp_path, [], rules__skip_evals=True)
    assert only_result(load(tmp_path)).misses == {"not evaluated": 1}


@pytest.mark.parametrize("by_plugin", [True, False])
def test_a_step_limit_is_no_verdict_on_the_algorithm(tmp_path, by_plugin):
    folder = write_trial(tmp_path, miss_until(5), status="stopped")
    edit(folder / "result.json", completed_by_plugin=by_plugin)
    board = load(tmp_path)
    assert only_result(board).is_complete == by_plugin
    assert ("ended at the step limit" in warnings_of(board)) != by_plugin


def test_a_resumed_trial_outdates_its_result_and_reports_a_change(tmp_path):
    folder = write_trial(tmp_path, miss_until(5), status="interrupted")
    later = json.loads((folder / "meta_data_0.json").read_text())
    later["provenance"]["devices"]["kind"] = "H100"
    (folder / "meta_data_1.json").write_text(json.dumps(later))
    board = load(tmp_path)
    assert only_result(board).misses == {"unfinished": 1}
    assert "device changed" in warnings_of(board)


def test_one_seed_counts_once_whatever_its_times(tmp_path):
    runs.write_studies(tmp_path, [30, 10, 20], seed__trial_seed=0)
    board = load(tmp_path)
    assert runs.brackets(only_result(board)) == [(29, 30)]
    assert "repeats another study's seed and is not counted, like 1 other" in warnings_of(board)


def test_a_rerun_stands_in_for_an_incomplete_study_with_its_seed(tmp_path):
    write_trial(tmp_path, miss_until(5), study=0, status="failed", seed__trial_seed=7)
    write_trial(tmp_path, hit_at(20), study=1, seed__trial_seed=7)
    assert only_result(load(tmp_path)).time_sec == 20


def test_a_copied_log_without_a_seed_is_reported(tmp_path):
    runs.write_bare_log(tmp_path, runs.log_text(hit_at(20)))
    shutil.copytree(tmp_path / "study_0", tmp_path / "study_1")
    assert "may be a copy" in warnings_of(load(tmp_path, runs.TARGET))


def test_another_target_is_non_standard_and_a_harder_one_is_unknown(tmp_path):
    write_trial(tmp_path, hit_at(20))
    easier, harder = only_result(load(tmp_path, 11.0)), only_result(load(tmp_path, 5.0))
    assert (easier.time_sec, easier.is_standard) == (19, False)
    assert (harder.misses, harder.is_complete) == ({"ended at an easier target": 1}, False)


@pytest.mark.parametrize("log", [runs.log_text(hit_at(20)), runs.HEADER])
def test_a_log_that_contradicts_its_result_is_refused(tmp_path, log):
    (write_trial(tmp_path, hit_at(20.25)) / "eval_measurements.csv").write_text(log)
    with pytest.raises(UsageError, match=r"result.json gives 20.25 s, but"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["result.json", "meta_data_0.json"])
def test_a_newer_format_is_refused(tmp_path, name):
    edit(write_trial(tmp_path, hit_at(20)) / name, format_version=2, provenance=None)
    with pytest.raises(UsageError, match=rf"{name} has format_version 2.*Upgrade"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"status": "won"}, "unknown status 'won'"),
        ({"provenance": {}}, "lacks 'workload'"),
        ({"provenance": 3}, "is damaged"),
        ({"time_to_target_sec": "20"}, "'time_to_target_sec' is '20'"),
    ],
)
def test_a_damaged_record_is_refused(tmp_path, changes, cause):
    edit(write_trial(tmp_path, hit_at(20)) / "result.json", **changes)
    with pytest.raises(UsageError, match=cause):
        load(tmp_path)


def test_algoperfs_own_meta_data_is_not_taken_for_a_record(tmp_path):
    folder = runs.write_bare_log(tmp_path, runs.log_text(hit_at(20)))
    (folder / "meta_data_0.json").write_text('{"workload.step_hint": 72000, "rng_seed": 1}')
    assert only_result(load(tmp_path, runs.TARGET)).time_sec == 20
