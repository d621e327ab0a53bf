"""Weights of any format as a case's inputs, and as each row and the reference take them."""

import math
from typing import Any, NamedTuple

import jax

import pallas_kernels as pk
from pallas_bench.measure.inputs import SPREADS
from pallas_kernels.matmul.problem import Problem
from pallas_models.quantized import XlaWeights


class Weights(NamedTuple):
    """Weights as a checkpoint stores them. Every row and the reference start from these values."""

    # Each field is an array, or its `jax.ShapeDtypeStruct` in a case's list of inputs.
    values: Any  # (..., k, n), or transposed if the problem says so
    scales: Any = None
    zeros: Any = None

    def for_pallas(self) -> jax.Array | pk.QuantizedWeights:
        if self.scales is None:
            return self.values
        size = self.values.shape[-2] // self.scales.shape[-2] if self._grouped else None
        return pk.quantize(self.values, self.scales, group_size=size, zeros=self.zeros)

    def for_xla(self) -> XlaWeights:
        return XlaWeights(self.values.mT, self.scales, self.zeros)

    def dequantize(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        if self.scales is None:
            return self.values.astype(dtype)
        return self.for_xla().dequantize(dtype).mT

    @property
    def _grouped(self) -> bool:
        return self.scales.ndim == self.values.ndim


def specs(problem: Problem, *leading: int) -> Weights:
    """Returns the shapes and types of a problem's weights, with these leading axes."""
    (n, k), spec, form = (problem.n, problem.k), jax.ShapeDtypeStruct, problem.format
    values = spec((*leading, *((n, k) if problem.transpose_b else (k, n))), value_type(problem))
    if size := group_size(problem):
        shape = (*leading, k // size, n)
        zeros = spec(shape, values.dtype) if getattr(form, "zeros", False) else None
        return Weights(values, spec(shape, getattr(form, "scale_dtype", "float32")), zeros)
    return Weights(values, spec((*leading, n), "float32") if form.scaled else None)


def value_type(problem: Problem) -> str:
    return problem.format.dtype or problem.dtype


def group_size(problem: Problem) -> int | None:
    return getattr(problem.format, "group_size", None)


def result_scale(problem: Problem) -> float:
    """Returns the root mean square of a product of random inputs, before activation scales."""
    spreads = (SPREADS.get(dtype, 1) for dtype in (problem.dtype, value_type(problem)))
    return math.sqrt(problem.k) * math.prod(spreads)
