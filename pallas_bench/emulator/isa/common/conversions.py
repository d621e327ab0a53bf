"""`cvt`: conversions between integer and float types."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from pallas_bench.emulator import tf32
from pallas_bench.emulator.isa.common import rounding
from pallas_bench.emulator.isa.decoder import INTEGERS, PACKED, TYPES, Decoder, Rules
from pallas_bench.emulator.program import Compute

RULES = Rules()
# Blackwell's block-scaled formats, which only `cvt` takes. Each has its register's type, and
# NumPy's type for one value, which takes a byte.
MICROSCALING = {
    "e2m1x2": ("b8", np.dtype(ml_dtypes.float4_e2m1fn)),
    "e2m3x2": ("b16", np.dtype(ml_dtypes.float6_e2m3fn)),
    "e3m2x2": ("b16", np.dtype(ml_dtypes.float6_e3m2fn)),
    "ue8m0x2": ("b16", np.dtype(ml_dtypes.float8_e8m0fnu)),
}
_LARGEST_TF32 = float(np.uint32(0x7F7FE000).view(np.float32))

type Conversion = Callable[[np.ndarray], np.ndarray]


@RULES.of("cvt")
def _cvt(op: Decoder) -> Compute:
    """Converts one value, or two values into one packed register.

    ISA: 9.7.9.21 "cvt", 5.2.3 "Alternate Floating-Point Data Formats".
    """
    if op.instruction.opcode.endswith(".bf16x2.s2f6x2"):
        op.need("s2f6x2")
        return _from_fixed_point(op, op.need("bf16x2"))
    result, source = op.need(*TYPES, *MICROSCALING), op.need(*TYPES, *MICROSCALING)
    if result in INTEGERS:
        convert = _to_integer(op, TYPES[result], source)
    elif result in MICROSCALING:
        convert = _to_scale(op) if result == "ue8m0x2" else _to_fp4_or_fp6(op, result)
    else:
        convert = _to_tf32(op) if result == "tf32" else _to_float(op, TYPES[result], source)
    if op.take("ftz"):
        convert = rounding.flushing(convert, TYPES["f32"])
    if source in MICROSCALING:
        register, dtype = MICROSCALING[source]
        return op.lanewise(lambda pairs: convert(_unpacked(pairs, dtype)), result, register)
    register = MICROSCALING[result][0] if result in MICROSCALING else result
    if result.endswith("x2") and source not in PACKED:
        return op.lanewise(
            lambda high, low: convert(np.array([low, high]).T.ravel()), register, source, source
        )
    return op.lanewise(convert, register, source)


def _to_integer(op: Decoder, dtype: np.dtype, source: str) -> Conversion:
    limits, saturate = np.iinfo(dtype), op.take("sat")
    if source in INTEGERS:
        if saturate:
            return lambda a: np.clip(a, limits.min, limits.max).astype(dtype)
        return lambda a: a.astype(dtype)
    whole = rounding.TO_INTEGER[op.need(*rounding.TO_INTEGER)]
    top_bit = limits.min or (limits.max >> 1) + 1
    from_nan = float(top_bit if source == "f64" or limits.bits == 64 else 0)

    def convert(a: np.ndarray) -> np.ndarray:
        """Converts a float. The result always saturates."""
        x = np.nan_to_num(whole(a.astype(np.float64)), nan=from_nan)
        return np.where(x >= limits.max, limits.max, np.maximum(x, limits.min).astype(dtype))

    return convert


def _to_float(op: Decoder, dtype: np.dtype, source: str) -> Conversion:
    mode = op.take(*rounding.MODES) or "rn"
    whole = rounding.TO_INTEGER.get(op.take(*rounding.TO_INTEGER) or "")
    clamp = _clamping(op, float(ml_dtypes.finfo(dtype).max))
    exact: type = np.float64 if source in INTEGERS or source == "f64" else np.float32
    if source in ("s64", "u64"):
        exact = np.longdouble

    def convert(a: np.ndarray) -> np.ndarray:
        x: np.ndarray = a.astype(exact, copy=False)
        if whole:
            x = whole(x)
        if clamp:
            return rounding.canonical(rounding.rounded(clamp(x), dtype, mode))
        return rounding.rounded(x, dtype, mode)

    return rounding.saturating(convert) if op.take("sat") else convert


def _clamping(op: Decoder, largest: float) -> Conversion | None:
    """Returns what `.satfinite` and `.relu` do to values, or None if there is neither."""
    finite, relu = op.take("satfinite"), op.take("relu")
    if not (finite or relu):
        return None
    limit = largest if finite else np.inf
    return lambda x: np.clip(np.where(x <= 0, 0, x) if relu else x, -limit, limit)


def _to_tf32(op: Decoder) -> Conversion:
    mode, clamp = op.need("rna", "rn", "rz"), _clamping(op, _LARGEST_TF32)
    return lambda a: tf32.rounded(rounding.canonical(clamp(a)) if clamp else a, mode)


def _to_fp4_or_fp6(op: Decoder, kind: str) -> Conversion:
    """Converts to a format that has no NaN. A NaN becomes the largest positive value."""
    register, dtype = MICROSCALING[kind]
    op.need("rn")
    op.need("satfinite")
    largest, relu = float(ml_dtypes.finfo(dtype).max), op.take("relu")

    def convert(a: np.ndarray) -> np.ndarray:
        x = np.clip(np.nan_to_num(a.astype(np.float32), nan=largest), -largest, largest)
        codes = (np.where(x <= 0, 0, x) if relu else x).astype(dtype).view(np.uint8)
        return codes[::2] | (codes[1::2] << 4) if register == "b8" else codes

    return convert


def _to_scale(op: Decoder) -> Conversion:
    """Converts a magnitude to ue8m0, in which code n is 2^(n - 127) and code 255 is NaN."""
    upwards, largest = op.need("rz", "rp") == "rp", 254 if op.take("satfinite") else 255

    def convert(a: np.ndarray) -> np.ndarray:
        x = a.astype(np.float32)
        bits = x.view(np.uint32) & 0x7FFFFFFF
        codes = bits >> 23
        if upwards:  # Code 0 is no zero, but the subnormal float32 whose bits are 1 << 22.
            codes += bits > np.maximum(codes << 23, 1 << 22)
        return np.where(np.isnan(x), 255, np.minimum(codes, largest)).astype(np.uint8)

    return convert


def _unpacked(pairs: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns the two values in each lane's register, the low one first."""
    bits = ml_dtypes.finfo(dtype).bits
    codes = np.array([pairs, pairs >> 4]).T.ravel() if bits == 4 else pairs.view(np.uint8)
    return (codes & (2**bits - 1)).view(dtype)


