"""A matmul's operand as TMA sees it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.dtypes import BITS, FLOATS, ITEMSIZE
from pallas_kernels.hardware import Arch
from pallas_kernels.hopper import smem
from pallas_kernels.hopper.smem import transposed
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul import reference

if TYPE_CHECKING:
    from pallas_kernels.matmul.problem import Problem
    from pallas_kernels.matmul.wgmma_plan import Plan


# A matmul's operand as TMA sees it.


@dataclasses.dataclass(frozen=True)
class Operand:
    """`axes` says which index moves the tile along each axis. "outer" is m, or n."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    axes: tuple[Literal["outer", "k", "fixed"], ...]
    dtype: str
    swizzle: int
    copied: bool  # Whether XLA must pad or transpose it first.
    ragged: bool = False  # Whether it has no whole number of tiles, so TMA loads it as plain rows.

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.tile) * ITEMSIZE[self.dtype]

    @property
    def line(self) -> int:
        """The elements that one swizzle pattern spans."""
        return self.swizzle // ITEMSIZE[self.dtype]

    def padded(self) -> "Operand":
        rows, width = self.shape
        shape = round_up(rows, 8), round_up(width, smem.SWIZZLES[0] // ITEMSIZE[self.dtype])
        return dataclasses.replace(self, shape=shape, copied=True, ragged=False)

    def arrange(self, x: jax.Array, k_first: bool) -> jax.Array:
        return pad_to(x if k_first == (self.axes[0] == "k") else x.mT, self.shape)


def pad_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Pads all but the batch axis."""
    extra = [(0, want - have) for want, have in zip(shape, x.shape[1:], strict=True)]
    return x if x.shape[1:] == shape else jnp.pad(x, [(0, 0), *extra])


def matrix(
    outer: int, k: int, tile_outer: int, tile_k: int, dtype: str, k_major: bool, copied: bool
) -> Operand:
    """Pads only rows whose stride TMA cannot take. It fills other ragged edges with 0."""
    itemsize = ITEMSIZE[dtype]
    rows, width = (outer, k) if k_major else (k, outer)
    tile = (tile_outer, tile_k) if k_major else (tile_k, tile_outer)
    ragged = not (smem.rows_tile(rows) and smem.widest_swizzle(width * itemsize))
    swizzle = smem.widest_swizzle(0 if ragged or copied else width * itemsize, tile[1] * itemsize)
    assert swizzle, "the tile was not checked"
    axes: tuple[Literal["outer", "k"], ...] = ("outer", "k") if k_major else ("k", "outer")
    operand = Operand((rows, width), tile, axes, dtype, swizzle, copied, ragged)
    return operand.padded() if copied or width * itemsize % 16 else operand


# Weights in the activations' own type. Other formats extend this one.


# Takes one stage of a, of b and of any scales, and pauses after each `wgmma`. The main loop then
# waits for the one before, so the next fragment is converted while this one multiplies.
type StageMmas = Callable[..., Iterator[None]]
type Groups = Sequence[int | jax.Array]  # The row groups of the tile that a consumer owns.


class Dense:
    name = "dense"  # Stored tuning caches depend on this spelling.
    dtype: str | None = None  # Of the values, if it is not the activations'.
    rank = 2  # Of the array that holds one matrix.
    activations: tuple[str, ...] = FLOATS  # The types that a may have.
    accumulator = "float32"
    scaled = False  # Whether each column has a float32 scale, which the epilogue applies.
    scales_rank = 1
    scales_both = False  # Whether the scales are a pair, for a and for b.
    scale_block: int | None = None  # The rows or columns that may then share a scale.
    by_column = False  # Whether each column of b has its own scale in each such block of k.
    dequantizes = False  # Whether gradients are those of the `dequantized` operands' matmul.
    transposable = True
    # Converted in registers, so it must be `wgmma`'s left operand, and the plan swapped.
    in_registers = False
    paired = False  # Whether accumulators come in pairs, for the even and the odd columns.
    converted_per_cycle = 36  # For the cost model: 3.5 half-rate instructions a register.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dense) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def variants(cls) -> Iterator["Dense"]:
        """Every format of this class. Each has a name of its own."""
        yield cls()

    def matches(self, weights: Any) -> bool:
        return True

    def arrays(self, weights: Any) -> tuple[jax.Array, jax.Array | None]:
        """What the kernel reads: the values, and any scales."""
        return jnp.asarray(weights), None

    def shape(self, weights: Any) -> tuple[int, ...]:
        return jnp.asarray(weights).shape

    def plain(self, values: jax.Array, k: int, n: int) -> jax.Array:
        """The values as an ordinary array, for the gradient of the activations."""
        return values

    def may_exceed(self, dtype: str) -> bool:
        """Whether a weight, with its scale applied, may be too small or too large for `dtype`."""
        return False

    def split_scales(self, dtype: str, scales: Any) -> tuple[list[jax.Array], jax.Array | None]:
        """For activations of `dtype`: the scales that the main loop applies, and the epilogue's."""
        return jax.tree.leaves(scales), None

    def dequantized(
        self, problem: "Problem", a: jax.Array, b: jax.Array, scales: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Both operands in one float type, with their scales applied."""
        return a, b.astype(a.dtype)

    def reference(self, problem: "Problem", a: jax.Array, b: jax.Array, scales: Any) -> jax.Array:
        """The scaled float32 sums, by XLA."""
        return reference.matmul(a, b, problem.transpose_b, jnp.float32)

    def promotion(self, problem: "Problem") -> int | None:
        """The values along k after which the tensor cores' sums move to float32 registers."""
        return None

    def scale_bytes(self, problem: "Problem") -> int:
        """For one matrix."""
        return 0

    def staged_scales(self, problem: "Problem", tile_n: int, tile_k: int) -> list[Operand]:
        """Scales that pass through the pipeline, after a and b."""
        return []

    def bits(self, dtype: str) -> int:
        return BITS[self.dtype or dtype]

    def k_multiple(self, dtype: str) -> int:
        return 32 // ITEMSIZE[dtype]

    def k_major(self, problem: "Problem") -> bool:
        """Whether the kernel reads b with k contiguous. tf32 reads nothing else."""
        return problem.transpose_b or problem.dtype == "float32"

    def operand(self, problem: "Problem", tile_n: int, tile_k: int) -> Operand:
        k_major = self.k_major(problem)
        copied = k_major != problem.transpose_b
        dtype = self.dtype or problem.dtype
        return matrix(problem.n, problem.k, tile_n, tile_k, dtype, k_major, copied)

    def arrange(self, values: jax.Array, problem: "Problem", operand: Operand) -> jax.Array:
        """The values as the operand has them."""
        return operand.arrange(values, k_first=not problem.transpose_b)

    def unroll(self, plan: "Plan") -> int:
        """Stages in one trip of the main loop."""
        return 1

    def mmas(
        self, plan: "Plan", accs: Sequence[Ref], groups: Groups, consumer: jax.Array
    ) -> StageMmas:
        def multiply(*stage: Ref) -> Iterator[None]:
            each = [self.windows(plan, stage, group, pl.ds(0, plan.tile_k)) for group in groups]
            for pairs in zip(*each, strict=True):
                for acc, (left, right) in zip(accs, pairs, strict=True):
                    plgpu.wgmma(acc, left, right)
                    yield

        return multiply

    def windows(
        self, plan: "Plan", stage: Sequence[Ref], group: int | jax.Array, span: Any
    ) -> Iterator[tuple[Ref, Ref]]:
        """The operands of each `wgmma` that one row group takes for a `span` of the stage's k."""
        lines = [op.line for op in plan.operands if op.ragged and op.axes[0] != "k"]
        depth = min([span.size, *lines])

        def window(side: int, outer: pl.Slice, ks: pl.Slice, k_first: bool) -> Ref:
            by_k = plan.operands[side].axes[0] == "k"
            view = stage[side].at[ks, outer] if by_k else stage[side].at[outer, ks]
            return view if by_k == k_first else transposed(view)

        for start in range(span.start, span.start + span.size, depth):
            ks = pl.ds(start, depth)
            yield (
                window(int(plan.swap), pl.ds(group * WGMMA_M, WGMMA_M), ks, k_first=False),
                window(1 - plan.swap, pl.ds(0, plan.columns), ks, k_first=True),
            )


# Plain (k, n) int8 weights, converted exactly to 16-bit floats in registers.
#
# `ldmatrix` moves and transposes 16-bit words only, so int8 weights are loaded as uint16 and
# each word yields two values. Hopper converts integers at a fraction of its logic rate, so
# the bytes are spliced into a float's mantissa instead.


GROUP = 64  # Values along k that are converted together.


class Int8(Dense):
    """A word of a (k, n) array holds an even and an odd column, and each has its accumulator."""

    name = "int8"
    dtype = "int8"
    activations = ("bfloat16", "float16")
    in_registers = paired = True

    def matches(self, weights: Any) -> bool:
        return jnp.asarray(weights).dtype == jnp.int8

    def k_multiple(self, dtype: str) -> int:
        return GROUP

    def k_major(self, problem: "Problem") -> bool:
        return False

    def operand(self, problem: "Problem", tile_n: int, tile_k: int) -> Operand:
        words, copied = math.ceil(problem.n / 2), problem.transpose_b or problem.n % 2 == 1
        return matrix(words, problem.k, tile_n // 2, tile_k, "uint16", False, copied)

    def arrange(self, values: jax.Array, problem: "Problem", operand: Operand) -> jax.Array:
        """XLA makes the view of neighbouring columns as one word for free."""
        k, words = operand.shape
        by_k = values.mT if problem.transpose_b else values
        pairs = pad_to(by_k, (k, 2 * words)).reshape(-1, k, words, 2)
        return lax.bitcast_convert_type(pairs, jnp.uint16)

    def mmas(
        self, plan: "Plan", accs: Sequence[Ref], groups: Groups, consumer: jax.Array
    ) -> StageMmas:
        convert = low_byte_converter(plan.problem.dtype, zero=consumer >> 8)

        def multiply(a: Ref, b: Ref) -> Iterator[None]:
            for start in range(0, plan.tile_k, GROUP):
                ks = pl.ds(start, GROUP)
                tokens = transposed(a.at[:, ks])
                for even, odd, group in zip(accs[::2], accs[1::2], groups, strict=True):
                    words = load_transposed(b.at[ks, pl.ds(group * WGMMA_M, WGMMA_M)])
                    plgpu.wgmma(even, convert(words), tokens)
                    yield
                    plgpu.wgmma(odd, convert(swap_bytes(words)), tokens)
                    yield

        return multiply


def load_transposed(ref: Ref) -> jax.Array:
    return plgpu.load(transposed(ref), layout=plgpu.Layout.WGMMA)


def low_byte_converter(dtype: str, zero: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A function from uint16 words to their low bytes' int8 values, as `dtype`.

    `zero` is a 0 that the compiler cannot fold. `LOP3` takes one immediate, so masking and
    splicing are one instruction only if the other constant sits in a register.
    """

    def as_float(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, dtype)

    if dtype == "float16":
        # 0x6400 is 1024 with a unit last place; flipping the sign bit adds 128.
        biased = (zero + 0x6480).astype(jnp.uint16)
        return lambda words: as_float((words & 0xFF) ^ biased) - 1152
    # 0x4300 is 128 with a unit last place. The sign bit lands in the exponent and makes 256.
    base = (zero + 0x4300).astype(jnp.uint16)
    return lambda words: as_float((words & 0x7F) | base) - as_float((words & 0x80) | base)


def swap_bytes(words: jax.Array) -> jax.Array:
    """One `PRMT` a register, where a 16-bit shift takes three instructions."""
    return lax.optimization_barrier((words >> 8) | (words << 8))


# Weights packed once into the order in which the kernel reads them: int8, and its relatives.


PANEL = 64  # Columns stored together: the rows of one `wgmma`, and one 128-byte line.
GROUP_SIZES = (32, 64, 128)  # The values along k that may share a scale.
# With float16 activations, each column's largest scale is moved to between this and twice this.
# FP8's 448 then stays finite, and a scale that is 2**20 times smaller keeps all of its bits.
LARGEST_FLOAT16_SCALE = 64

type Converter = Callable[[jax.Array, int], jax.Array]  # Gives the nth value of each word.


class Packed(Int8):
    """A uint16 word holds one column at `per_word` values of k, evenly spread over a `GROUP`.

    Without `group_size`, each column has a float32 scale, which the epilogue applies. With it,
    scales are (k / group_size, n), and a row of zero points may follow each row. They pass through
    the pipeline beside the words. Another type overrides the attributes, and the first methods.
    """

    dtype: str
    family = "packed"
    per_word = 2
    largest: float = 127  # What a group's largest magnitude is scaled to.
    limits = (-127, 127)
    takes_zeros = False
    default_group_size: int | None = None
    rank = 3
    transposable = paired = False

    def __init__(
        self, group_size: int | None = None, scale_dtype: str = "float32", zeros: bool = False
    ) -> None:
        self.group_size, self.scale_dtype, self.zeros = group_size, scale_dtype, zeros
        details = [str(group_size), scale_dtype, "zeros" if zeros else ""] if group_size else []
        self.name = "/".join(filter(None, [self.family, *details]))
        self.scaled, self.scales_rank = not group_size, 2 if group_size else 1
        self.dequantizes = self.name != Packed.family

    def rounded(self, x: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(x), *self.limits).astype(jnp.int8)

    def encode(self, values: jax.Array) -> jax.Array:
        """Each value's bits, as uint8."""
        return lax.bitcast_convert_type(values, jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(codes, jnp.int8)

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        """`zero` is a 0 that the compiler cannot fold; see `int8.low_byte_converter`."""
        convert = low_byte_converter(dtype, zero)
        return lambda words, index: convert(swap_bytes(words) if index else words)

    def excess(self, dtype: str) -> int:
        """How far above the true values the converter's lie."""
        return 0

    @classmethod
    def variants(cls) -> Iterator[Dense]:
        yield cls()
        zeros = (False, True) if cls.takes_zeros else (False,)
        yield from itertools.starmap(cls, itertools.product(GROUP_SIZES, FLOATS, zeros))

    def matches(self, weights: Any) -> bool:
        return isinstance(weights, QuantizedWeights) and weights._format == self

    def arrays(self, weights: Any) -> tuple[jax.Array, jax.Array]:
        return weights._words, weights._scales

    def shape(self, weights: Any) -> tuple[int, ...]:
        return weights.shape

    def pack(self, values: jax.Array, scales: jax.Array, zeros: Any = None) -> "QuantizedWeights":
        *batch, k, n = values.shape
        tall, wide, bits = round_up(k, GROUP), round_up(n, PANEL), 16 // self.per_word
        codes = self.encode(pad_to(values.reshape(math.prod(batch), k, n), (tall, wide)))
        parts = codes.astype(jnp.uint16).reshape(
            *batch, tall // GROUP, self.per_word, GROUP // self.per_word, wide // PANEL, PANEL
        )
        shifted = (part << bits * nth for nth, part in enumerate(jnp.unstack(parts, axis=-4)))
        words = jnp.moveaxis(functools.reduce(jnp.bitwise_or, shifted), -2, -4)
        words = words.reshape(*batch, wide // PANEL, tall // self.per_word, PANEL)
        if self.zeros:
            both = jnp.stack([scales, zeros.astype(scales.dtype)], axis=-2)
            scales = both.reshape(*batch, 2 * scales.shape[-2], n)
        scales = jnp.pad(scales, [*[(0, 0)] * (scales.ndim - 1), (0, wide - n)])
        return QuantizedWeights(words, scales, k, n, self)

    def plain(self, values: jax.Array, k: int, n: int) -> jax.Array:
        *batch, panels, rows, _ = values.shape
        tall, bits = rows * self.per_word, 16 // self.per_word
        words = values.reshape(*batch, panels, tall // GROUP, GROUP // self.per_word, PANEL)
        parts = [(words >> bits * nth) & (2**bits - 1) for nth in range(self.per_word)]
        codes = jnp.moveaxis(jnp.stack(parts, axis=-3).astype(jnp.uint8), -5, -2)
        return self.decode(codes.reshape(*batch, tall, panels * PANEL))[..., :k, :n]

    def may_exceed(self, dtype: str) -> bool:
        """Integers times float16 scales are float16 weights, as in a GPTQ or AWQ checkpoint."""
        integers = jnp.issubdtype(self.dtype, jnp.integer)
        return dtype == "float16" and not (integers and self.scale_dtype == "float16")

    def split_scales(self, dtype: str, scales: Any) -> tuple[list[jax.Array], jax.Array | None]:
        """A group's scale is applied in `dtype`. If that is too narrow, a power of two is factored
        out of each column, and the epilogue applies it in float32.
        """
        if not self.group_size:
            return [], scales
        if not self.may_exceed(dtype):
            return [scales], None
        is_scale = jnp.arange(scales.shape[-2])[:, None] % (1 + self.zeros) == 0
        wide = scales.astype(jnp.float32)
        largest = jnp.where(is_scale, abs(wide), 0).max(axis=-2)
        exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
        power = lax.bitcast_convert_type(exponent, jnp.float32)
        factor = jnp.maximum(power / LARGEST_FLOAT16_SCALE, jnp.finfo(jnp.float32).tiny)
        relative = jnp.where(is_scale, wide / factor[..., None, :], wide)
        return [relative.astype(scales.dtype)], factor

    def dequantized(
        self, problem: "Problem", a: jax.Array, b: jax.Array, scales: Any
    ) -> tuple[jax.Array, jax.Array]:
        """tf32 has float16's precision and float32's range, so it replaces a narrow float16."""
        a = a.astype(jnp.float32) if self.may_exceed(a.dtype.name) else a
        return a, QuantizedWeights(b, scales, problem.k, problem.n, self).dequantize(a.dtype)

    def reference(self, problem: "Problem", a: jax.Array, b: jax.Array, scales: Any) -> jax.Array:
        if self.group_size:
            return jnp.matmul(
                *self.dequantized(problem, a, b, scales), preferred_element_type=jnp.float32
            )
        values = self.plain(b, problem.k, problem.n)
        return super().reference(problem, a, values, None) * scales[:, None, : problem.n]

    def k_multiple(self, dtype: str) -> int:
        return max(GROUP, self.group_size or 0)

    def scale_bytes(self, problem: "Problem") -> int:
        return self._scale_rows(problem.k) * problem.n * ITEMSIZE[self.scale_dtype]

    def operand(self, problem: "Problem", tile_n: int, tile_k: int) -> Operand:
        shape = (math.ceil(problem.n / PANEL), round_up(problem.k, GROUP) // self.per_word, PANEL)
        tile = (tile_n // PANEL, tile_k // self.per_word, PANEL)
        return Operand(shape, tile, ("outer", "k", "fixed"), "uint16", 128, copied=False)

    def staged_scales(self, problem: "Problem", tile_n: int, tile_k: int) -> list[Operand]:
        if not self.group_size:
            return []
        shape = self._scale_rows(problem.k), round_up(problem.n, PANEL)
        tile = self._scale_rows(tile_k), tile_n
        return [Operand(shape, tile, ("k", "outer"), self.scale_dtype, 0, copied=False)]

    def _scale_rows(self, k: int) -> int:
        return k // self.group_size * (1 + self.zeros) if self.group_size else 1

    def arrange(self, values: jax.Array, problem: "Problem", operand: Operand) -> jax.Array:
        return values

    def unroll(self, plan: "Plan") -> int:
        """A running `wgmma` still reads its registers, so a trip needs two sets to alternate."""
        return 2 if plan.consumer_rows == PANEL and plan.tile_k == GROUP else 1

    def mmas(
        self, plan: "Plan", accs: Sequence[Ref], groups: Groups, consumer: jax.Array
    ) -> StageMmas:
        dtype, depth = plan.problem.dtype, GROUP // self.per_word
        convert, excess = self.converter(plan.card.arch, dtype, consumer >> 8), self.excess(dtype)

        def multiply(a: Ref, b: Ref, *scales: Ref) -> Iterator[None]:
            @functools.cache
            def per_column(row: int, panel: int, plus: int = 0) -> jax.Array:
                window = scales[0].at[row, pl.ds(groups[panel] * PANEL, PANEL)]
                vector = plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
                vector = vector.astype(dtype) + plus if plus else vector.astype(dtype)
                wide = lax.broadcast_in_dim(vector, (PANEL, depth), [0])
                return plgpu.layout_cast(wide, plgpu.Layout.WGMMA)

            def weights(words: jax.Array, nth: int, start: int, panel: int) -> jax.Array:
                x, row = convert(words, nth), self._scale_rows(start + nth * depth)
                if excess or self.zeros:
                    x -= per_column(row + 1, panel, excess) if self.zeros else excess
                return x * per_column(row, panel) if self.group_size else x

            for start in range(0, plan.tile_k, GROUP):
                tokens = transposed(a.at[:, pl.ds(start, GROUP)])
                for panel, (acc, group) in enumerate(zip(accs, groups, strict=True)):
                    words = load_transposed(b.at[group, pl.ds(start // self.per_word, depth)])
                    parts = [weights(words, nth, start, panel) for nth in range(self.per_word)]
                    plgpu.wgmma(acc, jnp.concatenate(parts, axis=1), tokens)
                    yield

        return multiply


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """A (..., k, n) matrix as `(values - zeros) * scales`. Make one with `quantize`.

    It is a pytree. The layout of its leaves is private: a block streams one contiguous panel,
    and a thread's bytes arrive where `wgmma` wants them, with no shuffle.
    """

    _words: jax.Array  # (..., n / PANEL, k / per_word, PANEL) uint16, padded with zeros
    _scales: jax.Array  # As `Packed` describes them, padded likewise
    _k: int = dataclasses.field(metadata={"static": True})
    _n: int = dataclasses.field(metadata={"static": True})
    _format: Packed = dataclasses.field(default=Packed(), metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._words.shape[:-3], self._k, self._n)

    @property
    def group_size(self) -> int | None:
        """How many values along k share a scale, unless all do."""
        return self._format.group_size

    @property
    def scales(self) -> jax.Array:
        """(..., n) in float32, or with groups (..., k / group_size, n)."""
        scales = self._scales[..., : self._n]
        return scales[..., ::2, :] if self._format.zeros else scales

    @property
    def zeros(self) -> jax.Array | None:
        """The int8 zero points, in the scales' shape, if there are any."""
        return self._scales[..., 1::2, : self._n].astype(jnp.int8) if self._format.zeros else None

    @property
    def values(self) -> jax.Array:
        """The (..., k, n) values, unpacked into a new array. int4 comes as int8, from -8 to 7."""
        return self._format.plain(self._words, self._k, self._n)

    def dequantize(self, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
        values = self.values.astype(jnp.float32)
        if self.group_size:
            groups = self._k // self.group_size, self.group_size
            values = values.reshape(*self.shape[:-2], *groups, self._n)
        if (zeros := self.zeros) is not None:
            values -= zeros[..., None, :].astype(jnp.float32)
        values *= self.scales[..., None, :].astype(jnp.float32)
        return values.reshape(*values.shape[: len(self.shape) - 2], self._k, self._n).astype(dtype)


# FP8 (e4m3) weights for 16-bit activations, converted exactly in registers.


EXPONENT_BITS, EXPONENT_BIAS = 4, 7


class Fp8(Packed):
    """Hopper converts e4m3 to float16 only, and slowly. So its fields are moved to their places in
    the wider float, and one multiplication corrects the exponent's bias.

    That reads NaN as 480, so `quantize` gives NaN to the scale of such a value.
    """

    family = "fp8"
    dtype = "float8_e4m3fn"
    largest = 448
    limits = (-448, 448)

    def rounded(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, *self.limits).astype(self.dtype)

    def encode(self, values: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(values, jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(codes, self.dtype)

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        wide = jnp.finfo(dtype)
        gap, rebias = wide.nexp - EXPONENT_BITS, 2.0 ** (wide.maxexp - 1 - EXPONENT_BIAS)

        def convert(words: jax.Array, index: int) -> jax.Array:
            if not arch.inline_ptx:  # The interpreter's CPU would flush the subnormals below.
                return self.decode((words >> 8 * index).astype(jnp.uint8)).astype(dtype)
            up = 0 if index else 8
            sign = mosaic.shift_right(arch, words, -up) & 0x8000
            rest = mosaic.shift_right(arch, words, gap - up) & (0x7F00 >> gap)
            return lax.bitcast_convert_type(sign | rest, dtype) * rebias

        return convert


# int4 weights, four to a word, with a scale and perhaps a zero point for each group along k.


# Floats with a unit last place, as bits and as a value. A nibble goes into the mantissa.
BASES = {"bfloat16": (0x4300, 128), "float16": (0x6400, 1024)}


class Int4(Packed):
    """A nibble holds its value plus 8. One subtraction removes that, the base and the zero."""

    family = dtype = "int4"
    per_word = 4
    largest = 7.5  # Halfway, since rounding reaches both -8 and 7 within half a step.
    limits = (-8, 7)
    takes_zeros = True
    default_group_size = 128
    converted_per_cycle = 48

    def encode(self, values: jax.Array) -> jax.Array:
        return (values + 8).astype(jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int8) - 8

    def excess(self, dtype: str) -> int:
        return BASES[dtype][1] + 8

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        base = (zero + BASES[dtype][0]).astype(jnp.uint16)
        return lambda words, index: lax.bitcast_convert_type(
            (mosaic.shift_right(arch, words, 4 * index) & 0xF) | base, dtype
        )


# Both operands in FP8 or int8, which tensor cores multiply as they are, each with its scales.


FP8 = ("float8_e4m3fn", "float8_e5m2")
TYPES = (*FP8, "int8")
BLOCK = 128  # The values along an axis that share a scale, and those summed before promotion.
INT32_TERMS = 2**17  # So many products of -128 and -128 overflow.

# Of a and of b, each as (batch, outer, k). An axis has 1 scale, or one for each block, or,
# along m or n, one for each value.
type Scales = tuple[jax.Array, jax.Array]


class EightBit(Dense):
    """`dtype` is b's. With `blocks`, scales may change along k, or only every 128 rows.

    With `by_column` too, each of b's columns has its own scale in each block of k.
    """

    dtype: str
    dequantizes = scales_both = True
    scales_rank = 2

    def __init__(self, dtype: str, blocks: bool, by_column: bool = False) -> None:
        self.dtype, self.blocks, self.by_column = dtype, blocks, by_column
        self.name = f"{dtype}/{'blocks' if blocks else 'scaled'}" + "/columns" * by_column
        self.activations = FP8 if dtype in FP8 else (dtype,)
        self.accumulator = "float32" if dtype in FP8 else "int32"
        self.scale_block = BLOCK if blocks else None

    @classmethod
    def variants(cls) -> Iterator[Dense]:
        forms = (False, False), (True, False), (True, True)
        return (cls(dtype, *form) for dtype, form in itertools.product(TYPES, forms))

    def matches(self, weights: Any) -> bool:
        return False  # The activations' type chooses this format.

    def promotion(self, problem: "Problem") -> int | None:
        """Hopper sums FP8 products in only about 14 bits."""
        exact = self.dtype == "int8" and problem.k < INT32_TERMS
        return None if exact and not self.blocks else BLOCK

    def k_multiple(self, dtype: str) -> int:
        return BLOCK

    def k_major(self, problem: "Problem") -> bool:
        return True

    def scale_bytes(self, problem: "Problem") -> int:
        n = problem.n if self.by_column else math.ceil(problem.n / BLOCK)
        return 4 * (problem.m + n) * math.ceil(problem.k / BLOCK) if self.blocks else 0

    def dequantized(
        self, problem: "Problem", a: jax.Array, b: jax.Array, scales: Scales
    ) -> tuple[jax.Array, jax.Array]:
        b = scaled(b, scales[1]) if problem.transpose_b else scaled(b.mT, scales[1]).mT
        return scaled(a, scales[0]).astype(jnp.bfloat16), b.astype(jnp.bfloat16)

    def reference(self, problem: "Problem", a: jax.Array, b: jax.Array, scales: Scales) -> Any:
        b = b if problem.transpose_b else b.mT
        if self.blocks or problem.k >= INT32_TERMS:
            return scaled(a, scales[0]) @ scaled(b, scales[1]).mT
        a, b = (jnp.broadcast_to(x, (problem.batch, *x.shape[1:])) for x in (a, b))
        dimensions = ((2,), (2,)), ((0,), (0,))
        total = jax.lax.dot_general(a, b, dimensions, preferred_element_type=self.accumulator)
        return total.astype(jnp.float32) * scales[0] * scales[1].mT


def scaled(x: jax.Array, scales: jax.Array) -> jax.Array:
    """A (..., outer, k) operand's values, in float32."""
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, x.shape[axis]):
            repeated = jnp.repeat(scales, BLOCK, axis)
            scales = jax.lax.slice_in_dim(repeated, 0, x.shape[axis], axis=axis)
    return x.astype(jnp.float32) * scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InOperandOrder:
    """Scales whose axes are known to be their operand's, whatever shape a device's part has."""

    values: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def in_operand_order(scales: Any, b: tuple[int, ...]) -> InOperandOrder:
    """The scales of a (..., n, k) `b`. Other libraries take (1, n) for its columns. Where n is
    k / 128, that is also the shape of its blocks, so it is always refused.
    """
    if isinstance(scales, InOperandOrder):
        return scales
    scales, (*batch, n, k) = jnp.asarray(scales), b
    if scales.ndim == len(b) and n > 1 and scales.shape[-2:] == (1, n):
        raise ValueError(
            f"with transpose_b, scales of shape {scales.shape} could be for b's columns or for "
            f"blocks along k; give columns as {(*batch, n)}, or broadcast blocks to "
            f"{(*batch, n, math.ceil(k / BLOCK))}"
        )
    return InOperandOrder(scales)


def checked_scales(
    given: Any, a: tuple[int, ...], b: tuple[int, ...], transpose_b: bool
) -> tuple[Scales, bool]:
    """`matmul`'s argument for operands of these shapes, and whether it has blocks."""
    given = (1.0, 1.0) if given is None else given
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError("scales must be a pair: those of a, and those of b")
    of_a, of_b = (1.0 if scales is None else scales for scales in given)
    of_b = in_operand_order(of_b, b).values if transpose_b else of_b
    sides = _one_side("a", of_a, a, k_last=True), _one_side("b", of_b, b, k_last=transpose_b)
    return (sides[0][0], sides[1][0]), sides[0][1] or sides[1][1]


def _one_side(name: str, given: Any, shape: tuple[int, ...], k_last: bool) -> tuple[Any, bool]:
    """The rank says what the axes are: with fewer than the operand has, none is along k."""
    scales = jnp.asarray(given)
    if scales.dtype.name not in (*FLOATS, "float64") and not scales.weak_type:
        raise TypeError(f"the scales of {name} must be floats, not {scales.dtype}")
    if len(shape) == 1:
        shape, k_last = (1, *shape), True
        scales = scales[None] if scales.ndim == 1 else scales
    batch, (outer, k) = shape[:-2], shape[-2:] if k_last else shape[:-3:-1]
    blocks, found = (math.ceil(outer / BLOCK), math.ceil(k / BLOCK)), scales.shape
    if scales.ndim < 2 or scales.ndim == len(shape) - 1:
        scales = jnp.atleast_1d(scales)[..., None]
        fits = scales.shape[-2] in (1, outer)
    else:
        scales = scales if k_last else scales.mT
        fits = scales.shape[-2] in (1, outer, blocks[0]) and scales.shape[-1] in (1, blocks[1])
        fits &= scales.ndim == len(shape)
    leading = zip(scales.shape[-3::-1], batch[::-1], strict=False)
    if not (fits and scales.ndim <= len(shape) and all(x in (1, y) for x, y in leading)):
        forms = [(*batch, *(x if k_last else x[::-1])) for x in ((outer, blocks[1]), blocks)]
        raise ValueError(
            f"the scales of {name} must have shape () for the tensor, {(*batch, outer)} for each "
            f"{'row' if name == 'a' else 'column'}, {forms[0]} for blocks of 1x{BLOCK} or "
            f"{forms[1]} for blocks of {BLOCK}x{BLOCK}, not {found}"
        )
    return scales.astype(jnp.float32), scales.shape[-2:] not in ((1, 1), (outer, 1))


# The forms that a matmul's operands can take. A new one is a file here, and a name below.


PACKED = (Packed, Fp8, Int4)  # What `quantize` can make.
FORMATS: dict[str, Dense] = {
    one.name: one for kind in (*PACKED, EightBit, Int8, Dense) for one in kind.variants()
}


def of(weights: Any) -> Dense:
    """For activations in floats of 16 bits or more."""
    return next(one for one in FORMATS.values() if one.matches(weights))
