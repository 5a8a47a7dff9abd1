"""A dense layer's matmul under each precision policy."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.workloads.precision import Policy

_TF32_MANTISSA_BITS = 10
_BF16_MANTISSA_BITS = 7

_Pair = tuple[jax.Array, jax.Array]


def operand_dtype(policy: Policy) -> jax.typing.DTypeLike:
    return jnp.bfloat16 if policy.mode == "bf16" else jnp.float32


def lax_precision(policy: Policy) -> lax.Precision:
    """HIGH is three bf16 passes on a TPU. On a GPU it would be TF32 only where cuBLAS wins the
    autotuning, and fp32 in XLA's own kernels. DEFAULT is TF32 in both."""
    if policy.mode == "fp32":
        return lax.Precision.HIGHEST
    is_native = policy.realisation in ("tf32", "bf16")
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
    if policy.realisation == "emulated_tf32":
        return _rounded_matmul(x, kernel, axes, _TF32_MANTISSA_BITS)
    if policy.mode != "bf16":
        return jnp.tensordot(x, kernel, axes, precision=lax_precision(policy))
    if reference:
        product = _rounded_matmul(x.astype(jnp.float32), kernel, axes, _BF16_MANTISSA_BITS)
        return product.astype(jnp.bfloat16)
    return (_gpu_bf16_matmul if on_gpu else _bf16_matmul)(axes, x.astype(jnp.bfloat16), kernel)


def accumulate_in_fp32(a: jax.Array, b: jax.Array, axes: int | None = None) -> jax.Array:
    """`a @ b`, or `tensordot(a, b, axes)`, in fp32. On a CPU, every product of bf16 must be this.

    XLA:CPU leaves the operands in bf16 if its fast library takes the product as it is written. A
    later pass may fold a neighbouring transpose into it, and then no kernel is left that can run
    it ("Unsupported element type for DotThunk"). The barriers keep the neighbours out.
    """
    multiply = jnp.matmul if axes is None else functools.partial(jnp.tensordot, axes=axes)
    a, b = _barrier_on("cpu", a), _barrier_on("cpu", b)
    product = multiply(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    return _barrier_on("cpu", product)


@functools.partial(jax.jit, static_argnums=0)
def _barrier_on(platform: str, x: jax.Array) -> jax.Array:
    return lax.platform_dependent(x, default=lambda x: x, **{platform: lax.optimization_barrier})


def _bf16_product(a: jax.Array, b: jax.Array, axes: int, on_gpu: bool) -> jax.Array:
    """Accumulated in fp32 and rounded to bf16."""
    if on_gpu:  # Its kernels do both. Asked for fp32, cuBLAS would write that out in full first.
        return jnp.tensordot(a, b, axes, precision=lax.Precision.DEFAULT)
    return accumulate_in_fp32(a, b, axes).astype(jnp.bfloat16)


def _bf16_forward(
    on_gpu: bool, axes: int, x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, _Pair]:
    # Left to itself, the TPU's compiler reads and casts the fp32 kernel again for every tile.
    kernel = _barrier_on("tpu", kernel.astype(jnp.bfloat16))
    return _bf16_product(x, kernel, axes, on_gpu), (x, kernel)


def _bf16_backward(on_gpu: bool, axes: int, saved: _Pair, gradient: jax.Array) -> _Pair:
    x, kernel = saved
    row_axes = x.ndim - axes
    x_gradient = _bf16_product(gradient, _transpose(kernel, axes), kernel.ndim - axes, on_gpu)
    kernel_gradient = accumulate_in_fp32(_transpose(x, row_axes), gradient, row_axes)
    return x_gradient, kernel_gradient


def _transpose(x: jax.Array, row_axes: int) -> jax.Array:
    return x.transpose(*range(row_axes, x.ndim), *range(row_axes))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed_matmul(on_gpu: bool, axes: int, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """With a plain cast, the kernel's gradient would be bf16 when it is summed across devices."""
    return _bf16_forward(on_gpu, axes, x, kernel)[0]


_mixed_matmul.defvjp(_bf16_forward, _bf16_backward)
_bf16_matmul, _gpu_bf16_matmul = (functools.partial(_mixed_matmul, gpu) for gpu in (False, True))


def _rounded_matmul(x: jax.Array, kernel: jax.Array, axes: int, bits: int) -> jax.Array:
    """An fp32 matmul whose operands keep `bits` mantissa bits, forward and backward."""
    x, kernel = _round_value(x, bits), _round_value(kernel, bits)
    return _round_gradient(jnp.tensordot(x, kernel, axes, precision=lax.Precision.DEFAULT), bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_value(x: jax.Array, bits: int) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_gradient(x: jax.Array, bits: int) -> jax.Array:
    return x


_round_value.defjvp(lambda bits, x, tangent: (_round_value(x[0], bits), tangent[0]))
# JAX transposes reduce_precision into itself, so rounding the tangent rounds the gradient.
_round_gradient.defjvp(lambda bits, x, tangent: (x[0], lax.reduce_precision(tangent[0], 8, bits)))
