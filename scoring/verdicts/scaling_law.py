"""A speedup from losses: the tokens that the baseline would need for a rival's loss.

The baseline's mean final loss is fitted as `a * D**-b + c` over its budgets of D tokens.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from timetrial.scoring.intervals import MIN_STUDIES, WANTED_CONFIDENCE, Interval

#: The exponents that a fit chooses from.
_EXPONENTS = np.geomspace(0.01, 3, 300)
#: Two budgets can't show the exponent. The estimate takes the first, and the interval any of them.
ASSUMED_EXPONENTS = (0.5, 0.01, 1.0)
_DRAWS = 2000
#: A fit is poor if it misses a mean by this many standard errors, and this share of their range.
_MOST_ERRORS, _MOST_SHARE = 3, 0.03


@dataclasses.dataclass(frozen=True)
class Speedup:
    """`ratio` is infinite for a loss that the curve never reaches, and NaN if there is no fit."""

    ratio: float
    interval: Interval | None
    #: The rival's loss is outside those of the baseline.
    is_extrapolated: bool


@dataclasses.dataclass(frozen=True)
class Fit:
    """`tokens` ascend, and `losses` has each budget's final loss for every seed."""

    tokens: np.ndarray
    losses: list[np.ndarray]
    #: For D as a multiple of the least budget.
    a: float
    b: float
    c: float

    @property
    def means(self) -> np.ndarray:
        return np.array([each.mean() for each in self.losses])

    @property
    def residuals(self) -> np.ndarray:
        return self.means - (self.a * (self.tokens / self.tokens[0]) ** -self.b + self.c)

    @property
    def is_poor(self) -> bool:
        errors = np.array([_standard_error(each) for each in self.losses])
        allowed = np.maximum(_MOST_ERRORS * errors, _MOST_SHARE * np.ptp(self.means))
        return bool((abs(self.residuals) > allowed).any())

    def speedup(self, tokens: float, losses: np.ndarray) -> Speedup:
        """Of a rival whose seeds ended at `losses` after that many tokens."""
        if not np.isfinite(losses).all():
            return Speedup(math.nan, None, False)
        loss, scale = losses.mean(), self.tokens[0] / tokens
        ratio = scale * float(_inverse(*np.array([self.a, self.b, self.c, loss])))
        is_outside = not self.means.min() <= loss <= self.means.max()
        if min(map(len, (*self.losses, losses))) < MIN_STUDIES:
            return Speedup(ratio, None, is_outside)

        draws = np.random.default_rng(0)
        own, *theirs = (_plausible_means(each, draws) for each in (losses, *self.losses))
        if (freedom := len(self.tokens) - 3) > 0 or self.is_poor:  # The curve's own misfit.
            own = own + draws.normal(
                0, math.sqrt((self.residuals**2).sum() / max(freedom, 1)), _DRAWS
            )
        choices = [_EXPONENTS] if freedom >= 0 else np.array(ASSUMED_EXPONENTS)[:, None]
        tail = (1 - WANTED_CONFIDENCE) / 2
        lows, highs = [ratio], [ratio]
        for exponents in choices:
            a, b, c = _solve(self.tokens, np.stack(theirs, 1), exponents)
            found = scale * _inverse(a, b, c, own)
            # A curve that doesn't fall allows any speedup.
            lows.append(np.sort(np.where(np.isnan(found), 0, found))[int(tail * _DRAWS)])
            highs.append(np.sort(np.where(np.isnan(found), np.inf, found))[-1 - int(tail * _DRAWS)])
        interval = Interval(float(min(lows)), float(max(highs)), WANTED_CONFIDENCE)
        return Speedup(ratio, interval, is_outside)


def fit(losses: Mapping[float, np.ndarray]) -> Fit | str:
    """The fit to the final losses at each budget of tokens, or why there is none."""
    tokens = np.array(sorted(losses), float)
    samples = [losses[each] for each in tokens]
    if len(tokens) < 2:
        return "the baseline has a result at only one budget"
    if not all(np.isfinite(each).all() for each in samples):
        return "a run of the baseline has no final loss"
    means = np.array([each.mean() for each in samples])
    if (np.diff(means) >= 0).any():
        return "the baseline's loss doesn't fall with every larger budget"
    exponents = _EXPONENTS if len(tokens) > 2 else np.array(ASSUMED_EXPONENTS[:1])
    return Fit(
        tokens, samples, *(float(each[0]) for each in _solve(tokens, means[None], exponents))
    )


def _solve(tokens: np.ndarray, means: np.ndarray, exponents: np.ndarray) -> tuple[np.ndarray, ...]:
    """a, b and c for each row of `means`. Given b, the other two are a linear regression."""
    x = (tokens / tokens[0]) ** -exponents[:, None]
    centred = x - x.mean(1, keepdims=True)
    products, squares = means @ centred.T, (centred**2).sum(1)
    best = (products**2 / squares).argmax(1)
    a = products[np.arange(len(means)), best] / squares[best]
    return a, exponents[best], means.mean(1) - a * x.mean(1)[best]


def _inverse(a: np.ndarray, b: np.ndarray, c: np.ndarray, loss: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(a > 0, np.where(loss > c, ((loss - c) / a) ** (-1 / b), np.inf), np.nan)


def _standard_error(losses: np.ndarray) -> float:
    return float(losses.std(ddof=1)) / math.sqrt(len(losses)) if len(losses) > 1 else 0.0


def _plausible_means(losses: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """By Student's t. Resampling so few seeds would give too narrow an interval."""
    return losses.mean() + _standard_error(losses) * draws.standard_t(len(losses) - 1, _DRAWS)
