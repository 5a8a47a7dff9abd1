"""`spec.Workload` from a task and a model: what both frameworks share, and what the runner needs
beyond the plug-in API."""

import abc
import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch, Data
from timetrial.workloads import audit, formats, precision, spec
from timetrial.workloads.execution import Execution
from timetrial.workloads.loss_scale import LossScale
from timetrial.workloads.model import DeviceBatch, Model
from timetrial.workloads.param_spec import NamedArrays
from timetrial.workloads.task import Task

#: The attributes that change in any trial.
CHANGING = (
    *("metrics_logger", "eval_batch_size", "micro_batch_size_was_read", "model_was_run"),
    *("dropout_rate", "call_label", "random_passes", "step_hint", "step_hint_batch_size"),
    "rounding_passes",
)


class Adapter(spec.Workload):
    """What this class and its subclasses add to `spec.Workload` is private to timetrial."""

    model: Model
    framework: str
    compiled: bool
    #: Set by `operators`, if timetrial itself keeps a part of the model out of the mode.
    kept_out_of_mode: str | None = None
    #: This process takes every nth of the whole eval batches, from which one on: (first, n).
    eval_turns = (0, 1)
    #: The attention kernel for the record, if no pass tells another.
    usual_kernel: str | None = None
    #: Only fp16 has one.
    loss_scale: LossScale | None = None

    def __init__(
        self,
        task: Task,
        execution: Execution,
        data: Data | None,
        platform: str,
        has_tf32: bool,
        device_count: int,
        cpu_types: Collection[str],
    ) -> None:
        if execution.eval_precision in set(precision.MODES) - set(precision.EVAL_MODES):
            raise UsageError(
                f"evals can't run in {execution.eval_precision}, which is a mode for training. "
                f"--eval_precision takes {', '.join(precision.EVAL_MODES)}."
            )
        if execution.remat and not task.family.supports_remat:
            advice = "Recompute them in the model." if task.file else "Drop --remat."
            raise UsageError(f"--remat knows no blocks in {task.name} to recompute. {advice}")
        self.task, self.execution, self.data = task, execution, data
        self.platform, self.has_tf32, self.device_count = platform, has_tf32, device_count
        self.precision, self.eval_precision = (
            precision.policy_for(mode or task.reference_precision, platform, has_tf32, cpu_types)
            for mode in (execution.precision, execution.eval_precision)
        )
        self.micro_batch_size_was_read = False
        #: Set by `model_fn`, for the runner to clear.
        self.model_was_run = False
        #: The attention kernels that `model_fn` has used, where that depends on its inputs.
        self.kernels_used: set[str] = set()
        #: Those of the pass in `operators`.
        self.kernels_expected: set[str] = set()
        #: For a `model_fn` that is given none. None is the model's own.
        self.dropout_rate: float | None = None
        self.call_label: str | None = None
        self.random_passes = self.rounding_passes = 0
        #: Set by `operators`: the weights whose products an 8 or 4-bit mode covers.
        self.covered: set[str] = set()

        self.target_metric_name = task.metric.name
        self.validation_target_value = task.target
        self.max_allowed_runtime_sec = task.budget_sec
        self.eval_period_time_sec = task.eval_period_sec
        self.plan_for(task.batch_size)
        self.eval_batch_size = task.eval_batch_size
        self.num_train_examples = task.num_train_examples or 0
        self.num_validation_examples = task.num_validation_examples or 0
        self.num_eval_train_examples = task.num_eval_train_examples or 0
        self.num_test_examples = 0
        vars(self).update(task.data_source.properties, **task.family.properties(task.config))
        if data:
            self._size_for(data)

    @property
    def attention_kernel(self) -> str | None:
        """The ones that training has used, or until then those that are expected."""
        return "+".join(sorted(self.kernels_used or self.kernels_expected)) or self.usual_kernel

    def _size_for(self, data: Data) -> None:
        train, validation = len(data.eval_train or data.train), len(data.validation)
        self.num_train_examples = train
        self.num_validation_examples = min(self.num_validation_examples or validation, validation)
        self.num_eval_train_examples = min(
            self.num_eval_train_examples or self.num_validation_examples, train
        )
        self.num_test_examples = len(data.test) if data.test else 0

    def plan_for(self, batch_size: int) -> None:
        """Sets the step hint. One that follows a budget is for the batch size in use."""
        self.step_hint = self.task.steps_hinted(batch_size)
        self.step_hint_batch_size = self.task.batch_size if self.task.step_hint else batch_size

    def _load_model(self, variant: str | None) -> None:
        self.model = self.task.family.model_function(self.framework, variant)(
            self.task.config, self
        )
        self.loss_type, self.model_width = self.model.loss.type, self.model.parameters.width

    def loss_fn(
        self,
        label_batch: spec.Tensor,
        logits_batch: spec.Tensor,
        mask_batch: spec.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, spec.Tensor]:
        loss = self.model.loss
        losses, counted = loss.compute(logits_batch, label_batch, label_smoothing)
        if mask_batch is not None:
            weights = loss.align_weights(mask_batch, losses)
            counted = weights if counted is None else counted * weights
        if loss.count_targets is None:
            count = self._count(losses, counted)
        else:
            sizes = loss.count_targets(label_batch)
            count = self._count(losses, sizes if counted is None else sizes * counted).clip(1)
        losses = losses if counted is None else losses * counted
        return {"summed": losses.sum(), "n_valid_examples": count, "per_example": losses}

    def output_activation_fn(self, logits_batch: spec.Tensor, framework: str) -> spec.Tensor:
        return self.model.loss.activation(logits_batch)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return self.model.parameters.is_output(param_key)

    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        metric, target = self.task.metric, self.validation_target_value
        return target is not None and bool(metric.meets(eval_result[metric.column], target))

    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        metric = self.task.metric
        value = eval_result.get(f"test/{metric.name}", math.nan)
        return bool(metric.meets(value, self.test_target_value))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(leaf.shape_tuple) for leaf in trees.leaves(self.param_shapes))

    def begin_call(self, label: str) -> None:
        """Before each call of the plug-in, with a label that no other call of any trial has."""
        self.call_label, self.random_passes, self.rounding_passes = label, 0, 0

    def follow_cast(self, params: spec.ParameterContainer) -> bool:
        """Keeps a model working that a plug-in has cast to bf16. Returns whether it has."""
        return False

    def read_micro_batch_size(self) -> int | None:
        """For the gradient helpers. The runner refuses the flag if nothing calls this."""
        self.micro_batch_size_was_read = True
        return self.execution.micro_batch_size

    @property
    def has_fixed_eval_batches(self) -> bool:
        """Whether an example's score may depend on its batch. Evals then take whole batches of the
        task's `eval_batch_size`, on any number of devices."""
        splits = (self.data.train, self.data.validation, self.data.test) if self.data else ()
        return self.model.has_objective or any(split and split.padding for split in splits)

    def eval_rows_per_pass(self, eval_batch_size: int) -> int:
        """The global eval batch, cut down to fit in memory and to divide among the devices."""
        if self.has_fixed_eval_batches:
            rows = self.task.eval_batch_size * self.eval_turns[1]
            return rows + -rows % self.device_count
        most = self.task.family.max_eval_rows(self.task.config)
        return max(1, min(eval_batch_size // self.device_count, most)) * self.device_count

    def sample(self, rows: int, devices: int = 1, evaluates: bool = False) -> Batch:
        """A batch on the host, for that many devices: the first examples, or synthetic ones."""
        return self._first(rows, np.arange(rows), devices, evaluates)

    def local_sample(self, rows: int, evaluates: bool = False) -> Batch:
        """This process's share of such a batch for all devices."""
        return self._first(rows, self.local_rows(rows), self.device_count, evaluates)

    def _first(self, size: int, rows: np.ndarray, devices: int, evaluates: bool) -> Batch:
        data = self.data or self.task.synthetic(size)
        assert data is not None
        examples = data.validation if evaluates else data.train
        indices = np.arange(size) % len(examples)
        return examples.read_share(indices, indices.astype(np.uint64), rows, devices)

    @property
    def audited_rows(self) -> int:
        """On each device. Batch statistics need several."""
        return 4 if self.task.file or self.model.has_batch_statistics else 1

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the process-wide matmul setting in the eval precision."""
        self.set_matmul_precision(self.eval_precision)
        try:
            yield
        finally:
            self.set_matmul_precision(self.precision)

    def format_losses(
        self, model: spec.ModelInitState, batch: DeviceBatch
    ) -> dict[str, dict[str, float]]:
        """By each covered weight's name: the shares of its layer's nonzero operand values that the
        mode's formats turn to zero (`underflow`) or can't reach (`clipped`).

        It runs one training pass, on the batch or its first micro-batch, and changes nothing.
        """
        policy = precision.for_counting(self.precision)
        if not policy.recipe:
            return {}
        return formats.shares_lost(self._tallies(model, batch, policy))

    def _first_part(self, batch: DeviceBatch, devices: int) -> tuple[DeviceBatch, float]:
        """A micro-batch for that many devices, and its share of the batch."""
        rows = len(trees.leaves(batch["targets"])[0])
        size = min(rows, (self.execution.micro_batch_size or rows) * devices)
        part = trees.apply(lambda x: x[:size] if x.shape[:1] == (rows,) else x, batch)
        return part, size / rows

    def _scaled_loss(
        self, outputs: spec.Tensor, batch: DeviceBatch, scale: spec.Tensor
    ) -> spec.Tensor:
        losses = Adapter.loss_fn(self, batch["targets"], outputs, batch.get("weights"))
        return losses["summed"] / losses["n_valid_examples"].clip(1e-9) * scale

    def scaling_loss(self) -> contextlib.AbstractContextManager[None]:
        """Around a pass whose caller sees to the loss scale. fp16 refuses any other's gradients."""
        return self.loss_scale.applying() if self.loss_scale else contextlib.nullcontext()

    @abc.abstractmethod
    def _tallies(
        self, model: spec.ModelInitState, batch: DeviceBatch, policy: precision.Policy
    ) -> Mapping[str, spec.Tensor]:
        """What `formats.shares_lost` reads."""

    @abc.abstractmethod
    def _count(self, losses: spec.Tensor, counted: spec.Tensor | None) -> spec.Tensor:
        """The sum of `counted` when it is broadcast to the losses, or their number, in fp32."""

    @abc.abstractmethod
    def set_matmul_precision(self, policy: precision.Policy) -> None:
        """Sets what an fp32 matmul or convolution means in this process."""

    @abc.abstractmethod
    def matmul_precision_is_set(self) -> bool:
        """Whether the process-wide setting is still the training mode's."""

    @abc.abstractmethod
    def dummy_model(self) -> spec.ModelInitState:
        """A model to try things on, which no other rank knows of."""

    @abc.abstractmethod
    def with_weights(self, weights: NamedArrays) -> spec.ModelInitState:
        """A built-in model on the device, holding weights that come under PyTorch's names."""

    @abc.abstractmethod
    def scale_output_layer(
        self, params: spec.ParameterContainer, factor: float
    ) -> spec.ParameterContainer:
        """It may reuse `params`."""

    @abc.abstractmethod
    def matmul(self, a: np.ndarray, b: np.ndarray, policy: precision.Policy) -> np.ndarray:
        """`a @ b` as the model's dense layers compute it, for the probe."""

    @abc.abstractmethod
    def operators(self) -> list[audit.Operator]:
        """Those of a forward and a backward pass over `audited_rows`, for one device."""

    @abc.abstractmethod
    def local_rows(self, batch_size: int) -> np.ndarray:
        """The rows of a global batch that this process loads."""

    @abc.abstractmethod
    def to_device(self, batch: Batch) -> DeviceBatch:
        """This process's rows as plug-ins get them, `weights` included. Doesn't wait."""

    def send(self, batch: Batch) -> Callable[[], DeviceBatch]:
        """`to_device` in two parts. Work that is queued between them needn't wait for the copy."""
        placed = self.to_device(batch)
        return lambda: placed

    @abc.abstractmethod
    def eval_outputs(
        self, model: spec.ModelInitState, batch: DeviceBatch
    ) -> dict[str, spec.Tensor]:
        """`Model.eval_outputs` of a batch, in the eval precision and on the device."""

    @abc.abstractmethod
    def eval_whole_batch(self, model: spec.ModelInitState, batch: Batch, seed: int) -> Batch:
        """As `eval_outputs`, from the host to the host, for a batch of any size."""

    @abc.abstractmethod
    def to_host(self, rows: spec.Tensor) -> np.ndarray:
        """This process's part of an array that has an entry for each row of a batch."""


def completed(batch: Batch) -> Batch:
    """With the keys that AlgoPerf's plug-ins read, though an objective may need no targets."""
    if batch.get("targets") is None:
        batch = {**batch, "targets": np.zeros(len(trees.leaves(batch)[0]), np.float32)}
    return {**batch, "weights": batch.get("weights")}


def nudged(weights: np.ndarray, seed: int) -> np.ndarray:
    """Each becomes one of the two fp32 numbers next to it. A zero, which is exact, stays."""
    goes_up = np.random.RandomState(seed).random_sample(weights.shape) < 0.5
    moved = np.nextafter(weights, np.where(goes_up, np.inf, -np.inf).astype(np.float32))
    return np.where(weights == 0, weights, moved)
