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
    """The kind of loss that `Workload.loss_fn` computes."""

    SOFTMAX_CROSS_ENTROPY = 0
    SIGMOID_CROSS_ENTROPY = 1
    MEAN_SQUARED_ERROR = 2
    CTC_LOSS = 3
    MEAN_ABSOLUTE_ERROR = 4


class ForwardPassMode(enum.Enum):
    """Whether `Workload.model_fn` runs the model for training or for an eval."""

    TRAIN = 0
    EVAL = 1


class ParameterType(enum.Enum):
    """A parameter's role in the model, as `Workload.model_params_types` lists it."""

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
        """Adds a row to the trial's measurements.csv.

        Args:
            metrics: numbers by column name. Pass 0-d device arrays as they are, so that the host
                doesn't wait for the device.
            global_step: the step that the row belongs to.
        """


class Workload(abc.ABC):
    """A model, its loss and the rules of a trial on it. Hashable, so `jax.jit` can take it as a
    static argument. Plug-ins use workloads; they don't subclass this."""

    loss_type: LossType
    #: The metric that the target is set in, such as `ppl`.
    target_metric_name: str
    #: AlgoPerf's, where it has one. It never ends a trial.
    test_target_value: float | None = None

    #: None on a custom workload that has no target yet.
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
    num_test_examples: int

    #: The width of the residual stream or the widest layer, for rates that scale with the model.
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
        """Builds a new model.

        Args:
            rng: the seed of the initial weights, as two uint32 words.
            dropout_rate: if given, it becomes the default rate of `model_fn`.
            aux_dropout_rate: accepted for AlgoPerf's plug-ins, and ignored.

        Returns:
            `(params, model_state)`. In PyTorch, `params` is a module and `model_state` is None.
            In JAX, `params` is a nested dict, and `model_state` is a dict of what isn't trained
            (batch statistics, frozen weights) or None.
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
        dropout_rate: float | None = None,
    ) -> tuple[Tensor, ModelAuxiliaryState]:
        """Runs the forward pass, in the run's precision mode.

        Args:
            params: the module in PyTorch, or the tree of parameters in JAX.
            augmented_and_preprocessed_input_batch: a batch from the input queue.
            model_state: the state from `init_model_fn`, or from the previous call.
            mode: `TRAIN` or `EVAL`. In PyTorch, the module is put in that mode, and `EVAL` records
                no autograd graph.
            rng: the key for dropout and other random draws in JAX. PyTorch doesn't use it.
            update_batch_norm: whether to update BatchNorm's running statistics.
            dropout_rate: the rate of every dropout layer. None selects the search space's rate, or
                else the model's own.

        Returns:
            `(outputs, model_state)`. Pass the outputs to `loss_fn`. The language model's outputs
            are logits of shape (batch, length, vocabulary), which are bf16 in bf16 mode.
        """

    @abc.abstractmethod
    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Computes the loss in fp32. Nothing is reduced across PyTorch ranks.

        Args:
            label_batch: the batch's `targets`.
            logits_batch: the outputs of `model_fn`.
            mask_batch: the batch's `weights`, which multiply the losses, or None.
            label_smoothing: the share of each label's probability that is spread over the classes.

        Returns:
            A dict with the losses (`per_example`), their sum (`summed`) and their count
            (`n_valid_examples`). The mean loss is `summed / n_valid_examples`. The language model
            counts tokens.
        """

    @abc.abstractmethod
    def output_activation_fn(self, logits_batch: Tensor, framework: str) -> Tensor:
        """Turns the model's outputs into predictions.

        Args:
            logits_batch: the outputs of `model_fn`.
            framework: accepted for AlgoPerf's plug-ins, and ignored.

        Returns:
            A classifier's probabilities in fp32, or another model's outputs.
        """

    @abc.abstractmethod
    def is_output_params(self, param_key: ParameterKey) -> bool:
        """Returns whether a parameter belongs to the output layer, which may be a tied embedding.

        Args:
            param_key: the parameter's name.
        """

    @abc.abstractmethod
    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        """Returns whether an eval is at least as good as the validation target.

        Args:
            eval_result: the metrics of one eval, with the key `validation/<metric>`.
        """

    @abc.abstractmethod
    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        """Returns whether an eval is at least as good as the test target.

        Without a test target or a test split, the result is False.

        Args:
            eval_result: the metrics of one eval, with the key `test/<metric>`.
        """
