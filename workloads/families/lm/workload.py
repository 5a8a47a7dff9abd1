"""Predicting the next token: where the tokens are, whether they fit, and the perplexity."""

import dataclasses
import importlib.util
import os
import shlex
from collections.abc import Callable

import numpy as np

from timetrial.common import processes
from timetrial.common.errors import UsageError
from timetrial.common.metrics import PERPLEXITY, perplexity
from timetrial.common.storage import Folder
from timetrial.datasets import conversions, host, survey
from timetrial.datasets.examples import Data
from timetrial.datasets.text import shards
from timetrial.datasets.text.windows import TokenWindows
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.lm.config import LmConfig
from timetrial.workloads.family import DataFlags, DataSource, EvalOutputs, Family, SmallCase
from timetrial.workloads.losses import Loss
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import LossType, Tensor
from timetrial.workloads.task import DataChoice, Task

# An eval pass holds at most this many logits on a device: 2 GiB in fp32.
_MAX_EVAL_LOGITS = 2**29
# Their validation documents are in a random order, and the targets are set on the first of them.
_SHUFFLED_SOURCES = ("sotu", "finewebedu", "algoperf")
# Shorter windows of two unrelated texts may be equal.
_SHORTEST_TELLING_CONTEXT = 64
_SNAPSHOTS = "fineweb_edu_10B"


def _locate(task: Task[LmConfig], data_dir: str) -> str:
    """The `sotu` corpus is prepared on first use."""
    choice = task.data
    if choice.source is None:
        home, places = str(choice.dir), [str(choice.dir)]
    else:
        home = str(Folder.at(data_dir) / choice.source)
        places = [home, data_dir]
    for place in places:
        if shards.has_dataset(place):
            return place
    if choice.source == "sotu":
        from timetrial.datasets.text import prepare

        prepare.prepare_sotu(home)
        return home
    if choice.source == "finewebedu" and (converted := _from_algoperf(data_dir)):
        return converted
    raise UsageError(
        f"there is no prepared data for {task.name} in {places[-1]}. Make it with:\n"
        f"timetrial prepare --source={choice.source or 'YOUR_FILES'} "
        f"--data_dir={shlex.quote(home)}"
    )


def _open(task: Task[LmConfig], location: str, flags: DataFlags) -> Data:
    dataset = shards.open_dataset(location)
    _check_fit(task, dataset)
    context, fingerprint = task.config.context, dataset.fingerprint
    other_data = (f"not the full data that {task.name} is defined on",)
    data = Data(
        TokenWindows(dataset.train, context, fingerprint),
        TokenWindows(dataset.validation, context, fingerprint),
        fingerprint=fingerprint,
        source=dataset.source,
        tokenizer=dataset.tokenizer,
        departures=() if is_standard(task, dataset) else other_data,
    )
    if dataset.source in _SHUFFLED_SOURCES:
        return data
    if overlap := dataset.overlap:
        departures = (*data.departures, overlap)
        data = dataclasses.replace(data, departures=departures, remarks=(f"{overlap}.",))
    elif context >= _SHORTEST_TELLING_CONTEXT:  # Token files have no documents to compare.
        data = survey.surveyed(data)
    return data.with_fair_parts(task.num_validation_examples)


def _synthetic(config: LmConfig, count: int) -> Data:
    size = count * (config.context + 1)
    tokens = np.random.RandomState(0).randint(0, config.vocab_size, size, np.int32)
    windows = TokenWindows(shards.TokenStream([tokens]), config.context)
    return Data(windows, windows, tokenizer="none")


def eval_outputs(loss: Loss, logits: Tensor, batch: DeviceBatch) -> dict[str, Tensor]:
    return {"loss": loss.compute(logits, batch["targets"], 0.0)[0].sum(-1)}


def _compute_metrics(task: Task[LmConfig], data: Data, outputs: EvalOutputs) -> dict[str, float]:
    tokens = len(outputs["loss"]) * task.config.context
    loss = float(outputs["loss"].sum(dtype=np.float64)) / tokens
    return {"loss": loss, "ppl": perplexity(loss)}


def token_loss(
    token_losses: Callable[[Tensor, Tensor, float], Tensor], softmax: Callable[[Tensor], Tensor]
) -> Loss:
    """From the framework's functions."""
    return Loss(
        type=LossType.SOFTMAX_CROSS_ENTROPY,
        compute=lambda logits, targets, smoothing: (token_losses(logits, targets, smoothing), None),
        activation=softmax,
        align_weights=lambda weights, losses: weights,  # A mask with one axis is of positions.
        smooths_labels=True,
    )


def _flops_per_token(config: LmConfig) -> int:
    """As the PaLM paper counts them. Padding and recomputation don't count."""
    dense = config.layers * config.width * (4 * config.width + 3 * config.mlp_width)
    head = config.vocab_size * config.width
    return 6 * (dense + head) + 12 * config.layers * config.context * config.width


