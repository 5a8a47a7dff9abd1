"""Evals that close in on the target leave at most 5% of its time unknown."""

import math

import numpy as np
import pytest
from trials import ROOT

from timetrial.common.metrics import PERPLEXITY, Metric
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps.request import Request
from timetrial.runners.trials import cadence

BLEU, WER = Metric("bleu", higher_is_better=True), Metric("wer", higher_is_better=False)
#: A metric, and its value at a multiple of the time at which it crosses the target.
CURVES = {
    "a power law": (PERPLEXITY, lambda x: math.exp(1.7 * (x + 0.01) ** -0.25)),
    "saturating": (BLEU, lambda x: 70 * (1 - math.exp(-2.5 * x))),
    "straight": (BLEU, lambda x: 60 * x),
    "a plateau and a fall": (WER, lambda x: 1 / (1 + math.exp(10 * (x - 0.7)))),
}


def eval_times(metric, value_at, target, period_sec=5.6, step_sec=0.02):
    evals, now = [], 0.2
    while True:
        evals.append({"score": now, metric.column: value_at(now)})
        if metric.meets(evals[-1][metric.column], target):
            return [row["score"] for row in evals]
        now += step_sec * math.ceil(cadence.gap_sec(evals, metric, target, period_sec) / step_sec)


@pytest.mark.parametrize("name", CURVES)
def test_the_crossing_is_bracketed_within_5_percent(name):
    metric, curve = CURVES[name]
    for crossing in np.geomspace(3, 60, 25):
        times = eval_times(metric, lambda now, at=crossing: curve(now / at), curve(1))
        assert times[-2] < crossing <= times[-1] < 1.05 * crossing
        assert len(times) < 70


def test_a_lull_near_the_target_widens_no_gap():
    evals = [{"score": at, BLEU.column: bleu} for at, bleu in ((1, 0), (8, 60), (9, 60), (10, 60))]
    assert cadence.gap_sec(evals, BLEU, 64, period_sec=5) == pytest.approx(0.4)
    # A costly prepare_for_eval is on the clock, and isn't called for more than a twentieth of it.
    assert cadence.gap_sec(evals, BLEU, 64, period_sec=5, prepare_sec=0.1) == pytest.approx(2)


def test_no_gap_is_longer_than_the_period_and_after_the_target_none_is_shorter():
    evals = [{"score": at, BLEU.column: value} for at, value in ((100, 1), (200, 1))]
    assert cadence.gap_sec(evals, BLEU, 50, period_sec=3) == 3
    evals = [{"score": at, BLEU.column: value} for at, value in ((1, 60), (2, 49.9))]
    assert cadence.gap_sec(evals, BLEU, 50, period_sec=3) == 3


@pytest.mark.parametrize(
    ("flags", "closes_in"),
    [
        ({"workload": "cmudict_transformer"}, True),
        ({"workload": "wmt"}, False),
        ({"workload": "sotu_lm", "eval_period_time_sec": 1}, False),
        ({"workload": "sotu_lm", "eval_every_steps": 5}, False),
        ({"workload": ROOT / "examples/workloads/digits.py"}, False),
    ],
)
def test_a_cadence_that_algoperf_or_the_user_states_is_kept(lab, flags, closes_in):
    asked = Request.of(run_flags.parse(lab.flags("pytorch", **flags)))
    assert cadence.closes_in(asked.task, asked.options) == closes_in
