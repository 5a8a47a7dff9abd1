"""What a trial left behind: its workload, its data and the weights of one checkpoint."""

import dataclasses
import hashlib
import importlib
import json
import re
from typing import Any

import numpy as np

from timetrial.common import trial_folders
from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.datasets.text import shards
from timetrial.runners.base.options import Options
from timetrial.runners.checkpoints import store
from timetrial.runners.records import documents
from timetrial.runners.records.ownership import storage_errors
from timetrial.workloads.param_spec import ParamSpec
from timetrial.workloads.task import Task

_WEIGHTS_FILES = "weights."


@dataclasses.dataclass(frozen=True)
class Trial:
    folder: Folder
    task: Task
    framework: str
    precision: str
    data_fingerprint: str
    #: As the trial was given it, perhaps on another machine.
    data_dir: str
    checkpoint: store.Checkpoint
    #: Identifies the weights, wherever the trial's folder is moved.
    weights_sha256: str
    provenance: dict[str, Any]


def find(location: str, step: int | None) -> Trial:
    """The trial at `location`, or the only one under it. Needs no framework."""
    with storage_errors(f"can't read {location}", error_type=UsageError):
        folder = _only_trial(Folder.at(location))
        checkpoint = _checkpoint(folder, step)
        try:
            return _describe(folder, checkpoint)
        except store.Damaged as damage:
            raise _damaged(checkpoint, folder, str(damage)) from None
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"the meta_data and flags files in {folder} are damaged: {error!r}."
            ) from None


def open_data(trial: Trial, data_dir: str | None) -> shards.Dataset:
    """The data that the trial ran on: in `data_dir`, else where it was, else in the usual place."""
    task = trial.task
    if task.data.source is None:
        location = data_dir or str(task.data.dir)
        if not shards.has_dataset(location):
            raise UsageError(f"there is no prepared data in {location}. Name it with --data_dir.")
    else:
        still_there = not data_dir and Folder.at(trial.data_dir).names()
        location = task.locate(trial.data_dir if still_there else data_dir or Options.data_dir)
    dataset = shards.open_dataset(location)
    if dataset.fingerprint != trial.data_fingerprint:
        raise UsageError(
            f"the data in {dataset.location} is not what {trial.folder} was trained on. "
            "Name that data with --data_dir."
        )
    return dataset


def read_weights(trial: Trial) -> dict[str, np.ndarray]:
    """In fp32 under PyTorch's names, whichever framework saved them."""
    checkpoint, spec = trial.checkpoint, trial.task.config.param_spec()
    reader = importlib.import_module(f"timetrial.runners.checkpoints.{trial.framework}_files")
    with storage_errors(f"can't read {checkpoint.folder}", error_type=UsageError):
        try:
            # A rank may hold only shards, unless it has this file.
            ranks = 1 if "weights.pt" in checkpoint.ranks()[0] else len(checkpoint.ranks())
            files = [checkpoint.read(rank, only=_WEIGHTS_FILES) for rank in range(ranks)]
        except store.Damaged as damage:
            raise _damaged(checkpoint, trial.folder, str(damage)) from None
        saved = reader.read_weights(files)
    try:
        weights = _in_shared_layout(saved, spec, trial.framework)
    except (KeyError, ValueError) as error:
        raise _damaged(checkpoint, trial.folder, f"it doesn't fit the model ({error})") from None
    for name, values in weights.items():
        if not np.isfinite(values).all():
            raise UsageError(
                f"{name} in {checkpoint.folder} is not finite: the trial had diverged. "
                f"{_other_steps(checkpoint, trial.folder)}".strip()
            )
    return weights


def _only_trial(folder: Folder) -> Folder:
    if re.fullmatch(r"checkpoint_\d+", folder.name):
        step = folder.name.removeprefix("checkpoint_")
        raise UsageError(f"give the folder above {folder.name}, and --checkpoint_step={step}.")
    found = trial_folders.under(folder, trial_folders.EXPERIMENT_LEVELS)
    trials = [one.folder for one in found if one.has_meta_data]
    if not trials:
        raise UsageError(f"there is no trial in {folder}. Give a trial_<n> folder of a run.")
    if len(trials) > 1 and trials[0] != folder:
        raise UsageError(f"{folder} holds {len(trials)} trials. Give one, such as {trials[0]}.")
    return trials[0]


def _checkpoint(folder: Folder, step: int | None) -> store.Checkpoint:
    checkpoints = store.committed(folder)
    if not checkpoints:
        raise UsageError(
            f"{folder} has no complete checkpoint. Train with --save_checkpoints, the default."
        )
    for checkpoint in checkpoints:
        if step in (None, checkpoint.step):
            return checkpoint
    raise UsageError(f"{folder} has no checkpoint of step {step}. It has {_steps(checkpoints)}.")


def _describe(folder: Folder, checkpoint: store.Checkpoint) -> Trial:
    provenance = documents.read_provenance(folder)
    if provenance is None:
        raise UsageError(f"the meta_data files in {folder} are damaged: none is whole JSON.")
    task = Task.from_record(provenance["workload"])
    if not task.family.has_module("pytorch_decoding"):
        raise UsageError(f"infer serves language models, and {folder} trained {task.name}.")
    checksums = [
        entry["sha256"]
        for files in checkpoint.ranks()
        for name, entry in files.items()
        if name.startswith(_WEIGHTS_FILES)
    ]
    flags = f"flags_{checkpoint.attempt}.json"
    return Trial(
        folder=folder,
        task=task,
        framework=provenance["framework"],
        precision=provenance["precision"]["mode"],
        data_fingerprint=provenance["data"]["fingerprint"],
        data_dir=folder.read_json(flags)["data_dir"] if folder.has(flags) else Options.data_dir,
        checkpoint=checkpoint,
        weights_sha256=hashlib.sha256(json.dumps(checksums).encode()).hexdigest(),
        provenance=provenance,
    )


def _in_shared_layout(
    saved: dict[str, Any], spec: ParamSpec, framework: str
) -> dict[str, np.ndarray]:
    if framework == "jax":
        from flax import traverse_util

        saved = traverse_util.flatten_dict(saved, sep="/")
    tensors = {name: np.empty(each.shape, np.float32) for name, each in spec.tensors.items()}
    # The JAX leaves are views, so filling them fills the tensors.
    views = spec.in_jax(tensors.items()) if framework == "jax" else tensors.items()
    for name, view in views:
        if saved[name].shape != view.shape:
            raise ValueError(f"{name} has the shape {saved[name].shape}, not {view.shape}")
        view[...] = saved.pop(name)
    return tensors


def _damaged(checkpoint: store.Checkpoint, folder: Folder, cause: str) -> CommandError:
    # No fallback to an older one, which would report on other weights than were asked for.
    advice = _other_steps(checkpoint, folder)
    return UsageError(f"{checkpoint.folder} is damaged: {cause}. {advice}".strip())


def _other_steps(checkpoint: store.Checkpoint, folder: Folder) -> str:
    others = [other for other in store.committed(folder) if other.step != checkpoint.step]
    return f"--checkpoint_step picks another: {_steps(others)}." if others else ""


def _steps(checkpoints: list[store.Checkpoint]) -> str:
    steps = sorted({checkpoint.step for checkpoint in checkpoints})
    shown = steps if len(steps) <= 8 else [steps[0], "...", *steps[-6:]]
    return ", ".join(map(str, shown))
