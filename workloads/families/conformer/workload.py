"""Speech to text with the Conformer: AlgoPerf's workload, its twin and its proxy."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.conformer.config import ConformerConfig
from timetrial.workloads.families.speech import data
from timetrial.workloads.task import DataChoice, Task

FAMILY = dataclasses.replace(
    data.family(
        __package__,
        ConformerConfig,
        test_target=0.052981,
        properties={"use_post_layer_norm": True, "use_gelu": False, "attention_temperature": 1.0},
        small={"heads": 2, "layers": 1},
    ),
    has_attention=True,
)
OFFICIAL = algoperf_task(
    name="librispeech_conformer",
    family=FAMILY,
    config=ConformerConfig(**data.AUDIO, width=512, heads=8, layers=4),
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
)
TWIN = Task(
    name="digits_conformer",
    family=FAMILY,
    metric=OFFICIAL.metric,
    # With two layers, about a third of the seeds stall at several times the others' error rate.
    config=ConformerConfig(**data.DIGIT_FEATURES, width=48, heads=4, layers=1),
    data=data.DIGITS,
    target=0.0435,
    budget_sec=94,
    eval_period_sec=1.7,
    step_hint=600,
    batch_size=16,
    eval_batch_size=40,
    num_eval_train_examples=40,
    group="laptop",
)
# Noise gives it LibriSpeech's error rates, which a few recordings can't decide.
PROXY = proxy_task(
    TWIN,
    name="librispeech_conformer_proxy",
    config=dataclasses.replace(TWIN.config, width=32, heads=2),
    data=data.NOISY_DIGITS,
    target=0.0678,
    steps=6000,
    batch_size=8,
    eval_batch_size=100,
    num_eval_train_examples=100,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
