"""The data and the metrics of a user's .py file."""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from timetrial.common import generators, trees
from timetrial.common.errors import UsageError, unknown
from timetrial.datasets import survey
from timetrial.datasets.examples import SPLITS, Batch, Data, Examples, joined
from timetrial.datasets.items import Items
from timetrial.datasets.ragged import IGNORED
from timetrial.workloads import losses, source_file
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.family import DataFlags, DataSource, EvalOutputs, Family, SmallCase
from timetrial.workloads.task import Task
from timetrial.workloads.user.values import Values

_in_worker: list[Mapping[str, Any]] = []


def find(task: Task, name: str) -> Any:
    """What the file defines under that name, or None."""
    assert task.file is not None
    return getattr(source_file.load(task.file), name, None)


def has_objective(task: Task) -> bool:
    return any(find(task, f"{name}_objective") for name in FRAMEWORKS)


def _locate(task: Task, data_dir: str) -> str:
    return os.path.expanduser(task.data.dir or data_dir)


def _open(task: Task, location: str, flags: DataFlags) -> Data:
    assert task.file is not None
    splits = _splits(task, location)
    in_order = [splits[name] for name in SPLITS if name in splits]
    fingerprint = joined(split.fingerprint for split in in_order)
    sampled = joined(split.sampled_fingerprint for split in in_order)
    departures = {
        f"not the data that {task.name} was calibrated on": task.data.fingerprint
        not in (None, fingerprint, sampled),
        f"{Path(task.file.path).name} has changed since {task.name} was calibrated": (
            task.file.calibrated_sha256 is not None
        ),
    }
    data = Data(
        **splits,
        fingerprint=fingerprint,
        sampled_fingerprint=sampled,
        source="file",
        departures=tuple(reason for reason, applies in departures.items() if applies),
    )
    values = Values(find(task, "DEFINITION").loss)
    with task.explaining("reading the data"):
        data = survey.surveyed(data, values.look)
    remarks = (*data.remarks, *values.remarks(), *_remarks_on_padding(splits["train"]))
    contents = {name: trees.describe(_first_row(split)) for name, split in splits.items()}
    data = dataclasses.replace(data, remarks=remarks, contents=contents, values=values)
    return data.with_fair_parts(task.num_validation_examples)


def check_data(task: Task, data: Data, classes: int | None = None) -> None:
    """Refuses data that opens, but that no new trial should train a model of `classes` on."""
    with task.explaining("reading the data"):
        if fault := data.values.fault(classes):
            raise UsageError(fault)


def _splits(task: Task, location: str) -> Mapping[str, Any]:
    # Seeded, so that a random split is the same in every trial and on every rank.
    with task.explaining("data()"), generators.seeded(0):
        function, start = find(task, "data"), generators.position()
        splits = function(location) if inspect.signature(function).parameters else function()
        _check_splits(splits, task)
        joined(split.fingerprint for split in splits.values())  # Here, as it may fail or draw.
        _offer_to_workers(task, splits, location, has_drawn=generators.position() != start)
    return splits


def _offer_to_workers(
    task: Task, splits: Mapping[str, Any], location: str, has_drawn: bool
) -> None:
    items = {name: split for name, split in splits.items() if isinstance(split, Items)}
    # PyTorch's generator is seeded only if it is loaded, so a worker must then load it first.
    draws = has_drawn or any(split.draws_globally for split in items.values())
    arguments = (task, location, draws and "torch" in sys.modules)
    memory = psutil.Process().memory_info()
    for name, split in items.items():
        reopen = functools.partial(_reopened, *arguments, name)
        split.reopen_with(reopen, memory.rss - getattr(memory, "shared", 0))


def _compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    found, function = losses.compute_metrics(outputs, task.metric.name), find(task, "metrics")
    if function is None:
        return found
    whole = outputs["whole"]
    if not np.isfinite(found["loss"]):  # The run has diverged, and many metrics would raise.
        return {task.metric.name: np.nan} | found
    extra = {"weights": whole["weights"]} if takes(function, "weights") else {}
    return found | _numbers(function(whole["outputs"], whole.get("targets"), **extra))


