"""`Ops` chooses whose operations a model runs on: XLA's or our kernels. Both sum in float32."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from pallas_kernels import hardware
from pallas_kernels.attention import decoding
from pallas_kernels.attention import reference as attention_reference
from pallas_kernels.attention.api import causal_self_attention
from pallas_kernels.conv.problem import reference as conv2d_reference
from pallas_kernels.matmul import prologue
from pallas_kernels.matmul import reference as matmul_reference
from pallas_kernels.matmul.api import Layer, matmul_after, mlp
from pallas_kernels.matmul.formats import GROUP_SIZES
from pallas_kernels.reduction import api, reference
from pallas_models.quantized import XlaWeights

type Pair = tuple[jax.Array, jax.Array]
type Rows = jax.Array | prologue.Deferred  # An array, or an op for a matmul to fuse.


@dataclasses.dataclass(frozen=True)
class Ops:
    """The operations that the models are written in.

    A method that has the name of a `pallas_kernels` function means the same as that function. Each
    of the others is a sequence of ops, which XLA fuses by itself and for which we have one fused
    kernel.

    Attributes:
      pallas: Use our kernels.
      implementation: The attention to use if `pallas` is False.
      decoding: Nothing is differentiated, so a norm or SwiGLU may be fused into the next matmul.
      weight_type: The type that `quantize` makes.
    """

    pallas: bool = False
    implementation: Literal["xla", "cudnn"] = "xla"
    decoding: bool = False
    weight_type: str = "int8"

    def quantize(self, w: jax.Array) -> pk.QuantizedWeights | XlaWeights:
        """Quantises a matrix. int4 gets zero points, and the largest groups that divide k."""
        if self.weight_type == "int4":
            size = max(GROUP_SIZES[0], math.gcd(len(w), GROUP_SIZES[-1]))
            packed = pk.quantize(w, dtype="int4", group_size=size, zeros=True)
        else:
            packed = pk.quantize(w)
        return packed if self.pallas else XlaWeights.of(packed, self.weight_type)

    def matmul(self, x: Rows, w: Any, transpose_b: bool = False, **options: Any) -> jax.Array:
        """Multiplies by `w`, which is an array or what this same `Ops` has quantised."""
        if isinstance(x, prologue.Deferred):
            return matmul_after(x, w, transpose_b, **options)
        if self.pallas:
            return pk.matmul(x, w, transpose_b, **options)
        if isinstance(w, XlaWeights):
            return w.matmul(x, **options)
        return matmul_reference.matmul(x, w, transpose_b, **options)

    def layer_norm(self, *operands: jax.Array, epsilon: float) -> jax.Array:
        return (pk if self.pallas else reference).layer_norm(*operands, epsilon=epsilon)

    def rms_norm(self, *operands: jax.Array, epsilon: float) -> jax.Array:
        return (pk if self.pallas else reference).rms_norm(*operands, epsilon=epsilon)

    def attention(self, *operands: Any, **options: Any) -> jax.Array:
        if self.pallas:
            return pk.attention(*operands, **options)
        return attention_reference.attention(
            *operands, implementation=self.implementation, **options
        )

    def cross_entropy(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return (pk if self.pallas else reference).cross_entropy(logits, labels)

    def conv2d(self, x: jax.Array, kernel: jax.Array, **epilogue: Any) -> jax.Array:
        return (pk.conv2d if self.pallas else conv2d_reference)(x, kernel, **epilogue)

    def norm_with_skip(
        self, x: jax.Array, *vectors: jax.Array, epsilon: float
    ) -> tuple[Rows, jax.Array]:
        """Returns the normalised x, and x itself for a skip connection.

        With a scale and a bias it is a layer norm, and with only a scale an RMS norm. Taking the
        skip from here lets our backward kernel add the two gradients of x.
        """
        if self._defers(deferred := prologue.norm(x, *vectors, epsilon=epsilon)):
            return deferred, x
        if self.pallas:
            return api.with_skip(x, *vectors, epsilon=epsilon)
        norm = self.layer_norm if len(vectors) == 2 else self.rms_norm
        return norm(x, *vectors, epsilon=epsilon), x

    def swiglu(self, gate_and_up: jax.Array) -> Rows:
        """Returns silu(gate) * up, where the two are the halves of the last axis."""
        if self._defers(deferred := prologue.swiglu(gate_and_up)):
            return deferred
        gate, up = jnp.split(gate_and_up, 2, axis=-1)
        return jax.nn.silu(gate) * up

    def mlp(
        self, x: Rows, up: Layer, down: Layer, activation: str, residual: jax.Array
    ) -> jax.Array:
        """Applies two linear layers with an activation between them, and adds `residual`."""
        if self.pallas and not isinstance(x, prologue.Deferred):
            return mlp(x, up, down, activation, residual)
        hidden = self.matmul(x, up[0], bias=up[1], activation=activation)
        return self.matmul(hidden, down[0], bias=down[1], residual=residual)

    def self_attention(
        self,
        qkv: jax.Array,
        heads: int,
        cache: Pair | None,
        start: jax.Array | int,
        rotation: Pair | None,
    ) -> tuple[jax.Array, Pair]:
        """Returns causal attention's output, and all the keys and values so far.

        `qkv` has the heads of q, k and v side by side. With a cache, the new keys and values go in
        at `start`. `rotation` has RoPE's cosines and sines.
        """
        length = None if cache is None else jnp.asarray(start + qkv.shape[1], jnp.int32)
        if self.pallas and cache is not None:
            q, cache = decoding.append(qkv, cache, start, rotation)
            return pk.attention(q, *cache, True, kv_length=length), cache
        q, k, v = jnp.split(qkv, [heads, (qkv.shape[2] + heads) // 2], axis=2)
        if rotation:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        elif self.pallas:
            return causal_self_attention(qkv, heads), (k, v)
        if cache is not None:
            k, v = (
                lax.dynamic_update_slice_in_dim(old, new, start, axis=1)
                for old, new in zip(cache, (k, v), strict=True)
            )
        return self.attention(q, k, v, True, kv_length=length), (k, v)

    def _defers(self, deferred: prologue.Deferred) -> bool:
        """Returns whether to leave this op for the next matmul to compute as its prologue."""
        return self.pallas and self.decoding and deferred.fusible and not hardware.on_xla()


def _rotate(x: jax.Array, rotation: Pair) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)


XLA, CUDNN, PALLAS = Ops(), Ops(implementation="cudnn"), Ops(pallas=True)
