"""Takes an operand's tiles to shared memory, where `wgmma` reads them in tiles of 8 rows.

One TMA copy makes such tiles, but only from an array that divides into them. A ragged array takes
a copy for each swizzle line of the tile's width. At that width, plain rows are tiles too.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import CLUSTER, Ref
from pallas_kernels.hardware.arch import Arch
from pallas_kernels.ops.matmul.operand import Operand
from pallas_kernels.ops.matmul.sm90.plan import Plan
from pallas_kernels.sm90 import smem

BOX_ROWS = 256  # The most that one TMA copy takes.


@dataclasses.dataclass(frozen=True)
class TileLoader:
    operand: Operand
    multicast: bool
    arch: Arch

    @property
    def copies(self) -> int:
        return 1

    def buffer(self, stages: int) -> Any:
        operand = self.operand
        if not operand.swizzle:
            return plgpu.SMEM((stages, *operand.tile), operand.dtype)
        return smem.tiles(stages, operand.tile, operand.dtype, operand.swizzle)

    def load(self, gmem: Ref, corner: Sequence[Any], stage: Ref, barrier: Ref) -> None:
        self._copy(gmem, corner, stage, barrier)

    def prefetch(self, gmem: Ref, corner: Sequence[Any]) -> None:
        """Starts a tile on its way to L2."""
        tile = self.operand.tile
        box = [size if size <= BOX_ROWS else math.gcd(size, BOX_ROWS) for size in tile]
        for offsets in itertools.product(*map(range, [0] * len(tile), tile, box)):
            starts = (start + offset for start, offset in zip(corner, offsets, strict=True))
            plgpu.async_prefetch(gmem.at[*map(pl.ds, starts, box)])

    def corner(self, outer: Any, k: Any) -> list[Any]:
        """Of the tile that is the `outer`th along m or n, and the `k`th along k."""
        index, operand = {"outer": outer, "k": k, "fixed": 0}, self.operand
        return [index[axis] * size for axis, size in zip(operand.axes, operand.tile, strict=True)]

    def tiles(self, stage: Ref) -> Ref:
        return stage

    def _copy(self, gmem: Ref, corner: Sequence[Any], target: Ref, barrier: Ref) -> None:
        window = gmem.at[*map(pl.ds, corner, target.shape)]
        cluster = CLUSTER if self.multicast else None
        plgpu.copy_gmem_to_smem(window, target, barrier, collective_axes=cluster)


class LineLoader(TileLoader):
    @property
    def _box_rows(self) -> int:
        """A multicast halves them, and each half must be whole tiles."""
        rows, step = self.operand.tile[0], 16 if self.multicast else 8
        return max(count for count in range(step, BOX_ROWS + 1, step) if rows % count == 0)

    @property
    def _offsets(self) -> list[tuple[int, int]]:
        (rows, width), line = self.operand.tile, self.operand.line
        return list(itertools.product(range(0, rows, self._box_rows), range(0, width, line)))

    @property
    def copies(self) -> int:
        return len(self._offsets)

    def buffer(self, stages: int) -> Any:
        operand, (rows, width) = self.operand, self.operand.tile
        shape = (stages, width // operand.line, rows, operand.line)
        return smem.line_stages(shape, operand.dtype, self.arch)

    def load(self, gmem: Ref, corner: Sequence[Any], stage: Ref, barrier: Ref) -> None:
        for row, column in self._offsets:
            rows = smem.as_rows(stage.at[column // self.operand.line])
            target = rows.at[pl.ds(row, self._box_rows)]
            self._copy(gmem, (corner[0] + row, corner[1] + column), target, barrier)

    def tiles(self, stage: Ref) -> Ref:
        return Lines(stage)


@dataclasses.dataclass(frozen=True)
class Lines:
    """Stands for a stage's ref, but gives only windows that are exactly one line wide."""

    stage: Ref

    @property
    def at(self) -> "Lines":
        return self

    def __getitem__(self, window: tuple[Any, pl.Slice]) -> Ref:
        (rows, columns), line = window, self.stage.shape[-1]
        assert columns.size == line, "the plan should have padded this operand"
        return smem.as_tiles(self.stage.at[columns.start // line]).at[rows]


def loaders(plan: Plan) -> list[TileLoader]:
    """For a, b and any staged scales. Without ref layouts, any array loads in one copy."""
    arch = plan.card.arch
    by_lines = LineLoader if arch.ref_layouts else TileLoader
    return [
        (by_lines if operand.ragged else TileLoader)(operand, plan.multicast == name, arch)
        for name, operand in zip(("a", "b", "scales"), plan.staged, strict=False)
    ]


def stage_tiles(plan: Plan, smems: Sequence[Ref], slot: Any) -> list[Ref]:
    """One stage of each buffer, as `wgmma` reads it."""
    return [x.tiles(ref.at[slot]) for x, ref in zip(loaders(plan), smems, strict=True)]
