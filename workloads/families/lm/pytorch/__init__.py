"""The language model in PyTorch. It casts and compiles its own parts. `lm.jax` mirrors it."""

import torch
from torch import nn

from timetrial.workloads.families.lm.config import HEAD_MULTIPLE, LmConfig
from timetrial.workloads.families.lm.pytorch import loss, matmul
from timetrial.workloads.families.lm.pytorch.model import Transformer
from timetrial.workloads.families.lm.workload import eval_outputs, token_loss
from timetrial.workloads.pytorch import cpu, modules
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def pytorch_model(config: LmConfig, workload: PyTorchWorkload) -> PyTorchModel:
    def network() -> nn.Module:
        policy, execution = workload.precision, workload.execution
        # A CPU's fp32 kernels don't mind an odd size, and padding costs a copy of the weight.
        pads = workload.platform == "gpu" or (policy.half and cpu.multiplies(policy.half))
        options = (execution.attention == "fused", execution.remat, HEAD_MULTIPLE if pads else 1)
        with workload.device:
            module = Transformer(config, policy, *options)
        if workload.compiled:
            module.compile_parts()
        return module

    def token_losses(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        return loss.token_losses(logits, targets, float(smoothing), workload.compiled)

    return PyTorchModel(
        parameters=config.param_spec(),
        network=network,
        loss=token_loss(token_losses, lambda logits: logits.float().softmax(-1)),
        eval_outputs=eval_outputs,
        forward_in=lambda params, batch, policy: modules.unwrap(params)(batch["inputs"], policy),
        linear=matmul.dense,
        compiles_in_parts=True,
    )
