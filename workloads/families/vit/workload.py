"""Image classes with a vision transformer: AlgoPerf's workload, its twin and its proxy."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.vision import data
from timetrial.workloads.families.vit.config import ViTConfig
from timetrial.workloads.family import SmallCase
from timetrial.workloads.task import DataChoice, Task

FAMILY = dataclasses.replace(
    data.family(__package__, ViTConfig, test_target=0.6519),
    has_attention=True,
    supports_remat=True,
    small_case=SmallCase(
        config={
            "image_size": 96,
            "width": 128,
            "heads": 2,
            "layers": 1,
            "mlp_width": 256,
            "classes": 16,
        },
        random_settings=("dropout_rate",),
        has_relus=False,
    ),
)
OFFICIAL = algoperf_task(
    name="imagenet_vit",
    family=FAMILY,
    config=ViTConfig(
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
)
TWIN = Task(
    name="mnist_vit",
    family=FAMILY,
    metric=OFFICIAL.metric,
    config=ViTConfig(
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
    data=data.MNIST,
    target=0.841,
    budget_sec=220,
    eval_period_sec=0.95,
    step_hint=1600,
    batch_size=64,
    eval_batch_size=256,
    num_eval_train_examples=256,
    group="laptop",
)
# Fresh distortions and mixup keep it from overfitting, so dropout only hurts.
PROXY = proxy_task(
    TWIN,
    name="imagenet_vit_proxy",
    config=dataclasses.replace(
        TWIN.config, image_size=16, patch=8, width=32, heads=2, mlp_width=64, augment=True
    ),
    data=data.TURNED_MNIST,
    target=0.925,
    steps=10_000,
    batch_size=16,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
