"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.unet.shape import Shape

OFFICIAL = Definition(
    name="fastmri",
    family="unet",
    model=Shape(channels=32, levels=4, image_size=320, dropout_rate=0.0),
    data=DataChoice("fastmri"),
    metric=Metric("ssim", higher_is_better=True),
    target=0.723653,
    budget_sec=2_745,
    eval_period_sec=110,
    step_hint=18_094,
    batch_size=32,
    eval_batch_size=256,
    num_train_examples=34_742,
    num_validation_examples=3_554,
    num_eval_train_examples=3_584,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="mni_unet",
    model=Shape(channels=8, levels=2, image_size=48, dropout_rate=0.0),
    data=DataChoice(
        "mni152", fingerprint="20265b02b538b829f50d9aafa78c90768764819f514573005e9698dca0dadd7b"
    ),
    target=0.652,
    budget_sec=210,
    eval_period_sec=1.8,
    step_hint=800,
    batch_size=8,
    eval_batch_size=16,
    num_train_examples=None,
    num_validation_examples=96,
    num_eval_train_examples=16,
    reference_precision="fp32",
)
