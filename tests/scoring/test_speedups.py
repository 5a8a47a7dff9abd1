import itertools
import math

import numpy as np
import pytest
import synthetic_runs as runs
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_runs import load, write_studies, write_trial

from timetrial.common.errors import UsageError
from timetrial.scoring import intervals, optimizers, text, wording
from timetrial.scoring.verdicts import comparisons, measures, rank_tests


def exact(times):
    return [(t, t) for t in times]


def rows(values):
    return np.repeat(np.array([*values], float)[:, None], 3, axis=1)


def compare(root):
    return runs.compare(root, value=runs.TARGET)


@pytest.mark.parametrize(("count", "expected"), [(3, 0.75), (6, 0.96875), (9, 0.9609375)])
def test_the_median_interval_covers_as_often_as_it_says(count, expected):
    samples = np.random.RandomState(0).lognormal(size=(4000, count))
    found = [intervals.median_interval(exact(sample)) for sample in samples]
    assert found[0].confidence == expected
    assert np.mean([one.low <= 1 <= one.high for one in found]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 3), (3, 5), (4, 4), (6, 6), (9, 3), (4, 12)])
def test_the_ratio_confidence_is_exact_over_all_orders(n, m):
    times = set(range(1, n + m + 1))
    found = [
        rank_tests.unpaired(rows(top), rows(times - set(top)))[1]
        for top in itertools.combinations(times, n)
    ]
    assert found[0].confidence == pytest.approx(np.mean([i.low <= 0 <= i.high for i in found]))


_BRACKETS = st.lists(st.lists(st.floats(1, 1e4), min_size=3, max_size=3).map(sorted), min_size=1)


@settings(deadline=None, derandomize=True, max_examples=50)
@given(_BRACKETS, _BRACKETS)
def test_the_ratio_interval_holds_that_of_any_times_within_the_brackets(top, bottom):
    a, b = (np.array(side) for side in (top, bottom))
    _, found = rank_tests.unpaired(a[:, [2, 0, 2]], b[:, [2, 0, 2]])
    _, truth = rank_tests.unpaired(rows(a[:, 1]), rows(b[:, 1]))
    shift = np.median(a[:, 1]) - np.median(b[:, 1])
    assert found.low <= truth.low or truth.low == shift
    assert found.high >= truth.high or truth.high == shift


@pytest.mark.parametrize(
    ("base", "new", "ratio", "low", "high", "verdict"),
    [
        ([40, 41, 42], [20, 21, 22], 41 / 21, 39 / 22, 42 / 19, "faster"),
        ([20, 21, 22], [40, 41, 42], 21 / 41, 19 / 42, 22 / 39, "slower"),
        ([22.5, 24, 25], [20, 21, 22], 24 / 21, 21.5 / 22, 25 / 19, "not resolved"),
        ([40, 41, 42], [20, 21, None], 41 / 21, 0, 42 / 19, "not resolved"),
        ([40, 41], [20, 21, 22], 40.5 / 21, 39 / 22, 41 / 19, "not resolved"),
        ([None] * 3, [20, 21, 22], math.nan, 99 / 22, math.inf, "faster"),
        ([None] * 3, [None] * 3, math.nan, 0, math.inf, "not resolved"),
    ],
)
def test_verdicts(tmp_path, base, new, ratio, low, high, verdict):
    write_studies(tmp_path / "base", base)
    write_studies(tmp_path / "new", new)
    found = compare(tmp_path)
    numbers = (found.speedup, found.speedup_interval.low, found.speedup_interval.high)
    assert numbers == pytest.approx((ratio, low, high), nan_ok=True)
    assert wording.verdict(found) == verdict


@pytest.mark.parametrize(
    ("status", "verdict"),
    [("failed", "not resolved"), ("stopped", "not resolved"), ("diverged", "faster")],
)
def test_a_baseline_that_was_cut_off_early_is_not_beaten(tmp_path, status, verdict):
    for study in range(3):
        write_trial(tmp_path / "base", runs.miss_until(5), study=study, status=status)
    write_studies(tmp_path / "new", [20, 21, 22])
    assert wording.verdict(compare(tmp_path)) == verdict


def test_copied_logs_give_no_verdict(tmp_path):
    for study in range(3):
        runs.write_bare_log(tmp_path / "base", runs.log_text(runs.hit_at(40 + study)), study)
        runs.write_bare_log(tmp_path / "new", runs.log_text(runs.hit_at(20)), study)
    assert wording.full_verdict(compare(tmp_path)) == "not resolved: copied logs"


