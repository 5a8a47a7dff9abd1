"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.conformer.shape import Shape
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.speech.task import AUDIO, DIGIT_FEATURES, DIGITS

OFFICIAL = Definition(
    name="librispeech_conformer",
    family="conformer",
    model=Shape(**AUDIO, width=512, heads=8, layers=4),
    data=DataChoice("librispeech"),
    metric=Metric("wer", higher_is_better=False),
    target=0.085884,
    budget_sec=43_680,
    eval_period_sec=1_747,
    step_hint=76_000,
    batch_size=256,
    eval_batch_size=256,
    num_train_examples=263_840,
    num_validation_examples=5_348,
    num_eval_train_examples=5_376,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="digits_conformer",
    # With two layers, about a third of the seeds stall at several times the others' error rate.
    model=Shape(**DIGIT_FEATURES, width=48, heads=4, layers=1),
    data=DIGITS,
    target=0.0435,
    budget_sec=94,
    eval_period_sec=1.7,
    step_hint=600,
    batch_size=16,
    eval_batch_size=40,
    num_train_examples=None,
    num_validation_examples=None,
    num_eval_train_examples=40,
    reference_precision="fp32",
)
