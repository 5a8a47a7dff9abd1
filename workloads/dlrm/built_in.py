"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.dlrm.shape import Shape

OFFICIAL = Definition(
    name="criteo1tb",
    family="dlrm",
    model=Shape(
        vocab_size=2**22,
        dense_features=13,
        categorical_features=26,
        bottom_widths=(512, 256, 128),
        top_widths=(1024, 1024, 512, 256),
        dropout_rate=0.0,
    ),
    data=DataChoice("criteo1tb"),
    metric=Metric("loss", higher_is_better=False),
    target=0.123735,
    budget_sec=8_915,
    eval_period_sec=356,
    step_hint=10_666,
    batch_size=262_144,
    eval_batch_size=131_072,
    num_train_examples=4_195_197_692,
    num_validation_examples=83_274_637,
    num_eval_train_examples=83_361_792,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="flights_dlrm",
    model=Shape(
        vocab_size=2**13,
        dense_features=8,
        categorical_features=8,
        bottom_widths=(128, 64, 16),
        top_widths=(256, 256, 128, 64),
        dropout_rate=0.0,
    ),
    data=DataChoice(
        "nycflights13",
        fingerprint="e3fdbaa3d49562e5be482620222f086f0117d7ec92dfaf8f2b1ac3e90531e3f6",
    ),
    target=0.443,
    budget_sec=140,
    eval_period_sec=1.7,
    step_hint=800,
    batch_size=1024,
    eval_batch_size=4096,
    num_train_examples=None,
    num_validation_examples=None,
    num_eval_train_examples=4096,
    reference_precision="fp32",
)
