"""Plain (k, n) int8 weights, converted exactly to 16-bit floats in registers.

`ldmatrix` moves and transposes 16-bit words only, so int8 weights are loaded as uint16 and
each word yields two values. Hopper converts integers at a fraction of its logic rate, so
the bytes are spliced into a float's mantissa instead.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import Ref
from pallas_kernels.ops.matmul.formats.dense import Dense, Groups, StageMmas
from pallas_kernels.ops.matmul.operand import Operand, matrix, pad_to
from pallas_kernels.sm90 import ROWS, transposed

if TYPE_CHECKING:
    from pallas_kernels.ops.matmul.problem import Problem
    from pallas_kernels.ops.matmul.sm90.plan import Plan

GROUP = 64  # Values along k that are converted together.


class Int8(Dense):
    """A word of a (k, n) array holds an even and an odd column, and each has its accumulator."""

    name = "int8"
    dtype = "int8"
    activations = ("bfloat16", "float16")
    in_registers = paired = True

    def matches(self, weights: Any) -> bool:
        return jnp.asarray(weights).dtype == jnp.int8

    def k_multiple(self, dtype: str) -> int:
        return GROUP

    def k_major(self, problem: "Problem") -> bool:
        return False

    def operand(self, problem: "Problem", tile_n: int, tile_k: int) -> Operand:
        words, copied = math.ceil(problem.n / 2), problem.transpose_b or problem.n % 2 == 1
        return matrix(words, problem.k, tile_n // 2, tile_k, "uint16", False, copied)

    def arrange(self, values: jax.Array, problem: "Problem", operand: Operand) -> jax.Array:
        """XLA makes the view of neighbouring columns as one word for free."""
        k, words = operand.shape
        by_k = values.mT if problem.transpose_b else values
        pairs = pad_to(by_k, (k, 2 * words)).reshape(-1, k, words, 2)
        return lax.bitcast_convert_type(pairs, jnp.uint16)

    def mmas(
        self, plan: "Plan", accs: Sequence[Ref], groups: Groups, consumer: jax.Array
    ) -> StageMmas:
        convert = low_byte_converter(plan.problem.dtype, zero=consumer >> 8)

        def multiply(a: Ref, b: Ref) -> Iterator[None]:
            for start in range(0, plan.tile_k, GROUP):
                ks = pl.ds(start, GROUP)
                tokens = transposed(a.at[:, ks])
                for even, odd, group in zip(accs[::2], accs[1::2], groups, strict=True):
                    words = load_transposed(b.at[ks, pl.ds(group * ROWS, ROWS)])
                    plgpu.wgmma(even, convert(words), tokens)
                    yield
                    plgpu.wgmma(odd, convert(swap_bytes(words)), tokens)
                    yield

        return multiply


def load_transposed(ref: Ref) -> jax.Array:
    return plgpu.load(transposed(ref), layout=plgpu.Layout.WGMMA)


def low_byte_converter(dtype: str, zero: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A function from uint16 words to their low bytes' int8 values, as `dtype`.

    `zero` is a 0 that the compiler cannot fold. `LOP3` takes one immediate, so masking and
    splicing are one instruction only if the other constant sits in a register.
    """

    def as_float(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, dtype)

    if dtype == "float16":
        # 0x6400 is 1024 with a unit last place; flipping the sign bit adds 128.
        biased = (zero + 0x6480).astype(jnp.uint16)
        return lambda words: as_float((words & 0xFF) ^ biased) - 1152
    # 0x4300 is 128 with a unit last place. The sign bit lands in the exponent and makes 256.
    base = (zero + 0x4300).astype(jnp.uint16)
    return lambda words: as_float((words & 0x7F) | base) - as_float((words & 0x80) | base)


def swap_bytes(words: jax.Array) -> jax.Array:
    """One `PRMT` a register, where a 16-bit shift takes three instructions."""
    return lax.optimization_barrier((words >> 8) | (words << 8))
