"""The FLOPs of PyTorch's multiplying operators, from their arguments.

PyTorch's own counter takes tensors, which a profile doesn't have, and it misses the CPU's attention
and every recurrent kernel.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

#: The places of the operands among each operator's arguments.
_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention\w*")
_RECURRENT = re.compile(r"(mkldnn_rnn_layer|_cudnn_rnn)(_backward)?")


def count(name: str, arguments: Sequence[Any]) -> tuple[int, range]:
    """Also the places of the arguments that it multiplies. A tensor is given as its shape."""
    is_backward = name.endswith("backward")
    if name in _MATMULS:
        first = _MATMULS[name]
        left, right = arguments[first : first + 2]
        return 2 * math.prod(left) * (right[-1] if right[1:] else 1), range(first, first + 2)
    if ATTENTION.fullmatch(name):
        query, key = arguments[is_backward : is_backward + 2]
        # The backward pass computes the scores again.
        return (10 if is_backward else 4) * math.prod(query) * key[-2], range(3 + is_backward)
    if name == "convolution":
        image, weight, _, stride, padding, dilation, is_transposed = arguments[:7]
        geometry = (
            each * len(weight[2:]) if len(each) == 1 else each
            for each in (stride, padding, dilation)
        )
        places = (
            size if is_transposed else (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
            for size, kernel, step, pad, gap in zip(image[2:], weight[2:], *geometry, strict=True)
        )
        return 2 * image[0] * math.prod(places) * math.prod(weight), range(2)
    if name == "convolution_backward":
        (gradient, image, weight), is_transposed, wanted = (
            arguments[:3],
            arguments[7],
            arguments[10],
        )
        places = iter((image if is_transposed else gradient)[2:])
        return 2 * image[0] * math.prod(places) * math.prod(weight) * sum(wanted[:2]), range(3)
    if _RECURRENT.fullmatch(name):
        on_cpu = name.startswith("mkldnn")
        weights = arguments[1:3] if on_cpu else arguments[1]
        matrices = sum(math.prod(shape) for shape in weights if len(shape) == 2)
        return (4 if is_backward else 2) * math.prod(arguments[0][:-1]) * matrices, range(
            2 + on_cpu
        )
    return 0, range(0)
