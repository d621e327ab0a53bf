"""Reads the sizes and types of the matmuls, convolutions and attentions in an HLO module."""

import math
import re
from typing import NamedTuple

from pallas_bench.codegen.hlo import Array, Op


class Matmul(NamedTuple):
    """`batch` products of an (m, k) and a (k, n) matrix. A convolution is described as one too.

    Attributes:
      precision: "bf16", "f16", "tf32", "fp8" or "int8" on the tensor cores, or else "f32" or "f64".
      passes: How many such products make one, where float32 is split into narrower parts.
    """

    m: int
    n: int
    k: int
    batch: int = 1
    precision: str = "bf16"
    passes: int = 1

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


class Attention(NamedTuple):
    """One pass of fused attention. `heads` counts the query heads of the whole batch."""

    heads: int
    queries: int
    keys: int
    head_size: int
    causal: bool = False
    backward: bool = False

    @property
    def flops(self) -> int:
        products = 5 if self.backward else 2
        flops = 2 * products * self.heads * self.queries * self.keys * self.head_size
        return flops // 2 if self.causal else flops


def read(op: Op, operands: list[Array]) -> Matmul | Attention | None:
    """Describes an op, or a call of cuBLAS or cuDNN, that multiplies matrices."""
    if op.opcode == "dot" or op.target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _matmul(op, *operands[:2])
    if is_convolution(op):
        return _convolution(op, *operands[:2])
    if op.target.startswith("__cudnn$fmha"):
        return _attention(op, operands[0])
    return None


def is_convolution(op: Op) -> bool:
    return op.opcode == "convolution" or bool(op.target and op.find(r"\bdim_labels=(\S+)"))


def _matmul(op: Op, left: Array, right: Array) -> Matmul | None:
    def size_of(role: str) -> int:
        # A dot has `lhs_batch_dims={0}`, and a library call has `"lhs_batch_dimensions":["0"]`.
        axes = op.numbers(rf'\blhs_{role}_dim(?:s=|ensions":)[\[{{]([^\]}}]*)')
        return math.prod(left.shape[axis] for axis in axes)

    if not (left.size and right.size):
        return None
    batch, k = size_of("batch"), size_of("contracting")
    m, n = left.size // (batch * k), right.size // (batch * k)
    return Matmul(m, n, k, batch, *_precision(op, left, right))


def _convolution(op: Op, first: Array, second: Array) -> Matmul:
    """Returns the matmul that the convolution is, if its windows are laid out as rows."""
    # A backward call keeps the labels of its forward convolution.
    result = op.arrays[0]
    weights, output = second, result
    if "BackwardInput" in op.target:
        weights, output = second, first
    elif "BackwardFilter" in op.target:
        weights, output = result, second
    labels = op.find(r"\bdim_labels=\w+?_(\w+)->")
    groups = int(op.find(r"\bfeature_group_count=(\d+)") or 1)
    outputs, inputs = (weights.shape[labels.index(label)] for label in "oi")
    pixels, window = output.size // outputs, weights.size // (outputs * inputs)
    m, n, k = pixels, outputs // groups, window * inputs
    if "BackwardInput" in op.target:
        m, n, k = pixels, inputs, window * outputs // groups
    elif "BackwardFilter" in op.target:
        m, n, k = window * inputs, outputs // groups, pixels
    return Matmul(m, n, k, groups, *_precision(op, first, second))


def _attention(op: Op, query: Array) -> Attention | None:
    scores = op.numbers(r'"intermediate_tensor_shape":\s*\{[^\[]*"dimensions":\s*\[([^\]]*)')
    if len(scores) != 4:
        return None
    batch, heads, queries, keys = scores
    causal = "CAUSAL" in op.find(r'"mask_type":\s*"(\w+)"')
    return Attention(batch * heads, queries, keys, query.shape[-1], causal, "Backward" in op.target)


def _precision(op: Op, left: Array, right: Array) -> tuple[str, int]:
    """Returns the type that the card multiplies in, and the number of passes."""
    algorithm = op.find(r'(?i)\balgorithm(?:=|":"ALG_)dot_(\w+)').lower()
    if named := re.match(r"(bf16|f16|tf32|f32|f64)_(?:.*_x(\d)$)?", algorithm):
        return named[1], int(named[2] or 1)
    dtype = max(left, right, key=lambda array: array.bits).dtype
    if dtype in ("f32", "c64"):
        highest = "highest" in op.find(r"operand_precision([^}\]]*)").lower()
        return "f32" if highest else "tf32", 4 if dtype == "c64" else 1
    if dtype in ("f64", "c128"):
        return "f64", 4 if dtype == "c128" else 1
    if dtype.startswith("f8"):
        return "fp8", 1
    return {"bf16": "bf16", "f16": "f16", "s8": "int8"}.get(dtype, "f32"), 1
