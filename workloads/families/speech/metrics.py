"""The CTC loss's record, greedy decoding and the word error rate.

A model's inputs, outputs and targets are each a pair of values and paddings, which are 1 where it
ends.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from timetrial.datasets import references, vocabularies
from timetrial.datasets.examples import LAST_SAMPLED_REVISION, Data
from timetrial.datasets.vocabularies import PAD
from timetrial.workloads import spec
from timetrial.workloads.family import EvalOutputs
from timetrial.workloads.losses import Loss, Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import Tensor
from timetrial.workloads.task import Task


def loss(ctc: Callable[[Outputs, Tensor], Tensor], softmax: Callable[[Tensor], Tensor]) -> Loss:
    """From the framework's functions."""
    return Loss(
        type=spec.LossType.CTC_LOSS,
        compute=lambda outputs, targets, smoothing: (ctc(outputs, targets), None),
        activation=lambda outputs: softmax(outputs[0] if isinstance(outputs, tuple) else outputs),
        count_targets=count_tokens,
        ignores_targets=True,
    )


def count_tokens(targets: Tensor) -> Tensor:
    return (targets[1] == 0).sum(-1)


def eval_outputs(loss: Loss, outputs: Outputs, batch: DeviceBatch) -> dict[str, Tensor]:
    (logits, paddings), targets = outputs, batch["targets"]
    return {
        "loss": loss.compute(outputs, targets, 0.0)[0],
        "paths": logits.argmax(-1) * (paddings == 0),
        "ids": targets[0],
        "tokens": count_tokens(targets),
        **references.carried(batch),
    }


def compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    assert data.detokenize is not None
    text, tokens = data.detokenize, outputs["tokens"].astype(int).tolist()
    rows = zip(outputs["ids"].astype(int).tolist(), tokens, strict=True)
    is_published = "plain_wer" in task.data_source.extra_metrics
    heard = [text(collapse(path)) for path in outputs["paths"].tolist()]
    said = references.restored([text(ids[:count]) for ids, count in rows], outputs)
    if not is_published and data.revision > LAST_SAMPLED_REVISION:
        heard, said = ([*map(vocabularies.spaced, texts)] for texts in (heard, said))
    pairs = list(zip(heard, said, strict=True))
    loss = float(outputs["loss"].sum(dtype=np.float64)) / max(sum(tokens), 1)
    rates = {"wer": pairs}
    if is_published:
        published = [(as_published(ours), as_published(true)) for ours, true in pairs]
        rates = {"wer": published, "plain_wer": pairs}
    counts = {name: count_errors(each) for name, each in rates.items()}
    found = {name: errors / max(words, 1) for name, (errors, words) in counts.items()}
    return {"ctc_loss": loss, **found, "loss": loss}


def collapse(path: Iterable[int]) -> list[int]:
    return [token for token, _ in itertools.groupby(path) if token != PAD]


def count_errors(pairs: Iterable[tuple[str, str]]) -> tuple[int, int]:
    """The word edits from the transcripts to their references, and the references' words."""
    from rapidfuzz.distance import Levenshtein

    words = [(transcript.split(), reference.split()) for transcript, reference in pairs]
    return sum(itertools.starmap(Levenshtein.distance, words)), sum(len(each) for _, each in words)


def as_published(text: str) -> str:
    """AlgoPerf's targets rest on splitting the printed form of a TensorFlow string. That adds two
    words that always match, and glues a quote mark to the first and the last real one."""
    return f"tf.Tensor({text.encode()!r}, shape=(), dtype=string)"
