"""The geometry that follows from a problem and a config."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, Card
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul.formats import INT32_TERMS, Scales
from pallas_kernels.matmul.operands import Operand, matrix
from pallas_kernels.matmul.plan import TiledPlan, TileScheduler
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.thread.tcgen05 import COLUMNS, LANES

MAX_STAGES = 16
LINE = 128  # The bytes of a row in shared memory, which is also the swizzle's span.
BARRIERS_BYTES = 1024
CONVERTERS = 2  # Warpgroups. Each warp of one converts 16 of its quarter's 32 lanes.
MOST_WEIGHT_SLOTS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    """A problem with this kernel's fields of `MatmulConfig` decided, on a card."""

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
        """Those that one MMA spans. Each block of a pair holds half of a's tile for both."""
        return 1 if self.multicast == "none" else 2

    @property
    def groups(self) -> int:
        """The MMAs side by side along n, each with an accumulator of 128 lanes."""
        return self.tile_n // LANES

    @property
    def converts(self) -> bool:
        """Whether warps convert b to a's type, on its way to tensor memory."""
        return self.problem.format.in_registers

    @property
    def epilogue_warpgroups(self) -> int:
        """Beside the converters, a second would leave each thread too few registers."""
        return 1 if self.converts else 2

    @property
    def warpgroups(self) -> int:
        return 1 + self.epilogue_warpgroups + CONVERTERS * self.converts

    @property
    def subtile_m(self) -> int:
        """The rows that an epilogue warp takes at a time."""
        return math.gcd(self.tile_m, 32)

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        m, n = self.problem.m, self.problem.n
        return math.ceil(m / self.tile_m), math.ceil(n / (self.tile_n * self.blocks))

    @property
    def items(self) -> int:
        """Work tiles that the clusters share out."""
        return self.problem.batch * self.split_k * math.prod(self.cluster_tiles)

    @property
    def clusters(self) -> int:
        return min(self.items, self.card.resident_clusters(self.blocks))

    @property
    def waves(self) -> int:
        return math.ceil(self.items / self.clusters)

    @property
    def accumulator_columns(self) -> int:
        return self.groups * self.tile_m

    @property
    def weight_columns(self) -> int:
        """Of tensor memory, for one stage of converted weights."""
        return self.converts * self.groups * self.tile_k * ITEMSIZE[self.problem.dtype] // 4

    @property
    def accumulators(self) -> int:
        """With two, the MMAs of one tile run during the epilogue of the tile before."""
        fits = 2 * (self.accumulator_columns + self.weight_columns) <= COLUMNS
        return 2 if fits and self.waves > 1 else 1

    @property
    def weight_slots(self) -> int:
        """The stages of converted weights that tensor memory holds, after the accumulators."""
        room = COLUMNS - self.accumulators * self.accumulator_columns
        return self.converts and min(room // self.weight_columns, self.stages, MOST_WEIGHT_SLOTS)

    @property
    def tmem_columns(self) -> int:
        """An allocation is a power of two."""
        used = self.accumulators * self.accumulator_columns
        used += self.weight_slots * self.weight_columns
        return max(32, 1 << (used - 1).bit_length())

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        """One block's share of a and of b, and any scales that pass through the pipeline."""
        return _operands(self.problem, self.tile_m // self.blocks, self.tile_n, self.tile_k)

    @property
    def stage_bytes(self) -> int:
        return sum(operand.tile_bytes for operand in self.operands)

    @property
    def offsets(self) -> list[int]:
        """In shared memory, where each operand's stages start. The barriers come first."""
        sizes = (self.stages * operand.tile_bytes for operand in self.operands[:-1])
        return list(itertools.accumulate(sizes, initial=BARRIERS_BYTES))

    @property
    def smem_bytes(self) -> int:
        return round_up(BARRIERS_BYTES + self.stages * self.stage_bytes, SMEM_ALIGNMENT)

    def arrange_operands(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        problem, (a_operand, b_operand, *_) = self.problem, self.operands
        a = a_operand.arrange(a, k_first=problem.transpose_a)
        return [a, problem.format.arrange(b, problem, b_operand)]

    def split_scales(self, scales: Scales) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        if not self.problem.format.scales_both:
            return super().split_scales(scales)
        # This kernel takes only pairs that do not change along k, so the epilogue applies both.
        a_scales, b_scales = scales
        return [], (a_scales, b_scales.mT)


def a_k_major(problem: Problem) -> bool:
    """Whether the kernel reads a with k contiguous. Only 16-bit operands can do without."""
    return ITEMSIZE[problem.dtype] != 2 or not problem.transpose_a


@functools.lru_cache(maxsize=4096)
def _operands(problem: Problem, rows: int, tile_n: int, tile_k: int) -> tuple[Operand, ...]:
    k_major = a_k_major(problem)
    copied = k_major == problem.transpose_a
    a = matrix(problem.m, problem.k, rows, tile_k, problem.dtype, k_major, copied)
    b = problem.format.operand(problem, tile_n, tile_k)
    by_lines = (dataclasses.replace(operand, swizzle=LINE) for operand in (a, b))
    return *by_lines, *problem.format.staged_scales(problem, tile_n, tile_k)


# The reasons to refuse a problem or a plan.


MOST_TILE = 256  # The widest MMA, and the longest side of a TMA box.
_TAKEN = {"m", "n", "k", "batch", "dtype", "out_dtype", "weights", "transpose_a", "transpose_b"}
_TAKEN |= {"bias", "activation", "residual", "derivative", "saves_linear", "column_sums"}


def problem_errors(problem: Problem, card: Card) -> Iterator[str]:
    if problem.dtype == "int8" and not card.arch.tcgen05_int8:
        yield f"{card.name} is {card.arch.name}, whose tcgen05 instructions take no int8"
    if problem.format.scale_block:
        yield "the sm100 kernel takes no scales for blocks of both operands"
    if problem.format.accumulator == "int32" and problem.k >= INT32_TERMS:
        yield f"the sm100 kernel's int32 sums could overflow at k={problem.k}"
    for field in dataclasses.fields(problem):
        if field.name not in _TAKEN and getattr(problem, field.name) != field.default:
            yield f"the sm100 kernel has no {field.name}"


def least_tile_k(problem: Problem) -> int:
    return math.lcm(LINE // ITEMSIZE[problem.dtype], problem.format.k_multiple(problem.dtype))


def tile_errors(plan: Plan) -> Iterator[str]:
    """`operands` has a meaning only if this finds none."""
    problem = plan.problem
    if plan.multicast == "b":
        yield "the sm100 kernel has no multicast='b'; with 'a', two blocks multiply as a pair"
    if plan.blocks > plan.card.sms:
        yield f"multicast needs 2 SMs; the target has {plan.card.sms}"
    rows = 16 if a_k_major(problem) else LINE // ITEMSIZE[problem.dtype]
    multiples = {"tile_m": rows * plan.blocks, "tile_n": LANES, "tile_k": least_tile_k(problem)}
    for name, multiple in multiples.items():
        if (value := getattr(plan, name)) % multiple or value > MOST_TILE:
            how = f" with multicast={plan.multicast!r}" * (name == "tile_m")
            yield f"{name}={value} must be a multiple of {multiple} up to {MOST_TILE} here{how}"
    if (columns := plan.accumulator_columns + plan.weight_columns) > COLUMNS:
        tile = f"a {plan.tile_m}x{plan.tile_n}x{plan.tile_k} tile"
        yield f"{tile} needs {columns} columns of tensor memory; a block has {COLUMNS}"


def stage_errors(plan: Plan) -> Iterator[str]:
    if (plan.split_k - 1) * plan.steps >= plan.k_tiles:
        has = f"{plan.k_tiles} tiles that k={plan.problem.k} has at tile_k={plan.tile_k}"
        yield f"split_k={plan.split_k} leaves a part empty, with the {has}"
    yield from plan.smem_errors()
    if plan.stages > MAX_STAGES:
        yield f"stages={plan.stages} is over the limit of {MAX_STAGES}"
