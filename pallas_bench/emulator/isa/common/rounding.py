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

    ISA: 6.5.2 "Rounding Modifiers".
    """
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    back = nearest.astype(exact.dtype)
    overshot = {"rz": np.abs(back) > np.abs(exact), "rm": back > exact, "rp": back < exact}[mode]
    towards = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], dtype)
    return np.where(overshot, np.nextafter(nearest, towards), nearest)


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
        return np.fmin(np.fmax(x, np.zeros_like(x)), np.ones_like(x))

    return run
