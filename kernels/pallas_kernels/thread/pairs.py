"""Pairs of 16-bit floats in one register: their arithmetic, and exact conversions to them.

The conversions splice bits into a float, since `cvt` runs at a fraction of the logic rate.
"""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.thread.instructions import PTX_TYPES
from pallas_kernels.thread.registers import Register, constant, ptx


def _compute(opcode: str, *operands: Register, rest: str = "") -> Register:
    names = ", ".join(f"${index}" for index in range(1 + len(operands)))
    return ptx(f"{opcode} {names}{rest};", *operands, results=["b32"], ordered=False)[0]


def _twice(bits: int) -> Register:
    return constant(bits * 0x10001 - (bits >> 15 << 32))


def of(value: float, dtype: str) -> Register:
    return _twice(int(np.array(value, jnp.dtype(dtype)).view(np.uint16)))


def fma(x: Register, y: Register, z: Register, dtype: str) -> Register:
    """Before Hopper, this is the only bfloat16 arithmetic."""
    return _compute(f"fma.rn.{PTX_TYPES[dtype]}x2", x, y, z)


def add(x: Register, y: Register, dtype: str) -> Register:
    return fma(x, of(1, dtype), y, dtype)


def multiply(x: Register, y: Register, dtype: str) -> Register:
    return fma(x, y, of(-0.0, dtype), dtype)


def spliced(words: Register, mask: int, base: int) -> Register:
    """`(words & mask) ^ base` in each half, as one instruction."""
    return _compute("lop3.b32", words, _twice(mask), _twice(base), rest=", 0x6a")


def from_int8(words: Register, dtype: str) -> Register:
    """The values in each half's low byte."""
    if dtype == "float16":  # 0x6400 is 1024 with a unit last place; flipping the sign adds 128.
        return _compute("sub.f16x2", spliced(words, 0xFF, 0x6480), _twice(0x6480))
    # 0x4300 is 128 with a unit last place. The sign bit lands in the exponent and makes 256.
    return fma(spliced(words, 0x80, 0x4300), of(-1, dtype), spliced(words, 0x7F, 0x4300), dtype)


def from_e4m3(words: Register, dtype: str) -> Register:
    """The values in each half's high byte. NaN reads as 480."""
    narrow, wide = jnp.finfo(jnp.float8_e4m3fn), jnp.finfo(dtype)
    gap, rebias = wide.nexp - narrow.nexp, 2.0 ** (narrow.minexp - wide.minexp)
    moved = (words & _twice(0x8000)) | ((words >> gap) & _twice(0x7F00 >> gap))
    return multiply(moved, of(rebias, dtype), dtype)
