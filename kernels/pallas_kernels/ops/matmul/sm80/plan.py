"""The geometry that follows from a problem and a config."""

import dataclasses
import functools
import math

import jax

from pallas_kernels.core import ITEMSIZE, round_up
from pallas_kernels.hardware.arch import SMEM_ALIGNMENT, STATIC_SMEM_BYTES, WARP
from pallas_kernels.ops.matmul.operand import pad_to
from pallas_kernels.ops.matmul.plan import TiledPlan
from pallas_kernels.ops.matmul.scheduler import TileScheduler
from pallas_kernels.ops.matmul.sm80.sides import Side
from pallas_kernels.ops.matmul.sm80.weights import READERS, Dense
from pallas_kernels.sm80.instructions import MMA_M, mma_k
from pallas_kernels.sm80.loaders import MBARRIER_BYTES
from pallas_kernels.sm80.tiles import LINE, Tile

MOST_REGISTERS = 255
OTHER_REGISTERS = 48  # Addresses, indices and the epilogue's values.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    """A problem with this kernel's fields of `MatmulConfig` decided, on a card."""

    warps_m: int
    warps_n: int
    tma: bool
    kernel: str = "sm80"

    @property
    def scheduler(self) -> TileScheduler:
        """A block takes one tile. Those that share an SM then hide each other's epilogues."""
        return TileScheduler(
            clusters=self.blocks,
            cluster=(1, 1),
            tiles=self.tile_counts,
            items=self.blocks,
            split_k=self.split_k,
            cluster_k=False,
            panel=self.panel,
        )

    @functools.cached_property
    def weights(self) -> Dense:
        return READERS[type(self.problem.format)](self.problem)

    @functools.cached_property
    def sides(self) -> tuple[Side, ...]:
        """What a stage holds: a, b, and any scales of b's groups."""
        problem = self.problem
        a = Side(problem.m, problem.k, problem.dtype, not problem.transpose_a)
        return a, *self.weights.sides

    @functools.cached_property
    def tiles(self) -> tuple[Tile, ...]:
        outers = (self.tile_m, self.tile_n, self.tile_n)
        sides = zip(self.sides, outers, strict=False)
        return tuple(side.tile(outer, self.tile_k, self.tma) for side, outer in sides)

    def arrange_a(self, a: jax.Array) -> jax.Array:
        return a if self.problem.prologue else pad_to(a, self.sides[0].shape)

    @property
    def promotion(self) -> int | None:
        """The values along k after which `mma`'s sums move to a second set of registers."""
        most = self.problem.format.promotion(self.problem)
        return most and min(most, self.tile_k)

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def warp_m(self) -> int:
        return self.tile_m // self.warps_m

    @property
    def warp_n(self) -> int:
        return self.tile_n // self.warps_n

    @property
    def slices(self) -> int:
        """The `mma`s along k that a stage holds."""
        return self.tile_k // mma_k(self.problem.dtype)

    @property
    def accumulator_registers(self) -> int:
        return self.warp_m * self.warp_n // WARP

    @property
    def registers(self) -> int:
        """An estimate, for occupancy: the sums and two sets of fragments."""
        fragments = (self.warp_m + self.warp_n) // 2
        sums = self.accumulator_registers * (2 if self.promotion else 1)
        return min(MOST_REGISTERS, sums + fragments + OTHER_REGISTERS)

    @functools.cached_property
    def blocks_per_sm(self) -> int:
        smem_bytes = self.smem_bytes + STATIC_SMEM_BYTES
        return min(self.card.arch.block_limits(self.threads, self.registers, smem_bytes).values())

    @property
    def tile_counts(self) -> tuple[int, int]:
        return math.ceil(self.problem.m / self.tile_m), math.ceil(self.problem.n / self.tile_n)

    @property
    def covered(self) -> tuple[int, int, int]:
        """The m, n and k that the tiles span, with their overhang."""
        tiles_m, tiles_n = self.tile_counts
        return tiles_m * self.tile_m, tiles_n * self.tile_n, self.split_k * self.steps * self.tile_k

    @property
    def blocks(self) -> int:
        return self.problem.batch * self.split_k * math.prod(self.tile_counts)

    @property
    def waves(self) -> int:
        """The most blocks that one SM gets."""
        return math.ceil(self.blocks / self.card.sms)

    @property
    def sums_columns(self) -> bool:
        """Whether the kernel makes `column_sums`. Tensor cores would truncate float32 terms."""
        plain = self.problem.weights == "dense" and ITEMSIZE[self.problem.dtype] == 2
        return bool(self.problem.column_sums) and plain

    @property
    def stage_bytes(self) -> int:
        """TMA's swizzle follows the address, and repeats after 8 lines."""
        return round_up(sum(tile.bytes for tile in self.tiles), 8 * LINE if self.tma else LINE)

    @property
    def staging_row_bytes(self) -> int:
        """Padded, so that the rows that a warp writes at once lie in different banks."""
        return 4 * (self.warp_n + (16 if self.weights.paired else 8))

    @property
    def slots_bytes(self) -> int:
        """The stages. After the main loop, each warp stages 16 rows of its sums there."""
        return max(self.stages * self.stage_bytes, self.warps * MMA_M * self.staging_row_bytes)

    @property
    def buffer_bytes(self) -> int:
        barriers = self.stages * MBARRIER_BYTES if self.tma else 0
        return round_up(self.slots_bytes + barriers, SMEM_ALIGNMENT)

    @property
    def smem_bytes(self) -> int:
        return self.buffer_bytes + SMEM_ALIGNMENT * bool(self.problem.prologue)
