"""`cvt`: conversions between integer and float types."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from pallas_bench.emulator import tf32
from pallas_bench.emulator.isa.common import rounding
from pallas_bench.emulator.isa.decoder import INTEGERS, PACKED, TYPES, Decoder, Rules
from pallas_bench.emulator.program import Compute

RULES = Rules()

type Conversion = Callable[[np.ndarray], np.ndarray]


@RULES.of("cvt")
def _cvt(op: Decoder) -> Compute:
    """Converts one value, or two values into one packed register.

    ISA: 9.7.9.21 "cvt".
    """
    result, source = op.need(*TYPES), op.need(*TYPES)
    if result in INTEGERS:
        convert = _to_integer(op, TYPES[result], source)
    else:
        convert = _to_tf32(op) if result == "tf32" else _to_float(op, TYPES[result], source)
    if op.take("ftz"):
        convert = rounding.flushing(convert, TYPES["f32"])
    if result in PACKED and source not in PACKED:
        return op.lanewise(
            lambda high, low: convert(np.array([low, high]).T.ravel()), result, source, source
        )
    return op.lanewise(convert, result, source)


def _to_integer(op: Decoder, dtype: np.dtype, source: str) -> Conversion:
    limits, saturate = np.iinfo(dtype), op.take("sat")
    if source in INTEGERS:
        if saturate:
            return lambda a: np.clip(a, limits.min, limits.max).astype(dtype)
        return lambda a: a.astype(dtype)
    whole = rounding.TO_INTEGER[op.need(*rounding.TO_INTEGER)]

    def convert(a: np.ndarray) -> np.ndarray:
        """Converts a float. The result always saturates, and NaN becomes 0."""
        x = np.nan_to_num(whole(a.astype(np.float64)))
        return np.where(x >= limits.max, limits.max, np.maximum(x, limits.min).astype(dtype))

    return convert


def _to_float(op: Decoder, dtype: np.dtype, source: str) -> Conversion:
    mode = op.take(*rounding.MODES) or "rn"
    whole = rounding.TO_INTEGER.get(op.take(*rounding.TO_INTEGER) or "")
    largest = float(ml_dtypes.finfo(dtype).max) if op.take("satfinite") else None
    relu = op.take("relu")
    exact = np.float64 if source in INTEGERS or source == "f64" else np.float32

    def convert(a: np.ndarray) -> np.ndarray:
        x: np.ndarray = a.astype(exact, copy=False)
        if whole:
            x = whole(x)
        if largest:
            x = np.clip(x, -largest, largest)
        if relu:
            x = np.maximum(x, 0)
        return rounding.rounded(x, dtype, mode)

    return rounding.saturating(convert) if op.take("sat") else convert


def _to_tf32(op: Decoder) -> Conversion:
    mode = op.need("rna", "rn", "rz")
    return lambda a: tf32.rounded(a, mode)
