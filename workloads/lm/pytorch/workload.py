"""The plug-in API over the PyTorch model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from timetrial.common.errors import UsageError
from timetrial.workloads import pytorch_devices, spec
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm import weights
from timetrial.workloads.lm.definition import Definition
from timetrial.workloads.lm.pytorch import attention, cpu, loss, matmul
from timetrial.workloads.lm.pytorch.model import Transformer
from timetrial.workloads.lm.workload import HEAD_MULTIPLE, LmWorkload
from timetrial.workloads.precision import Policy


class Workload(LmWorkload):
    def __init__(self, definition: Definition, execution: Execution) -> None:
        self.device = pytorch_devices.device()
        on_gpu = self.device.type != "cpu"
        if not on_gpu:
            cpu.keep_freed_memory()
        super().__init__(
            definition,
            execution,
            platform="gpu" if on_gpu else "cpu",
            has_tf32=on_gpu and torch.cuda.get_device_capability(self.device) >= (8, 0),
            device_count=pytorch_devices.world_size(),
        )
        shape = definition.model
        tensors = list(weights.tensor_specs(shape))
        self.param_shapes = {tensor.name: spec.ShapeTuple(tensor.shape) for tensor in tensors}
        self.model_params_types = {tensor.name: tensor.type for tensor in tensors}

        self._fused = execution.attention == "fused"
        self.attention_kernel = self.training_kernel() if self._fused else "reference"
        # A compiled graph has no second derivative, which is what reference attention is for.
        asked = execution.torch_compile
        self.compiled = on_gpu and self._fused if asked is None else asked

    def training_kernel(self) -> str:
        shape = self.definition.model
        heads_BHTK = (1, shape.heads, shape.context, shape.head_size)
        return attention.kernel_name(heads_BHTK, self.precision, self.device)

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        model = self.place(weights.initial_weights(self.definition.model, rng))
        return self.distribute(model) if torch.distributed.is_initialized() else model, None

    def distribute(self, model: Transformer) -> nn.Module:
        return DistributedDataParallel(
            model,
            device_ids=[self.device] if self.platform == "gpu" else None,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # This stops DDP from regrouping its buckets after a process's first step, which
            # changes the order of the sums over three or more ranks.
            find_unused_parameters=self.execution.deterministic,
        )

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Transformer:
        """The model on this process's device, holding the given weights."""
        # A CPU's fp32 kernels don't mind an odd size, and padding costs a copy of the weight.
        pads = self.platform == "gpu" or (self.precision.mode == "bf16" and cpu.has_bf16())
        model = Transformer(
            self.definition.model,
            self.precision,
            self._fused,
            self.execution.remat,
            head_multiple=HEAD_MULTIPLE if pads else 1,
        ).to(self.device)
        for name, values in tensors:
            model.get_parameter(name).detach().copy_(torch.from_numpy(values))
        if self.compiled:
            model.compile_parts()
        return model

    def model_fn(
        self,
        params: nn.Module,
        augmented_and_preprocessed_input_batch: Mapping[str, torch.Tensor],
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: float = 0.0,
    ) -> tuple[torch.Tensor, None]:
        self.model_was_run, trains = True, mode == spec.ForwardPassMode.TRAIN
        if isinstance(params, nn.Module):
            params.train(trains)
        needs_graph = trains and torch.is_grad_enabled()
        # A plug-in's own autocast block must not change the mode that the run reports.
        with torch.set_grad_enabled(needs_graph), torch.autocast(self.device.type, enabled=False):
            return params(augmented_and_preprocessed_input_batch["inputs"]), None

    def loss_fn(
        self,
        label_batch: torch.Tensor,
        logits_batch: torch.Tensor,
        mask_batch: torch.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, torch.Tensor]:
        losses_BT = loss.token_losses(
            logits_batch, label_batch, float(label_smoothing), self.compiled
        )
        if mask_batch is None:
            count = losses_BT.new_full((), losses_BT.numel())
        else:
            losses_BT, count = losses_BT * mask_batch, mask_batch.sum(dtype=torch.float32)
        return {"summed": losses_BT.sum(), "n_valid_examples": count, "per_example": losses_BT}

    def output_activation_fn(self, logits_batch: torch.Tensor, framework: str) -> torch.Tensor:
        return logits_batch.float().softmax(-1)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.endswith(("embed_tokens.weight", "lm_head.weight"))

    def set_matmul_precision(self, policy: Policy) -> None:
        # Only this setter: after the newer ones, the getters that Inductor calls raise.
        torch.set_float32_matmul_precision(_setting(policy))
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def matmul_precision_is_set(self) -> bool:
        try:
            setting = torch.get_float32_matmul_precision()
        except RuntimeError:  # Something used one of the newer setters.
            return False
        reduces_in_bf16 = torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        return setting == _setting(self.precision) and not reduces_in_bf16

    def dense_matmul(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        x, weight = (torch.tensor(array, device=self.device) for array in (a, b.T))
        return self.to_host(matmul.dense(x, weight, policy).float())

    def local_rows(self, batch_size: int) -> np.ndarray:
        return np.split(np.arange(batch_size), self.device_count)[pytorch_devices.rank()]

    def to_device(self, windows: np.ndarray) -> dict[str, spec.Tensor]:
        halves = [np.array(half, np.int64) for half in (windows[:, :-1], windows[:, 1:])]
        inputs, targets = map(torch.from_numpy, halves)
        if self.platform == "gpu":
            inputs = inputs.pin_memory().to(self.device, non_blocking=True)
            targets = targets.pin_memory().to(self.device, non_blocking=True)
        return {"inputs": inputs, "targets": targets, "weights": None}

    @torch.no_grad()
    def window_losses(self, params: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        model = unwrap(params)
        with torch.autocast(self.device.type, enabled=False), _in_eval_mode(params):
            logits_BTV = model(batch["inputs"], self.eval_precision)
            return loss.token_losses(logits_BTV, batch["targets"], compiled=self.compiled).sum(-1)

    def to_host(self, rows: torch.Tensor) -> np.ndarray:
        return rows.cpu().numpy()


def unwrap(params: nn.Module) -> Transformer:
    """The model inside DDP, `torch.compile` or an averaging wrapper."""
    modules = params.modules() if isinstance(params, nn.Module) else ()
    models = [module for module in modules if isinstance(module, Transformer)]
    if len(models) != 1:
        raise UsageError(
            f"the plug-in returned a {type(params).__name__} as the parameters. Return the "
            "workload's model, a copy of it, or a module that wraps exactly one."
        )
    return models[0]


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module gets its mode back, so that training is the same with and without an eval."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _setting(policy: Policy) -> str:
    return "highest" if policy.mode == "fp32" else "high"
