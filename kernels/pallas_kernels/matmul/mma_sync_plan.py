"""The sizes of the kernel in `mma_sync.py`, and why it may refuse a problem or a config."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, STATIC_SMEM_BYTES, WARP, Card
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul.formats import FP8
from pallas_kernels.matmul.operands import PANEL, Side
from pallas_kernels.matmul.plan import TiledPlan, TileScheduler
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.thread.instructions import CHUNK, MBARRIER_BYTES, MMA_M, mma_k
from pallas_kernels.thread.tiles import LINE, SumsTile, Tile

MAX_REGISTERS = 255
OTHER_REGISTERS = 48  # An estimate for a thread's addresses, indices and epilogue.
MAX_ACCUMULATOR_REGISTERS = 128
MAX_TILE, MAX_WARP_M, MAX_WARP_N = 256, 128, 64
MAX_BLOCKS = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    """A problem on a card, with a value for each of this kernel's fields of `MatmulConfig`."""

    warps_m: int
    warps_n: int
    warps_k: int
    tma: bool
    persistent: bool
    kernel: str = "sm80"

    @property
    def scheduler(self) -> TileScheduler:
        return TileScheduler(
            clusters=self.blocks,
            cluster=(1, 1),
            tiles=self.tile_counts,
            items=self.items,
            split_k=self.split_k,
            cluster_k=False,
            panel=self.panel,
        )

    @property
    def can_gate(self) -> bool:
        """Each warp takes half of its columns from each half of b, and so has both factors."""
        problem = self.problem
        # The second half must start on a whole chunk, and for packed weights on a whole panel.
        multiple = CHUNK // ITEMSIZE[problem.dtype] if problem.weights == "dense" else PANEL
        return problem.out_n % multiple == 0 and self.warp_n >= 2 * self.least_warp_n

    @functools.cached_property
    def sides(self) -> tuple[Side, ...]:
        """The arrays that pass through shared memory: a, b, and any scales of b's groups."""
        problem = self.problem
        a = Side(problem.m, problem.k, problem.dtype, not problem.transpose_a)
        return a, *problem.format.mma_sides(problem)

    @functools.cached_property
    def tiles(self) -> tuple[Tile, ...]:
        """The layout of each of the `sides`. A slot has all but a's once for each half."""
        outers = (self.tile_m, self.stored_tile_n, self.stored_tile_n)
        sides = zip(self.sides, outers, strict=False)
        return tuple(side.tile(outer, self.tile_k, self.tma) for side, outer in sides)

    @functools.cached_property
    def tile_offsets(self) -> tuple[tuple[int, ...], ...]:
        """Where each of the `tiles` starts in a slot: a's once, and the others' for each half."""
        offsets, start = [], 0
        for index, tile in enumerate(self.tiles):
            size, count = round_up(tile.bytes, LINE), self.halves if index else 1
            offsets.append(tuple(range(start, start + count * size, size)))
            start += count * size
        return tuple(offsets)

    def arrange_operands(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        problem = self.problem
        a_side, b_side = self.sides[:2]
        if not problem.prologue:  # Otherwise `a` is the prologue's input, which is not staged.
            a = a_side.arrange(a, k_first=problem.transpose_a)
        return [a, b_side.arrange(b, k_first=not problem.transpose_b)]

    @property
    def copies_b(self) -> bool:
        """Whether XLA must pad or transpose b before the launch."""
        b = self.sides[1]
        return b.padded or b.k_major != self.problem.transpose_b

    @property
    def b_dtype(self) -> str:
        """The type in which `mma` takes b."""
        format = self.problem.format
        return self.problem.dtype if format.in_registers else format.dtype or self.problem.dtype

    @property
    def conversion_instructions(self) -> float:
        """The instructions that it takes to convert one register of b."""
        return self.problem.format.mma_instructions(self.problem.dtype)

    @property
    def promotion(self) -> int | None:
        """How many values of k `mma` sums before they are scaled and added to float32 totals.

        It is None if `mma` sums all of k. Otherwise each sum takes two registers.
        """
        limit = self.problem.format.promotion(self.problem)
        return None if limit is None else min(limit, self.warp_k)

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n * self.warps_k

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def warp_m(self) -> int:
        """The rows of one warp's part of the tile."""
        return self.tile_m // self.warps_m

    @property
    def warp_n(self) -> int:
        """The columns of one warp's part of the tile."""
        return self.tile_n // self.warps_n

    @property
    def warp_k(self) -> int:
        """The values of k in one warp's part of a stage."""
        return self.tile_k // self.warps_k

    @property
    def least_warp_n(self) -> int:
        """The columns that one `ldmatrix` reads, which are 16 words across."""
        return 32 if self.problem.format.paired else 16

    @property
    def stored_warp_n(self) -> int:
        """The columns that a warp stores for one tile."""
        return self.warp_n // self.halves

    @property
    def band_rows(self) -> int:
        """The rows that a warp stores of each band of 16. The warps along k share them out."""
        return MMA_M // self.warps_k

    @property
    def slices(self) -> int:
        """The number of slices in a warp's part of a stage. A slice is as deep as one `mma`."""
        return self.warp_k // mma_k(self.problem.dtype)

    @property
    def accumulator_registers(self) -> int:
        """The sums that one thread has."""
        return self.warp_m * self.warp_n // WARP

    @property
    def sum_registers(self) -> int:
        """The registers that a thread needs for its sums, with any second set for promotion."""
        return self.accumulator_registers * (2 if self.promotion else 1)

    @property
    def registers(self) -> int:
        """An estimate of a thread's registers, from which the occupancy follows."""
        fragments = (self.warp_m + self.warp_n) // 2  # Of two slices.
        return min(MAX_REGISTERS, self.sum_registers + fragments + OTHER_REGISTERS)

    @functools.cached_property
    def blocks_per_sm(self) -> int:
        smem_bytes = self.smem_bytes + STATIC_SMEM_BYTES
        # A persistent grid is slow unless all of it fits at once, so it trusts no estimate.
        registers = MAX_REGISTERS if self.persistent else self.registers
        return min(self.card.arch.block_limits(self.threads, registers, smem_bytes).values())

    @property
    def tile_counts(self) -> tuple[int, int]:
        """The number of tiles along m and along n, in one matrix."""
        return math.ceil(self.problem.m / self.tile_m), math.ceil(self.problem.n / self.tile_n)

    @property
    def covered(self) -> tuple[int, int, int]:
        """The m, n and k that the tiles cover, including what lies past the edges."""
        tiles_m, tiles_n = self.tile_counts
        last_half = (self.halves - 1) * self.stored_n
        n = last_half + tiles_n * self.stored_tile_n
        return tiles_m * self.tile_m, n, self.split_k * self.steps * self.tile_k

    @functools.cached_property
    def items(self) -> int:
        """The work tiles of all the matrices. Each part of a split k counts as one."""
        return self.problem.batch * self.split_k * math.prod(self.tile_counts)

    @property
    def blocks(self) -> int:
        if self.persistent:
            return min(self.items, self.card.sms * self.blocks_per_sm)
        return self.items

    @property
    def waves(self) -> int:
        """The most work tiles that one SM gets."""
        return math.ceil(self.items / self.card.sms)

    @property
    def sums_columns(self) -> bool:
        """Whether the kernel computes the problem's `column_sums`, or leaves them to XLA."""
        # The tensor cores would cut float32 terms to tf32.
        plain = self.problem.weights == "dense" and ITEMSIZE[self.problem.dtype] == 2
        return bool(self.problem.column_sums) and plain

    @functools.cached_property
    def stage_bytes(self) -> int:
        """The size of one slot."""
        alignment = 8 * LINE if self.tma else LINE  # TMA's swizzle repeats every 8 lines.
        return round_up(self.tile_offsets[-1][-1] + self.tiles[-1].bytes, alignment)

    @property
    def staging(self) -> SumsTile:
        """The layout of the 16 rows of sums that each warp's epilogue puts in shared memory."""
        return SumsTile(rows=MMA_M, columns=self.warp_n, dtype="float32")

    @property
    def staging_offset(self) -> int:
        """Where those rows start. In a persistent block, the next tile fills the slots before."""
        return (self.stages - 1) * self.stage_bytes if self.persistent else 0

    @property
    def slots_bytes(self) -> int:
        """The room for all the slots, which the epilogue reuses for 16 rows of each warp's sums."""
        staging_end = self.staging_offset + self.warps * self.staging.bytes
        return max(self.stages * self.stage_bytes, staging_end)

    @property
    def buffer_bytes(self) -> int:
        """The room for the slots, followed by any barriers of TMA."""
        barriers = self.stages * MBARRIER_BYTES if self.tma else 0
        return round_up(self.slots_bytes + barriers, SMEM_ALIGNMENT)

    @property
    def smem_bytes(self) -> int:
        prologue_sums = SMEM_ALIGNMENT if self.problem.prologue else 0
        return self.buffer_bytes + prologue_sums


# The reasons to refuse a problem or a plan.


# The fields of `Problem` that this kernel implements. It refuses a problem that sets any other.
_KNOWN_FIELDS = {
    *("m", "n", "k", "batch", "dtype", "out_dtype", "weights", "transpose_a", "transpose_b"),
    *("bias", "activation", "residual", "derivative", "saves_linear", "column_sums", "prologue"),
    "gated",
}


def problem_errors(problem: Problem, card: Card) -> Iterator[str]:
    """Yields the reasons why no config can run this problem."""
    where = f"the sm80 kernel, which runs this on {card.name},"
    if not card.arch.inline_ptx:
        yield "JAX's interpreter cannot run the sm80 kernel; use pallas_bench.emulate"
    if problem.dtype in FP8 and not card.arch.fp8:
        yield (
            f"{card.name} is {card.arch.name}, whose tensor cores have no {problem.dtype}: "
            "FP8 by FP8 needs sm_89 or later. FP8 weights from quantize work here"
        )
    if problem.format.scales_both and problem.transpose_a:
        yield f"{where} cannot transpose {problem.dtype} activations"
    for field in dataclasses.fields(problem):
        if field.name not in _KNOWN_FIELDS and getattr(problem, field.name) != field.default:
            yield f"{where} has no {field.name}"


def tma_errors(problem: Problem, card: Card) -> Iterator[str]:
    """Yields the reasons why this problem must load with `cp.async`."""
    if not card.arch.tma:
        yield f"tma=True needs sm_90 or later, and {card.name} is {card.arch.name}"
    if problem.dtype == "float32" and (problem.transpose_a or not problem.transpose_b):
        # Read down their columns, TMA's swizzled tiles would have bank conflicts.
        yield "tma=True needs float32 operands to have k contiguous, as with transpose_b=True"
    if problem.prologue:
        yield "tma=True cannot load a row that the same block has just written"


def tile_errors(plan: Plan) -> Iterator[str]:
    """Yields what is wrong with the tile. `Plan.tiles` may be used only if nothing is."""
    for name in ("tile_n", "tile_k"):
        if (value := getattr(plan, name)).bit_count() != 1 or value > MAX_TILE:
            yield f"{name}={value} must be a power of two up to {MAX_TILE} for the sm80 kernel"
    if plan.tile_m > MAX_TILE:
        yield f"tile_m={plan.tile_m} must be at most {MAX_TILE} for the sm80 kernel"
    if plan.problem.transpose_a and plan.tile_m.bit_count() != 1:
        yield f"tile_m={plan.tile_m} must be a power of two where a has m contiguous"
    if plan.warps not in (4, 8):
        counts = f"warps_m={plan.warps_m}, warps_n={plan.warps_n} and warps_k={plan.warps_k}"
        yield f"{counts} must make 4 or 8 warps"
    if plan.warp_k < (least := plan.problem.format.mma_least_tile_k(plan.problem.dtype)):
        shared = f" and warps_k={plan.warps_k}" if plan.warps_k > 1 else ""
        least *= plan.warps_k
        yield f"tile_k={plan.tile_k} must be at least {least} for these operands{shared}"
    for axis, tile, warps, least, most in (
        ("m", plan.tile_m, plan.warps_m, MMA_M, MAX_WARP_M),
        ("n", plan.tile_n, plan.warps_n, plan.least_warp_n, MAX_WARP_N),
    ):
        if not least <= tile // warps <= most:
            yield f"tile_{axis}={tile} over warps_{axis}={warps} must be from {least} to {most}"
    if plan.tile_m % (MMA_M * plan.warps_m):
        yield f"tile_m={plan.tile_m} over warps_m={plan.warps_m} must be a multiple of {MMA_M}"
    if plan.tma and (error := next(tma_errors(plan.problem, plan.card), None)):
        yield error
    if plan.tma and plan.persistent:
        yield "persistent=True needs tma=False"
    if plan.sum_registers > MAX_ACCUMULATOR_REGISTERS:
        yield (
            f"a {plan.tile_m}x{plan.tile_n} tile on {plan.warps} warps needs {plan.sum_registers} "
            f"accumulator registers a thread; the limit is {MAX_ACCUMULATOR_REGISTERS}"
        )


def stage_errors(plan: Plan) -> Iterator[str]:
    """Yields what is wrong with the stages or the split of k, given a tile that works."""
    if plan.stages < 2:
        yield f"stages={plan.stages} must be at least 2 for the sm80 kernel"
    yield from plan.smem_errors()
    if plan.split_k > plan.problem.k:
        yield f"split_k={plan.split_k} is more than k={plan.problem.k}"
    if plan.items > MAX_BLOCKS:
        yield f"{plan.tile_m}x{plan.tile_n} tiles need {plan.items:,} blocks, too many for a grid"
