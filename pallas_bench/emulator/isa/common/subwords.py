"""Integer instructions on parts of a word, which come from NVIDIA's maths library and Triton."""

import numpy as np

from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.program import Compute

RULES = Rules()


def _low_bits(a: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Keeps the low `count` bits of 32-bit values, and extends the sign of signed ones."""
    spare = np.asarray(32 - count).astype(a.dtype)
    return (a << spare) >> spare


def _width(b: np.ndarray, mode: str) -> np.ndarray:
    return np.minimum(b, 32) if mode == "clamp" else b & 31


@RULES.of("mul24", "mad24")
def _multiply_24_bits(op: Decoder) -> Compute:
    """Keeps the low or the high 32 bits of a 48-bit product, to which `mad24` adds.

    ISA: 9.7.1.5 "mul24", 9.7.1.6 "mad24".
    """
    shift, kind = 16 if op.need("lo", "hi") == "hi" else 0, op.need("u32", "s32")

    def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray | int = 0) -> np.ndarray:
        product = _low_bits(a, 24).astype(np.int64) * _low_bits(b, 24)
        return (product >> shift).astype(a.dtype) + c

    return op.lanewise(multiply, kind, *[kind] * (2 if op.mnemonic == "mul24" else 3))


@RULES.of("sad")
def _absolute_difference(op: Decoder) -> Compute:
    """Adds the distance between two values to a third.

    ISA: 9.7.1.7 "sad".
    """
    kind = op.need("u16", "u32", "u64", "s16", "s32", "s64")
    return op.lanewise(lambda a, b, c: c + np.where(a < b, b - a, a - b), kind, kind, kind, kind)


@RULES.of("szext")
def _extend(op: Decoder) -> Compute:
    """Extends a value's low bits with zeros or with their sign.

    ISA: 9.7.1.21 "szext".
    """
    mode, kind = op.need("clamp", "wrap"), op.need("u32", "s32")
    return op.lanewise(lambda a, b: _low_bits(a, _width(b, mode)), kind, kind, "u32")


@RULES.of("bmsk")
def _bit_mask(op: Decoder) -> Compute:
    """Makes a mask from its first bit and its width.

    ISA: 9.7.1.22 "bmsk".
    """
    mode, kind = op.need("clamp", "wrap"), op.need("b32")

    def mask(start: np.ndarray, width: np.ndarray) -> np.ndarray:
        return ((1 << _width(width, mode)) - 1) << _width(start, mode)

    return op.lanewise(mask, kind, kind, kind)


@RULES.of("dp4a", "dp2a")
def _dot_product(op: Decoder) -> Compute:
    """Adds to `c` the dot product of four bytes with four, or of two 16-bit values with two bytes.

    ISA: 9.7.1.23 "dp4a", 9.7.1.24 "dp2a".
    """
    count = int(op.mnemonic[2])
    first = 2 if count == 2 and op.need("lo", "hi") == "hi" else 0
    a_kind, b_kind = op.need("u32", "s32"), op.need("u32", "s32")

    def parts(x: np.ndarray, size: int) -> np.ndarray:
        return x.view(f"{x.dtype.kind}{size}").reshape(len(x), -1).astype(np.int32)

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        products = parts(a, 4 // count) * parts(b, 1)[:, first : first + count]
        return c + products.sum(axis=1, dtype=np.int32)

    return op.lanewise(dot, "s32", a_kind, b_kind, "s32")
