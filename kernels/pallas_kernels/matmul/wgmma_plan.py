"""The sizes of Hopper's matmul kernel, and the reasons to refuse a config for it.

wgmma.py describes the schedule. As there, "rows" and "columns" are those of `wgmma`: m and n as a
rule, and n and m if the product is swapped.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT
from pallas_kernels.hopper.smem import SWIZZLES, rows_tile, widest_swizzle
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul.formats import GROUP, Scales, scale_pair
from pallas_kernels.matmul.operands import PANEL, Operand, matrix, pad_to
from pallas_kernels.matmul.plan import TiledPlan, TileScheduler
from pallas_kernels.matmul.problem import Problem

CONSUMERS = 2  # The warpgroups of a block that multiply.
WARPGROUP_THREADS = 128
MAX_STAGES = 16  # Ping-pong needs two full barriers a stage, and Mosaic groups at most 32.
MOST_DEFAULT_STAGES = 8  # The search proposes no more than this.

MOST_DECODING_ROWS = 16
MOST_SHARING_ACCUMULATORS = 24  # Two blocks fit on an SM if a thread has 80 registers in all.

OUT_SLOTS = 2  # The subtiles of the output that each consumer can stage.
INPUT_SLOTS = 2  # The same for the epilogue's input.
SUBTILE_BYTES = 8192  # Both consumers' slots for the output then fit beside four 48 KiB stages.
SMALL_PARTIALS_BYTES = 16 * 1024  # Partial sums up to this size get shared memory of their own.
SUMS_WIDTH = 8  # Column sums are kept in an accumulator's layout, and none is narrower than this.
BARRIER_BYTES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    """A problem on a card, with every field of `MatmulConfig` decided."""

    pingpong: bool
    swap: bool
    multicast: str
    cluster_k: bool = False

    # The grid.

    @property
    def cluster(self) -> tuple[int, int]:
        """A cluster's blocks along m and along n. Blocks that share b's tile lie along m."""
        return 2 if self.multicast == "b" else 1, 2 if self.multicast == "a" else 1

    @property
    def cluster_size(self) -> int:
        return self.split_k if self.cluster_k else math.prod(self.cluster)

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """One matrix's tiles along m and along n, where a whole cluster's tile counts as one."""
        blocks_m, blocks_n = self.cluster
        return (
            math.ceil(self.problem.m / (self.tile_m * blocks_m)),
            math.ceil(self.problem.n / (self.tile_n * blocks_n)),
        )

    @property
    def covered(self) -> tuple[int, int]:
        """How far the tiles reach along m and along n, which may be past the output's edges."""
        (tiles_m, tiles_n), (blocks_m, blocks_n) = self.cluster_tiles, self.cluster
        return tiles_m * blocks_m * self.tile_m, tiles_n * blocks_n * self.stored_tile_n

    @property
    def items(self) -> int:
        """The work tiles that the clusters share out."""
        return self.problem.batch * self.stored_parts * math.prod(self.cluster_tiles)

    @property
    def clusters(self) -> int:
        """The clusters that are launched. With `cluster_k`, each takes a single tile."""
        resident = self.card.resident_clusters(self.cluster_size)
        return self.items if self.cluster_k else min(self.items, resident)

    @property
    def waves(self) -> int:
        return math.ceil(self.items / self.card.resident_clusters(self.cluster_size))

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
    def shares_sm(self) -> bool:
        """Whether a block should leave half of its SM to one of the next kernel, as in decoding.

        That block can then start early, and prefetch its weights while this one ends.
        """
        small = self.accumulator_registers <= MOST_SHARING_ACCUMULATORS
        return self.card.arch.dependent_launch and self.problem.m <= MOST_DECODING_ROWS and small

    # A consumer's share of a tile.

    @property
    def rows(self) -> int:
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def m_axis(self) -> int:
        """The axis of an accumulator that runs along m."""
        return 1 if self.swap else 0

    @property
    def n_axis(self) -> int:
        """The axis of an accumulator that runs along n."""
        return 0 if self.swap else 1

    @property
    def consumer_rows(self) -> int:
        return self.rows if self.pingpong else self.rows // CONSUMERS

    @property
    def accumulators(self) -> int:
        """The (WGMMA_M, columns) accumulators that a consumer has."""
        return self.consumer_rows // WGMMA_M

    @property
    def accumulator_registers(self) -> int:
        """The registers of each thread that those accumulators take."""
        return self.consumer_rows * self.columns // WARPGROUP_THREADS

    @property
    def holds_vectors(self) -> bool:
        """Whether every accumulator's scales and bias fit in registers during the main loop."""
        return self.accumulators < 4 or self.accumulator_registers < 128

    @property
    def paired(self) -> bool:
        """Whether accumulators come in pairs, for the even and the odd columns of b."""
        return self.problem.format.paired

    @property
    def row_group(self) -> int:
        """The fewest rows that a consumer can take: those of an accumulator, or of a pair."""
        return WGMMA_M * (2 if self.paired else 1)

    @property
    def takes_turns(self) -> bool:
        """Whether an order barrier keeps the two consumers' main loops apart."""
        return self.pingpong and self.items > self.clusters

    # The main loop.

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        return operands_of(self.problem, self.tile_m, self.tile_n, self.tile_k, self.swap)

    @functools.cached_property
    def group_scales(self) -> Operand | None:
        """The scales of quantised weights, if they pass through the pipeline."""
        scales = self.problem.format.staged_scales(self.problem, self.tile_n, self.tile_k)
        return scales[0] if scales else None

    @functools.cached_property
    def staged(self) -> list[Operand]:
        """Everything that a stage holds."""
        return [*self.operands, self.group_scales] if self.group_scales else [*self.operands]

    @property
    def useful_stages(self) -> int:
        """The most stages that a block can fill. The pipeline runs on from tile to tile."""
        return self.steps if self.cluster_k else self.waves * self.steps

    @property
    def unroll(self) -> int:
        """The stages in one trip of the main loop.

        A running `wgmma` still reads any converted weights from its registers. So a trip needs at
        least two `wgmma`s, whose registers alternate.
        """
        one_wgmma_a_stage = self.consumer_rows == WGMMA_M and self.tile_k == GROUP
        return 2 if self.problem.format.in_registers and one_wgmma_a_stage else 1

    @property
    def promotion(self) -> int | None:
        """How many values along k the tensor cores may sum at a time, if there is a limit."""
        return self.problem.format.promotion(self.problem)

    @property
    def partial_registers(self) -> int:
        """A thread's registers for the sums that are not yet promoted, and for their scales."""
        if not self.promotion:
            return 0
        format = self.problem.format
        scales = 2 * self.consumer_rows // WGMMA_M if format.scale_block else 0
        has_scales_by_column = format.scale_block if self.swap else format.by_column
        if has_scales_by_column:
            scales += self.columns // 4
        # Each scale takes one register, and its address takes two.
        return WGMMA_M * self.columns // WARPGROUP_THREADS + 3 * scales

    @property
    def sums_columns(self) -> bool:
        """Whether the kernel computes the problem's `column_sums`. If it cannot, XLA does."""
        if not self.problem.column_sums or self.swap:
            return False
        if self.tile_n % WGMMA_M or self.problem.n % WGMMA_M:
            return False
        _, b = self.operands
        readable = b.axes[0] == "k" and b.swizzle == 128 and not b.ragged
        # Each 64 columns of a tile need a consumer of their own.
        consumers_along_m = self.covered[0] // self.consumer_rows
        return readable and consumers_along_m >= self.tile_n // WGMMA_M

    # The epilogue.

    @property
    def stored_parts(self) -> int:
        return 1 if self.cluster_k else self.split_k

    @functools.cached_property
    def can_gate(self) -> bool:
        problem, (_, b) = self.problem, self.operands
        if not self.card.arch.ref_layouts or problem.format.scales_both or b.ragged:
            return False
        if self.swap and self.consumer_rows % (2 * self.row_group):
            return False  # A thread must hold a gate and the value that it multiplies.
        # Each half of b, and of its tile, must be whole swizzle tiles or whole panels.
        if b.axes[0] == "k":
            unit = b.line * (2 if self.paired else 1)
            # The halves take TMA's fifth and last axis, which leaves none for a batch.
            if problem.batch > 1 or b.copied or problem.k < 8:
                return False
        else:
            unit = PANEL if problem.format.in_registers else 16
        return problem.out_n % unit == 0 and self.tile_n % (2 * unit) == 0

    @property
    def stored_block(self) -> tuple[int, int]:
        """The rows and columns that a consumer stores of each tile. A gate halves those along n."""
        if self.swap:
            return self.consumer_rows // self.halves, self.columns
        return self.consumer_rows, self.columns // self.halves

    @property
    def finishes(self) -> bool:
        """Whether the kernel applies the epilogue. Loading its input may need inline PTX."""
        can_load_input = self.card.arch.inline_ptx or not self.problem.epilogue_input_dtype
        return super().finishes and can_load_input

    @property
    def out_columns(self) -> int:
        """The length of a stored row: n, or n padded to the multiple of 16 bytes that TMA needs.

        Removing the padding would cost a launch, unless XLA has to add up parts anyway.
        """
        if self.stored_parts == 1 and self.card.arch.inline_ptx:
            return self.stored_n
        return round_up(self.stored_n, 16 // ITEMSIZE[self.out_dtype])

    @property
    def stores_by_tma(self) -> bool:
        """Whether TMA stores the output. If not, the threads do, one value at a time."""
        return self.out_columns * ITEMSIZE[self.out_dtype] % 16 == 0

    @property
    def subtile_columns(self) -> int:
        """The columns of an accumulator that a consumer stages and stores at a time."""
        _, columns = self.stored_block
        most = SUBTILE_BYTES // (self.row_group * ITEMSIZE[self.out_dtype])
        if not self.swap:
            return math.gcd(columns, most)
        if self.line_staging:  # Its last subtile may be shorter.
            return min(columns, most)
        return max(width for width in range(8, most + 1, 8) if columns % width == 0)

    @property
    def subtile(self) -> tuple[int, int]:
        """The shape of a subtile in the output, along m and along n."""
        if self.swap:
            return self.subtile_columns, self.row_group
        return self.row_group, self.subtile_columns

    @property
    def line_staging(self) -> bool:
        """Whether each row of a staged subtile is one swizzle line, as it is for most plans.

        Such a buffer has no bank conflicts, and TMA can store it anywhere in any output.
        """
        width = self.row_group if self.swap else self.subtile_columns
        return self.card.arch.ref_layouts and width * ITEMSIZE[self.out_dtype] in SWIZZLES

    @property
    def tiled_staging(self) -> bool:
        """Whether other subtiles are staged in swizzled tiles, which have no bank conflicts either.

        That needs an output of whole tiles. Any other is staged in plain rows.
        """
        line, extents = 128 // ITEMSIZE[self.out_dtype], (self.problem.m, self.out_columns)
        if self.line_staging or self.out_columns % line or self.subtile[1] % line:
            return False
        # Mosaic drops a TMA axis, and its offset, if the array and the window are both one tile
        # long. A subtile past the output's edge would then land on the one before it.
        axes = zip(extents, self.subtile, (8, line), self.covered, strict=True)
        wraps = any(extent <= subtile == tile < covered for extent, subtile, tile, covered in axes)
        can_interleave = self.card.arch.inline_ptx or not self.paired
        return rows_tile(self.problem.m) and can_interleave and not wraps

    @property
    def input_by_tma(self) -> bool:
        """Whether TMA loads the epilogue's input, in subtiles. If not, the threads load it."""
        same_type = self.problem.epilogue_input_dtype == self.out_dtype
        can_load = self.line_staging and self.stores_by_tma
        return same_type and can_load and self.finishes and not self.cluster_k

    # Shared memory.

    @property
    def stage_bytes(self) -> int:
        return sum(operand.tile_bytes for operand in self.staged)

    @property
    def partials_bytes(self) -> int:
        """With `cluster_k`, the size of the float32 sums that a block gets from the others."""
        values = self.consumer_rows * self.columns
        if self.sums_columns:
            values += WGMMA_M * SUMS_WIDTH
        return (self.split_k - 1) * values * ITEMSIZE["float32"]

    @property
    def partials_reuse_stages(self) -> bool:
        """Whether those sums overwrite the stages. Room of their own saves a cluster barrier."""
        return self.cluster_k and self.partials_bytes > SMALL_PARTIALS_BYTES

    @property
    def smem_bytes(self) -> int:
        subtiles = CONSUMERS * math.prod(self.subtile) * ITEMSIZE[self.out_dtype]
        stages = sum(round_up(self.stages * op.tile_bytes, SMEM_ALIGNMENT) for op in self.staged)
        buffers = [stages, OUT_SLOTS * subtiles]
        # A slot has an empty barrier and a full one. In ping-pong, each consumer has a full one.
        barriers = self.stages * (1 + (CONSUMERS if self.pingpong else 1))
        if self.takes_turns:
            barriers += CONSUMERS
        if self.problem.prologue:
            buffers.append(SMEM_ALIGNMENT)  # Its warps exchange their sums there.
            barriers += 1
        if self.input_by_tma:
            buffers.append(INPUT_SLOTS * subtiles)
            barriers += CONSUMERS * INPUT_SLOTS
        if self.partials_reuse_stages:
            buffers.append(max(0, self.partials_bytes - stages))
            barriers += 2
        elif self.cluster_k:
            buffers.append(self.partials_bytes)
            barriers += 1
        return sum(round_up(size, SMEM_ALIGNMENT) for size in buffers) + barriers * BARRIER_BYTES

    # What the cost model asks.

    @property
    def mma_columns(self) -> list[int]:
        """The width of each `wgmma` that one stage has for one accumulator."""
        return [self.columns]

    @property
    def loaded_bytes(self) -> int:
        """What TMA reads. Each tile along n reads all of a, and each along m reads all of b."""
        tiles_m, tiles_n = self.cluster_tiles
        return tiles_n * self.problem.a_bytes + tiles_m * self.problem.b_bytes

    @property
    def busy_sms(self) -> float:
        """The share of the SMs that have a block, averaged over the waves."""
        return self.items * self.cluster_size / (self.waves * self.card.sms)

    # What XLA does before the launch.

    def arrange_operands(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        problem, (a_operand, b_operand) = self.problem, self.operands
        if not problem.prologue:
            a = a_operand.arrange(a, k_first=problem.transpose_a)
        return [a, problem.format.arrange(b, problem, b_operand)]

    def split_scales(self, scales: Scales) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        if not self.problem.format.scales_both or self.card.arch.inline_ptx:
            return super().split_scales(scales)
        # Only inline PTX can stop at the end of a vector, so these must cover the tiles.
        sides = zip(scale_pair(scales), (self.problem.m, self.problem.n), self.covered, strict=True)
        padded = [
            x if x.shape[1] < size else pad_to(x, (covered, x.shape[2]))
            for x, size, covered in sides
        ]
        return padded, ()


@functools.lru_cache(maxsize=4096)
def operands_of(
    problem: Problem, tile_m: int, tile_n: int, tile_k: int, swap: bool
) -> tuple[Operand, Operand]:
    """Describes a and b for TMA. It is cached because the search asks for it very often."""
    k_major = _reads_a_k_major(problem)
    needs_transposing = k_major == problem.transpose_a
    a = matrix(problem.m, problem.k, tile_m, tile_k, problem.dtype, k_major, needs_transposing)
    b = problem.format.operand(problem, tile_n, tile_k)
    if problem.gated and b.axes[0] == "k" and not b.ragged:  # A line must lie in one half of b.
        half_bytes = b.shape[1] * ITEMSIZE[b.dtype] // 2
        b = dataclasses.replace(b, swizzle=widest_swizzle(b.swizzle, half_bytes) or b.swizzle)
    if problem.format.in_registers:
        return a, b
    swizzle = min(a.swizzle, b.swizzle)  # One `wgmma` reads both, so they must agree.
    a, b = (dataclasses.replace(operand, swizzle=swizzle) for operand in (a, b))
    span_m, span_n = (tile_m, WGMMA_M) if swap else (WGMMA_M, tile_n)
    return _padded_if_unreadable(a, span_m), _padded_if_unreadable(b, span_n)


def _reads_a_k_major(problem: Problem) -> bool:
    """Says whether the kernel reads a with k contiguous, as tf32 instructions require."""
    return problem.dtype == "float32" or not problem.transpose_a


def _padded_if_unreadable(operand: Operand, span: int) -> Operand:
    """One `wgmma` reads `span` values along m or n, but just one line of a ragged operand."""
    unreadable = operand.ragged and operand.axes[0] == "k" and span != operand.line
    return operand.padded() if unreadable else operand


# The reasons to refuse a config.


def tile_errors(plan: Plan) -> Iterator[str]:
    """Yields what is wrong with the tile. A plan's other sizes mean nothing unless it is right."""
    yield from multiple_errors(plan)
    yield from limit_errors(plan)


def multiple_errors(plan: Plan) -> Iterator[str]:
    """Yields the fields that are not a multiple of what the instructions need."""
    problem, (rows, columns) = plan.problem, _row_and_column_fields(plan)
    if problem.format.in_registers and not plan.swap:
        yield f"{problem.format.dtype} weights need swap=True"
    narrowest_line = 32 // ITEMSIZE[problem.dtype]
    multiples = [
        (rows, plan.row_group * (1 if plan.pingpong else CONSUMERS)),
        (columns, 8),
        ("tile_k", problem.format.k_multiple(problem.dtype)),
        ("tile_m", 1 if _reads_a_k_major(problem) else narrowest_line),
        ("tile_n", 1 if problem.format.k_major(problem) else narrowest_line),
    ]
    if plan.multicast != "none":  # Each block loads half of the 8-row tiles.
        multiples.append(("tile_m" if plan.multicast == "a" else "tile_n", 16))
    for name, multiple in multiples:
        if (value := getattr(plan, name)) % multiple:
            how = f"pingpong={plan.pingpong}, swap={plan.swap} and multicast={plan.multicast!r}"
            yield f"{name}={value} must be a multiple of {multiple} here, with {how}"


def limit_errors(plan: Plan) -> Iterator[str]:
    """Yields the fields that ask for more than the instructions, the registers or a cluster has."""
    rows, columns = _row_and_column_fields(plan)
    for name, most in ((columns, 256), (rows, 512), ("tile_k", 512)):
        if (value := getattr(plan, name)) > most:
            yield f"{name}={value} is over the limit of {most}"
    format = plan.problem.format
    if plan.tile_n > 256 and plan.group_scales:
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


def stage_errors(plan: Plan) -> Iterator[str]:
    """Yields what is wrong with `stages` and `split_k`, given a tile that is right."""
    k_tiles = f"{plan.k_tiles} tiles that k={plan.problem.k} has at tile_k={plan.tile_k}"
    if (plan.split_k - 1) * plan.steps >= plan.k_tiles:
        yield f"split_k={plan.split_k} leaves a part empty, with the {k_tiles}"
    yield from plan.smem_errors()
    if plan.stages > MAX_STAGES:
        yield f"stages={plan.stages} is over the limit of {MAX_STAGES}"


def _row_and_column_fields(plan: Plan) -> tuple[str, str]:
    """Returns the names of the config's fields that give `wgmma` its rows and its columns."""
    return ("tile_n", "tile_m") if plan.swap else ("tile_m", "tile_n")
