"""The grouped matmul's geometry, as that of a dense one."""

import dataclasses
import math

from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.grouped.problem import GroupedProblem
from pallas_kernels.ops.matmul.grouped.scheduler import most_row_tiles
from pallas_kernels.ops.matmul.sm80 import plan as dense


@dataclasses.dataclass(frozen=True)
class Plan:
    """`typical` has the config, for the matmul of a typical group."""

    problem: GroupedProblem
    typical: dense.Plan

    @property
    def card(self) -> Card:
        return self.typical.card

    @property
    def config(self) -> MatmulConfig:
        return self.typical.config

    @property
    def tiles(self) -> dense.Plan:
        """For the whole arrays."""
        rows = self.problem.matmul.m
        return self._resized(k=rows) if self.problem.weight_gradient else self._resized(m=rows)

    @property
    def modelled(self) -> dense.Plan:
        """With as many tiles as random routing gives. A group's last one is half full."""
        if self.problem.weight_gradient:
            return self.typical
        busy, tile_m = self.problem.busy_groups, self.typical.tile_m
        tiles_m = math.ceil(max(busy, self.problem.matmul.m / tile_m + busy / 2))
        return self._resized(m=min(tile_m, self.typical.problem.m), batch=tiles_m)

    @property
    def blocks(self) -> int:
        """Enough for any sizes, and for the rows after the last group. Spare ones end at once."""
        problem, tiles = self.problem, self.tiles
        if problem.weight_gradient:
            return tiles.blocks
        tiles_m = most_row_tiles(problem.matmul.m, problem.groups + 1, tiles.tile_m)
        return tiles_m * tiles.tile_counts[1]

    def _resized(self, **sizes: int) -> dense.Plan:
        problem = dataclasses.replace(self.typical.problem, **sizes)  # type: ignore[arg-type]
        return dataclasses.replace(self.typical, problem=problem)
