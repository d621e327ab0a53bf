"""The layouts of shared memory that TMA writes and `wgmma` reads.

`wgmma` reads a matrix as tiles of 8 rows by one swizzle line, which is 32, 64 or 128 bytes. A
buffer has one of two layouts:

- `tiles`: One TMA copy fills it, but only from an array that is a whole number of such tiles.
- `line_stages`: It is one line wide, so its plain rows are also tiles. TMA can fill it from any
  row of an array of any size. A wider matrix takes one such buffer, and one copy, for each line.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref, Transforms, as_ref
from pallas_kernels.hardware import Arch

SWIZZLES = (128, 64, 32)  # The bytes that a swizzle line may have.


def widest_swizzle(*byte_counts: int) -> int | None:
    """Returns the widest swizzle that divides every count, or None if none does."""
    return next((s for s in SWIZZLES if all(count % s == 0 for count in byte_counts)), None)


def rows_tile(rows: int) -> bool:
    """Says whether TMA can view an array with this many rows as tiles of 8 rows."""
    return rows < 8 or rows % 8 == 0


def tiled(dtype: jax.typing.DTypeLike, swizzle: int) -> Transforms:
    """Returns the layout of swizzled tiles of 8 rows by one line."""
    line = swizzle // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(swizzle)


def tiles(count: int, tile: tuple[int, ...], dtype: str, swizzle: int = 128) -> Ref:
    """Describes a buffer of `count` matrices of shape `tile`, in the `tiled` layout."""
    return as_ref(plgpu.SMEM((count, *tile), dtype, transforms=tiled(dtype, swizzle)))


def line_stages(shape: tuple[int, ...], dtype: str, arch: Arch) -> Ref:
    """Describes a buffer of shape (..., rows, one swizzle line).

    TMA writes one of its matrices through `as_rows`, and `wgmma` reads it through `as_tiles`.
    """
    *stages, rows, line = shape
    swizzle = plgpu.SwizzleTransform(line * jnp.dtype(dtype).itemsize)
    stored = (*stages, rows // 8, 1, 8, line) if arch.ref_layouts else shape
    return as_ref(plgpu.SMEM(stored, dtype, transforms=(swizzle,)))


def column_blocks(
    count: int, tile: tuple[int, int], dtype: str, by_lines: bool, arch: Arch
) -> list[Ref]:
    """Describes `count` matrices as buffers side by side: one in all, or one for each line."""
    rows, width = tile
    line = SWIZZLES[0] // jnp.dtype(dtype).itemsize
    if by_lines and arch.ref_layouts:
        return [line_stages((count, rows, line), dtype, arch)] * (width // line)
    return [tiles(count, tile, dtype)]


def split_like(ref: Ref, blocks: Sequence[Ref]) -> list[Ref]:
    """Cuts the columns of `ref` into equal parts, one for each of `blocks`."""
    if len(blocks) == 1:
        return [ref]
    width = ref.shape[1] // len(blocks)
    return [ref.at[:, start : start + width] for start in range(0, ref.shape[1], width)]


def as_rows(stage: Ref) -> Ref:
    """Views one matrix of either layout as the target or the source of a TMA copy."""
    return stage if stage.ndim <= 2 else stage.reshape(stage.shape[0] * 8, stage.shape[-1])


def as_tiles(stage: Ref) -> Ref:
    """Views one matrix of either layout as an operand of `wgmma`."""
    return stage if stage.ndim <= 2 else mosaic.untiled(stage)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def one_value_per_register(value: jax.Array) -> jax.Array:
    """Splits the pairs of an accumulator's layout, so that a store may put them at any stride."""
    tiling = plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1)
    return plgpu.layout_cast(value, layout)
