"""The grouped matmul's geometry, as that of a dense one. Costs are those of random routing."""

import dataclasses
import functools
import math

from pallas_kernels.core import ITEMSIZE, round_up
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.grouped.problem import GroupedProblem
from pallas_kernels.ops.matmul.grouped.scheduler import most_row_tiles
from pallas_kernels.ops.matmul.operand import Operand, matrix
from pallas_kernels.ops.matmul.sm90 import plan as dense
from pallas_kernels.ops.matmul.sm90.heuristics import MOST_STAGES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(dense.Plan):
    grouped: GroupedProblem

    @property
    def k_tiles(self) -> int:
        """As far as stages go. The pipeline runs on from one tile to the next."""
        return max(self.steps, MOST_STAGES)

    @property
    def steps(self) -> int:
        return math.ceil(self.problem.k / self.tile_k)

    @property
    def skips_empty_groups(self) -> bool:
        """In decoding most are empty, and reading their sizes one by one would delay the loads."""
        grouped = self.grouped
        sparse = grouped.busy_groups < 0.75 * grouped.groups
        return sparse and self.card.arch.inline_ptx and not grouped.weight_gradient

    @property
    def overhang(self) -> float:
        """The rows that an average group multiplies past its end, over its own."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowTiles(Tiles):
    """Each group's tiles start at its first row, wherever that is."""

    @property
    def halves(self) -> bool:
        """Whether the consumers split a tile's rows, so that one that gets none can sit it out."""
        return not (self.swap or self.pingpong)

    @property
    def overhang(self) -> float:
        return self.tile_m / (4 if self.halves else 2) * self.grouped.busy_groups / self.problem.m

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """On average."""
        tiles_m = self.problem.m * (1 + self.overhang) / self.tile_m
        return math.ceil(max(self.grouped.busy_groups, tiles_m)), super().cluster_tiles[1]

    @property
    def clusters(self) -> int:
        tiles_m = most_row_tiles(self.problem.m, self.grouped.groups, self.tile_m)
        return min(tiles_m * self.cluster_tiles[1], self.card.resident_clusters(self.cluster_size))

    @property
    def takes_turns(self) -> bool:
        return self.pingpong

    @property
    def out_columns(self) -> int:
        return round_up(self.problem.n, 16 // ITEMSIZE[self.out_dtype])

    @property
    def stages_tiled(self) -> bool:
        return self.card.arch.inline_ptx

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        a, b = dense.operands_of(self.problem, self.tile_m, self.tile_n, self.tile_k, self.swap)
        swizzle = 128 if self.problem.format.in_registers else a.swizzle
        return dataclasses.replace(a, ragged=True, swizzle=swizzle), b


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientTiles(Tiles):
    """`problem` is the typical one."""

    @property
    def smem_bytes(self) -> int:
        return super().smem_bytes + 8  # The producer's own barrier.

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """In whole tiles of the widest swizzle, which the producer can edit."""
        problem, rows = self.problem, self.grouped.matmul.m
        tf32 = problem.dtype == "float32"

        def operand(outer: int, tile: int) -> Operand:
            found = matrix(outer, rows, tile, self.tile_k, problem.dtype, tf32, copied=tf32)
            whole = found.swizzle == 128 and not found.ragged and found.shape[0] >= 8
            return found if whole else dataclasses.replace(found.padded(), swizzle=128)

        return operand(problem.m, self.tile_m), operand(problem.n, self.tile_n)


@dataclasses.dataclass(frozen=True)
class Plan:
    tiles: Tiles

    @property
    def problem(self) -> GroupedProblem:
        return self.tiles.grouped

    @property
    def card(self) -> Card:
        return self.tiles.card

    @property
    def config(self) -> MatmulConfig:
        return self.tiles.config
