"""What the two implementations share, and what the runner needs beyond the plug-in API."""

import abc
import contextlib
from collections.abc import Iterator

import numpy as np

from timetrial.workloads import precision, spec
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm.definition import Definition

# An eval pass holds at most this many logits on a device: 2 GiB in fp32.
_MAX_EVAL_LOGITS = 2**29
# The head's matmul is padded to this multiple, since an odd size such as 50,257 misses an
# accelerator's fast kernels.
HEAD_MULTIPLE = 128


class LmWorkload(spec.Workload):
    """What this class and its subclasses add to `spec.Workload` is private to timetrial."""

    #: The name of the attention kernel in training, for the record.
    attention_kernel: str
    compiled: bool

    def __init__(
        self,
        definition: Definition,
        execution: Execution,
        platform: str,
        has_tf32: bool,
        device_count: int,
    ) -> None:
        self.definition = definition
        self.execution = execution
        self.platform = platform
        self.device_count = device_count
        self.precision, self.eval_precision = (
            precision._policy(mode or definition.reference_precision, platform, has_tf32)
            for mode in (execution.precision, execution.eval_precision)
        )
        self.micro_batch_size_was_read = False
        #: Set by `model_fn`, for the runner to clear.
        self.model_was_run = False
        #: The attention kernels that `model_fn` has used, where that depends on its inputs.
        self.kernels_used: set[str] = set()

        self.validation_target_value = definition.target
        self.max_allowed_runtime_sec = definition.budget_sec
        self.eval_period_time_sec = definition.eval_period_sec
        self.step_hint = definition.step_hint
        self.step_hint_batch_size = definition.batch_size
        self.eval_batch_size = definition.eval_batch_size
        self.num_train_examples = definition.num_train_examples
        self.num_validation_examples = definition.num_validation_examples
        self.num_eval_train_examples = definition.num_eval_train_examples
        self.model_width = definition.model.width

    def read_micro_batch_size(self) -> int | None:
        """For the gradient helpers. The runner refuses the flag if nothing calls this."""
        self.micro_batch_size_was_read = True
        return self.execution.micro_batch_size

    def eval_windows_per_pass(self, eval_batch_size: int) -> int:
        """The global eval batch, cut down to fit in memory and to divide among the devices."""
        model = self.definition.model
        fits = _MAX_EVAL_LOGITS // (model.context * model.vocab_size)
        return max(1, min(eval_batch_size // self.device_count, fits)) * self.device_count

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the process-wide matmul setting in the eval precision."""
        self.set_matmul_precision(self.eval_precision)
        try:
            yield
        finally:
            self.set_matmul_precision(self.precision)

    @abc.abstractmethod
    def set_matmul_precision(self, policy: precision.Policy) -> None:
        """Sets what an fp32 matmul means in this process."""

    @abc.abstractmethod
    def matmul_precision_is_set(self) -> bool:
        """Whether the process-wide setting is still the training mode's."""

    @abc.abstractmethod
    def dense_matmul(self, a: np.ndarray, b: np.ndarray, policy: precision.Policy) -> np.ndarray:
        """`a @ b` by the code of the model's dense layers, for the probe."""

    @abc.abstractmethod
    def local_rows(self, batch_size: int) -> np.ndarray:
        """The rows of a global batch that this process loads."""

    @abc.abstractmethod
    def to_device(self, windows: np.ndarray) -> dict[str, spec.Tensor]:
        """Makes a batch of this process's rows, each of context + 1 tokens. Doesn't wait."""

    @abc.abstractmethod
    def window_losses(
        self, params: spec.ParameterContainer, batch: dict[str, spec.Tensor]
    ) -> spec.Tensor:
        """The summed loss of each row in the eval precision, on the device."""

    @abc.abstractmethod
    def to_host(self, rows: spec.Tensor) -> np.ndarray:
        """This process's part of an array that has an entry for each row of a batch."""
