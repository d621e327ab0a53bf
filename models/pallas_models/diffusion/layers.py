"""The layers that Stable Diffusion's three models share.

Parameters are named and shaped as in diffusers, except that 3x3 kernels are (3, 3, in, out). Images
are (batch, height, width, channels). A new layer holds only shapes, and `bind` gives it its
weights.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_kernels as pk
from pallas_models.ops import XLA, Ops

DTYPE = jnp.float16  # As Stable Diffusion is usually run. Bound weights may have any float type.
# Products with fewer rows or channels, such as the time embedding's, cannot fill one wgmma.
TILE = 64
LARGEST_HEAD = 256  # `pk.attention` refuses wider heads, such as the VAE's.
HEAD_MULTIPLE = 16  # One `wgmma` sums over this many values, so heads of 40 are padded to 48.

# This decorates a block's `__call__`, so that blocks of one shape are traced and lowered once.
block = jax.jit(static_argnames="ops")


def shapes(model: nnx.Module) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        ".".join(map(str, path)): parameter.get_value()
        for path, parameter in nnx.to_flat_state(nnx.state(model))
    }


def bind[M: nnx.Module](model: M, weights: Mapping[str, jax.Array]) -> M:
    """Returns a copy of the model that holds these weights.

    Callers pass the dict around and not the model, because `jit` flattens a dict far faster.
    """
    return jax.tree.unflatten(jax.tree.structure(model), [weights[n] for n in shapes(model)])


def parameter(*shape: int) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, DTYPE))


class Linear(nnx.Module):
    """A linear layer. With `pointwise`, its weight has the shape of a 1x1 convolution's."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, pointwise: bool = False
    ) -> None:
        self.weight = parameter(outputs, inputs, *((1, 1) if pointwise else ()))
        self.bias = parameter(outputs) if bias else None

    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        weight = self.weight[...].reshape(self.weight.shape[:2])
        rows = x.reshape(-1, x.shape[-1])
        ops = ops if min(len(rows), *weight.shape) >= TILE else XLA
        bias = None if self.bias is None else self.bias[...]
        return ops.matmul(rows, weight, bias=bias, transpose_b=True).reshape(*x.shape[:-1], -1)


class Conv(nnx.Module):
    """A 3x3 convolution, with a border of zeros."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.weight, self.bias = parameter(3, 3, inputs, outputs), parameter(outputs)
        self.stride = stride

    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        kernel = self.weight[...]
        if self.stride == 1 and not any(channels % TILE for channels in kernel.shape[2:]):
            return ops.conv2d(x, kernel, bias=self.bias[...])
        layout = ("NHWC", "HWIO", "NHWC")
        strides, border = [self.stride] * 2, [(1, 1)] * 2
        out = lax.conv_general_dilated(x, kernel, strides, border, dimension_numbers=layout)
        return out + self.bias[...]


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight, self.bias = parameter(width), parameter(width)

    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        return ops.norm(x, pk.LayerNorm(self.weight[...], self.bias[...], epsilon=1e-5))


class GroupNorm(nnx.Module):
    def __init__(self, channels: int, groups: int, epsilon: float) -> None:
        self.weight, self.bias = parameter(channels), parameter(channels)
        self.groups, self.epsilon = groups, epsilon

    @jax.jit
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, *_, channels = x.shape

        def group_mean(values: jax.Array) -> jax.Array:
            # Over pixels first, so that the large reduction reads whole rows of channels.
            means = values.mean(axis=(1, 2)).reshape(batch, 1, 1, self.groups, -1).mean(axis=-1)
            return jnp.repeat(means, channels // self.groups, axis=-1)

        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean = group_mean(wide)
        variance = jnp.maximum(group_mean(wide * wide) - mean * mean, 0)
        scale = lax.rsqrt(variance + self.epsilon) * self.weight[...]
        return ((wide - mean) * scale + self.bias[...]).astype(x.dtype)


class Resnet(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, groups: int, epsilon: float, time_width: int | None = None
    ) -> None:
        self.norm1, self.conv1 = GroupNorm(inputs, groups, epsilon), Conv(inputs, outputs)
        self.norm2, self.conv2 = GroupNorm(outputs, groups, epsilon), Conv(outputs, outputs)
        self.time_emb_proj = Linear(time_width, outputs) if time_width else None
        self.conv_shortcut = Linear(inputs, outputs, pointwise=True) if inputs != outputs else None

    @block
    def __call__(self, x: jax.Array, time: jax.Array | None, ops: Ops) -> jax.Array:
        hidden = self.conv1(jax.nn.silu(self.norm1(x)), ops)
        if self.time_emb_proj and time is not None:
            hidden += self.time_emb_proj(jax.nn.silu(time), ops)
        hidden = self.conv2(jax.nn.silu(self.norm2(hidden)), ops)
        return hidden + (self.conv_shortcut(x, ops) if self.conv_shortcut else x)


class Upsample(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.conv = Conv(channels, channels)

    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        return self.conv(x.repeat(2, axis=1).repeat(2, axis=2), ops)


class Attention(nnx.Module):
    def __init__(self, width: int, context_width: int, heads: int, *, bias: bool) -> None:
        self.to_q = Linear(width, width, bias=bias)
        self.to_k = Linear(context_width, width, bias=bias)
        self.to_v = Linear(context_width, width, bias=bias)
        self.to_out = nnx.List([Linear(width, width)])
        self.heads = heads

    def __call__(self, x: jax.Array, context: jax.Array, ops: Ops) -> jax.Array:
        q, k, v = self.to_q(x, ops), self.to_k(context, ops), self.to_v(context, ops)
        return self.to_out[0](attend(q, k, v, self.heads, ops), ops)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, heads: int, ops: Ops, is_causal: bool = False
) -> jax.Array:
    """Computes attention on arrays of shape (batch, length, heads * head size)."""
    size = q.shape[-1] // heads
    ops = ops if size <= LARGEST_HEAD else XLA
    # Zeros add nothing to a score, and their columns of the output are dropped.
    padding = -size % HEAD_MULTIPLE if ops.pallas else 0

    def split(x: jax.Array) -> jax.Array:
        return jnp.pad(x.reshape(*x.shape[:2], heads, size), [(0, 0)] * 3 + [(0, padding)])

    out = ops.attention(split(q), split(k), split(v), is_causal, scale=size**-0.5)
    return out[..., :size].reshape(q.shape)
