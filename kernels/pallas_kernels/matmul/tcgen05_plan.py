"""The sizes of the kernel in `tcgen05.py`, and why it may refuse a problem or a config.

That kernel computes the transposed matmul. So the lanes of tensor memory (TMEM) run along n, and
its columns run along m.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, SYSTEM_SMEM_BYTES, Card
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul.formats import INT32_TERMS, Packed, Scales, scale_pair
from pallas_kernels.matmul.operands import PANEL, Operand, matrix
from pallas_kernels.matmul.plan import TiledPlan, TileScheduler
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.thread.instructions import CHUNK
from pallas_kernels.thread.tcgen05 import COLUMNS, LANES

MAX_STAGES = 16
MAX_TILE = 256  # The widest MMA, and the longest side of a TMA box.
MAX_WEIGHT_SLOTS = 4
LINE = 128  # The bytes of a row in shared memory, which is also the swizzle's span.
BARRIERS_BYTES = 1024  # The room for the barriers, at the start of shared memory.
ROWS_MULTIPLE = 16  # Each block gives an MMA a multiple of this many rows of a.
BOX_HEIGHTS = 4  # Each needs a TMA descriptor, which the host encodes at every launch.
CONVERTERS = 2  # The warpgroups that convert quantised weights.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    """A problem on a card, with a value for each of this kernel's fields of `MatmulConfig`."""

    multicast: str
    kernel: str = "sm100"

    @property
    def scheduler(self) -> TileScheduler:
        return TileScheduler(
            clusters=self.clusters,
            cluster=(1, self.blocks),
            tiles=self.cluster_tiles,
            items=self.items,
            split_k=self.split_k,
            cluster_k=False,
            panel=self.panel,
        )

    @property
    def blocks(self) -> int:
        """The blocks in a cluster, which is 2 if they multiply as a pair, and otherwise 1."""
        return 1 if self.multicast == "none" else 2

    @property
    def strips(self) -> int:
        """The tile's strips of 128 along n. Each has its own MMAs, and its own columns of TMEM."""
        return self.tile_n // LANES

    @property
    def converts(self) -> bool:
        """Whether converter warps turn b into a's type, and pass it on through TMEM."""
        return self.problem.format.in_registers

    @property
    def has_spans(self) -> bool:
        """Whether each tile sums over a part of k that is known only on the card."""
        return False

    @property
    def can_gate(self) -> bool:
        """Each half of a tile must be whole TMA boxes, and each half of b start where TMA can."""
        problem = self.problem
        if isinstance(problem.format, Packed):
            return problem.out_n % PANEL == 0
        if problem.format.k_major(problem):
            return True
        itemsize = problem.format.bits(problem.dtype) // 8
        return self.tile_n // 2 * itemsize % LINE == 0 and problem.out_n * itemsize % CHUNK == 0

    @property
    def exchanges(self) -> bool:
        """Whether a gate and the value that it gates lie in different threads' lanes."""
        return self.gates and self.strips == 1

    @property
    def epilogue_warpgroups(self) -> int:
        # Together with the converters, a second one would leave each thread too few registers.
        return 1 if self.converts else 2

    @property
    def warpgroups(self) -> int:
        return 1 + self.epilogue_warpgroups + (CONVERTERS if self.converts else 0)

    @property
    def subtile_m(self) -> int:
        """The rows of the result that a warpgroup of the epilogue takes at a time."""
        return math.gcd(self.tile_m, 16 if self.problem.thin else 32)  # See `leaves_room`.

    @property
    def box_heights(self) -> list[int]:
        """The rows of a that a block may load, if a tile's rows are known only on the card."""
        rows = self.tile_m // self.blocks
        step = round_up(math.ceil(rows / BOX_HEIGHTS), ROWS_MULTIPLE)
        return [*range(step, rows, step), rows]

    @property
    def mean_stage_bytes(self) -> float:
        """For the cost model, the bytes that a block loads in a step."""
        return self.stage_bytes

    @property
    def mean_rows(self) -> float:
        """For the cost model, the rows that a tile's MMAs cover."""
        return self.tile_m

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """One matrix's tiles along m and along n, where a pair's two tiles count as one."""
        columns = self.stored_tile_n * self.blocks
        return math.ceil(self.problem.m / self.tile_m), math.ceil(self.stored_n / columns)

    @property
    def items(self) -> int:
        """The number of work tiles that the clusters share out."""
        return self.problem.batch * self.split_k * math.prod(self.cluster_tiles)

    @property
    def clusters(self) -> int:
        return min(self.items, self.card.resident_clusters(self.blocks))

    @property
    def waves(self) -> int:
        return math.ceil(self.items / self.clusters)

    @property
    def accumulator_columns(self) -> int:
        """The columns of TMEM that one tile's sums take."""
        return self.strips * self.tile_m

    @property
    def weight_columns(self) -> int:
        """The columns of TMEM that one stage of converted weights takes."""
        if not self.converts:
            return 0
        return self.strips * self.tile_k * ITEMSIZE[self.problem.dtype] // 4

    @property
    def accumulators(self) -> int:
        """The tiles whose sums TMEM holds. With two, an epilogue overlaps the next tile's MMAs."""
        fits = 2 * (self.accumulator_columns + self.weight_columns) <= COLUMNS
        return 2 if fits and self.waves > 1 else 1

    @property
    def weight_slots(self) -> int:
        """The stages of converted weights that TMEM holds, after the accumulators."""
        if not self.converts:
            return 0
        room = COLUMNS - self.accumulators * self.accumulator_columns
        return min(room // self.weight_columns, self.stages, MAX_WEIGHT_SLOTS)

    @property
    def tmem_columns(self) -> int:
        """The columns that a block allocates, which must be a power of two and at least 32."""
        used = self.accumulators * self.accumulator_columns
        used += self.weight_slots * self.weight_columns
        return max(32, 1 << (used - 1).bit_length())

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        """What one block loads with TMA: its share of a, then b, then any scales of b's groups."""
        return operands_of(self.problem, self.tile_m // self.blocks, self.tile_n, self.tile_k)

    @property
    def stage_bytes(self) -> int:
        return sum(operand.tile_bytes for operand in self.operands)

    @property
    def exchange_bytes(self) -> int:
        """The room in which each of the epilogue's warpgroups exchanges half a subtile."""
        return LANES * self.subtile_m // 2 * 4 if self.exchanges else 0

    @property
    def fixed_bytes(self) -> int:
        """The shared memory before the stages: the barriers, and then any room for exchanges."""
        return BARRIERS_BYTES + self.epilogue_warpgroups * self.exchange_bytes

    @property
    def offsets(self) -> list[int]:
        """Where each operand's tiles start in shared memory. Its stages lie side by side."""
        sizes = (self.stages * operand.tile_bytes for operand in self.operands[:-1])
        return list(itertools.accumulate(sizes, initial=self.fixed_bytes))

    @property
    def smem_bytes(self) -> int:
        return round_up(self.fixed_bytes + self.stages * self.stage_bytes, SMEM_ALIGNMENT)

    @property
    def leaves_room(self) -> bool:
        """Whether a block takes at most half of an SM, so that the next kernel's can start early.

        Without converters, a thin problem's short subtiles need less than half of the registers.
        A pair is left out, since no card has shown how it allocates TMEM beside another block.
        """
        half = self.smem_bytes <= half_of_smem(self.card) and self.tmem_columns <= COLUMNS // 2
        return half and self.problem.thin and self.blocks == 1 and not self.converts

    def arrange_operands(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        problem = self.problem
        a_operand, b_operand = self.operands[:2]
        a = a_operand.arrange(a, k_first=problem.transpose_a)
        return [a, problem.format.arrange(b, problem, b_operand)]

    def split_scales(self, scales: Scales) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        if not self.problem.format.scales_both:
            return super().split_scales(scales)
        # This kernel takes only scales that do not change along k, so the epilogue applies both.
        a_scales, b_scales = scale_pair(scales)
        return [], (a_scales, b_scales.mT)


def half_of_smem(card: Card) -> int:
    """Returns the most shared memory that each of two blocks on one SM can ask for."""
    return (card.arch.dynamic_smem_bytes - SMEM_ALIGNMENT - SYSTEM_SMEM_BYTES) // 2


def _a_is_k_major(problem: Problem) -> bool:
    """Says whether the kernel needs a with k contiguous. An MMA transposes only 16-bit types."""
    return ITEMSIZE[problem.dtype] != 2 or not problem.transpose_a


@functools.lru_cache(maxsize=4096)  # A search makes many plans that share their tile.
def operands_of(problem: Problem, rows: int, tile_n: int, tile_k: int) -> tuple[Operand, ...]:
    k_major = _a_is_k_major(problem)
    copied = k_major and problem.transpose_a  # Then XLA transposes it first.
    a = matrix(problem.m, problem.k, rows, tile_k, problem.dtype, k_major, copied)
    b = problem.format.operand(problem, tile_n, tile_k)
    a, b = dataclasses.replace(a, swizzle=LINE), dataclasses.replace(b, swizzle=LINE)
    return a, b, *problem.format.staged_scales(problem, tile_n, tile_k)


# The reasons to refuse a problem or a plan.


# The fields of `Problem` that this kernel implements. It refuses a problem that sets any other.
_KNOWN_FIELDS = {
    *("m", "n", "k", "batch", "dtype", "out_dtype", "weights", "transpose_a", "transpose_b"),
    *("bias", "activation", "residual", "derivative", "saves_linear", "column_sums", "gated"),
}


def problem_errors(problem: Problem, card: Card) -> Iterator[str]:
    """Yields the reasons why no config can run this problem."""
    if problem.dtype == "int8" and not card.arch.tcgen05_int8:
        yield f"{card.name} is {card.arch.name}, whose tcgen05 instructions take no int8"
    if problem.format.scale_block:
        yield "the sm100 kernel takes no scales for blocks of both operands"
    if problem.format.accumulator == "int32" and problem.k >= INT32_TERMS:
        yield f"the sm100 kernel's int32 sums could overflow at k={problem.k}"
    for field in dataclasses.fields(problem):
        if field.name not in _KNOWN_FIELDS and getattr(problem, field.name) != field.default:
            yield f"the sm100 kernel has no {field.name}"


def least_tile_k(problem: Problem) -> int:
    """Returns the least `tile_k`, which fills whole swizzle lines. Every other is a multiple."""
    return math.lcm(LINE // ITEMSIZE[problem.dtype], problem.format.k_multiple(problem.dtype))


def tile_errors(plan: Plan) -> Iterator[str]:
    """Yields what is wrong with the tile. `Plan.operands` may be used only if nothing is."""
    problem = plan.problem
    if plan.multicast == "b":
        yield "the sm100 kernel has no multicast='b'; with 'a', two blocks multiply as a pair"
    if plan.blocks > plan.card.sms:
        yield f"multicast needs 2 SMs; the target has {plan.card.sms}"
    rows = ROWS_MULTIPLE if _a_is_k_major(problem) else LINE // ITEMSIZE[problem.dtype]
    multiples = {"tile_m": rows * plan.blocks, "tile_n": LANES, "tile_k": least_tile_k(problem)}
    for name, multiple in multiples.items():
        if (value := getattr(plan, name)) % multiple or value > MAX_TILE:
            how = f" with multicast={plan.multicast!r}" if name == "tile_m" else ""
            yield f"{name}={value} must be a multiple of {multiple} up to {MAX_TILE} here{how}"
    if (columns := plan.accumulator_columns + plan.weight_columns) > COLUMNS:
        tile = f"a {plan.tile_m}x{plan.tile_n}x{plan.tile_k} tile"
        yield f"{tile} needs {columns} columns of tensor memory; a block has {COLUMNS}"


def stage_errors(plan: Plan) -> Iterator[str]:
    """Yields what is wrong with the stages or the split of k, given a tile that works."""
    if (plan.split_k - 1) * plan.steps >= plan.k_tiles:
        yield (
            f"split_k={plan.split_k} leaves a part empty, with the {plan.k_tiles} tiles that "
            f"k={plan.problem.k} has at tile_k={plan.tile_k}"
        )
    yield from plan.smem_errors()
    if plan.stages > MAX_STAGES:
        yield f"stages={plan.stages} is over the limit of {MAX_STAGES}"
