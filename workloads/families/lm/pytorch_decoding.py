"""Greedy decoding in PyTorch, with a KV cache and without. `jax_decoding` mirrors it.

Shapes: B rows, T time, S the cache's positions, D width, H heads, K head size, V vocabulary.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.lm.config import HEAD_MULTIPLE
from timetrial.workloads.families.lm.pytorch import attention, matmul
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.task import Task

_Mix = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def workload_on_one_device(task: Task, execution: Execution) -> PyTorchWorkload:
    workload = PyTorchWorkload(task, execution)
    workload.set_matmul_precision(workload.precision)
    return workload


class Cached:
    """The training model's layers, with attention over a cache."""

    def __init__(
        self, workload: PyTorchWorkload, weights: Mapping[str, np.ndarray], slots: int
    ) -> None:
        config = workload.task.config
        self._device, self._policy = workload.device, workload.precision
        self._vocab_size = config.vocab_size
        self.attention_kernel = "sdpa"
        dtype = self._dtype = matmul.operand_dtype(self._policy)
        on_cpu = workload.platform == "cpu"

        self._model: Any = workload.with_weights(weights.items())[0].requires_grad_(False)
        # Cast once. Training casts in each pass, which here would cost more than the matmuls.
        for module in self._model.layers.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)
        padding = 0 if on_cpu else -config.vocab_size % HEAD_MULTIPLE
        self._head_VD = F.pad(self._model.embed_tokens.weight.to(dtype), (0, 0, 0, padding))

        size = (config.layers, slots, config.heads, config.context, config.head_size)
        # A CPU attends twice as fast to bf16 values that are held in fp32.
        held = torch.float32 if on_cpu else dtype
        self._keys, self._values = torch.zeros((2, *size), dtype=held, device=self._device)
        self._graphs: dict[int, Callable[[Tensor], Tensor]] = {}

    @torch.inference_mode()
    def prefill(
        self, slots_B: np.ndarray, tokens_BT: np.ndarray, lengths_B: np.ndarray
    ) -> np.ndarray:
        slots, tokens, lengths = (self._put(array) for array in (slots_B, tokens_BT, lengths_B))
        rows, width = tokens_BT.shape

        def mix(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._keys[layer, slots, :, :width] = k.transpose(1, 2)
            self._values[layer, slots, :, :width] = v.transpose(1, 2)
            return attention.attend(q, k, v, self._policy, True)

        x_BTD = self._trunk(tokens, slice(width), mix)
        last_BD = x_BTD[torch.arange(rows, device=self._device), lengths - 1]
        return self._choose(last_BD).cpu().numpy()

    @torch.inference_mode()
    def step(self, tokens_B: np.ndarray, positions_B: np.ndarray) -> np.ndarray:
        inputs_2B = self._put(np.stack((tokens_B, positions_B)))
        if self._device.type != "cuda":
            return self._step(inputs_2B, span=int(positions_B.max()) + 1).numpy()
        if len(tokens_B) not in self._graphs:
            self._graphs[len(tokens_B)] = self._capture(inputs_2B)
        return self._graphs[len(tokens_B)](inputs_2B).cpu().numpy()

    def _step(self, inputs_2B: Tensor, span: int) -> Tensor:
        """Reads the first `span` positions of the cache."""
        tokens_B, positions_B = inputs_2B
        rows = len(tokens_B)
        slots_B = torch.arange(rows, device=self._device)
        unseen_BS = torch.arange(span, device=self._device) > positions_B[:, None]
        bias_B11S = self._keys.new_zeros(rows, span).masked_fill_(unseen_BS, -torch.inf)
        bias_B11S = bias_B11S[:, None, None]

        def mix(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys_BHSK = self._keys[layer, :rows, :, :span]
            values_BHSK = self._values[layer, :rows, :, :span]
            keys_BHSK[slots_B, :, positions_B] = k[:, 0]
            values_BHSK[slots_B, :, positions_B] = v[:, 0]
            return F.scaled_dot_product_attention(
                q.transpose(1, 2), keys_BHSK, values_BHSK, bias_B11S, scale=1.0
            ).transpose(1, 2)

        return self._choose(self._trunk(tokens_B[:, None], positions_B[:, None], mix)[:, 0])

    def _capture(self, inputs_2B: Tensor) -> Callable[[Tensor], Tensor]:
        """The step as a CUDA graph. Launched one by one, its small kernels would wait for Python,
        and every precision would measure the same."""
        fixed_2B, context = inputs_2B.clone(), self._keys.shape[-2]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # Libraries set themselves up outside the capture.
            self._step(fixed_2B, context)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            chosen_B = self._step(fixed_2B, context)

        def replay(inputs_2B: Tensor) -> Tensor:
            fixed_2B.copy_(inputs_2B)
            graph.replay()
            return chosen_B

        return replay

    def _trunk(self, tokens_BT: Tensor, positions: Tensor | slice, mix: _Mix) -> Tensor:
        model, policy = self._model, self._policy
        cos, sin = model.cos[positions], model.sin[positions]
        x_BTD = model.embed_tokens(tokens_BT)
        for layer, block in enumerate(model.layers):
            qkv = block.attn.project(block.attn_norm(x_BTD), cos, sin, policy)
            mixed_BTHK = mix(layer, *(part.to(self._dtype).to(self._keys.dtype) for part in qkv))
            x_BTD = x_BTD + block.attn.w_out(mixed_BTHK.flatten(-2), policy)
            x_BTD = x_BTD + block.mlp(block.mlp_norm(x_BTD), policy)
        return x_BTD

    def _choose(self, x_BD: Tensor) -> Tensor:
        logits_BV = matmul.dense(self._model.out_norm(x_BD), self._head_VD, self._policy)
        return logits_BV[:, : self._vocab_size].argmax(-1)

    def _put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._device)


class Uncached:
    """The training model as it is, on one whole sequence a call."""

    def __init__(self, workload: PyTorchWorkload, weights: Mapping[str, np.ndarray]) -> None:
        self._device = workload.device
        self._model, _ = workload.with_weights(weights.items())

    def logits(self, tokens_T: np.ndarray) -> np.ndarray:
        return self._logits(tokens_T).float().cpu().numpy()

    def next_token(self, tokens_T: np.ndarray) -> int:
        return int(self._logits(tokens_T)[-1].argmax())

    @torch.inference_mode()
    def _logits(self, tokens_T: np.ndarray) -> Tensor:
        return self._model(torch.from_numpy(tokens_T.astype(np.int64)).to(self._device)[None])[0]
