"""`Ops` chooses whose operations a model runs on: XLA's or our kernels. Both sum in float32."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels import reference
from pallas_models.quantized import XlaWeights

type Pair = tuple[jax.Array, jax.Array]
type Norm = pk.RMSNorm | pk.LayerNorm


@dataclasses.dataclass(frozen=True)
class Ops:
    """The operations that the models are written in.

    A method that has the name of a `pallas_kernels` function means the same as that function. For
    XLA, a fused op is written as the sequence of its parts, which XLA fuses by itself.

    Attributes:
      pallas: Use our kernels.
      implementation: The attention to use if `pallas` is False.
      weight_type: The type that `quantize` makes.
    """

    pallas: bool = False
    implementation: Literal["xla", "cudnn"] = "xla"
    weight_type: str = "int8"

    def quantize(self, w: jax.Array) -> pk.QuantizedWeights | XlaWeights:
        """Quantises a matrix. int4 gets zero points, and the largest groups that divide k."""
        if self.weight_type == "int4":
            size = max(32, math.gcd(len(w), 128))
            packed = pk.quantize(w, dtype="int4", group_size=size, zeros=True)
        else:
            packed = pk.quantize(w)
        return self.adopt(packed)

    def adopt(self, packed: pk.QuantizedWeights) -> pk.QuantizedWeights | XlaWeights:
        """Returns the same quantised values in the form that this `Ops` multiplies."""
        return packed if self.pallas else XlaWeights.of(packed, self.weight_type)

    def matmul(self, x: jax.Array, w: Any, transpose_b: bool = False, **options: Any) -> jax.Array:
        """Multiplies by `w`, which is an array or what this same `Ops` has quantised."""
        if self.pallas:
            return pk.matmul(x, w, transpose_b, **options)
        if isinstance(w, XlaWeights):
            return w.matmul(x, **options)
        return reference.matmul(x, w, transpose_b, **options)

    def norm(self, x: jax.Array, norm: Norm) -> jax.Array:
        library: Any = pk if self.pallas else reference
        if isinstance(norm, pk.LayerNorm):
            return library.layer_norm(x, norm.scale, norm.bias, epsilon=norm.epsilon)
        return library.rms_norm(x, norm.scale, epsilon=norm.epsilon)

    def attention(self, *operands: Any, **options: Any) -> jax.Array:
        if self.pallas:
            return pk.attention(*operands, **options)
        return reference.attention(*operands, implementation=self.implementation, **options)

    def cross_entropy(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return (pk if self.pallas else reference).cross_entropy(logits, labels)

    def conv2d(self, x: jax.Array, kernel: jax.Array, **epilogue: Any) -> jax.Array:
        return (pk if self.pallas else reference).conv2d(x, kernel, **epilogue)

    def norm_matmul(self, x: jax.Array, norm: Norm, w: Any, **options: Any) -> Pair:
        """Returns the product, and x again for a skip connection."""
        if self.pallas:
            return pk.norm_matmul(x, norm, w, return_skip=True, **options)
        return self.matmul(self.norm(x, norm), w, **options), x

    def mlp(
        self,
        x: jax.Array,
        up: Any,
        down: Any,
        up_bias: jax.Array | None,
        down_bias: jax.Array | None,
        activation: str,
        residual: jax.Array,
        *,
        norm: Norm,
        gated: bool,
        transpose_b: bool,
    ) -> jax.Array:
        if self.pallas:
            layers = up, down, up_bias, down_bias, activation
            return pk.mlp(x, *layers, residual, norm=norm, gated=gated, transpose_b=transpose_b)
        x = self.norm(x, norm)
        if gated:
            hidden = reference.gate(self.matmul(x, up, transpose_b, bias=up_bias), activation)
        else:
            hidden = self.matmul(x, up, transpose_b, bias=up_bias, activation=activation)
        return self.matmul(hidden, down, transpose_b, bias=down_bias, residual=residual)

    def self_attention(
        self,
        qkv: jax.Array,
        heads: int,
        cache: Pair | None,
        start: jax.Array | int,
        rotation: Pair | None,
        window: int | None = None,
    ) -> tuple[jax.Array, Pair]:
        """Returns causal attention's output, and all the keys and values so far.

        `qkv` has the heads of q, k and v side by side. With a cache, the new keys and values go in
        at `start`. `rotation` has RoPE's cosines and sines. A query sees the last `window` keys.
        """
        keys = (qkv if cache is None else cache[0]).shape[1]
        local = {"local_window_size": (window - 1, 0)} if window and window < keys else {}
        if cache is not None:
            library = pk if self.pallas else reference
            q, k, v = library.append_kv_cache(qkv, *cache, start, rotation)
            length = jnp.asarray(start + qkv.shape[1], jnp.int32)
            if window and local and not self.pallas:
                return self._attention_to_window(q, k, v, length, window), (k, v)
            return self.attention(q, k, v, True, kv_length=length, **local), (k, v)
        q, k, v = reference.split_heads(qkv, heads)
        if rotation:
            q, k = reference.rope(q, *rotation), reference.rope(k, *rotation)
        elif self.pallas and not local:
            return pk.packed_attention(qkv, heads, is_causal=True), (k, v)
        return self.attention(q, k, v, True, **local), (k, v)

    def _attention_to_window(
        self, q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array, window: int
    ) -> jax.Array:
        """Cuts the window out of the cache first, since XLA reads every key that a mask hides."""
        queries = q.shape[1]
        span = min(window + queries - 1, k.shape[1])
        first = jnp.maximum(length - span, 0)
        k, v = (jax.lax.dynamic_slice_in_dim(x, first, span, axis=1) for x in (k, v))
        distance = (length - queries + jnp.arange(queries))[:, None] - (first + jnp.arange(span))
        return self.attention(q, k, v, mask=((distance >= 0) & (distance < window))[None, None])


XLA, CUDNN, PALLAS = Ops(), Ops(implementation="cudnn"), Ops(pallas=True)