def test_a_speedup_names_what_else_differs(tmp_path):
    write_studies(tmp_path / "base", [40])
    for trial in (1, 2):
        write_studies(
            tmp_path / "new", [20], trial=trial, devices__kind="H100", hyperparameters={"lr": trial}
        )
    assert compare(tmp_path).differences == ("device", "hyperparameters", "trials per study")


def test_the_mean_speedup_allows_for_the_gaps_between_evals(tmp_path):
    for workload, seconds in {"a": 20, "b": 5}.items():
        write_studies(tmp_path / "base", [40] * 3, workload=workload)
        write_studies(tmp_path / "new", [seconds] * 3, workload=workload)
    mean = runs.find(tmp_path, baseline="base").means["new"]
    assert (mean.ratio, mean.count) == (pytest.approx(4), 2)
    # With equal studies, only the brackets are left.
    ends = (39 / math.sqrt(20 * 5), 40 / math.sqrt(19 * 4))
    assert (mean.interval.low, mean.interval.high) == pytest.approx(ends)


@pytest.mark.parametrize(
    ("base", "new", "shown"),
    [
        ([40], [None], "none: missed 1 of 3"),
        ([None], [None], "none: missed 1 of 3"),
        ([None], [20], "none: the baseline missed 1 of 3"),
        ([40], [], "none: lacks 1 of 3"),
    ],
)
def test_a_miss_leaves_no_mean_speedup(tmp_path, base, new, shown):
    for workload, times in {"a": ([40], [20]), "b": ([40], [5]), "c": (base, new)}.items():
        for name, seconds in zip(("base", "new"), times, strict=True):
            write_studies(tmp_path / name, seconds * 3, workload=workload)
    found = runs.find(tmp_path, baseline="base")
    assert wording.mean(found.means["new"]) == (shown, "")
    score, expected = found.score_intervals["new"], 1 if new == [20] else 2 / 3
    assert (score.low, score.high, score.confidence) == pytest.approx((expected, expected, 0.9))


@pytest.mark.parametrize(
    ("tuned", "baseline", "verdict"),
    [
        (20, "single", "not resolved: unequal tuning"),
        (20, "tuned", "not resolved: unequal tuning"),
        (40, "single", "not resolved: unequal tuning"),
        (80, "single", "slower"),
        (80, "tuned", "faster"),
    ],
)
def test_only_a_verdict_against_the_side_with_more_tuning_stands(
    tmp_path, tuned, baseline, verdict
):
    for workload in "ab":
        write_studies(tmp_path / "single", [40, 40.1, 40.2, 40.3], workload=workload)
        for trial in (1, 2):
            options = {"trial": trial, "hyperparameters": {"lr": trial}, "workload": workload}
            write_studies(tmp_path / "tuned", [tuned + trial / 10] * 4, **options)
    found = runs.find(tmp_path, baseline=baseline)
    for key in ("seconds", "steps", "tokens"):
        (compared,) = found.workloads[0].compared[key].values()
        assert wording.full_verdict(compared) == verdict
    (mean,) = found.means.values()
    assert (wording.mean(mean)[1] == verdict) == ("unequal" in verdict)
    assert wording.score_range(found, "tuned") == "unequal tuning"


def test_choosing_the_baseline(tmp_path):
    write_studies(tmp_path / "a_new_idea", [10])
    write_trial(tmp_path / "adamw", runs.hit_at(10), study=0, precision__mode="bf16")
    write_trial(tmp_path / "adamw", runs.hit_at(20), study=1)
    board = load(tmp_path)
    assert optimizers.choose_baseline(board, None).name == "adamw [precision: fp32]"
    assert optimizers.choose_baseline(board, "adamw [precision: bf16]").fact("precision") == "bf16"
    with pytest.raises(UsageError, match="covers unlike runs"):
        optimizers.choose_baseline(board, "adamw")
    with pytest.raises(UsageError, match="Did you mean 'a_new_idea'"):
        optimizers.choose_baseline(board, "new_idea")


def test_a_ratio_range_is_rounded_outwards():
    assert text.ratio_range(intervals.Interval(0.999, 1.101, 0.9)) == "0.99 to 1.11"


def test_a_range_that_excludes_no_change_never_looks_as_if_it_reached_it():
    assert text.ratio_range(intervals.Interval(1.0042, 1.2, 0.9)) == "1.004 to 1.200"
    assert text.ratio_range(intervals.Interval(1, 1.2, 0.9)) == "1.00 to 1.20"
    loss, interval = measures.Measure("loss", "loss", ""), intervals.Interval(-0.4, -0.0032, 0.9)
    better = comparisons.Comparison(loss, -0.1, interval, comparisons.BETTER)
    assert wording.effect_range(better) == "-0.400 to -0.003"
