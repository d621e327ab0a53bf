"""Rounding modes and the other modifiers that shape a float result."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Callable[..., np.ndarray]] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


def rounded(exact: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """Rounds to `dtype`: to nearest even, towards zero, down or up, in the order of `MODES`.

    ISA: 6.5.2 "Rounding Modifiers".
    """
    if exact.itemsize > 4 and dtype == ml_dtypes.bfloat16:  # That cast would round twice.
        exact = to_odd(exact, np.dtype(np.float32))
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    back = nearest.astype(exact.dtype)
    overshot = {"rz": np.abs(back) > np.abs(exact), "rm": back > exact, "rp": back < exact}[mode]
    towards = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], dtype)
    return np.where(overshot, np.nextafter(nearest, towards), nearest)


def canonical(values: np.ndarray) -> np.ndarray:
    """Replaces each NaN by the canonical one, which has every bit set but the sign."""
    bits = values.view(f"u{values.itemsize}")
    return np.where(np.isnan(values), np.iinfo(bits.dtype).max >> 1, bits).view(values.dtype)


def to_odd(exact: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds towards zero, and sets the last bit of a result that is not exact.

    Rounding such a result to a narrower type gives what rounding `exact` to that type would.
    """
    if ((nearest := exact.astype(dtype)) == exact).all():
        return nearest
    truncated = rounded(exact, dtype, "rz")
    return (truncated.view(f"u{dtype.itemsize}") | (truncated != exact)).view(dtype)


def sum_to_odd(a: np.ndarray, b: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """Adds float64s so that the sum rounds to the narrower `dtype` as the exact sum would."""
    total = a + b
    bits = total.view(np.uint64)
    # Rounding to nearest can go wrong only if the sum has become a tie, which is rare.
    if mode == "rn" and dtype == np.float32 and not np.count_nonzero(bits << 35 == 1 << 63):
        return total
    if mode == "rm":  # Opposite values then cancel to -0.
        total = np.where(total == 0, -(-a - b), total)
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    if not np.count_nonzero(error):
        return total
    inexact_and_even = (np.abs(error) > 0) & (bits & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


def ordering_zeros(pick: np.ufunc, least: bool) -> Callable[..., np.ndarray]:
    """Makes a minimum or a maximum take -0 as less than +0, which NumPy leaves to the CPU."""

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = pick(a, b)
        if np.count_nonzero(result) == result.size:
            return result
        return np.where(a == b, np.where(np.signbit(a) == least, a, b), result)

    return run


def flushing(fn: Callable[..., np.ndarray], dtype: np.dtype) -> Callable[..., np.ndarray]:
    """Applies `.ftz` to `fn`: subnormal operands and results become zeros of the same sign."""
    smallest = ml_dtypes.finfo(dtype).smallest_normal

    def flush(x: np.ndarray) -> np.ndarray:
        return x * (np.abs(x) >= smallest) if x.dtype == dtype else x

    return lambda *operands: flush(fn(*map(flush, operands)))


def saturating(fn: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Applies `.sat` to `fn`: results are clamped to [0, 1], and NaN becomes 0."""

    def run(*operands: np.ndarray) -> np.ndarray:
        x = fn(*operands)
        return np.where(x > 0, np.minimum(x, np.ones_like(x)), np.zeros_like(x))

    return run
