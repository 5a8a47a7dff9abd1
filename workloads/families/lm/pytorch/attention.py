"""RoPE, the QK-norm and causal attention.

Shapes: B batch, T time, H heads, K head size.
"""

import torch
import torch.nn.functional as F

from timetrial.workloads.families.lm.config import NORM_EPSILON
from timetrial.workloads.families.lm.pytorch.matmul import operand_dtype
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import cpu


def rotate_and_normalise(
    x_BTHK: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, scale: torch.Tensor | float
) -> torch.Tensor:
    """RoPE, then the QK-norm, times `scale`, in fp32. The tables broadcast to (B, T, H, K / 2)."""
    x_BTHK = x_BTHK.float()
    # A rotation keeps a vector's length, so the norm may come first. The backward pass then needs
    # only the input, and not an fp32 copy of the rotated vectors.
    factor = scale / (torch.linalg.vector_norm(x_BTHK, dim=-1, keepdim=True) + NORM_EPSILON)
    pairs = torch.unflatten(x_BTHK * factor, -1, (-1, 2))
    if torch.compiler.is_compiling():
        # Inductor generates no code for complex numbers.
        a, b = pairs.unbind(-1)
        rotated = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin))
    return rotated.flatten(-2)


def attend(
    q_BTHK: torch.Tensor, k_BTHK: torch.Tensor, v_BTHK: torch.Tensor, policy: Policy, fused: bool
) -> torch.Tensor:
    """Causal attention on a query that is already scaled."""
    q, k, v = (x.to(operand_dtype(policy)).transpose(1, 2) for x in (q_BTHK, k_BTHK, v_BTHK))
    dtype, inner = v.dtype, cpu.attention_dtype(v.shape, v.dtype, v.device)
    if fused:
        q, k, v = (x.to(inner) for x in (q, k, v))
        mixed_BHTK = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
        return mixed_BHTK.transpose(1, 2).to(dtype)
    scores_BHTT = q.float() @ k.float().mT
    future = torch.ones(scores_BHTT.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    weights_BHTT = scores_BHTT.masked_fill(future, -torch.inf).softmax(-1)
    return (weights_BHTT.to(dtype).to(inner) @ v.to(inner)).transpose(1, 2).to(dtype)
