"""Floating-point arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_bench.emulator.isa.common import comparisons, rounding
from pallas_bench.emulator.isa.decoder import FLOATS, TYPES, Decoder, Rules
from pallas_bench.emulator.program import Compute

RULES = Rules()
KINDS = (*FLOATS, "f16x2", "bf16x2", "f32x2")
TANH_BITS = 11  # The ISA allows `tanh.approx.f32` a relative error of 2^-11.


def _coarse_tanh(x: np.ndarray) -> np.ndarray:
    """Computes tanh to only `TANH_BITS` bits, so that a kernel cannot rely on more."""
    fraction, exponent = np.frexp(np.tanh(x))
    return np.ldexp(np.rint(fraction * 2**TANH_BITS), exponent - TANH_BITS)


# Each instruction's number of operands, and its exact function. The `.approx` forms are computed
# exactly too, since a card is within a few units in the last place. Only `tanh` is much coarser.
_ARITHMETIC: dict[str, tuple[int, Callable[..., np.ndarray]]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "fma": (3, lambda a, b, c: a * b + c),
    "mad": (3, lambda a, b, c: a * b + c),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "ex2": (1, np.exp2),
    "lg2": (1, np.log2),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tanh": (1, _coarse_tanh),
}
_ROUNDED_BY_NUMPY = ("add", "sub", "mul", "div", "rcp", "sqrt")

# The two terms of each instruction that ends in a sum. Both are exact in float64.
_TERMS: dict[str, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
    "add": lambda a, b: (a, b),
    "sub": lambda a, b: (a, -b),
    "fma": lambda a, b, c: (a * b, c),
    "mad": lambda a, b, c: (a * b, c),
}


def _sum(
    terms: Callable[..., Any], dtype: np.dtype, mode: str, *operands: np.ndarray
) -> np.ndarray:
    a, b = terms(*operands)
    return rounding.sum_to_odd(a, b, dtype, mode)


def _finish(op: Decoder, fn: Callable[..., np.ndarray], kind: str, *sources: str) -> Compute:
    """Applies `.ftz` and `.sat` to `fn`, and builds the instruction."""
    if op.take("ftz"):
        fn = rounding.flushing(fn, TYPES[kind])
    if op.take("sat"):
        fn = rounding.saturating(fn)
    return op.lanewise(fn, kind, *sources)


@RULES.of(*_ARITHMETIC)
def _arithmetic(op: Decoder) -> Compute | None:
    """Computes the exact result and rounds it once.

    ISA: 9.7.3.3 "add", 9.7.3.4 "sub", 9.7.3.5 "mul", 9.7.3.6 "fma", 9.7.3.7 "mad",
    9.7.3.8 "div", 9.7.3.13 "rcp", 9.7.3.15 "sqrt", 9.7.3.16 "rsqrt", 9.7.3.18 "sin",
    9.7.3.19 "cos", 9.7.3.20 "lg2", 9.7.3.21 "ex2", 9.7.3.22 "tanh". The half-precision forms
    are in 9.7.4, and the mixed-precision forms in 9.7.5.
    """
    if not (kind := op.take(*KINDS)):
        return None
    count, exact = _ARITHMETIC[op.mnemonic]
    op.skip("approx", "full")
    mode, dtype = op.take(*rounding.MODES) or "rn", TYPES[kind]
    # Blackwell's mixed precision: every operand but the last is a 16-bit float.
    mixed = kind == "f32" and op.mnemonic in ("add", "sub", "fma") and op.take("f16", "bf16")
    sources = [*[mixed or kind] * (count - 1), kind]
    if mode == "rn" and op.mnemonic in _ROUNDED_BY_NUMPY and not mixed:
        return _finish(op, exact, kind, *sources)
    wide = np.longdouble if kind == "f64" else np.float64
    if op.mnemonic in _TERMS and kind != "f64":
        exact = functools.partial(_sum, _TERMS[op.mnemonic], dtype, mode)

    def round_once(*operands: np.ndarray) -> np.ndarray:
        return rounding.rounded(exact(*[x.astype(wide) for x in operands]), dtype, mode)

    return _finish(op, round_once, kind, *sources)


@RULES.of("neg", "abs")
def _sign(op: Decoder) -> Compute | None:
    """Flips or clears the sign.

    ISA: 9.7.3.9 "abs", 9.7.3.10 "neg". The half-precision forms are in 9.7.4.
    """
    if not (kind := op.take(*KINDS)):
        return None
    return _finish(op, np.negative if op.mnemonic == "neg" else np.abs, kind, kind)


@RULES.of("min", "max")
def _extreme(op: Decoder) -> Compute | None:
    """Picks the least or the greatest of two operands, or on Blackwell of three.

    A NaN operand is ignored, unless `.NaN` asks for it to propagate.

    ISA: 9.7.3.11 "min", 9.7.3.12 "max". The half-precision forms are in 9.7.4.
    """
    if not (kind := op.take(*KINDS)):
        return None
    keeping, ignoring = (np.minimum, np.fmin) if op.mnemonic == "min" else (np.maximum, np.fmax)
    pick = rounding.ordering_zeros(keeping if op.take("NaN") else ignoring, op.mnemonic == "min")
    if len(op.operands) == 3:
        return _finish(op, pick, kind, kind, kind)
    return _finish(op, lambda *operands: functools.reduce(pick, operands), kind, *[kind] * 3)


@RULES.of("copysign")
def _copysign(op: Decoder) -> Compute:
    """Gives the second operand the sign of the first.

    ISA: 9.7.3.2 "copysign".
    """
    kind = op.need("f32", "f64")
    return op.lanewise(lambda sign, magnitude: np.copysign(magnitude, sign), kind, kind, kind)


@RULES.of("setp")
def _setp(op: Decoder) -> Compute | None:
    """Compares floats.

    ISA: 9.7.6.2 "setp", 9.7.7.2 "setp".
    """
    if not (kind := op.take(*KINDS)):
        return None
    compare = comparisons.FLOAT[op.need(*comparisons.FLOAT)]
    if op.take("ftz"):
        compare = rounding.flushing(compare, TYPES[kind])
    return comparisons.setp(op, kind, compare)


@RULES.of("testp")
def _testp(op: Decoder) -> Compute:
    """Tests whether a float is finite, infinite or NaN.

    ISA: 9.7.3.1 "testp".
    """
    tests: dict[str, Callable[..., np.ndarray]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
    }
    return op.lanewise(tests[op.need(*tests)], "pred", op.need("f32", "f64"))
