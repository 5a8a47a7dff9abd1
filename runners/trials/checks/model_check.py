"""Tries the untrained model on the data before the clock starts, so a mistake costs no training."""

import re
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Data, in_stored_order
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads import families, losses, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.user import task as user_task

# Of the largest score. They allow for sums in another order, and for nothing more.
_TOLERANCE = {"fp32": 1e-4, "tf32": 2e-3, "bf16": 2e-2}


def inspect(
    workload: Adapter, data: Data, evaluator: Evaluator, is_resumed: bool = False
) -> tuple[list[str], list[str], list[str]]:
    """The figures that each eval gives, what to warn of, and why the run is non-standard."""
    task, definition = workload.task, workload.definition
    if task.is_users:
        columns = _try_users(workload, data, evaluator, is_resumed)
    else:
        splits = ("train", "validation", *["test"] * bool(data.test))
        columns = [f"{split}/{name}" for split in splits for name in task.figure_names or ()]
        columns += [f"{split}/num_examples" for split in splits[1:]]
        has_own_target = (
            definition.target is not None and definition.name not in families.built_in()
        )
        if has_own_target and not is_resumed and data.source != "synthetic":
            scores = evaluator.split_scores(workload.specimen(), "validation")
            _check_target(workload, task.figures(scores)[definition.metric.name])
    return columns, [*data.left_out, *data.remarks], []


def _try_users(workload: Adapter, data: Data, evaluator: Evaluator, is_resumed: bool) -> list[str]:
    task, metric = cast(user_task.Task, workload.task), workload.definition.metric
    with task.explaining("an eval"):
        model = workload.specimen()
        if not is_resumed:
            classes = _check_logits(workload, evaluator.ranks, model)
            evaluator.ranks.from_leader(lambda: task.check(data, classes))
            _check_suspects(data, evaluator, model)
        scores = evaluator.split_scores(model, "validation")
        row = evaluator(model, lambda: None, known={"validation": scores})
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
        untrained, best = row[metric.column], task.best_figures(scores).get(metric.name, np.nan)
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
    definition = workload.definition
    if definition.metric.meets(untrained, definition.target):
        better = "higher" if definition.metric.higher_is_better else "lower"
        raise UsageError(
            f"the untrained model of {definition.name} already meets the target: its validation "
            f"{definition.metric.name} is {untrained:.4g}, the target is {definition.target:g}, "
            f"and {better} is better. Set a harder target, or leave it out and calibrate."
        )


def _check_logits(workload: Adapter, ranks: Ranks, model: Any) -> int | None:
    """Refuses probabilities where a ready-made loss takes logits. Returns the last axis's size."""
    kind = cast(user_task.Task, workload.task).find("DEFINITION").loss
    if kind not in losses.CLASSIFYING:
        return None
    size = workload.eval_rows_per_pass(workload.eval_batch_size)
    batch = workload.to_device(workload.local_sample(size, evaluates=True))

    def logits(params: Any, state: Any) -> np.ndarray:
        outputs, _ = workload.model_fn(params, batch, state, spec.ForwardPassMode.EVAL, None, False)
        workload.model_was_run = False
        return workload.to_host(
            workload.model._in_fp32(losses.fitted(kind, outputs, batch["targets"]))
        )

    def are_probabilities(outputs: np.ndarray) -> bool:
        return all(ranks.gather(bool(((outputs >= 0) & (outputs <= 1)).all())))

    first = logits(*model)
    if are_probabilities(first):
        # Small logits may lie from 0 to 1 by chance, but not with these weights too.
        stretched = np.stack([logits(*_stretched(workload, by)) for by in (1e3, -1e3)])
        if are_probabilities(stretched) and not (stretched == first).all():
            raise UsageError(
                f"the model returns probabilities, and {kind} takes logits. Remove its last "
                "sigmoid or softmax."
            )
    return first.shape[-1]


def _stretched(workload: Adapter, factor: float) -> spec.ModelInitState:
    """An untrained model whose output layer's weights are that many times as large."""
    params, state = workload.specimen()
    if isinstance(params, Mapping):

        def scaled(part: Any, path: str) -> Any:
            if isinstance(part, Mapping):
                return {key: scaled(part[key], f"{path}/{key}") for key in part}
            return part * factor if workload.is_output_params(path[1:]) else part

        return scaled(params, ""), state
    for name, parameter in params.named_parameters():
        if workload.is_output_params(name):
            parameter.detach().mul_(factor)
    return params, state


def _check_suspects(data: Data, evaluator: Evaluator, model: Any) -> None:
    """A model may cope with a value that isn't finite, and only it knows its largest index."""
    suspects = evaluator.ranks.from_leader(data.values.suspects)
    for split in dict.fromkeys(each.split for each in suspects):
        examples = in_stored_order(getattr(data, split))
        own = [each for each in suspects if each.split == split]
        for row in dict.fromkeys(each.row for each in own):
            found = "; ".join(dict.fromkeys(str(each) for each in own if each.row == row))
            try:
                loss = evaluator.scores(model, examples, np.array([row]))["loss"][0]
            except (IndexError, RuntimeError) as error:
                if re.search("index|class", f"{type(error).__name__} {error}", re.IGNORECASE):
                    error.add_note(f"({found}.)")
                raise
            if not np.isfinite(loss):
                raise UsageError(f"{found}, and its loss is {loss} before any training.")


def _check_alone(workload: Adapter, data: Data, evaluator: Evaluator, model: Any) -> None:
    """An example's score must be the same each time, and whatever else is in its batch."""
    size = workload.eval_rows_per_pass(workload.eval_batch_size)
    mixed = np.arange(size) % len(data.validation)
    first, again, alone = (
        evaluator.scores(model, data.validation, indices)["loss"]
        for indices in (mixed, mixed, mixed[:1])
    )
    if not _is_near(first, again, workload):
        raise UsageError(
            "the model's outputs differ from one eval to the next, so no figure would repeat. Is "
            "dropout on in eval mode? Noise, as in diffusion, belongs in the data's `transform`."
        )
    if not _is_near(first[:1], alone, workload):
        raise UsageError(
            "in an eval, an example's loss depends on the others in its batch, so the result "
            "would depend on the batch size. A contrastive loss and a term for the whole batch do "
            "that. So do a norm with batch statistics in eval mode, and a layer that takes the "
            "batch for a sequence (batch_first)."
        )


def _is_near(these: np.ndarray, those: np.ndarray, workload: Adapter) -> bool:
    allowed = _TOLERANCE[workload.eval_precision.mode] * np.abs(these).max()
    return bool(np.abs(these - those).max() <= allowed)
