"""Speedups from simulated laws, whose answer is known."""

import math

import numpy as np
import pytest

from timetrial.scoring.verdicts import scaling_law


def law(tokens, b=0.35):
    return 1.2 * (tokens / 1e6) ** -b + 1.7


def simulated(budgets, speedup, at, noise=0.0, seed=0, curve=law):
    draws = np.random.default_rng(seed)
    fit = scaling_law.fit({d: curve(d) + draws.normal(0, noise, 6) for d in budgets})
    return fit, fit.speedup(at, curve(speedup * at) + draws.normal(0, noise, 6))


@pytest.mark.parametrize("budgets", [(1e6, 2e6, 8e6), (1e6, 2e6, 4e6, 8e6)])
@pytest.mark.parametrize("speedup", [0.7, 1.0, 1.4])
def test_without_noise_it_recovers_the_law_and_the_speedup(budgets, speedup):
    fit, found = simulated(budgets, speedup, at=2e6)
    assert (fit.a, fit.b, fit.c) == pytest.approx((1.2, 0.35, 1.7), rel=0.01)
    assert found.ratio == pytest.approx(speedup, rel=0.002)
    assert not (fit.is_poor or found.is_extrapolated)


@pytest.mark.parametrize(
    ("budgets", "at"),
    [
        ((1e6, 4e6), 1e6),
        ((1e6, 2e6, 4e6), 2e6),
        ((1e6, 2e6, 4e6), 4e6),
        ((1e6, 2e6, 4e6, 8e6), 2e6),
    ],
)
def test_the_interval_holds_the_true_speedup_and_is_of_use(budgets, at):
    found = [simulated(budgets, 1.4, at, 0.01, seed)[1].interval for seed in range(100)]
    assert sum(each.low <= 1.4 <= each.high for each in found) >= 93
    assert sum(each.low > 1 for each in found) >= 95


@pytest.mark.parametrize("b", [0.05, 0.3, 0.9])
def test_with_two_budgets_the_interval_allows_for_the_unknown_exponent(b):
    _, found = simulated((1e6, 8e6), 2.0, at=1e6, curve=lambda tokens: law(tokens, b))
    assert found.interval.low <= 2.0 <= found.interval.high
    assert found.ratio != pytest.approx(2.0, rel=0.05)


@pytest.mark.parametrize(("speedup", "at"), [(1.5, 4e6), (0.5, 1e6)])
def test_a_loss_outside_the_baselines_is_said_to_be_extrapolated(speedup, at):
    assert simulated((1e6, 2e6, 4e6), speedup, at)[1].is_extrapolated


def test_a_loss_below_the_floor_has_no_finite_speedup():
    fit, _ = simulated((1e6, 2e6, 4e6), 1, 1e6)
    assert fit.speedup(1e6, np.full(6, 1.0)).ratio == math.inf


def test_a_curve_of_another_shape_is_a_poor_fit_with_a_wider_interval():
    steps = {1e6: 3.0, 2e6: 2.95, 4e6: 2.5, 8e6: 2.45}
    fit, found = simulated(steps, 2, at=1e6, noise=0.002, curve=steps.get)
    assert fit.is_poor
    assert found.interval.low <= 2 <= found.interval.high


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        ({1: [3]}, "only one budget"),
        ({1: [3], 2: [3]}, "doesn't fall"),
        ({1: [3], 2: [math.inf]}, "no final loss"),
    ],
)
def test_what_can_not_be_fitted_says_why(losses, reason):
    assert reason in scaling_law.fit({d: np.array(each, float) for d, each in losses.items()})


def test_two_seeds_give_no_interval_and_a_diverged_rival_no_speedup():
    fit, _ = simulated((1e6, 2e6), 1, 1e6)
    assert fit.speedup(1e6, np.array([2.8, 2.81])).interval is None
    assert math.isnan(fit.speedup(1e6, np.array([2.8, 2.8, math.inf])).ratio)
