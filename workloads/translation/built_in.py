"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.translation.shape import Shape

OFFICIAL = Definition(
    name="wmt",
    family="translation",
    model=Shape(
        vocab_size=32_000,
        width=1024,
        heads=16,
        layers=6,
        mlp_width=1024,
        length=256,
        dropout_rate=0.1,
    ),
    data=DataChoice("wmt"),
    metric=Metric("bleu", higher_is_better=True),
    target=30.8491,
    budget_sec=16_114,
    eval_period_sec=644,
    step_hint=120_000,
    batch_size=128,
    eval_batch_size=128,
    num_train_examples=5_906_184,
    num_validation_examples=3_000,
    num_eval_train_examples=3_072,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="cmudict_transformer",
    model=Shape(
        vocab_size=68, width=64, heads=4, layers=2, mlp_width=128, length=24, dropout_rate=0.0
    ),
    data=DataChoice(
        "cmudict", fingerprint="88b2f599f9ebd96a396f33cfe3935899a2563c5d62d106e4fa312bd8eeca7367"
    ),
    target=64.3,
    budget_sec=260,
    eval_period_sec=5.6,
    step_hint=1000,
    batch_size=32,
    eval_batch_size=32,
    num_train_examples=None,
    num_validation_examples=256,
    num_eval_train_examples=32,
    reference_precision="fp32",
)
