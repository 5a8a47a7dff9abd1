"""AlgoPerf's decoder, with its parameter names.

Shapes: B batch, T time, D width, H heads, K head size, V vocabulary. The residual stream is fp32.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from timetrial.workloads.families.lm.config import HEAD_MULTIPLE, NORM_EPSILON, LmConfig
from timetrial.workloads.families.lm.jax import attention, cpu, matmul, tpu_norms
from timetrial.workloads.jax import quantised
from timetrial.workloads.precision import Policy

_KEPT = "kept"
_Qkv = tuple[jax.Array, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Context:
    """What the layers need to know: the model's settings, and how and where it runs."""

    config: LmConfig
    policy: Policy
    mesh: Mesh
    attention_kernel: str = "xla"
    remat: bool = False
    fsdp: bool = False
    for_gpu: bool = False
    #: In an 8 or 4-bit mode.
    run: quantised.Pass | None = dataclasses.field(default=None, compare=False)

    @property
    def for_splash(self) -> bool:
        """Whether this is bf16 on a TPU, which has its own arrangement of the layers."""
        return self.attention_kernel == "splash"

    @property
    def is_on_cpu(self) -> bool:
        return not self.for_gpu and self.mesh.devices.flat[0].platform == "cpu"

    def dense(
        self, x: jax.Array, kernel: jax.Array, axes: int = 1, paths: Sequence[str] = ()
    ) -> jax.Array:
        """Only a layer whose kernel comes with its parameters' `paths` may be covered."""
        recipe, sides = (
            self.policy.recipe,
            map(math.prod, (kernel.shape[:axes], kernel.shape[axes:])),
        )
        if paths and self.run and recipe and recipe.fits(sides):
            return self.keep_batch_split(quantised.linear(x, kernel, self.run, paths, axes))
        reference = self.attention_kernel == "reference"
        if self.policy.mode == "fp32" and self.is_on_cpu:
            return self.keep_batch_split(cpu.tensordot(x, kernel.astype(jnp.float32), axes))
        y = matmul.dense(x, kernel, self.policy, reference, axes, self.for_gpu)
        return self.keep_batch_split(y)

    def padded(self, table_VD: jax.Array) -> jax.Array:
        """The head needs this on a GPU, and the look-up has a copy for its gradient's sake.

        The table's two gradients then end in the same slice, and the compiler adds them before it
        reduces them across devices. Otherwise it reduces each, so there must be some padding.
        """
        rows = -len(table_VD) % HEAD_MULTIPLE or HEAD_MULTIPLE * (self.mesh.size > 1)
        return jnp.pad(table_VD, ((0, rows), (0, 0))) if self.for_gpu else table_VD

    def keep_batch_split(self, x: jax.Array) -> jax.Array:
        """Under FSDP, makes the compiler gather the weights instead of moving activations."""
        if not self.fsdp:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec("batch")))


class Weight(nn.Module):
    """One tensor under AlgoPerf's path. The workload fills it in, the same for both frameworks."""

    key: str
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param(self.key, nn.initializers.zeros, self.shape)


def _kernels(layer: nn.Module, *names: str) -> list[str]:
    return ["/".join((*layer.path, name, "kernel")) for name in names]


class Norm(nn.Module):
    context: Context

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        scale_D = self.param("scale", nn.initializers.ones, x_BTD.shape[-1:]).astype(jnp.float32)
        if self.context.for_splash:
            return tpu_norms.rms_norm(x_BTD, scale_D)
        mean_square = jnp.mean(jnp.square(x_BTD), axis=-1, keepdims=True)
        return x_BTD * (jax.lax.rsqrt(mean_square + NORM_EPSILON) * scale_D)


