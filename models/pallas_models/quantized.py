"""Quantised weights in the form that XLA multiplies fastest, for our kernels' baselines."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels import reference


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class XlaWeights:
    """The same values as a `pk.QuantizedWeights`, stored as (..., n, k)."""

    values: jax.Array
    scales: jax.Array  # (..., n), or (..., groups, n)
    zeros: jax.Array | None = None
    row_order: jax.Array | None = None  # With act-order, the feature of x at each place along k.

    @classmethod
    def of(cls, packed: pk.QuantizedWeights, dtype: str) -> "XlaWeights":
        return cls(packed.values.astype(dtype).mT, packed.scales, packed.zeros, packed.row_order)

    @property
    def grouped(self) -> bool:
        return self.scales.ndim == self.values.ndim

    def dequantize(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        """Returns the weights as (..., n, k) floats, with k in the order of `values`."""
        scales = self.scales.mT if self.grouped else self.scales[..., None]
        values = self.values.astype(dtype).reshape(*scales.shape, -1)
        if self.zeros is not None:
            values -= self.zeros.mT[..., None].astype(dtype)
        return (values * scales[..., None]).astype(dtype).reshape(self.values.shape)

    def matmul(
        self, x: jax.Array, out_dtype: jax.typing.DTypeLike | None = None, **epilogue: Any
    ) -> jax.Array:
        """Multiplies `x` by one matrix, with the options of `pk.matmul`."""
        if self.row_order is not None:
            x = x[..., self.row_order]
        if not self.grouped:
            return reference.matmul(x, self.values, True, out_dtype, scales=self.scales, **epilogue)
        (groups, n), rows = self.scales.shape, math.prod(x.shape[:-1])
        # XLA cannot apply a group's scale inside its matmul. It must write out either the
        # weights in 16 bits or each group's float32 sums, so this takes the smaller.
        if 4 * rows * groups >= 2 * x.shape[-1]:
            return reference.matmul(x, self.dequantize(x.dtype), True, out_dtype, **epilogue)
        parts, values = x.reshape(rows, groups, -1), self.values.reshape(n, groups, -1)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        sums = jnp.einsum(
            "mgk,ngk->gmn", parts, values.astype(x.dtype), preferred_element_type=wide
        )
        if self.zeros is not None:
            sums -= parts.sum(axis=-1, dtype=wide).T[..., None] * self.zeros[:, None].astype(wide)
        total = (sums * self.scales[:, None]).sum(axis=0).reshape(*x.shape[:-1], n)
        return reference.epilogue(total, **epilogue).astype(out_dtype or x.dtype)
