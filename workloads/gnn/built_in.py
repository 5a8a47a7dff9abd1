"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.gnn.shape import Shape

OFFICIAL = Definition(
    name="ogbg",
    family="gnn",
    model=Shape(embed_width=256, hidden_widths=(256,), steps=5, outputs=128, dropout_rate=0.1),
    data=DataChoice("ogbg"),
    metric=Metric("mean_average_precision", higher_is_better=True),
    target=0.28098,
    budget_sec=11_303,
    eval_period_sec=452,
    step_hint=52_000,
    batch_size=512,
    eval_batch_size=32_768,
    num_train_examples=350_343,
    num_validation_examples=43_793,
    num_eval_train_examples=43_793,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="b3db_gnn",
    model=Shape(embed_width=32, hidden_widths=(48,), steps=2, outputs=1, dropout_rate=0.0),
    data=DataChoice(
        "b3db", fingerprint="660b488724422cb6f6f086233e85b2505f38c1b0c2047cc62bb7980bab4c51bc"
    ),
    target=0.789,
    budget_sec=180,
    eval_period_sec=2,
    step_hint=800,
    batch_size=64,
    eval_batch_size=256,
    num_train_examples=None,
    num_validation_examples=None,
    num_eval_train_examples=256,
    reference_precision="fp32",
)
