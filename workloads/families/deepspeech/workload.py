"""Speech to text with DeepSpeech: AlgoPerf's workload, its twin and its proxy."""

import dataclasses

from timetrial.common.metrics import Metric
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.deepspeech.config import DeepSpeechConfig
from timetrial.workloads.families.speech import data
from timetrial.workloads.task import DataChoice, Task

FAMILY = data.family(
    __package__,
    DeepSpeechConfig,
    test_target=0.074143,
    properties={
        "use_tanh": False,
        "layernorm_everywhere": False,
        "enable_residual_connections": True,
        "enable_decoder_layer_norm": True,
    },
    small={"lstm_layers": 1, "ffn_layers": 1},
)
OFFICIAL = algoperf_task(
    name="librispeech_deepspeech",
    family=FAMILY,
    config=DeepSpeechConfig(**data.AUDIO, width=512, lstm_layers=6, ffn_layers=3),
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
)
TWIN = Task(
    name="digits_deepspeech",
    family=FAMILY,
    metric=OFFICIAL.metric,
    config=DeepSpeechConfig(**data.DIGIT_FEATURES, width=48, lstm_layers=2, ffn_layers=1),
    data=data.DIGITS,
    target=0.0373,
    budget_sec=80,
    eval_period_sec=1.4,
    step_hint=600,
    batch_size=16,
    eval_batch_size=40,
    num_eval_train_examples=40,
    group="laptop",
)
# Noise gives it LibriSpeech's error rates, which a few recordings can't decide.
PROXY = proxy_task(
    TWIN,
    name="librispeech_deepspeech_proxy",
    config=dataclasses.replace(TWIN.config, width=32),
    data=data.NOISY_DIGITS,
    target=0.0496,
    steps=12_000,
    batch_size=4,
    eval_batch_size=100,
    num_eval_train_examples=100,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
