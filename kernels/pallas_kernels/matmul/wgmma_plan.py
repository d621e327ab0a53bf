"""The geometry that follows from a problem and a config.

`rows` and `columns` are those of `wgmma`: (m, n) as a rule, and (n, m) when swapped.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT
from pallas_kernels.hopper.smem import rows_tile
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul.formats import GROUP, Scales
from pallas_kernels.matmul.operands import Operand, matrix, pad_to
from pallas_kernels.matmul.plan import TiledPlan, TileScheduler
from pallas_kernels.matmul.problem import Problem

CONSUMERS = 2


# The geometry that follows from a problem and a config.
#
# `rows` and `columns` are those of `wgmma`: (m, n) as a rule, and (n, m) when swapped.


SUBTILE_BYTES = 8192  # Four of these fit beside four 48 KiB stages.
SMALL_INBOX_BYTES = 16 * 1024
OUT_SLOTS = INPUT_SLOTS = 2
STRIP = 8  # The fewest columns that an accumulator can have.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    """A problem with every field of `MatmulConfig` decided, on a card."""

    pingpong: bool
    swap: bool
    multicast: str
    cluster_k: bool = False

    @property
    def scheduler(self) -> TileScheduler:
        return TileScheduler(
            clusters=self.clusters,
            cluster=self.cluster,
            tiles=self.cluster_tiles,
            items=self.items,
            split_k=self.split_k,
            cluster_k=self.cluster_k,
            panel=self.panel,
        )

    @property
    def rows(self) -> int:
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def mma_columns(self) -> list[int]:
        """The width of each `wgmma` that a stage gives 64 rows."""
        return [self.columns]

    @property
    def loaded_bytes(self) -> int:
        """Every tile of n reads all of a, and every tile of m all of b. A cluster reads as one."""
        tiles_m, tiles_n = self.cluster_tiles
        return tiles_n * self.problem.a_bytes + tiles_m * self.problem.b_bytes

    @property
    def consumer_rows(self) -> int:
        return self.rows if self.pingpong else self.rows // CONSUMERS

    @property
    def accumulator_registers(self) -> int:
        return self.consumer_rows * self.columns // 128

    @property
    def promotion(self) -> int | None:
        return self.problem.format.promotion(self.problem)

    @property
    def partial_registers(self) -> int:
        """For the sums that are not yet promoted, and for a block's scales and their addresses."""
        format = self.problem.format
        if not self.promotion:
            return 0
        scales = 2 * self.consumer_rows // WGMMA_M if format.scale_block else 0
        if format.scale_block if self.swap else format.by_column:
            scales += self.columns // 4
        return WGMMA_M * self.columns // 128 + 3 * scales

    @property
    def paired(self) -> bool:
        return self.problem.format.paired

    @property
    def row_group(self) -> int:
        """The fewest rows that a consumer can take."""
        return WGMMA_M * (2 if self.paired else 1)

    @property
    def unroll(self) -> int:
        """The stages in one trip of the main loop.

        A running `wgmma` still reads its registers, so a trip needs two sets of them to alternate.
        """
        one_wgmma_a_stage = self.consumer_rows == WGMMA_M and self.tile_k == GROUP
        return 2 if self.problem.format.in_registers and one_wgmma_a_stage else 1

    @property
    def cluster(self) -> tuple[int, int]:
        """Blocks of a cluster along m and along n."""
        return 1 + (self.multicast == "b"), 1 + (self.multicast == "a")

    @property
    def cluster_size(self) -> int:
        return self.split_k if self.cluster_k else math.prod(self.cluster)

    @property
    def stored_parts(self) -> int:
        """The results that the kernel writes for each matrix. A second launch adds several."""
        return 1 if self.cluster_k else self.split_k

    @property
    def finishes(self) -> bool:
        """Whether the kernel applies the epilogue. If not, XLA does, to float32 sums."""
        return self.stored_parts == 1 and (
            self.card.arch.inline_ptx or not self.problem.epilogue_input_dtype
        )

    @property
    def takes_turns(self) -> bool:
        """Whether an order barrier keeps the two consumers' main loops apart."""
        return self.pingpong and self.items > self.clusters

    @property
    def sums_columns(self) -> bool:
        """Whether the kernel makes `column_sums`. Each 64 columns need a consumer of their own."""
        if (
            not self.problem.column_sums
            or self.swap
            or self.tile_n % WGMMA_M
            or self.problem.n % WGMMA_M
        ):
            return False
        b = self.operands[1]
        readable = b.axes[0] == "k" and b.swizzle == 128 and not b.ragged
        return readable and self.covered[0] // self.consumer_rows >= self.tile_n // WGMMA_M

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        blocks_m, blocks_n = self.cluster
        return (
            math.ceil(self.problem.m / (self.tile_m * blocks_m)),
            math.ceil(self.problem.n / (self.tile_n * blocks_n)),
        )

    @property
    def covered(self) -> tuple[int, int]:
        """The rows and columns of the output that the tiles span, with their overhang."""
        (tiles_m, tiles_n), (blocks_m, blocks_n) = self.cluster_tiles, self.cluster
        return tiles_m * blocks_m * self.tile_m, tiles_n * blocks_n * self.tile_n

    @property
    def items(self) -> int:
        """Work tiles that the clusters share out."""
        return self.problem.batch * self.stored_parts * math.prod(self.cluster_tiles)

    @property
    def clusters(self) -> int:
        """Those that are launched. With `cluster_k`, each takes a single tile."""
        resident = self.card.resident_clusters(self.cluster_size)
        return self.items if self.cluster_k else min(self.items, resident)

    @property
    def waves(self) -> int:
        return math.ceil(self.items / self.card.resident_clusters(self.cluster_size))

    @property
    def busy_sms(self) -> float:
        """The share of the SMs that have a block, averaged over the waves."""
        return self.items * self.cluster_size / (self.waves * self.card.sms)

    @property
    def out_columns(self) -> int:
        """n, padded to the 16-byte row stride that TMA needs where that costs no launch."""
        if self.stored_parts == 1 and self.card.arch.inline_ptx:
            return self.problem.n
        return round_up(self.problem.n, 16 // ITEMSIZE[self.out_dtype])

    @property
    def stores_by_tma(self) -> bool:
        return self.out_columns * ITEMSIZE[self.out_dtype] % 16 == 0

    @property
    def subtile(self) -> tuple[int, int]:
        """The part of the output, as (m, n), that a consumer stages and stores at a time."""
        most = SUBTILE_BYTES // (self.row_group * ITEMSIZE[self.out_dtype])
        width = max(w for w in range(8, most + 1, 8) if self.columns % w == 0)
        return (width, self.row_group) if self.swap else (self.row_group, math.gcd(width, most))

    @property
    def stages_tiled(self) -> bool:
        """Tiled staging has no bank conflicts, but only untiled staging takes every shape."""
        line, extents = 128 // ITEMSIZE[self.out_dtype], (self.problem.m, self.out_columns)
        aligned = self.out_columns % line == 0 and self.subtile[1] % line == 0
        # Mosaic drops a TMA axis, and its offset, if the array and the window are both one tile
        # long. A subtile past the output's edge would then land on the one before it.
        axes = zip(extents, self.subtile, (8, line), self.covered, strict=True)
        wraps = any(extent <= subtile == tile < covered for extent, subtile, tile, covered in axes)
        interleaves = self.card.arch.inline_ptx or not self.paired
        return aligned and rows_tile(self.problem.m) and interleaves and not wraps

    @property
    def stages_epilogue_input(self) -> bool:
        """Whether TMA loads the epilogue's input, in subtiles. If not, threads load it."""
        if (
            self.problem.epilogue_input_dtype != self.out_dtype
            or self.cluster_k
            or not self.finishes
        ):
            return False
        # `ldmatrix` transposes only 16-bit values.
        return self.stages_tiled and not (
            self.paired or (self.swap and self.out_dtype == "float32")
        )

    @property
    def stage_bytes(self) -> int:
        return sum(operand.tile_bytes for operand in self.staged)

    @property
    def inbox_bytes(self) -> int:
        """With `cluster_k`, the float32 sums that a block collects from the others."""
        values = self.consumer_rows * self.columns + WGMMA_M * STRIP * self.sums_columns
        return (self.split_k - 1) * values * ITEMSIZE["float32"]

    @property
    def inbox_in_stages(self) -> bool:
        """A small inbox has room of its own, which saves a cluster barrier."""
        return self.cluster_k and self.inbox_bytes > SMALL_INBOX_BYTES

    @property
    def smem_bytes(self) -> int:
        slot = CONSUMERS * math.prod(self.subtile) * ITEMSIZE[self.out_dtype]
        stages = sum(round_up(self.stages * op.tile_bytes, SMEM_ALIGNMENT) for op in self.staged)
        buffers = [OUT_SLOTS * slot, stages]
        barriers = 8 * (self.stages * (3 if self.pingpong else 2) + CONSUMERS * self.takes_turns)
        if self.problem.prologue:
            buffers.append(SMEM_ALIGNMENT)  # Where its warps exchange their sums.
            barriers += 8
        if self.stages_epilogue_input:
            buffers.append(INPUT_SLOTS * slot)
            barriers += 8 * CONSUMERS * INPUT_SLOTS
        if self.cluster_k:
            buffers.append(max(0, self.inbox_bytes - stages * self.inbox_in_stages))
            barriers += 8 * (1 + self.inbox_in_stages)
        return sum(round_up(size, SMEM_ALIGNMENT) for size in buffers) + barriers

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        return operands_of(self.problem, self.tile_m, self.tile_n, self.tile_k, self.swap)

    @functools.cached_property
    def staged(self) -> list[Operand]:
        """What a stage holds: the operands, and any scales."""
        scales = self.problem.format.staged_scales(self.problem, self.tile_n, self.tile_k)
        return [*self.operands, *scales]

    def arrange_operands(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        problem, (a_operand, b_operand) = self.problem, self.operands
        if not problem.prologue:
            a = a_operand.arrange(a, k_first=problem.transpose_a)
        return [a, problem.format.arrange(b, problem, b_operand)]

    def split_scales(self, scales: Scales) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        if not self.problem.format.scales_both or self.card.arch.inline_ptx:
            return super().split_scales(scales)
        # Only inline code can stop at the end of a vector, so these must cover the tiles.
        sides = zip(scales, (self.problem.m, self.problem.n), self.covered, strict=True)
        padded = [
            x if x.shape[1] < size else pad_to(x, (covered, x.shape[2]))
            for x, size, covered in sides
        ]
        return padded, ()


def a_k_major(problem: Problem) -> bool:
    """Whether the kernel reads a with k contiguous. tf32 reads nothing else."""
    return problem.dtype == "float32" or not problem.transpose_a


@functools.lru_cache(maxsize=4096)
def operands_of(
    problem: Problem, tile_m: int, tile_n: int, tile_k: int, swap: bool
) -> tuple[Operand, Operand]:
    k_major = a_k_major(problem)
    copied = k_major == problem.transpose_a
    a = matrix(problem.m, problem.k, tile_m, tile_k, problem.dtype, k_major, copied)
    b = problem.format.operand(problem, tile_n, tile_k)
    if problem.format.in_registers:
        return a, b
    swizzle = min(a.swizzle, b.swizzle)  # One `wgmma` reads both.
    a, b = (dataclasses.replace(operand, swizzle=swizzle) for operand in (a, b))
    return _readable(a, tile_m if swap else WGMMA_M), _readable(b, WGMMA_M if swap else tile_n)


def _readable(operand: Operand, span: int) -> Operand:
    """One `wgmma` reads `span` values along m or n, and just one line of a ragged operand."""
    too_wide = operand.ragged and operand.axes[0] == "k" and span != operand.line
    return operand.padded() if too_wide else operand


# The reasons to refuse a matmul's plan.


MAX_STAGES = 16  # Ping-pong needs two barriers a stage, and Mosaic groups at most 32.


MOST_DEFAULT_STAGES = 8


def tile_errors(plan: Plan) -> Iterator[str]:
    """The sizes of a plan's operands have a meaning only if this finds no error."""
    yield from multiple_errors(plan)
    yield from limit_errors(plan)


def stage_errors(plan: Plan) -> Iterator[str]:
    has = f"{plan.k_tiles} tiles that k={plan.problem.k} has at tile_k={plan.tile_k}"
    if plan.stages > plan.k_tiles:
        yield f"stages={plan.stages} is more than the {has}"
    if (plan.split_k - 1) * plan.steps >= plan.k_tiles:
        yield f"split_k={plan.split_k} leaves a part empty, with the {has}"
    yield from plan.smem_errors()
    if plan.stages > MAX_STAGES:
        yield f"stages={plan.stages} is over the limit of {MAX_STAGES}"


def _wgmma_fields(plan: Plan) -> tuple[str, str]:
    """The fields that give wgmma's rows and columns."""
    return ("tile_n", "tile_m") if plan.swap else ("tile_m", "tile_n")


def multiple_errors(plan: Plan) -> Iterator[str]:
    problem, (rows, columns) = plan.problem, _wgmma_fields(plan)
    if problem.format.in_registers and not plan.swap:
        yield f"{problem.format.dtype} weights need swap=True"
    line = 32 // ITEMSIZE[problem.dtype]
    multiples = [
        (rows, plan.row_group * (1 if plan.pingpong else CONSUMERS)),
        (columns, 8),
        ("tile_k", problem.format.k_multiple(problem.dtype)),
        ("tile_m", 1 if a_k_major(problem) else line),
        ("tile_n", 1 if problem.format.k_major(problem) else line),
    ]
    if plan.multicast != "none":  # Each block loads half of the 8-row tiles.
        multiples.append(("tile_m" if plan.multicast == "a" else "tile_n", 16))
    for name, multiple in multiples:
        if (value := getattr(plan, name)) % multiple:
            how = f"pingpong={plan.pingpong}, swap={plan.swap} and multicast={plan.multicast!r}"
            yield f"{name}={value} must be a multiple of {multiple} here, with {how}"


def limit_errors(plan: Plan) -> Iterator[str]:
    rows, columns = _wgmma_fields(plan)
    for name, most in ((columns, 256), (rows, 512), ("tile_k", 512)):
        if (value := getattr(plan, name)) > most:
            yield f"{name}={value} is over the limit of {most}"
    format = plan.problem.format
    if plan.tile_n > 256 and format.staged_scales(plan.problem, plan.tile_n, plan.tile_k):
        yield f"tile_n={plan.tile_n} is over the limit of 256 for weights with group scales"
    if format.scale_block and format.scale_block % plan.columns:
        yield f"{columns}={plan.columns} must divide the scales' blocks of {format.scale_block}"
    if (registers := plan.accumulator_registers + plan.partial_registers) > 256:
        tile = f"a {plan.tile_m}x{plan.tile_n} tile with pingpong={plan.pingpong}"
        yield f"{tile} needs {registers} accumulator registers a thread; the limit is 256"
    if math.prod(plan.cluster) > plan.card.sms:
        yield f"multicast needs 2 SMs; the target has {plan.card.sms}"
    if plan.cluster_k:
        if plan.split_k > (most := plan.card.arch.max_cluster):
            yield f"cluster_k=True needs a split_k of at most {most}, not {plan.split_k}"
        if plan.multicast != "none":
            yield f"cluster_k=True needs multicast='none', not {plan.multicast!r}"
