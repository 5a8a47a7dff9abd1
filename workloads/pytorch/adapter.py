"""The plug-in API over any PyTorch model."""

import contextlib
import functools
import gc
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from timetrial.common import patching, trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch, Data
from timetrial.workloads import param_spec, pytorch_devices, spec
from timetrial.workloads.adapter import Adapter, completed, nudged
from timetrial.workloads.audit import Operator
from timetrial.workloads.execution import Execution
from timetrial.workloads.loss_scale import unscaled_gradients
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import (
    audit,
    cpu,
    fsdp,
    global_batch,
    internals,
    loss_scale,
    modules,
    numerics,
    quantised,
    recomputation,
    widening,
)
from timetrial.workloads.pytorch.model import PyTorchModel
from timetrial.workloads.task import Task

#: Compiling takes minutes, on the clock, which a shorter trial doesn't win back.
LEAST_COMPILED_BUDGET_SEC = 900


class PyTorchWorkload(Adapter):
    model: PyTorchModel
    loss_scale: loss_scale.LossScale | None
    framework = "pytorch"

    def __init__(
        self,
        task: Task,
        execution: Execution,
        data: Data | None = None,
        variant: str | None = None,
    ) -> None:
        self.device = pytorch_devices.device()
        on_gpu = self.device.type != "cpu"
        super().__init__(
            task,
            execution,
            data,
            platform="gpu" if on_gpu else "cpu",
            has_tf32=on_gpu and torch.cuda.get_device_capability(self.device) >= (8, 0),
            device_count=pytorch_devices.world_size(),
            cpu_types=[half for half in ("bf16", "fp16") if cpu.multiplies(half)],
        )
        # A compiled graph has no second derivative, which is what reference attention is for.
        suits = execution.attention == "fused" and task.budget_sec >= LEAST_COMPILED_BUDGET_SEC
        asked = execution.torch_compile
        # The compiler would drop fp16's casts, and can't follow which tensors are weights.
        is_eager = bool(self.precision.recipe) or self.precision.realisation == "emulated_fp16"
        if asked and is_eager:
            raise UsageError(
                f"{self.precision.mode} is emulated here, which PyTorch can't compile. Leave out "
                "--torch_compile."
            )
        self.compiled = on_gpu and suits and not is_eager if asked is None else asked
        self._copy_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        #: The attention kernels by whether a plug-in asks for dropout, which may change them.
        self._kernels_by_dropout: dict[bool | None, set[str]] = {}
        #: As `init_model_fn` made them, since a cast of the model rounds its tables too.
        self._first_buffers: dict[str, torch.Tensor] = {}
        if self.precision.mode == "fp16":
            self.loss_scale = loss_scale.LossScale()
        self._load_model(variant)
        tensors = self.model.parameters.tensors
        self.param_shapes = {name: spec.ShapeTuple(each.shape) for name, each in tensors.items()}
        self.model_params_types = {name: each.type for name, each in tensors.items()}
        self.eval_turns = (pytorch_devices.rank(), self.device_count)
        if task.family.has_attention:
            self.usual_kernel = "sdpa" if execution.attention == "fused" else "reference"
        if self.compiled:
            internals.configure_compiler(split_for_ddp=not self.model.compiles_in_parts)

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        self.dropout_rate = self.dropout_rate if dropout_rate is None else dropout_rate
        seed = int(np.random.SeedSequence(param_spec.as_words(rng)).generate_state(1)[0])
        is_complete = self.model.has_own_weights or self.device.type == "meta"
        module = self._build(
            seed, () if is_complete else self.model.parameters.initial_weights(rng)
        )
        for number, p in enumerate(module.parameters() if self.execution.nudged else ()):
            if p.requires_grad:
                p.detach().copy_(torch.tensor(nudged(p.detach().cpu().numpy(), number)))
        self._first_buffers.update(module.named_buffers(remove_duplicate=False))
        return (self.model.wrap or self.distribute)(module), None

    def follow_cast(self, params: spec.ParameterContainer) -> bool:
        is_plain = isinstance(params, nn.Module) and not modules.is_traced()
        is_cast = is_plain and widening.follow_cast(params, self._first_buffers)
        if is_cast and self.is_sharded:
            raise UsageError(
                "the plug-in casts the model to bf16, which --sharding=fsdp can't follow. Use "
                "--weight_precision in place of the cast, or drop --sharding."
            )
        return is_cast

    def _widened(self, params: nn.Module) -> contextlib.AbstractContextManager[None]:
        return widening.widened(params) if self.follow_cast(params) else contextlib.nullcontext()

    def dummy_model(self) -> spec.ModelInitState:
        """With the layers' own initial weights, since a `ParamSpec`'s zeros may hide a part."""
        return self.with_weights(())

    def with_weights(self, weights: param_spec.NamedArrays) -> spec.ModelInitState:
        return self._build(0, weights), None

    def _build(self, seed: int, weights: param_spec.NamedArrays) -> nn.Module:
        if self.is_sharded:  # The device may have no room for an earlier model beside this one.
            gc.collect()
        is_planned = self.device.type == "meta" and not self.model.has_own_weights
        with (
            modules.seeded(seed, self.device),
            self.device if is_planned else contextlib.nullcontext(),
        ):
            module = self.model.network()
        module = modules.as_meta(module) if self.device.type == "meta" else module.to(self.device)
        for name, values in weights:
            module.get_parameter(name).detach().copy_(torch.from_numpy(values))
        if self.model.forward_in is None:
            coverable = self._coverable(self.precision)
            setting = numerics.Setting(self.precision, self.device, self.compiled, coverable)
            numerics.apply_precision(module, setting)
        setattr(module, modules.MARK, True)
        return module

    def _coverable(self, policy: Policy) -> tuple[str, ...]:
        return self.model.parameters.coverable(policy.recipe) if policy.recipe else ()

    def distribute(self, module: nn.Module) -> nn.Module:
        # FSDP2 needs this layout. One device takes it too, for state that has moved from several.
        for p in module.parameters() if self.execution.sharding == "fsdp" else ():
            p.data = p.data.contiguous()
        if not dist.is_initialized():
            return module
        if self.is_sharded:
            return self._shard(module)
        wrapper = DistributedDataParallel(
            module,
            device_ids=[self.device] if self.platform == "gpu" else None,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # This also stops DDP from regrouping its buckets after a process's first step, which
            # changes the order of the sums over three or more ranks.
            find_unused_parameters=self.execution.deterministic or self.model.has_unused_parameters,
        )
        return widening.note_types(wrapper)

    @property
    def is_sharded(self) -> bool:
        return self.execution.sharding == "fsdp" and self.device_count > 1

    def _shard(self, module: nn.Module) -> nn.Module:
        def run() -> None:
            self.model.forward(module, self.to_device(self.sample(self.audited_rows)))

        # A search calls the layers as often as its own rank's examples need. And `covering` knows
        # the weights as they are at the start of a pass, so it would leave a block's in bf16.
        is_whole = self.model.decode or (self.precision.recipe and not self.model.forward_in)
        blocks = [] if is_whole else fsdp.find_blocks(module, run, self.device)
        return fsdp.shard(module, blocks, self.device, self.model.has_unused_parameters)

    def model_fn(
        self,
        params: nn.Module,
        augmented_and_preprocessed_input_batch: Mapping[str, torch.Tensor],
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: float | None = None,
    ) -> tuple[Any, None]:
        self.model_was_run, trains = True, mode == spec.ForwardPassMode.TRAIN
        self._check_is_scaled(trains and torch.is_grad_enabled())
        is_module = isinstance(params, nn.Module)  # Under torch.func it may be any function.
        if is_module:
            params.train(trains)
        rate = self.dropout_rate if dropout_rate is None else dropout_rate
        if is_module and self.model.has_dropout:
            modules.set_dropout(params, rate)
        if trains and not torch.compiler.is_compiling():
            drops = None if rate is None else bool(rate)
            self.kernels_used |= self._kernels_by_dropout.get(drops, self.kernels_expected)
        keeps_buffers = is_module and trains and not update_batch_norm
        spare = functools.partial(modules.spare_buffers, params)
        with (
            torch.set_grad_enabled(trains and torch.is_grad_enabled()),
            self._widened(params),
            # A plug-in's own autocast block must not change the mode that the run reports.
            numerics.autocast(self.device, False),
            recomputation.repeating(spare) if keeps_buffers else contextlib.nullcontext(),
            self._own_draws() if trains and self.model.is_random else contextlib.nullcontext(),
            self._own_rounding() if self.precision.recipe else contextlib.nullcontext(),
        ):
            batch = augmented_and_preprocessed_input_batch
            if trains and self.model.couples_examples and self.device_count > 1:
                return global_batch.run(functools.partial(self.model.forward, params), batch), None
            return self.model.forward(params, batch), None

    def loss_fn(
        self,
        label_batch: spec.Tensor,
        logits_batch: spec.Tensor,
        mask_batch: spec.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, spec.Tensor]:
        """Compiled, it widens bf16 outputs as it reads them, and keeps no copy."""
        if self.loss_scale:  # A plug-in may have called the model without `model_fn`.
            outputs = internals.tree_leaves(logits_batch)
            self._check_is_scaled(any(getattr(x, "requires_grad", False) for x in outputs))
        if not self.compiled or self.model.compiles_in_parts or modules.is_traced():
            return super().loss_fn(label_batch, logits_batch, mask_batch, label_smoothing)
        arguments = (label_batch, logits_batch, mask_batch, float(label_smoothing))
        return numerics.compiled(Adapter.loss_fn)(self, *arguments)

    def _check_is_scaled(self, has_gradient: bool) -> None:
        if has_gradient and self.loss_scale and not self.loss_scale.is_applied:
            raise unscaled_gradients("pytorch")

    @contextlib.contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Gives each rank and pass its own dropout masks. The global generators are the same on
        all ranks, which plug-ins rely on, so they are only borrowed."""
        if self.call_label is None or torch.compiler.is_compiling():
            yield
            return
        self.random_passes += 1
        rank = 0 if self.model.couples_examples else pytorch_devices.rank()  # See `global_batch`.
        label = f"{self.call_label} {rank} {self.random_passes}"
        seed = int.from_bytes(hashlib.shake_128(label.encode()).digest(6))
        # An objective may draw its times from NumPy, whose state is slower to keep.
        seeded = modules.seeded if self.model.has_objective else modules.seeded_torch
        with seeded(seed, self.device):
            yield

    def _own_rounding(self) -> contextlib.AbstractContextManager[None]:
        """Gives each rank and pass its own stochastic rounding, and leaves dropout's draws alone.
        Outside a plug-in's calls, every pass rounds alike."""
        self.rounding_passes += self.call_label is not None
        label = f"{self.call_label} {pytorch_devices.rank()} {self.rounding_passes}"
        return quantised.during(quantised.Pass(label))

    def _tallies(
        self, model: spec.ModelInitState, batch: DeviceBatch, policy: Policy
    ) -> dict[str, torch.Tensor]:
        module, tallies = modules.unwrap(model[0]), dict[int, torch.Tensor]()
        batch, share = self._first_part(batch, devices=1)
        with contextlib.ExitStack() as stack:
            for p in module.parameters():
                stack.enter_context(patching.attributes(p, grad=None))
            for context in (
                *(modules.in_eval_mode(module), modules.spare_buffers(module), torch.enable_grad()),
                *(modules.seeded(0, self.device), torch.compiler.set_stance("force_eager")),
                quantised.during(quantised.Pass("", tallies)),
            ):
                stack.enter_context(context)
            used = stack.enter_context(fsdp.noting_parameters(module))
            outputs = self._forward_in(module.train(), batch, policy)
            scale = self.loss_scale.value if self.loss_scale else 1
            self._scaled_loss(outputs, batch, share * scale).backward()
        found = {name: tallies[id(p)].grad for name, p in used.items() if id(p) in tallies}
        return {name: counts for name, counts in found.items() if counts is not None}

    def _forward_in(self, params: nn.Module, batch: DeviceBatch, policy: Policy) -> Any:
        if self.model.forward_in:
            return self.model.forward_in(params, batch, policy)
        module, coverable = modules.unwrap(params), self._coverable(policy)
        with patching.attributes(module.forward.setting, policy=policy, coverable=coverable):
            return self.model.forward(module, batch)

    def _count(self, losses: torch.Tensor, counted: torch.Tensor | None) -> torch.Tensor:
        if counted is None:
            return losses.new_full((), losses.numel())
        return counted.expand_as(losses).sum(dtype=torch.float32)

    def set_matmul_precision(self, policy: Policy) -> None:
        # Only these setters: after the newer ones, the getters that Inductor calls raise.
        matmuls, convolutions = _settings(policy)
        torch.set_float32_matmul_precision(matmuls)
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if policy.mode == "fp16":
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def matmul_precision_is_set(self) -> bool:
        try:
            settings = (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
        except RuntimeError:  # Something used one of the newer setters.
            return False
        reduces_in_bf16 = torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        reduces_in_fp16 = torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
        reduces = reduces_in_bf16 or (self.precision.mode == "fp16" and reduces_in_fp16)
        return settings == _settings(self.precision) and not reduces

    def operators(self) -> list[Operator]:
        module, batch = (
            self.dummy_model()[0].train(),
            self.to_device(self.sample(self.audited_rows)),
        )
        covered: list[Operator] = []
        run = quantised.Pass("", operators=covered)
        with self._watching() as watch, quantised.during(run), self.scaling_loss():
            outputs = self.model.forward(module, batch)
            self.loss_fn(batch["targets"], outputs, batch["weights"])["summed"].backward()
        self.covered.update(name for name, p in module.named_parameters() if id(p) in run.weights)
        self.kernels_expected |= watch.attention_kernels
        for drops in (False, True) if watch.attention_kernels and self.model.has_dropout else ():
            modules.set_dropout(module, 0.1 * drops)
            with self._watching() as other, quantised.during(quantised.Pass("")):
                self.model.forward(module, batch)
            self._kernels_by_dropout[drops] = other.attention_kernels
        has_lstm = any(isinstance(each, nn.LSTM) for each in module.modules())
        if self.precision.half and (has_lstm or self.model.has_lstm):
            self.kept_out_of_mode = "An LSTM takes the fp32 kernel, which keeps its cell state."
        return watch.operators + covered

    @contextlib.contextmanager
    def _watching(self) -> Iterator[audit.Watch]:
        """A compiled model is traced into the graphs that Inductor would get. They run as they
        are, so no generated code is cached before the clock starts."""
        traces = self.compiled and self.device.type != "meta"
        stance: Any = {"force_backend": "aot_eager"} if traces else {"stance": "force_eager"}
        with (
            modules.seeded(0, self.device),
            torch.compiler.set_stance(**stance),
            audit.Watch(self.precision, self.has_tf32) as watch,
        ):
            yield watch

    def local_rows(self, batch_size: int) -> np.ndarray:
        return np.split(np.arange(batch_size), self.device_count)[pytorch_devices.rank()]

    def to_device(self, batch: Batch) -> DeviceBatch:
        return self.send(batch)()

    def send(self, batch: Batch) -> Callable[[], DeviceBatch]:
        batch = completed(batch)
        if self._copy_stream is None:
            return functools.partial(self.model.preprocess, trees.apply(self._put, batch))
        with torch.cuda.stream(self._copy_stream):
            placed = trees.apply(self._put, batch)
        copied = self._copy_stream.record_event()

        def receive() -> DeviceBatch:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(copied)
            for tensor in trees.leaves(placed):  # Or the next copy could reuse its memory too soon.
                tensor.record_stream(stream)
            return self.model.preprocess(placed)

        return receive

    def _put(self, array: np.ndarray) -> torch.Tensor:
        tensor = as_tensor(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    @torch.no_grad()
    def eval_outputs(
        self, model: spec.ModelInitState, batch: DeviceBatch
    ) -> dict[str, spec.Tensor]:
        params, parts, policy = model[0], self.model, self.eval_precision
        module = modules.unwrap(params)
        with (
            numerics.autocast(self.device, False),
            self._widened(params),
            modules.in_eval_mode(params),
            modules.spare_buffers(module),
        ):
            if self.device_count > 1:  # Each rank has its own statistics, and one model is scored.
                for buffer in modules.buffers(module).values():
                    parts.sync_buffer(buffer)
            found = parts.eval_outputs(parts.loss, self._forward_in(params, batch, policy), batch)
            if not parts.decode:
                return found
            with numerics.applying(policy, self.device), fsdp.gathered(module):
                return found | parts.decode(module, batch)

    def eval_whole_batch(self, model: spec.ModelInitState, batch: Batch, seed: int) -> Batch:
        # Compiled code would draw other numbers, and compile each shape anew.
        eager = torch.compiler.set_stance("force_eager") if self.compiled else None
        with eager or contextlib.nullcontext(), modules.seeded(seed, self.device):
            return trees.apply(self.to_host, self.eval_outputs(model, self.to_device(batch)))

    def scale_output_layer(self, params: nn.Module, factor: float) -> nn.Module:
        for name, parameter in params.named_parameters():
            parameter.detach().mul_(factor if self.is_output_params(name) else 1)
        return params

    def matmul(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        x, weight = (torch.tensor(array, device=self.device) for array in (a, b.T))
        return self.model.linear(x, weight, policy).float().cpu().numpy()

    def to_host(self, rows: torch.Tensor) -> np.ndarray:
        return (rows.float() if rows.dtype == torch.bfloat16 else rows).cpu().numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Floats become fp32 and integers int64, but for bytes, which are pixels."""
    is_small = array.dtype in (np.uint8, np.bool_)
    dtype = array.dtype if is_small else np.float32 if array.dtype.kind == "f" else np.int64
    return torch.from_numpy(np.ascontiguousarray(array, dtype))


def _settings(policy: Policy) -> tuple[str, bool]:
    return ("highest", False) if policy.mode == "fp32" else ("high", True)