def best_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    """Those of `metrics` if the model predicted every target, where a ready-made loss tells
    what outputs that takes."""
    if "whole" not in outputs or not (kind := find(task, "DEFINITION").loss):
        return {}
    whole = outputs["whole"]
    best = losses.perfect(kind, losses.predictions(whole["outputs"]), whole["targets"])
    is_named = isinstance(whole["outputs"], Mapping)
    perfect = {**whole["outputs"], "logits": best} if is_named else best
    try:
        with np.errstate(all="ignore"):
            return _compute_metrics(task, data, {**outputs, "whole": whole | {"outputs": perfect}})
    except Exception:  # A metric needn't be defined for outputs that no model gives.
        return {}


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _reopened(task: Task, location: str, needs_torch: bool, split: str) -> Items:
    """In a data worker, which opens the data once for all its splits."""
    if needs_torch:
        importlib.import_module("torch")
    if not _in_worker:
        _in_worker.append(_splits(task, location))
    return _in_worker[0][split]


def _check_splits(splits: Any, task: Task) -> None:
    if not isinstance(splits, Mapping):
        raise UsageError(
            f"data() must return a dict of `train` and `validation`, not a {type(splits).__name__}."
        )
    for name in splits.keys() - set(SPLITS):
        raise UsageError(f"data() returns an {unknown('split', name, SPLITS)}")
    rows = {}
    for name in dict.fromkeys((*SPLITS[:2], *splits)):
        if not isinstance(splits.get(name), Examples):
            found = f"a {type(splits[name]).__name__}" if name in splits else "nothing"
            raise UsageError(
                f"data() returns {found} under {name!r}. Give it task.Arrays or task.Items."
            )
        if not len(splits[name]):
            raise UsageError(f"the split {name!r} is empty.")
        rows[name] = splits[name].read_fixed([0])
        if rows[name].get("targets") is None and not has_objective(task):
            advice = " Name them with Items(..., targets=KEY)." * isinstance(splits[name], Items)
            keys = ", ".join(rows[name])
            raise UsageError(f"the split {name!r} has {keys}, and no `targets`.{advice}")
        _check_padding(splits[name], rows[name], find(task, "DEFINITION").loss)
        if _outline(rows[name]) != _outline(rows["train"]):
            raise UsageError(
                f"a row of {name!r} has {trees.describe(rows[name])}, and one of 'train' has "
                f"{trees.describe(rows['train'])}. Their names, axes and kinds must agree."
            )
    if (needed := task.num_validation_examples or 0) > (held := len(splits["validation"])):
        raise UsageError(f"`num_validation_examples` is {needed:,}, and 'validation' has {held:,}.")


def _check_padding(split: Examples, row: Batch, ready_made_loss: str | None) -> None:
    fill = split.padding.fills.get("targets") if split.padding else None
    if fill is None or not ready_made_loss or row.get("weights") is not None:
        return
    if fill >= 0 or ready_made_loss not in losses.CLASSIFYING:
        raise UsageError(
            f"the targets are padded with {fill}, which {ready_made_loss} would count. Return "
            f"`weights` that are 0 there, or pad labels with {IGNORED}."
        )


def _remarks_on_padding(split: Examples) -> list[str]:
    if split.padding and split.padding.irregular:
        return [
            f"collate doesn't pad `{split.padding.irregular}` with one value, so batches keep its "
            "lengths, and each is compiled anew. Make it pad to a few."
        ]
    if isinstance(split, Items) and split.pads_tokens:
        return ["the items differ in length, and are padded with 0, which the model should mask."]
    return []


def _first_row(split: Examples) -> Any:
    return trees.apply(lambda array: array[0, ...], split.read_fixed([0]))


def _outline(batch: Any) -> dict[str, Any]:
    """Sizes may differ, as when evals take larger images, and so may the weights."""
    leaves = trees.named_leaves({key: batch[key] for key in batch if key != "weights"})
    return {name: (array.ndim, array.dtype.kind == "f") for name, array in leaves}


def _numbers(returned: Any) -> dict[str, float]:
    if not isinstance(returned, Mapping):
        raise UsageError(f"metrics() must return a dict, not a {type(returned).__name__}.")
    for name, value in returned.items():
        if not str(name).isidentifier() or name in ("loss", "num_examples"):
            raise UsageError(f"metrics() returns {name!r}. Give it a name such as `top_5`.")
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise UsageError(
                f"metrics() gets a whole split and must return one number for {name!r}, not "
                f"{trees.describe(value) or repr(value)}."
            )
    return {name: float(value) for name, value in returned.items()}


FAMILY: Family[dict[str, Any]] = Family(
    package=__package__,
    config=dict,
    data={None: DataSource(locate=_locate, open=_open)},
    compute_metrics=_compute_metrics,
    sizes_follow_data=False,
    small_case=SmallCase(
        config={"dropout_rate": 0.1}, random_settings=("dropout_rate",), has_relus=False
    ),
)
