"""AlgoPerf's workload and its twin. docs/workloads.md says how the twin was calibrated."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.resnet.shape import Shape
from timetrial.workloads.vision.task import MNIST

OFFICIAL = Definition(
    name="imagenet_resnet",
    family="resnet",
    model=Shape(blocks=(3, 4, 6, 3), classes=1000, image_size=224, width=64, augment=True),
    data=DataChoice("imagenet"),
    metric=Metric("accuracy", higher_is_better=True),
    target=0.77431,
    budget_sec=49_918,
    eval_period_sec=1_996,
    step_hint=195_999,
    batch_size=1_024,
    eval_batch_size=1_024,
    num_train_examples=1_281_167,
    num_validation_examples=50_000,
    num_eval_train_examples=50_176,
    reference_precision="tf32",
)

TWIN = dataclasses.replace(
    OFFICIAL,
    name="mnist_resnet",
    model=Shape(blocks=(1, 1, 1), classes=10, image_size=28, width=16, augment=False),
    data=MNIST,
    target=0.968,
    budget_sec=98,
    eval_period_sec=0.93,
    step_hint=600,
    batch_size=64,
    eval_batch_size=256,
    num_train_examples=None,
    num_validation_examples=None,
    num_eval_train_examples=256,
    reference_precision="fp32",
)
