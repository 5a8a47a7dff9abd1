"""What a plug-in sees of a workload, under the names of AlgoPerf's `spec`."""

import abc
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from timetrial.workloads.precision import Policy

__all__ = [
    "ForwardPassMode",
    "Hyperparameters",
    "LossType",
    "ModelAuxiliaryState",
    "ModelInitState",
    "OptimizerState",
    "ParameterContainer",
    "ParameterKey",
    "ParameterShapeTree",
    "ParameterType",
    "ParameterTypeTree",
    "RandomState",
    "Shape",
    "ShapeTuple",
    "Steps",
    "Tensor",
    "Timing",
    "TrainingCompleteError",
    "UpdateReturn",
    "Workload",
]

Tensor: TypeAlias = Any
RandomState: TypeAlias = Any
Hyperparameters: TypeAlias = Any
OptimizerState: TypeAlias = Any
ParameterContainer: TypeAlias = Any
ParameterKey: TypeAlias = str
ParameterTypeTree: TypeAlias = dict[ParameterKey, Any]
ParameterShapeTree: TypeAlias = dict[ParameterKey, Any]
ModelAuxiliaryState: TypeAlias = Any
ModelInitState: TypeAlias = tuple[ParameterContainer, ModelAuxiliaryState]
UpdateReturn: TypeAlias = tuple[OptimizerState, ParameterContainer, ModelAuxiliaryState]
Shape: TypeAlias = tuple[int, ...]
Timing: TypeAlias = float
Steps: TypeAlias = int


class LossType(enum.Enum):
    SOFTMAX_CROSS_ENTROPY = 0
    SIGMOID_CROSS_ENTROPY = 1
    MEAN_SQUARED_ERROR = 2
    CTC_LOSS = 3
    MEAN_ABSOLUTE_ERROR = 4


class ForwardPassMode(enum.Enum):
    TRAIN = 0
    EVAL = 1


class ParameterType(enum.Enum):
    WEIGHT = 0
    BIAS = 1
    CONV_WEIGHT = 2
    BATCH_NORM_SCALE = 3
    BATCH_NORM_BIAS = 4
    LAYER_NORM_SCALE = 5
    LAYER_NORM_BIAS = 6
    EMBEDDING = 7
    ATTENTION_Q = 8
    ATTENTION_K = 9
    ATTENTION_V = 10
    ATTENTION_OUT = 11
    ATTENTION_QKV = 12
    ATTENTION_KV = 13
    ATTENTION_BIAS = 14


@dataclasses.dataclass(frozen=True)
class ShapeTuple:
    """A parameter's shape. Unlike a bare tuple, it is a leaf of a JAX pytree."""

    shape_tuple: Shape


class TrainingCompleteError(Exception):
    """Raise it from `update_params` to end the trial.

    The step counts, the previous state is kept, and a last eval follows.
    """


class _MetricsLogger(Protocol):
    def append_scalar_metrics(self, metrics: Mapping[str, Any], global_step: int) -> None:
        """Adds a row to measurements.csv. 0-d device arrays don't make the host wait."""


class Workload(abc.ABC):
    """A model, its loss and the rules of a trial on it. Hashable, so `jax.jit` can take it as a
    static argument. Plug-ins use workloads; they don't subclass this."""

    loss_type = LossType.SOFTMAX_CROSS_ENTROPY
    target_metric_name = "ppl"
    test_target_value = None
    num_test_examples = 0

    #: The perplexity to reach. None on a custom workload that has no target yet.
    validation_target_value: float | None
    #: The workload's budget. A self-tuning trial gets 1.5 times this.
    max_allowed_runtime_sec: float
    #: Training time between evals. It stays positive under a step-based cadence.
    eval_period_time_sec: float
    #: The length to plan a schedule for, in steps.
    step_hint: int
    #: The batch size that `step_hint` assumes.
    step_hint_batch_size: int
    eval_batch_size: int
    num_train_examples: int
    num_validation_examples: int
    num_eval_train_examples: int

    #: The width of the residual stream, for rates that scale with the model.
    model_width: int
    #: The precision policy that `model_fn` computes in.
    precision: Policy
    #: Shapes and types by bare name: flat dicts in PyTorch, trees like the parameters in JAX.
    param_shapes: ParameterShapeTree
    model_params_types: ParameterTypeTree
    #: Set by the runner on rank 0, and None elsewhere.
    metrics_logger: _MetricsLogger | None = None

    @abc.abstractmethod
    def init_model_fn(
        self,
        rng: RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> ModelInitState:
        """Returns `(params, None)`: a module in PyTorch, a nested dict in JAX.

        `rng` is two uint32 words. The same words give the same weights in both frameworks.
        Each call makes a new model. It has no dropout, so the rates have no effect.
        """

    @abc.abstractmethod
    def model_fn(
        self,
        params: ParameterContainer,
        augmented_and_preprocessed_input_batch: Mapping[str, Tensor],
        model_state: ModelAuxiliaryState,
        mode: ForwardPassMode,
        rng: RandomState,
        update_batch_norm: bool,
        dropout_rate: float = 0.0,
    ) -> tuple[Tensor, ModelAuxiliaryState]:
        """Returns `(logits, None)` for the batch's `inputs`.

        The logits have the shape (batch, length, vocabulary) and are bf16 in bf16 mode. The model
        has no dropout and no batch norm. In PyTorch it puts the module in train or eval mode, and
        `ForwardPassMode.EVAL` records no graph.
        """

    @abc.abstractmethod
    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Cross-entropy in fp32: `summed`, `n_valid_examples` (tokens) and `per_example`.

        `per_example` has the labels' shape. Nothing is reduced across PyTorch ranks.
        """

    @abc.abstractmethod
    def output_activation_fn(self, logits_batch: Tensor, framework: str) -> Tensor:
        """The softmax of the logits, in fp32."""

    @abc.abstractmethod
    def is_output_params(self, param_key: ParameterKey) -> bool:
        """Whether the parameter is the output layer's. The head is tied to the embedding."""

    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        target = self.validation_target_value
        return target is not None and bool(eval_result["validation/ppl"] <= target)
