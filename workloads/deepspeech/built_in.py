"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.deepspeech.shape import Shape
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.speech.task import AUDIO, DIGIT_FEATURES, DIGITS

OFFICIAL = Definition(
    name="librispeech_deepspeech",
    family="deepspeech",
    model=Shape(**AUDIO, width=512, lstm_layers=6, ffn_layers=3),
    data=DataChoice("librispeech"),
    metric=Metric("wer", higher_is_better=False),
    target=0.119936,
    budget_sec=36_949,
    eval_period_sec=1_447,
    step_hint=38_400,
    batch_size=256,
    eval_batch_size=256,
    num_train_examples=263_840,
    num_validation_examples=5_348,
    num_eval_train_examples=5_376,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="digits_deepspeech",
    model=Shape(**DIGIT_FEATURES, width=48, lstm_layers=2, ffn_layers=1),
    data=DIGITS,
    target=0.0373,
    budget_sec=80,
    eval_period_sec=1.4,
    step_hint=600,
    batch_size=16,
    eval_batch_size=40,
    num_train_examples=None,
    num_validation_examples=None,
    num_eval_train_examples=40,
    reference_precision="fp32",
)