class Attention(nn.Module):
    context: Context

    def setup(self) -> None:
        config = self.context.config
        per_head = (config.width, config.heads, config.head_size)
        self.query = Weight("kernel", per_head)
        self.key = Weight("kernel", per_head)
        self.value = Weight("kernel", per_head)
        self.attn_out_proj = Weight("kernel", (config.width, config.width))
        self.attn_scale = self.param("attn_scale", nn.initializers.zeros, ())

    def project(self, x_BTD: jax.Array, cos: jax.Array, sin: jax.Array) -> _Qkv:
        """The query (scaled), key and value, each of shape (B, T, H, K), from one matmul."""
        if self.context.for_splash:
            return self._project_for_splash(x_BTD, cos, sin)
        config, kernels = self.context.config, [self.query(), self.key()]
        # Reordering a kernel would change which of its values share a block's scale.
        keeps_order = self.context.run is not None
        kernels = kernels if keeps_order else list(map(attention.split_pairs, kernels))
        kernel = jnp.concatenate((*kernels, self.value()), axis=1).reshape(config.width, -1)
        qkv = self.context.dense(x_BTD, kernel, paths=_kernels(self, "query", "key", "value"))
        qkv = qkv.reshape(*x_BTD.shape[:-1], -1, config.head_size)
        q, k, v = jnp.split(checkpoint_name(qkv, _KEPT), 3, axis=-2)
        q, k = map(attention.split_pairs, (q, k)) if keeps_order else (q, k)
        q = attention.rotate_and_normalise(q, cos, sin, self.attn_scale)
        return q, attention.rotate_and_normalise(k, cos, sin, 1.0), v

    def _project_for_splash(self, x_BTD: jax.Array, cos: jax.Array, sin: jax.Array) -> _Qkv:
        """A matmul each, which the TPU's compiler writes straight in the kernel's layout."""
        q, k, v = (self.context.dense(x_BTD, part()) for part in (self.query, self.key, self.value))
        q = tpu_norms.rotate_and_normalise(q, cos, sin, self.attn_scale)
        return q, tpu_norms.rotate_and_normalise(k, cos, sin, 1.0), v

    def __call__(self, qkv: _Qkv) -> jax.Array:
        context = self.context
        mixed_BTHK = attention.attend(*qkv, context.policy, context.attention_kernel, context.mesh)
        kernel_HKD = self.attn_out_proj().reshape(*mixed_BTHK.shape[-2:], -1)
        return context.dense(mixed_BTHK, kernel_HKD, 2, _kernels(self, "attn_out_proj"))


class Mlp(nn.Module):
    context: Context

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        config = self.context.config
        up = Weight("kernel", (config.width, 2 * config.mlp_width), name="Dense_0")()
        down = Weight("kernel", (config.mlp_width, config.width), name="Dense_1")()
        hidden = self.context.dense(x_BTD, up, paths=_kernels(self, "Dense_0"))
        gated = nn.glu(checkpoint_name(hidden, _KEPT))
        return self.context.dense(gated, down, paths=_kernels(self, "Dense_1"))


class Block(nn.Module):
    context: Context

    def setup(self) -> None:
        self.RMSNorm_0, self.CausalAttn_0 = Norm(self.context), Attention(self.context)
        self.RMSNorm_1, self.Mlp_0 = Norm(self.context), Mlp(self.context)

    def __call__(self, x_BTD: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        project, feed_forward = Block._project, Block._feed_forward
        if self.context.for_gpu:
            # The gradient of a norm or a gate reads its input anyway. Computing the result again
            # from that saves memory, and repeats no matmul.
            keep = jax.checkpoint_policies.save_only_these_names(_KEPT)
            project = nn.remat(project, policy=keep)
            feed_forward = nn.remat(feed_forward, policy=keep)
        x_BTD += self.CausalAttn_0(project(self, x_BTD, cos, sin))
        return x_BTD + feed_forward(self, x_BTD)

    @nn.nowrap
    def _project(self, x_BTD: jax.Array, cos: jax.Array, sin: jax.Array) -> _Qkv:
        return self.CausalAttn_0.project(self.RMSNorm_0(x_BTD), cos, sin)

    @nn.nowrap
    def _feed_forward(self, x_BTD: jax.Array) -> jax.Array:
        return self.Mlp_0(self.RMSNorm_1(x_BTD))


class Transformer(nn.Module):
    context: Context

    @nn.compact
    def __call__(self, tokens_BT: jax.Array) -> jax.Array:
        context, config = self.context, self.context.config
        length = tokens_BT.shape[-1]
        cos, sin = (jnp.asarray(table[:length, None]) for table in config.rope_tables())
        table_VD = Weight("embedding", (config.vocab_size, config.width), name="embed")()
        x_BTD = jnp.take(context.padded(table_VD), tokens_BT, axis=0).astype(jnp.float32)
        x_BTD = context.keep_batch_split(x_BTD)
        block = nn.remat(Block) if context.remat else Block
        for layer in range(config.layers):
            x_BTD = block(context, name=f"blocks_{layer}")(x_BTD, cos, sin)
        x_BTD = Norm(context, name="out_ln")(x_BTD)
        recipe = context.policy.recipe
        paths = ["embed/embedding"] if recipe and recipe.covers_output else []
        return context.dense(x_BTD, context.padded(table_VD).T, paths=paths)[
            ..., : config.vocab_size
        ]
