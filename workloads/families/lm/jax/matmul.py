"""A dense layer's matmul under each precision policy."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.workloads.jax import barriers, rounding
from timetrial.workloads.precision import Policy

_Pair = tuple[jax.Array, jax.Array]


def operand_dtype(policy: Policy) -> jax.typing.DTypeLike:
    return rounding.DTYPES[policy.half]


def lax_precision(policy: Policy) -> lax.Precision:
    """HIGH is three bf16 passes on a TPU. On a GPU it would be TF32 only where cuBLAS wins the
    autotuning, and fp32 in XLA's own kernels. DEFAULT is TF32 in both."""
    if policy.mode == "fp32" or policy.realisation == "emulated_fp16":
        return lax.Precision.HIGHEST
    is_native = policy.realisation == "tf32" or policy.half
    return lax.Precision.DEFAULT if is_native else lax.Precision.HIGH


def dense(
    x: jax.Array,
    kernel: jax.Array,
    policy: Policy,
    reference: bool = False,
    axes: int = 1,
    on_gpu: bool = False,
) -> jax.Array:
    """`tensordot(x, kernel, axes)`, in the operands' dtype. The kernel's gradient is fp32.

    `reference` computes the same values in a way that has forward-mode derivatives too.
    """
    kernel = kernel.astype(jnp.float32)
    multiply = functools.partial(jnp.tensordot, axes=axes, precision=lax.Precision.DEFAULT)
    if policy.realisation == "emulated_tf32":
        return rounding.product(multiply, x, kernel, "tf32")
    if policy.half is None:
        return jnp.tensordot(x, kernel, axes, precision=lax_precision(policy))
    if reference or policy.realisation == "emulated_fp16":
        multiply = functools.partial(multiply, precision=lax_precision(policy))
        product = rounding.product(multiply, x.astype(jnp.float32), kernel, policy.half)
        return product.astype(operand_dtype(policy))
    return _mixed_matmul(on_gpu, axes, x.astype(operand_dtype(policy)), kernel)


def accumulate_in_fp32(a: jax.Array, b: jax.Array, axes: int | None = None) -> jax.Array:
    """`a @ b`, or `tensordot(a, b, axes)`, of 16-bit operands in fp32."""
    multiply = jnp.matmul if axes is None else functools.partial(jnp.tensordot, axes=axes)
    options = {"precision": lax.Precision.DEFAULT, "preferred_element_type": jnp.float32}
    return barriers.around_bf16_matmul(functools.partial(multiply, **options), a, b)


def _narrow_product(a: jax.Array, b: jax.Array, axes: int, on_gpu: bool) -> jax.Array:
    """Accumulated in fp32 and rounded to the operands' type."""
    if on_gpu:  # Its kernels do both. Asked for fp32, cuBLAS would write that out in full first.
        return jnp.tensordot(a, b, axes, precision=lax.Precision.DEFAULT)
    return accumulate_in_fp32(a, b, axes).astype(a.dtype)


def _mixed_forward(
    on_gpu: bool, axes: int, x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, _Pair]:
    # Left to itself, the TPU's compiler reads and casts the fp32 kernel again for every tile.
    kernel = barriers.on("tpu", kernel.astype(x.dtype))
    return _narrow_product(x, kernel, axes, on_gpu), (x, kernel)


def _mixed_backward(on_gpu: bool, axes: int, saved: _Pair, gradient: jax.Array) -> _Pair:
    x, kernel = saved
    row_axes = x.ndim - axes
    x_gradient = _narrow_product(gradient, _transpose(kernel, axes), kernel.ndim - axes, on_gpu)
    kernel_gradient = accumulate_in_fp32(_transpose(x, row_axes), gradient, row_axes)
    return x_gradient, kernel_gradient


def _transpose(x: jax.Array, row_axes: int) -> jax.Array:
    return x.transpose(*range(row_axes, x.ndim), *range(row_axes))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed_matmul(on_gpu: bool, axes: int, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """With a plain cast, the kernel's gradient would be bf16 when it is summed across devices."""
    return _mixed_forward(on_gpu, axes, x, kernel)[0]


_mixed_matmul.defvjp(_mixed_forward, _mixed_backward)
