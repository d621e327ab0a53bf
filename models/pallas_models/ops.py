"""Whose operations a model runs on: XLA's or ours. Both sum in float32."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Weights:
    """For XLA, what `pk.QuantizedWeights` holds: the same values as (n, k), and their scales."""

    values: jax.Array
    scales: jax.Array


@dataclasses.dataclass(frozen=True)
class Ops:
    """Each method means what the `pallas_kernels` function of its name does."""

    pallas: bool = False
    implementation: Literal["xla", "cudnn"] = "xla"  # Of attention, if it is not ours.

    def quantize(self, w: jax.Array) -> Any:
        packed = pk.quantize(w)
        return packed if self.pallas else Int8Weights(packed.values.T, packed.scales)

    def matmul(
        self,
        x: jax.Array,
        w: Any,
        *,
        bias: jax.Array | None = None,
        activation: str | None = None,
        transpose_b: bool = False,
        out_dtype: Any = None,
    ) -> jax.Array:
        if self.pallas:
            return pk.matmul(x, w, transpose_b, out_dtype, bias=bias, activation=activation)
        if isinstance(w, Int8Weights):
            out = _dot(x, w.values.astype(x.dtype), True, at_least_float32(x).dtype) * w.scales
        else:
            # In x's own type, XLA can fuse the bias and the activation into cuBLAS's epilogue.
            out = _dot(x, w, transpose_b, out_dtype)
        out = out if bias is None else out + bias
        out = getattr(jax.nn, activation)(out) if activation else out
        return out.astype(out_dtype or x.dtype)

    def layer_norm(
        self, x: jax.Array, scale: jax.Array, bias: jax.Array, *, epsilon: float
    ) -> jax.Array:
        if self.pallas:
            return pk.layer_norm(x, scale, bias, epsilon=epsilon)
        wide = at_least_float32(x)
        centred = wide - wide.mean(axis=-1, keepdims=True)
        return (_unit_rms(centred, epsilon) * scale + bias).astype(x.dtype)

    def rms_norm(self, x: jax.Array, scale: jax.Array, *, epsilon: float) -> jax.Array:
        if self.pallas:
            return pk.rms_norm(x, scale, epsilon=epsilon)
        return (_unit_rms(at_least_float32(x), epsilon) * scale).astype(x.dtype)

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        kv_length: jax.Array | None = None,
    ) -> jax.Array:
        if self.pallas:
            return pk.attention(q, k, v, is_causal, scale=scale, kv_length=kv_length)
        mask = None
        if kv_length is not None:
            back = jnp.arange(q.shape[1])[::-1, None] * is_causal
            mask = jnp.arange(k.shape[1]) < jnp.reshape(kv_length, (-1, 1, 1, 1)) - back
        return xla_attention(
            q,
            k,
            v,
            mask=mask,
            scale=scale,
            is_causal=is_causal and mask is None,
            implementation=self.implementation,
        )

    def cross_entropy(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        if self.pallas:
            return pk.cross_entropy(logits, labels)
        chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
        return jax.nn.logsumexp(at_least_float32(logits), axis=-1) - chosen

    def conv2d(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        if self.pallas:
            return pk.conv2d(x, kernel)
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


XLA, CUDNN, PALLAS = Ops(), Ops(implementation="cudnn"), Ops(pallas=True)


def xla_attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    """`jax.nn.dot_product_attention`, which JAX 0.11 cannot run on a CPU in float16."""
    if q.dtype == jnp.float16 and jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu":
        wide = map(at_least_float32, (q, k, v))
        return jax.nn.dot_product_attention(*wide, **options).astype(q.dtype)
    return jax.nn.dot_product_attention(q, k, v, **options)


def _dot(x: jax.Array, w: jax.Array, transpose_b: bool, out_dtype: Any) -> jax.Array:
    axes = ((x.ndim - 1,), (int(transpose_b),)), ((), ())
    return lax.dot_general(x, w, axes, preferred_element_type=out_dtype)


def at_least_float32(x: jax.Array) -> jax.Array:
    """A baseline accumulates as our kernels do, and a reference keeps its float64."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon)
