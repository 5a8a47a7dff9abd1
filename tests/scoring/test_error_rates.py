"""Seeded simulations of the rates that the docs state. `pytest -s` prints each.

A rate passes if it is no more than three standard errors above its limit.
"""

import dataclasses
import itertools
import math
import re

import numpy as np
import pytest
import synthetic_runs as runs
from scipy import signal

from timetrial.scoring import scores
from timetrial.scoring.eval_log import Eval, EvalLog
from timetrial.scoring.results import Result
from timetrial.scoring.studies import Study
from timetrial.scoring.verdicts import comparisons, measures, overall, rank_tests
from timetrial.scoring.verdicts.measures import Measure

STEPS = Measure("steps", "steps", "to target")
NOISE = 0.1
KINDS = ["normal", "heavy tails", "misses", "brackets"]

pytestmark = pytest.mark.slow


@pytest.fixture
def no_advice(monkeypatch):
    """It is most of a verdict's work, and has a simulation of its own."""
    monkeypatch.setattr(comparisons, "advise", lambda *_: "")


def studies(rng, kind, count, shift=0.0, shared=0.0, noise=NOISE):
    """Log costs. With misses, about a fifth of the runs end at the budget."""
    draws = rng.standard_cauchy(count) if kind == "heavy tails" else rng.normal(size=count)
    value = (shift + shared + noise * draws).clip(-50, 50)
    rows = np.stack([value] * 3, axis=1)
    if kind == "misses":
        rows[value > 0.85 * NOISE] = (math.inf, 0.85 * NOISE, math.inf)
    if kind == "brackets":
        late = np.ceil(value / 0.02) * 0.02
        rows = np.stack([late, late - 0.02, late], axis=1)
    return rows


def check(name, errors, limit):
    print(f"\n{name}: {np.mean(errors):.1%} of {len(errors)}", end="")
    assert np.mean(errors) <= limit + 3 * math.sqrt(limit * (1 - limit) / len(errors))


def has_direction(found):
    return found.verdict in (comparisons.BETTER, comparisons.WORSE)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "limit"), [(3, 0.1), (4, 0.05), (6, 0.05), (10, 0.05)])
def test_equal_entries_are_seldom_told_apart(no_advice, kind, count, limit):
    rng = np.random.default_rng(0)
    draws = ((studies(rng, kind, count), studies(rng, kind, count)) for _ in range(2000))
    found = [comparisons.judge(STEPS, a, b) for a, b in draws]
    assert found[0].interval.confidence >= 1 - limit - 1e-12
    check(f"unpaired, {count}, {kind}", [*map(has_direction, found)], limit)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [4, 6, 10])
def test_equal_entries_on_shared_seeds_are_seldom_told_apart(no_advice, kind, count):
    rng, found = np.random.default_rng(1), []
    for _ in range(2000):
        shared = rng.normal(0, NOISE, count)
        a, b = (studies(rng, kind, count, shared=shared, noise=0.03) for _ in "ab")
        found.append(comparisons.judge(STEPS, a, b, pairs=rank_tests.subtract(a, b)))
    assert found[0].is_paired == (count >= 6)
    check(f"shared seeds, {count}, {kind}", [*map(has_direction, found)], 0.05)


def noisy_curves(rng, noise, memory):
    """Six runs' losses at every step. They meet the target near step 300."""
    steps, crossings = np.arange(1, 1001), 300 * rng.lognormal(0, NOISE, (6, 1))
    wiggles = signal.lfilter([math.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(6, 1000)))
    return math.log(runs.TARGET) + 0.8 * ((crossings / steps) ** 0.3 - 1) + noise * wiggles


def evaluated(templates, curves, every):
    """The templates' result, had they run these curves until an eval met the target."""
    found = []
    for trial, losses in zip(templates, curves, strict=True):
        rows = []
        for step in (1, *range(every, 1001, every)):
            loss = losses[step - 1]
            rows.append(Eval(step / 10, step, step, math.exp(loss), loss, loss))
            if rows[-1].value <= runs.TARGET:
                break
        found.append(Study((dataclasses.replace(trial, raw_log=EvalLog(tuple(rows))),)))
    return Result(found, {})


@pytest.mark.parametrize(("noise", "memory"), [(0, 0), (0.01, 0), (0.03, 0), (0.03, 0.9)])
@pytest.mark.parametrize("every", [6, 50])
def test_two_cadences_are_seldom_told_apart(no_advice, tmp_path, noise, memory, every):
    """Closer evals catch more of a noisy curve's dips, so they meet a target before a gap does."""
    runs.write_studies(tmp_path, [10] * 6)
    rng, templates, errors = (
        np.random.default_rng(7),
        runs.only_result(runs.load(tmp_path)).trials,
        [],
    )
    for _ in range(200):
        curves = noisy_curves(rng, noise, memory)
        results = {str(gap): evaluated(templates, curves, gap) for gap in (5, every)}
        found = comparisons.compare(*measures.take("steps", results).values())
        assert found.is_paired
        errors.append(has_direction(found))
    check(f"evals every 5 and {every}, noise {noise}, memory {memory}", errors, 0.05)


