"""Image classes with ResNet v1.5: AlgoPerf's workload, its twin and its proxy."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.resnet.config import ResNetConfig
from timetrial.workloads.families.vision import data
from timetrial.workloads.family import SmallCase
from timetrial.workloads.task import DataChoice, Task

FAMILY = dataclasses.replace(
    data.family(__package__, ResNetConfig, test_target=0.656),
    small_case=SmallCase(config={"blocks": (1, 1), "classes": 16, "image_size": 48, "width": 16}),
)
OFFICIAL = algoperf_task(
    name="imagenet_resnet",
    family=FAMILY,
    config=ResNetConfig(blocks=(3, 4, 6, 3), classes=1000, image_size=224, width=64, augment=True),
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
)
TWIN = Task(
    name="mnist_resnet",
    family=FAMILY,
    metric=OFFICIAL.metric,
    config=ResNetConfig(blocks=(1, 1, 1), classes=10, image_size=28, width=16, augment=False),
    data=data.MNIST,
    target=0.968,
    budget_sec=98,
    eval_period_sec=0.93,
    step_hint=600,
    batch_size=64,
    eval_batch_size=256,
    num_eval_train_examples=256,
    group="laptop",
)
# It overfits, and is wide enough that AlgoPerf's rates for Adam aren't too low.
PROXY = proxy_task(
    TWIN,
    name="imagenet_resnet_proxy",
    config=ResNetConfig(blocks=(1, 1), classes=10, image_size=16, width=32, augment=False),
    data=data.TURNED_MNIST,
    target=0.895,
    steps=5000,
    batch_size=16,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