def _from_algoperf(data_dir: str) -> str | None:
    """The shards of AlgoPerf's snapshots, if it finds those. They are converted on first use."""
    from timetrial.datasets.text import prepare
    from timetrial.datasets.text.sources import algoperf

    root = host.absolute(data_dir)
    found = [folder for folder in (root, root / _SNAPSHOTS) if algoperf.has_snapshots(folder)]
    if not found:
        return None
    beside, cached = found[0] / "finewebedu", conversions.place("finewebedu", found[0])
    for place in (str(place) for place in (beside, cached) if shards.has_dataset(str(place))):
        return place
    home = str(beside if os.access(found[0], os.W_OK) else cached)
    if importlib.util.find_spec("tensorflow") is None:
        raise UsageError(
            f"{found[0]} has AlgoPerf's snapshots, and converting them once needs TensorFlow. "
            "Install it and run this again, or where it is installed run:\ntimetrial prepare "
            f"--source={shlex.quote(f'algoperf:{found[0]}')} --data_dir={shlex.quote(home)}"
        )
    host.notify(f"Converting AlgoPerf's snapshots, once, into {home}.")
    # Apart, since TensorFlow would take the GPUs' memory.
    processes.call(prepare.prepare_snapshots, found[0], home, name="the conversion")
    return home


def is_standard(task: Task[LmConfig], dataset: shards.Dataset) -> bool:
    choice = task.data
    if choice.fingerprint is not None:
        return dataset.fingerprint == choice.fingerprint
    is_whole = dataset.complete and dataset.source in ("finewebedu", "algoperf")
    return is_whole or choice.source != "finewebedu"


def _check_fit(task: Task[LmConfig], dataset: shards.Dataset) -> None:
    config, where = task.config, f"the data in {dataset.location}"
    if task.data.tokenizer not in (None, dataset.tokenizer):
        raise UsageError(
            f"{where} was made with the tokenizer {dataset.tokenizer}, and {task.name} needs "
            f"{task.data.tokenizer}. Prepare it again, or name it in a workload file."
        )
    if dataset.vocab_size > config.vocab_size:
        raise UsageError(
            f"{where} was made with the tokenizer {dataset.tokenizer}, of {dataset.vocab_size} "
            f"tokens, and the model has {config.vocab_size}. Raise `model.vocab_size`."
        )
    for split, stream, key in (
        ("validation", dataset.validation, "num_validation_examples"),
        ("training", dataset.train, "num_eval_train_examples"),
    ):
        held, needed = stream.num_windows(config.context), getattr(task, key)
        if held < needed:
            raise UsageError(
                f"{where} is too small: {held:,} {split} windows, and {task.name} evaluates "
                f"{needed:,}. Prepare more, or lower `{key}` in a workload file."
            )


FAMILY = Family(
    package=__package__,
    config=LmConfig,
    data=dict.fromkeys(("finewebedu", "sotu", None), DataSource(locate=_locate, open=_open)),
    synthetic=_synthetic,
    compute_metrics=_compute_metrics,
    metric_names=("loss", "ppl"),
    sizes_follow_data=False,
    unit="tokens",
    tokens_per_example=lambda config: config.context,
    flops_per_token=_flops_per_token,
    max_eval_rows=lambda config: _MAX_EVAL_LOGITS // (config.context * config.vocab_size),
    has_attention=True,
    supports_remat=True,
    small_case=SmallCase(
        config={
            "vocab_size": 1001,
            "width": 128,
            "heads": 1,
            "layers": 1,
            "mlp_width": 256,
            "context": 128,
        },
        has_relus=False,
    ),
)
FINEWEBEDU_LM = algoperf_task(
    name="finewebedu_lm",
    family=FAMILY,
    metric=PERPLEXITY,
    config=LmConfig(vocab_size=50257, width=1024, heads=8, layers=12, mlp_width=4096, context=1024),
    data=DataChoice(source="finewebedu", tokenizer="gpt2"),
    target=22.2995,
    budget_sec=31_967,
    eval_period_sec=2_571,
    step_hint=72_000,
    batch_size=64,
    eval_batch_size=256,
    num_train_examples=8_749_870,
    num_validation_examples=100_000,
    num_eval_train_examples=10_000,
)

# The target, budget and eval period come from `timetrial calibrate`: see docs/workloads.md.
SOTU_LM = Task(
    name="sotu_lm",
    family=FAMILY,
    metric=PERPLEXITY,
    config=LmConfig(vocab_size=256, width=128, heads=4, layers=2, mlp_width=512, context=128),
    data=DataChoice(
        source="sotu",
        tokenizer="bytes",
        fingerprint="71daa8063fe21a0210c9f610eacde3c37c649fb551398d259743d3cbe5f3d616",
    ),
    target=5.61,
    budget_sec=160,
    eval_period_sec=2.8,
    step_hint=400,
    batch_size=16,
    eval_batch_size=16,
    num_train_examples=85_642,
    num_validation_examples=128,
    num_eval_train_examples=16,
    group="laptop",
)
# Long enough that slow averages and the warm-up act, in under one epoch.
PROXY = proxy_task(
    SOTU_LM,
    name="finewebedu_lm_proxy",
    config=LmConfig(vocab_size=256, width=64, heads=1, layers=1, mlp_width=128, context=16),
    target=5.99,
    steps=16_000,
    batch_size=8,
    eval_batch_size=512,
    num_train_examples=None,
    num_validation_examples=2048,
    num_eval_train_examples=512,
)
BUILT_IN = (FINEWEBEDU_LM, SOTU_LM, PROXY)
