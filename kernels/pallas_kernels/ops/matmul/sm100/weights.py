"""Converts quantised weights to a's type, as the fragments that go to tensor memory.

A warp converts 16 columns of b. `ldmatrix` transposes their 16-bit words, so that a register holds
two neighbours along k, and registers alternate between the upper and the lower 8 lanes.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul.formats import fp8, int4
from pallas_kernels.ops.matmul.formats.packed import GROUP, PANEL, Packed
from pallas_kernels.ops.matmul.sm100 import tiles
from pallas_kernels.ops.matmul.sm100.plan import LINE, Plan
from pallas_kernels.sm80 import compat
from pallas_kernels.sm80.compat import Register, constant, ptx
from pallas_kernels.sm80.instructions import (
    CHUNK,
    load_matrices,
    load_words,
    low_bytes_as_floats,
    packed,
)

WARP_COLUMNS = 16
_HALVES = {"bfloat16": "bf16", "float16": "f16"}


def column_of(plan: Plan, lane: Register) -> Register:
    """The column that a lane holds. A word of a plain (k, n) array has an even and an odd one."""
    return lane & -16 | (lane & 7) << 1 | lane >> 3 & 1 if plan.problem.format.paired else lane


def fragments(plan: Plan, stage: Sequence[Register], column: Register, k: int) -> list[Register]:
    """`GROUP` values along k from `k` on, for the 16 columns of the tile from `column` on.

    `stage` has the addresses of the tile of b, and of any scales.
    """
    form, dtype, lane = plan.problem.format, plan.problem.dtype, compat.thread() % WARP
    if not isinstance(form, Packed):
        box = stage[0] + column // LINE * tiles.box_bytes(plan.operands[1])
        words = _load(box, lane, column % LINE // CHUNK, range(k, k + GROUP, WARP))
        return [low_bytes_as_floats(word >> shift, dtype) for word in words for shift in (0, 8)]
    panel = stage[0] + column // PANEL * (plan.tile_k // form.per_word * LINE)
    depth, first = GROUP // form.per_word, k // form.per_word
    row, chunk = lane % 8 + lane // 16 * 8, column % PANEL // 8 + lane // 8 % 2
    words = _load(panel, row, chunk, range(first, first + depth, 16))

    @functools.cache
    def per_column(row: int, lower: int, plus: int = 0) -> Register:
        place = row * plan.tile_n + column + lane // 4 + 8 * lower
        value = _load_float(stage[1] + place * ITEMSIZE[form.scale_dtype], form.scale_dtype)
        both = packed(value, value, dtype)
        return _pairs("add", dtype, both, _twice(plus, dtype)) if plus else both

    def value(nth: int, index: int) -> Register:
        x, excess = _converted(form, words[index], nth, dtype), form.excess(dtype)
        row = (k + nth * depth) // (form.group_size or GROUP) * (1 + form.zeros)
        if excess or form.zeros:
            zero = per_column(row + 1, index % 2, excess) if form.zeros else _twice(excess, dtype)
            x = _pairs("sub", dtype, x, zero)
        return _pairs("mul", dtype, x, per_column(row, index % 2)) if form.group_size else x

    return [value(nth, index) for nth in range(form.per_word) for index in range(len(words))]


def _load(box: Register, row: Register, chunk: Register, starts: range) -> list[Register]:
    """Each lane gives a row and a chunk of the swizzled box, relative to each of `starts`."""
    address = box + row * LINE + (chunk ^ row % 8) * CHUNK
    return [word for start in starts for word in load_matrices(address, start * LINE, True)]


def _converted(form: Packed, word: Register, nth: int, dtype: str) -> Register:
    """The `nth` value of both halves of a register, as the format's own `converter` makes it."""
    if isinstance(form, int4.Int4):
        operands = word >> 4 * nth, constant(0x000F000F), constant(int4.BASES[dtype][0] * 0x10001)
        text = "lop3.b32 $0, $1, $2, $3, 0xea;"  # a & b | c
        return ptx(text, *operands, results=["b32"], ordered=False)[0]
    if isinstance(form, fp8.Fp8):
        wide, high = jnp.finfo(dtype), word if nth else word << 8
        gap, rebias = wide.nexp - fp8.EXPONENT_BITS, 2.0 ** (wide.maxexp - 1 - fp8.EXPONENT_BIAS)
        moved = high & ~0x7FFF7FFF | high >> gap & (0x7F00 >> gap) * 0x10001
        return _pairs("mul", dtype, moved, _twice(rebias, dtype))
    return low_bytes_as_floats(word >> 8 * nth, dtype)


def _pairs(operation: str, dtype: str, x: Register, y: Register) -> Register:
    text = f"{operation}.rn.{_HALVES[dtype]}x2 $0, $1, $2;"
    return ptx(text, x, y, results=["b32"], ordered=False)[0]


def _twice(value: float, dtype: str) -> Register:
    """A positive constant in both halves of a register."""
    return constant(int(jnp.dtype(dtype).type(value).view("uint16")) * 0x10001)


def _load_float(address: Register, dtype: str) -> Register:
    if dtype == "float32":
        return load_words("shared", address, 0, 1)[0].as_float()
    half = ptx("ld.shared.b16 $0, [$1];", address, results=["b16"])[0]
    return ptx(f"cvt.f32.{_HALVES[dtype]} $0, $1;", half, results=["f32"], ordered=False)[0]
