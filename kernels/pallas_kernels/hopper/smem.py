"""Shared-memory layouts, and the views and stores that go with them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import Arch

SWIZZLES = (128, 64, 32)


def widest_swizzle(*byte_counts: int) -> int | None:
    """The widest swizzle that divides every count."""
    return next((s for s in SWIZZLES if all(count % s == 0 for count in byte_counts)), None)


def rows_tile(rows: int) -> bool:
    """Whether TMA can view this many rows as the 8-row tiles that `wgmma` reads."""
    return rows < 8 or rows % 8 == 0


def tiled(dtype: jax.typing.DTypeLike, swizzle: int) -> tuple[Any, ...]:
    elements = swizzle // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, elements)), plgpu.SwizzleTransform(swizzle)


def tiles(count: int, tile: tuple[int, ...], dtype: str, swizzle: int = 128) -> Any:
    return plgpu.SMEM((count, *tile), dtype, transforms=tiled(dtype, swizzle))


def line_stages(shape: tuple[int, ...], dtype: str, arch: Arch) -> Any:
    """(..., rows, one swizzle line), to be viewed `as_rows` by TMA and `as_tiles` by `wgmma`.

    At this width the two layouts are the same bytes, and TMA can fill plain rows from any row of
    an array of any size, which it cannot do for tiles.
    """
    *stages, rows, line = shape
    swizzle = plgpu.SwizzleTransform(line * jnp.dtype(dtype).itemsize)
    stored = (*stages, rows // 8, 1, 8, line) if arch.ref_layouts else shape
    return plgpu.SMEM(stored, dtype, transforms=(swizzle,))


def column_blocks(count: int, tile: tuple[int, int], dtype: str, by_lines: bool, arch: Arch) -> Any:
    """Stages of a tile as a list of buffers, side by side: one, or one for each swizzle line."""
    (rows, width), line = tile, SWIZZLES[0] // jnp.dtype(dtype).itemsize
    if by_lines and arch.ref_layouts:
        return [line_stages((count, rows, line), dtype, arch)] * (width // line)
    return [tiles(count, tile, dtype)]


def split_like(ref: Ref, blocks: Sequence[Ref]) -> list[Ref]:
    """Cuts a ref into as many equal blocks of columns."""
    if len(blocks) == 1:
        return [ref]
    width = ref.shape[1] // len(blocks)
    return [ref.at[:, start : start + width] for start in range(0, ref.shape[1], width)]


def as_rows(stage: Ref) -> Ref:
    return stage if stage.ndim <= 2 else stage.reshape(stage.shape[0] * 8, stage.shape[-1])


def as_tiles(stage: Ref) -> Ref:
    return stage if stage.ndim <= 2 else mosaic.untiled(stage)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def one_value_per_register(value: jax.Array) -> jax.Array:
    """Splits the `wgmma` layout's pairs, so that a store may put them at any stride."""
    tiling = plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1)
    return plgpu.layout_cast(value, layout)
