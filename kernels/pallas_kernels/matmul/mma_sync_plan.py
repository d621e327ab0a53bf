"""The geometry that follows from a problem and a config."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, STATIC_SMEM_BYTES, WARP, Card
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.formats import FP8, GROUP, PANEL, pad_to
from pallas_kernels.matmul.plan import TiledPlan, TileScheduler
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.thread import instructions
from pallas_kernels.thread.instructions import CHUNK, MBARRIER_BYTES, MMA_M, mma_k
from pallas_kernels.thread.registers import Register
from pallas_kernels.thread.tiles import LINE, Matrix, Tile

# An operand's shape in memory, and the tile of it that a stage holds.


@dataclasses.dataclass(frozen=True)
class Side:
    """An operand as a matrix of words. "outer" is m, or n.

    Attributes:
      per_word: How many values a word holds along the outer axis, and along k.
    """

    outer: int
    k: int
    dtype: str
    k_major: bool
    per_word: tuple[int, int] = (1, 1)

    def words[T: (int, Register)](self, outer: T, k: T) -> tuple[T, T]:
        """A place or a size, as a row and a column."""
        along_outer, along_k = outer // self.per_word[0], k // self.per_word[1]
        return (along_outer, along_k) if self.k_major else (along_k, along_outer)

    @property
    def shape(self) -> tuple[int, int]:
        """With rows of whole chunks."""
        rows, columns = self.words(round_up(self.outer, self.per_word[0]), self.k)
        return rows, round_up(columns, CHUNK // ITEMSIZE[self.dtype])

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * ITEMSIZE[self.dtype]

    @property
    def padded(self) -> bool:
        length = self.k if self.k_major else self.outer
        return self.shape[1] * self.per_word[self.k_major] != length

    @property
    def by_words(self) -> bool:
        """`ldmatrix` transposes only 16-bit values."""
        return self.dtype == "float32" and not self.k_major

    def tile(self, outer: int, k: int, tma: bool) -> Tile:
        rows, columns = self.words(outer, k)
        return Tile(
            rows=rows, columns=columns, dtype=self.dtype, by_words=self.by_words, in_strips=tma
        )

    def matrix(self, address: Register, covered_outer: int, covered_k: int) -> Matrix:
        """Only an edge that the tiles overhang is checked."""
        covered = self.words(covered_outer, round_up(covered_k, self.per_word[1]))
        sizes = zip(self.shape, covered, strict=True)
        rows, columns = (size if size < reach else None for size, reach in sizes)
        return Matrix(address=address, stride=self.shape[1], rows=rows, columns=columns)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SideBySide(Matrix):
    height: int

    def position(self, column: Register) -> Register:
        return (column // PANEL).wide() * (self.height * PANEL) + (column % PANEL).wide()


class Panels(Side):
    """Packed weights: (panels, rows, PANEL) words, read as if the panels lay side by side."""

    def matrix(self, address: Register, covered_outer: int, covered_k: int) -> Matrix:
        plain = dataclasses.replace(super().matrix(address, covered_outer, covered_k), stride=PANEL)
        return _SideBySide(**vars(plain), height=self.shape[0])


@dataclasses.dataclass(frozen=True)
class GroupScales(Side):
    """`rows` for each group along k: its scales, and any zero points. A tile has whole groups."""

    rows: int = 1

    @property
    def by_words(self) -> bool:
        return False

    def words[T: (int, Register)](self, outer: T, k: T) -> tuple[T, T]:
        return k // self.per_word[1] * self.rows, outer

    def tile(self, outer: int, k: int, tma: bool) -> Tile:
        rows, columns = self.words(outer, max(k, self.per_word[1]))
        return Tile(rows=rows, columns=columns, dtype=self.dtype, swizzled=False)


# How the kernel reads each format of b: its tiles, its place in memory, and its fragments.
#
# A new format is a class here and a line in `READERS`. The main loop does not change.


# From a row of the staged scales to this thread's value there, for each 8 columns, as a pair.
type ScaleReader = Callable[[int], list[Register]]


@dataclasses.dataclass(frozen=True)
class Dense:
    problem: Problem

    least_warp_n = 16
    paired = False  # Whether `mma`s come in pairs, for the even and the odd of 16 columns.

    @property
    def instructions_per_register(self) -> float:
        """To convert a fragment."""
        return 0

    @property
    def dtype(self) -> str:
        """As `mma` takes the values."""
        return self.problem.dtype

    @property
    def sides(self) -> tuple[Side, ...]:
        """b, and any scales that pass through the pipeline after it."""
        return (Side(self.problem.n, self.problem.k, self.dtype, self.problem.transpose_b),)

    @property
    def copied(self) -> bool:
        """Whether XLA must pad or transpose b first."""
        return self.sides[0].padded or self.sides[0].k_major != self.problem.transpose_b

    @property
    def least_tile_k(self) -> int:
        return 2 * mma_k(self.dtype)

    def arrange(self, b: jax.Array) -> jax.Array:
        side = self.sides[0]
        rows, words = side.shape
        ordered = b if side.k_major == self.problem.transpose_b else b.mT
        return pad_to(ordered, (rows, words * side.per_word[0]))

    def place(self, index: int) -> tuple[int, int | None]:
        """Where a stage's slice lies along k: in a, and in b's tile unless the last one has it."""
        return index * mma_k(self.dtype), index * mma_k(self.dtype)

    def scales(self, index: int, read: ScaleReader, last: Any) -> Any:
        """What `operands` needs of the staged scales. `last` is what the slice before got."""

    def operands(self, index: int, loaded: Sequence[Register], scales: Any) -> Sequence[Register]:
        """A slice's registers as `mma` takes them: two for each 8 columns."""
        return loaded