def _from_fixed_point(op: Decoder, result: str) -> Compute:
    """Converts two signed bytes with 6 bits of fraction, and multiplies each by a ue8m0 scale.

    ISA: 5.2.4 "Fixed-point Data format".
    """
    convert = _to_float(op, TYPES[result], "f64")
    scaled = op.take("scaled::n2::ue8m0")

    def run(pairs: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
        values = pairs.view(np.int8) / 64
        if scales is not None:
            values *= scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
        return convert(values)

    return op.lanewise(run, result, *["b16"] * (2 if scaled else 1))


@RULES.of("cvt.pack.sat")
def _pack(op: Decoder) -> Compute:
    """Saturates two integers into the low bits of a register, above which go those of a third.

    ISA: 9.7.9.22 "cvt.pack".
    """
    kind = op.need(*(f"{sign}{bits}" for sign in "us" for bits in (2, 4, 8, 16)))
    bits, sources = int(kind[1:]), [op.need("s32")] * 2
    least = -(2 ** (bits - 1)) if kind[0] == "s" else 0

    def pack(a: np.ndarray, b: np.ndarray, c: np.ndarray | int = 0) -> np.ndarray:
        high, low = (np.clip(x, least, least + 2**bits - 1) & (2**bits - 1) for x in (a, b))
        return (c << 2 * bits) | (high << bits) | low

    if bits < 16:
        op.need("b32")
        sources.append("s32")
    return op.lanewise(pack, "s32", *sources)
