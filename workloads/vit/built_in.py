"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.vision.task import MNIST
from timetrial.workloads.vit.shape import Shape

OFFICIAL = Definition(
    name="imagenet_vit",
    family="vit",
    model=Shape(
        image_size=224,
        patch=16,
        width=384,
        heads=6,
        layers=12,
        mlp_width=1536,
        classes=1000,
        dropout_rate=0.0,
        augment=True,
    ),
    data=DataChoice("imagenet"),
    metric=Metric("accuracy", higher_is_better=True),
    target=0.77309,
    budget_sec=64_292,
    eval_period_sec=2_571,
    step_hint=167_999,
    batch_size=1_024,
    eval_batch_size=2_048,
    num_train_examples=1_281_167,
    num_validation_examples=50_000,
    num_eval_train_examples=51_200,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="mnist_vit",
    model=Shape(
        image_size=28,
        patch=7,
        width=64,
        heads=4,
        layers=2,
        mlp_width=256,
        classes=10,
        dropout_rate=0.0,
        augment=False,
    ),
    data=MNIST,
    target=0.841,
    budget_sec=220,
    eval_period_sec=0.95,
    step_hint=1600,
    batch_size=64,
    eval_batch_size=256,
    num_train_examples=None,
    num_validation_examples=None,
    num_eval_train_examples=256,
    reference_precision="fp32",
)
