"""Tries the untrained model on the data before the clock starts, so a mistake costs no training."""

import re

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.examples import Data, in_stored_order
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads import families, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.user.model import check_logits
from timetrial.workloads.user.workload import best_metrics, check_data

# Of the largest score. They allow for sums in another order, and for nothing more.
_TOLERANCE = {"fp32": 1e-4, "tf32": 2e-3, "bf16": 2e-2}


def inspect(
    workload: Adapter, data: Data, evaluator: Evaluator, is_resumed: bool = False
) -> list[str]:
    """Returns the columns that each eval gives."""
    task = workload.task
    if task.file:
        return _try_users(workload, data, evaluator, is_resumed)
    has_own_target = task.target is not None and task.name not in families.built_in()
    if has_own_target and not is_resumed and data.source != "synthetic":
        outputs = evaluator.split_outputs(workload.dummy_model(), "validation")
        _check_target(workload, task.compute_metrics(data, outputs)[task.metric.name])
    splits = ("train", "validation", *["test"] * bool(data.test))
    counts = [f"{split}/num_examples" for split in splits[1:]]
    names = (*task.family.metric_names, *task.data_source.extra_metrics)
    return [*(f"{split}/{name}" for split in splits for name in names), *counts]


def _try_users(workload: Adapter, data: Data, evaluator: Evaluator, is_resumed: bool) -> list[str]:
    task, metric = workload.task, workload.task.metric
    with task.explaining("an eval"):
        model = workload.dummy_model()
        if not is_resumed:
            classes = check_logits(workload, model, evaluator.ranks.gather)
            evaluator.ranks.from_leader(lambda: check_data(task, data, classes))
            _check_suspects(workload, data, evaluator, model)
        outputs = evaluator.split_outputs(model, "validation")
        row = evaluator(model, lambda: None, known={"validation": outputs})
        if metric.column not in row:
            made = [key.partition("/")[2] for key in row if key.startswith("train/")]
            raise UsageError(
                f"evals produce {', '.join(made)}, and never the metric {metric.name!r}. Return it "
                "from a function metrics(outputs, targets), or name one of those."
            )
        if not np.isfinite(row["validation/loss"]):
            raise UsageError(f"the loss is {row['validation/loss']} before any training.")
        _check_alone(workload, data, evaluator, model)
        if is_resumed:
            return list(row)
        untrained, best = (
            row[metric.column],
            best_metrics(task, data, outputs).get(metric.name, np.nan),
        )
        if not np.isclose(best, untrained) and (
            best < untrained if metric.higher_is_better else best > untrained
        ):
            raise UsageError(
                f"{metric.name} is {untrained:.4g} for the untrained model, and {best:.4g} for "
                f"perfect predictions. So it needs higher_is_better={not metric.higher_is_better}."
            )
        _check_target(workload, untrained)
    return list(row)


def _check_target(workload: Adapter, untrained: float) -> None:
    task = workload.task
    if task.metric.meets(untrained, task.target):
        better = "higher" if task.metric.higher_is_better else "lower"
        raise UsageError(
            f"the untrained model of {task.name} already meets the target: its validation "
            f"{task.metric.name} is {untrained:.4g}, the target is {task.target:g}, "
            f"and {better} is better. Set a harder target, or leave it out and calibrate."
        )


def _check_suspects(
    workload: Adapter, data: Data, evaluator: Evaluator, model: spec.ModelInitState
) -> None:
    """A model may cope with a value that isn't finite, and only it knows its largest index."""
    suspects = evaluator.ranks.from_leader(data.values.suspects)
    for split in dict.fromkeys(each.split for each in suspects):
        examples = in_stored_order(getattr(data, split))
        own = [each for each in suspects if each.split == split]
        for row in dict.fromkeys(each.row for each in own):
            found = "; ".join(dict.fromkeys(str(each) for each in own if each.row == row))
            # An objective may be undefined for a batch of one.
            rows = (row + np.arange(2 if workload.model.has_objective else 1)) % len(examples)
            try:
                loss = evaluator.outputs(model, examples, rows)["loss"][0]
            except (IndexError, RuntimeError) as error:
                if re.search("index|class", f"{type(error).__name__} {error}", re.IGNORECASE):
                    error.add_note(f"({found}.)")
                raise
            if not np.isfinite(loss):
                raise UsageError(f"{found}, and its loss is {loss} before any training.")


def _check_alone(
    workload: Adapter, data: Data, evaluator: Evaluator, model: spec.ModelInitState
) -> None:
    """An example's loss must be the same each time, and whatever else is in its batch."""
    size = workload.eval_rows_per_pass(workload.eval_batch_size)
    batch = data.validation.read_fixed(np.arange(size) % len(data.validation))
    # Rows of one batch, so that they are padded alike.
    choices = (np.arange(size), np.arange(size), np.zeros(size, int))
    first, again, alone = (
        evaluator.outputs(model, Arrays(**batch), rows)["loss"] for rows in choices
    )
    objective = f"{workload.framework}_objective"
    if not _is_near(first, again, workload):
        advice = f"For noise, as in diffusion, define {objective}(model, batch)."
        if workload.model.has_objective:
            advice = "Draw random numbers from the framework's global generators."
        raise UsageError(
            "the model's outputs differ from one eval to the next, so no figure would repeat. Is "
            f"dropout on in eval mode? {advice}"
        )
    if not (workload.model.has_objective or _is_near(first[:1], alone[:1], workload)):
        raise UsageError(
            "in an eval, an example's loss depends on the others in its batch, so the result "
            "would depend on the batch size. For a contrastive loss or a term for the whole batch, "
            f"define {objective}(model, batch). Otherwise look for a norm with batch statistics in "
            "eval mode, or a layer that takes the batch for a sequence (batch_first)."
        )


def _is_near(these: np.ndarray, those: np.ndarray, workload: Adapter) -> bool:
    allowed = _TOLERANCE[workload.eval_precision.mode] * np.abs(these).max()
    return bool(np.abs(these - those).max() <= allowed)
