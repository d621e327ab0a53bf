"""The shapes in which a user may give the scales of two 8-bit operands, and their checks."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.dtypes import FLOATS
from pallas_kernels.matmul.formats import BLOCK


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InOperandOrder:
    """Scales whose axes are known to be their operand's, whatever shape a device's part has."""

    values: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def in_operand_order(
    scales: ArrayLike | InOperandOrder, b_shape: tuple[int, ...]
) -> InOperandOrder:
    """Checks that the scales of a (..., n, k) operand can be read in only one way.

    Other libraries take the shape (1, n) to mean one scale for each column. Where n is k / 128,
    that is also the shape of the scales of blocks, so it is always refused.
    """
    if isinstance(scales, InOperandOrder):
        return scales
    scales = jnp.asarray(scales)
    *batch, n, k = b_shape
    if scales.ndim == len(b_shape) and n > 1 and scales.shape[-2:] == (1, n):
        raise ValueError(
            f"with transpose_b, scales of shape {scales.shape} could be for b's columns or for "
            f"blocks along k; give columns as {(*batch, n)}, or broadcast blocks to "
            f"{(*batch, n, math.ceil(k / BLOCK))}"
        )
    return InOperandOrder(scales)


def checked_scales(
    given: object, a_shape: tuple[int, ...], b_shape: tuple[int, ...], transpose_b: bool
) -> tuple[tuple[jax.Array, jax.Array], bool]:
    """Checks `matmul`'s argument. Returns both operands' scales, and whether any are for blocks."""
    given = (1.0, 1.0) if given is None else given
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError("scales must be a pair: those of a, and those of b")
    of_a, of_b = (1.0 if scales is None else scales for scales in given)
    if transpose_b:
        of_b = in_operand_order(of_b, b_shape).values
    a_scales, a_has_blocks = _operand_scales("a", of_a, a_shape, k_last=True)
    b_scales, b_has_blocks = _operand_scales("b", of_b, b_shape, k_last=transpose_b)
    return (a_scales, b_scales), a_has_blocks or b_has_blocks


def _operand_scales(
    name: str, given: ArrayLike, shape: tuple[int, ...], k_last: bool
) -> tuple[jax.Array, bool]:
    """Returns one operand's scales as (..., outer, k), and whether they are for blocks.

    Scales with fewer axes than their operand have no axis along k.
    """
    scales = jnp.asarray(given)
    if scales.dtype.name not in (*FLOATS, "float64") and not scales.weak_type:
        raise TypeError(f"the scales of {name} must be floats, not {scales.dtype}")
    if len(shape) == 1:  # A vector is one row of a, or one column of b.
        shape, k_last = (1, *shape), True
        scales = scales[None] if scales.ndim == 1 else scales
    *batch, rows, columns = shape
    outer, k = (rows, columns) if k_last else (columns, rows)
    outer_blocks, k_blocks = math.ceil(outer / BLOCK), math.ceil(k / BLOCK)
    given_shape = scales.shape
    if scales.ndim < 2 or scales.ndim == len(shape) - 1:
        scales = jnp.atleast_1d(scales)[..., None]
        fits = scales.shape[-2] in (1, outer)
    else:
        scales = scales if k_last else scales.mT
        fits = (
            scales.ndim == len(shape)
            and scales.shape[-2] in (1, outer, outer_blocks)
            and scales.shape[-1] in (1, k_blocks)
        )
    batch_sizes = zip(reversed(scales.shape[:-2]), reversed(batch), strict=False)
    broadcasts = scales.ndim <= len(shape) and all(size in (1, full) for size, full in batch_sizes)
    if not (fits and broadcasts):
        by_line, by_block = (
            (*batch, count, k_blocks) if k_last else (*batch, k_blocks, count)
            for count in (outer, outer_blocks)
        )
        raise ValueError(
            f"the scales of {name} must have shape () or (1,) for the tensor, {(*batch, outer)} "
            f"for each {'row' if name == 'a' else 'column'}, {by_line} for blocks of 1x{BLOCK} or "
            f"{by_block} for blocks of {BLOCK}x{BLOCK}, not {given_shape}"
        )
    return scales.astype(jnp.float32), scales.shape[-2:] not in ((1, 1), (outer, 1))