class EightBit(Dense):
    """`ldmatrix` cannot transpose bytes, so b must have k contiguous."""

    @property
    def dtype(self) -> str:
        return str(self.problem.format.dtype)

    @property
    def sides(self) -> tuple[Side, ...]:
        return (Side(self.problem.n, self.problem.k, self.dtype, k_major=True),)


class Int8(Dense):
    """`ldmatrix` transposes 16-bit words, each of which holds an even and an odd column."""

    least_warp_n = 32
    paired = True

    @property
    def instructions_per_register(self) -> float:
        return 3.5

    @property
    def sides(self) -> tuple[Side, ...]:
        return (Side(self.problem.n, self.problem.k, "uint16", False, per_word=(2, 1)),)

    def operands(self, index: int, loaded: Sequence[Register], scales: Any) -> Sequence[Register]:
        halves = zip(loaded[::2], loaded[1::2], strict=True)
        words = (word >> shift for both in halves for shift in (0, 8) for word in both)
        return [instructions.pair_from_int8(word, self.dtype) for word in words]


class Packed(Dense):
    """A word holds one column at several values of k, so one load serves as many slices."""

    conversion = 3.5  # The instructions of `convert`.

    def convert(self, words: Register, nth: int) -> Register:
        """The nth value of each of the two words, plus the format's excess."""
        return instructions.pair_from_int8(words >> 8 * nth, self.dtype)

    @property
    def format(self) -> formats.Packed:
        format = self.problem.format
        assert isinstance(format, formats.Packed)
        return format

    @property
    def instructions_per_register(self) -> float:
        return self.conversion + bool(self.format.excess(self.dtype)) + bool(self.format.group_size)

    @property
    def sides(self) -> tuple[Side, ...]:
        format, n, k = self.format, round_up(self.problem.n, PANEL), self.problem.k
        words = Panels(n, round_up(k, GROUP), "uint16", False, per_word=(1, format.per_word))
        if not format.group_size:
            return (words,)
        rows = 1 + format.zeros
        return words, GroupScales(n, k, format.scale_dtype, False, (1, format.group_size), rows)

    @property
    def copied(self) -> bool:
        return False

    @property
    def least_tile_k(self) -> int:
        return GROUP

    def arrange(self, b: jax.Array) -> jax.Array:
        return b

    def place(self, index: int) -> tuple[int, int | None]:
        (load, nth), rows = divmod(index, self.format.per_word), GROUP // self.format.per_word
        group, within = divmod(row := load * mma_k(self.dtype), rows)
        return group * GROUP + nth * rows + within, None if nth else row

    def scales(self, index: int, read: ScaleReader, last: Any) -> Any:
        """The scales, and what to add to the converted values first if there are zero points."""
        format = self.format
        if not format.group_size:
            return None
        group, before = (self.place(x)[0] // format.group_size for x in (index, index - 1))
        if index and group == before:
            return last
        if not format.zeros:
            return read(group), None
        excess, minus_one = (
            instructions.constant_pair(x, self.dtype) for x in (-format.excess(self.dtype), -1)
        )
        shifts = [
            instructions.fma_pairs(zero, minus_one, excess, self.dtype)
            for zero in read(2 * group + 1)
        ]
        return read(2 * group), shifts

    def operands(self, index: int, loaded: Sequence[Register], scales: Any) -> Sequence[Register]:
        (factors, shifts), dtype, values = scales or (None, None), self.dtype, []
        excess = self.format.excess(dtype)
        for at, words in enumerate(loaded):
            value = self.convert(words, index % self.format.per_word)
            if shifts or excess:
                shift = shifts[at // 2] if shifts else instructions.constant_pair(-excess, dtype)
                value = instructions.add_pairs(value, shift, dtype)
            values.append(
                instructions.multiply_pairs(value, factors[at // 2], dtype) if factors else value
            )
        return values


class Fp8(Packed):
    """Only Ada and later cards can convert e4m3, so its fields are moved as `fp8.Fp8` explains."""

    conversion = 4.5

    def convert(self, words: Register, nth: int) -> Register:
        return instructions.pair_from_e4m3(words if nth else words << 8, self.dtype)


class Int4(Packed):
    conversion = 1.75

    def convert(self, words: Register, nth: int) -> Register:
        return instructions.splice_bits(words >> 4 * nth, 0xF, formats.BASES[self.dtype][0])


READERS: dict[type, type[Dense]] = {
    formats.Dense: Dense,
    formats.EightBit: EightBit,
    formats.Int8: Int8,
    formats.Packed: Packed,
    formats.Fp8: Fp8,
    formats.Int4: Int4,
}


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


# The reasons to refuse a problem or a plan.


MOST_TILE, MOST_WARP_M, MOST_WARP_N, MOST_ACCUMULATOR_REGISTERS = 256, 128, 64, 128
MOST_BLOCKS = 2**31 - 1
_SHAPE = ("m", "n", "k", "batch", "dtype", "out_dtype", "weights", "transpose_a", "transpose_b")
_FUSED = ("bias", "activation", "residual", "derivative", "saves_linear", "column_sums", "prologue")


def problem_errors(problem: Problem, card: Card) -> Iterator[str]:
    where = f"the sm80 kernel, which runs this on {card.name},"
    if not card.arch.inline_ptx:
        yield "JAX's interpreter cannot run the sm80 kernel; use pallas_bench.emulate"
    if type(problem.format) not in READERS:
        yield f"{where} takes no {problem.weights} weights"
    if problem.dtype in FP8 and not card.arch.fp8:
        yield (
            f"{card.name} is {card.arch.name}, whose tensor cores have no {problem.dtype}: "
            "FP8 by FP8 needs sm_89 or later. FP8 weights from quantize work here"
        )
    if problem.format.scales_both and problem.transpose_a:
        yield f"{where} cannot transpose {problem.dtype} activations"
    for field in dataclasses.fields(problem):
        if field.name not in (*_SHAPE, *_FUSED) and getattr(problem, field.name) != field.default:
            yield f"{where} has no {field.name}"


def tma_errors(problem: Problem, card: Card) -> Iterator[str]:
    if not card.arch.tma:
        yield f"tma=True needs sm_90 or later, and {card.name} is {card.arch.name}"
    if problem.dtype == "float32" and (problem.transpose_a or not problem.transpose_b):
        # Read down their columns, TMA's swizzled tiles would have bank conflicts.
        yield "tma=True needs float32 operands to have k contiguous, as with transpose_b=True"
    if problem.prologue:
        yield "tma=True cannot load a row that the same block has just written"


def tile_errors(plan: Plan) -> Iterator[str]:
    """`tiles` has a meaning only if this finds none."""
    for name in ("tile_m", "tile_n", "tile_k"):
        if (value := getattr(plan, name)).bit_count() != 1 or value > MOST_TILE:
            yield f"{name}={value} must be a power of two up to {MOST_TILE} for the sm80 kernel"
    if plan.tile_k < (least := plan.weights.least_tile_k):
        yield f"tile_k={plan.tile_k} must be at least {least} for these operands"
    if plan.warps not in (4, 8):
        yield f"warps_m={plan.warps_m} and warps_n={plan.warps_n} must make 4 or 8 warps"
    limits = {"m": (MMA_M, MOST_WARP_M), "n": (plan.weights.least_warp_n, MOST_WARP_N)}
    for axis, (least, most) in limits.items():
        tile, warps = (getattr(plan, f"{name}_{axis}") for name in ("tile", "warps"))
        if not least <= tile // warps <= most:
            yield f"tile_{axis}={tile} over warps_{axis}={warps} must be from {least} to {most}"
    if plan.tma and (error := next(tma_errors(plan.problem, plan.card), None)):
        yield error
    if (
        registers := plan.accumulator_registers * (2 if plan.promotion else 1)
    ) > MOST_ACCUMULATOR_REGISTERS:
        tile = f"a {plan.tile_m}x{plan.tile_n} tile on {plan.warps} warps"
        limit = f"the limit is {MOST_ACCUMULATOR_REGISTERS}"
        yield f"{tile} needs {registers} accumulator registers a thread; {limit}"


def stage_errors(plan: Plan) -> Iterator[str]:
    if plan.stages < 2:
        yield f"stages={plan.stages} must be at least 2 for the sm80 kernel"
    yield from plan.smem_errors()
    if plan.split_k > plan.problem.k:
        yield f"split_k={plan.split_k} is more than k={plan.problem.k}"
    if plan.blocks > MOST_BLOCKS:
        yield f"{plan.tile_m}x{plan.tile_n} tiles need {plan.blocks:,} blocks, too many for a grid"