@pytest.mark.parametrize("count", [6, 9])
def test_the_paired_confidence_is_exact_over_all_signs(count):
    sizes = np.repeat(2.0 ** np.arange(count)[:, None], 3, axis=1)
    signs = itertools.product((-1, 1), repeat=count)
    found = [rank_tests.paired(sizes * np.array(each)[:, None])[1] for each in signs]
    assert (
        0.95 <= found[0].confidence == pytest.approx(np.mean([i.low <= 0 <= i.high for i in found]))
    )


def test_pairing_finds_a_small_cost_that_the_seeds_would_hide(no_advice):
    rng, found = np.random.default_rng(2), []
    for _ in range(300):
        shared = rng.normal(0, NOISE, 6)
        a, b = (studies(rng, "normal", 6, shift, shared, 0.01) for shift in (0.03, 0))
        both = (comparisons.judge(STEPS, a, b, pairs=p) for p in (rank_tests.subtract(a, b), None))
        found.append([one.verdict == comparisons.WORSE for one in both])
    paired, unpaired = np.mean(found, axis=0)
    assert paired > 0.8 and unpaired < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_of_the_same_is_seldom_exceeded(no_advice, kind):
    rng, errors = np.random.default_rng(3), []
    for _ in range(1000):
        a, b = (studies(rng, kind, 6, shift, noise=0.02) for shift in (0.02, 0))
        found = comparisons.judge(STEPS, a, b)
        errors.append(found.verdict == comparisons.SAME and found.within < math.expm1(0.02))
    check(f"the same, {kind}", errors, 0.05)


@pytest.mark.parametrize(("spread", "limit"), [(1, 0.05), (4, 0.1)])
def test_an_equal_cost_of_a_mode_is_seldom_called_unequal(no_advice, spread, limit):
    """The rank test assumes equal spreads. The docs say what it costs when they aren't."""
    rng, errors = np.random.default_rng(4), []
    for _ in range(2000):
        own, theirs = (studies(rng, "normal", 6, 0.02, noise=0.01 * s) for s in (spread, 1))
        errors.append(has_direction(comparisons.judge(STEPS, own, theirs)))
    check(f"spreads {spread} to 1", errors, limit)


def test_the_advised_studies_usually_settle_it():
    rng, settled = np.random.default_rng(5), []
    while len(settled) < 200:
        a, b = (studies(rng, "normal", 200, shift) for shift in (NOISE, 0))
        if more := re.match(r"about (\d+)", comparisons.judge(STEPS, a[:4], b[:4]).advice):
            count = 4 + int(more[1])
            settled.append(comparisons.judge(STEPS, a[:count], b[:count]).verdict != "open")
    print(f"\nsettled as advised: {np.mean(settled):.0%}", end="")
    assert 0.6 < np.mean(settled) < 0.95


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize(("count", "limit"), [(3, 0.1), (4, 0.05), (6, 0.05)])
def test_the_mean_speedup_and_the_score_are_covered(monkeypatch, kind, count, limit):
    monkeypatch.setattr(overall, "_RESAMPLES", 400)
    rng, mean_errors, score_errors = np.random.default_rng(6), [], []
    slowness = np.array([1.3, 2.0, 0.7])
    true_score = scores.Profile(tuple(slowness.clip(1))).score
    for _ in range(200):
        pairs = [[np.exp(studies(rng, kind, count)) * s for s in (slow, 1)] for slow in slowness]
        ratios = [np.median(a[:, 0]) / np.median(b[:, 0]) for a, b in pairs if _both_reach(a, b)]
        if len(ratios) < len(pairs):
            continue
        truth = slowness.prod() ** (1 / 3)
        found = overall.mean_ratio_interval(pairs, np.prod(ratios) ** (1 / 3))
        assert found.confidence == pytest.approx(1 - limit)
        mean_errors.append(not found.low <= truth <= found.high)
        pairs = [[side[:, [0, 0, 0]] for side in pair] for pair in pairs]
        score = scores.Profile(tuple(np.clip(ratios, 1, None))).score
        found = overall.score_intervals([{"a": a, "b": b} for a, b in pairs], {"a": score})["a"]
        score_errors.append(not found.low <= true_score <= found.high)
    check(f"mean speedup, {count}, {kind}", mean_errors, limit)
    check(f"score, {count}, {kind}", score_errors, limit)


def _both_reach(*sides):
    return all(math.isfinite(np.median(side[:, 0])) for side in sides)
