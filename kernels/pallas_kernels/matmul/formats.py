"""The formats that a matmul's weights can have, with one class for each.

| Class | b is | Its values reach the tensor cores |
|---|---|---|
| `Dense` | An array in a's type | As they are |
| `EightBit` | An FP8 or int8 array, and so is a | As they are |
| `Int8` | An int8 array, and a has 16 bits | Converted in registers |
| `PackedInt8`, `Fp8`, `Int4` | The result of `quantize` | Converted in registers |

A format says how its values are stored, how each generation's kernel loads them, and how they are
converted. The kernels issue the multiplications. `Format`, `PlainArray`, `Native`, `Converted` and
`Packed` are abstract, so a format that lacks a part cannot be made. docs/architecture.md says how
to add one.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn, Protocol, Self, final

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.dtypes import BITS, FLOATS, ITEMSIZE
from pallas_kernels.hardware import WARP, Arch
from pallas_kernels.hopper.smem import transposed
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul import reference
from pallas_kernels.matmul.operands import PANEL, GroupScales, Operand, Panels, Side, matrix, pad_to
from pallas_kernels.thread import registers
from pallas_kernels.thread.instructions import (
    CHUNK,
    add_pairs,
    constant_pair,
    fma_pairs,
    load_matrices,
    load_shared_twice,
    mma_k,
    multiply_pairs,
    pair_from_e4m3,
    pair_from_int8,
    splice_bits,
)
from pallas_kernels.thread.registers import Register
from pallas_kernels.thread.tiles import LINE

GROUP = 64  # The values along k that are converted together.
GROUP_SIZES = (32, 64, 128)  # The numbers of values along k that may share a scale.
MOST_ZERO = 16  # The largest magnitude of a zero point.
# With float16 activations, each column's largest scale is moved to between this and twice this.
# FP8's 448 then stays finite, and a scale that is 2**20 times smaller keeps all of its bits.
LARGEST_FLOAT16_SCALE = 64

FP8 = ("float8_e4m3fn", "float8_e5m2")
TYPES = (*FP8, "int8")  # Those that `EightBit` takes.
BLOCK = 128  # With two 8-bit operands, the values along an axis that may share a scale.
INT32_TERMS = 2**17  # An int32 sum of this many products of -128 and -128 overflows.

# A format's scales are None, one array for b, or a pair of arrays for a and b. Which of these it
# is depends on the format.
type Scales = jax.Array | tuple[jax.Array, jax.Array] | None
# The 64-row groups of a tile that one `wgmma` consumer owns.
type Groups = Sequence[int | jax.Array]
# Takes uint16 words and an index, and returns each word's value of that index, as a 16-bit float.
type Converter = Callable[[jax.Array, int], jax.Array]
# Takes a row of the staged scales, and returns this thread's value for each 8 columns, as a pair.
type ScaleReader = Callable[[int], list[Register]]


def weight_scales(scales: Scales) -> jax.Array:
    """Narrows the type of scales that belong to a format which scales only b."""
    assert scales is not None and not isinstance(scales, tuple)
    return scales


def scale_pair(scales: Scales) -> tuple[jax.Array, jax.Array]:
    """Narrows the type of scales that belong to a format which scales a and b."""
    assert isinstance(scales, tuple)
    return scales


class Dimensions(Protocol):
    """What a format needs to know about a matmul. `dtype` is the type of a."""

    @property
    def m(self) -> int: ...
    @property
    def n(self) -> int: ...
    @property
    def k(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def transpose_b(self) -> bool: ...


class SliceScales(NamedTuple):
    """A thread's scales for one `mma.sync` along k, as a pair of floats for each 8 columns."""

    factors: list[Register]
    shifts: list[Register] | None  # With zero points, what is added before the multiplication.


class Format(abc.ABC):
    """What the API, the gradients and the kernels ask of every format.

    Attributes:
      name: The format's name in a `Problem`. Stored tuning caches depend on its spelling.
      activations: The types that a may have.
      accumulator: The type in which the tensor cores sum.
      rank: The number of axes in the array that holds one matrix.
      scales_rank: The number of axes in the scales of one matrix.
      transposable: Whether b may be given as (n, k).
      scaled: Whether each column has one float32 scale, which the epilogue applies.
      scales_both: Whether the scales are a pair, for a and for b.
      scale_block: With such a pair, the number of rows or columns that may share a scale.
      by_column: Whether each column of b then has its own scale in each block of k.
      dequantizes: Whether the gradients are those of the matmul of the `dequantized` operands.
      paired: Whether a 16-bit word holds an even and an odd column, each with its own accumulator.
      converted_per_cycle: For the cost model, the values that one SM converts in a cycle.
    """

    name: str
    activations: tuple[str, ...]
    accumulator = "float32"
    rank: int
    scales_rank = 1
    transposable: bool
    scaled = False
    scales_both = False
    scale_block: int | None = None
    by_column = False
    dequantizes = False
    paired = False
    converted_per_cycle = 36  # That is 3.5 half-rate instructions for each register.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def variants(cls) -> Iterator[Self]:
        """Yields every format of this class. Each has a name of its own."""
        yield cls()

    @property
    @abc.abstractmethod
    def dtype(self) -> str | None:
        """The type of the values, or None if it is the type of a."""

    @property
    def in_registers(self) -> bool:
        """Whether the kernel converts the values. They must then be the MMA's left operand."""
        return isinstance(self, Converted)

    # Storage.

    @abc.abstractmethod
    def arrays(self, weights: Any) -> tuple[jax.Array, jax.Array | None]:
        """Takes b as the user gave it. Returns the stored values, and any scales."""

    @abc.abstractmethod
    def shape(self, weights: Any) -> tuple[int, ...]:
        """Takes b as the user gave it. Returns the shape of the matrices that it stands for."""

    @abc.abstractmethod
    def bits(self, dtype: str) -> int:
        """Returns the bits that one value takes, if a has this type."""

    @abc.abstractmethod
    def unpack(self, stored: jax.Array, k: int, n: int) -> jax.Array:
        """Returns the stored values as an ordinary array, without their scales."""

    # Scales. These defaults are for a format that has none.

    def split_scales(self, dtype: str, scales: Scales) -> tuple[list[jax.Array], jax.Array | None]:
        """Returns the scales that the main loop applies, and those that the epilogue applies."""
        return jax.tree.leaves(scales), None

    def scale_bytes(self, problem: Dimensions) -> int:
        """Returns the size of one matmul's scales."""
        return 0

    def may_exceed(self, dtype: str) -> bool:
        """Says whether a weight times its scale may be too small or too large for `dtype`."""
        return False

    def promotion(self, problem: Dimensions) -> int | None:
        """Returns how many values along k the tensor cores may sum, if there is a limit.

        The kernel then scales their sum, and adds it to a total in float32 registers.
        """
        return None

    # The same matmul in XLA's operations.

    @abc.abstractmethod
    def dequantized(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> tuple[jax.Array, jax.Array]:
        """Returns both operands in one float type, with their scales applied."""

    @abc.abstractmethod
    def reference(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> jax.Array:
        """Returns the product in float32, with the scales applied."""

    # How the `wgmma` and `tcgen05` kernels load b.

    @abc.abstractmethod
    def k_multiple(self, dtype: str) -> int:
        """Returns the number that `tile_k` must be a multiple of."""

    @abc.abstractmethod
    def k_major(self, problem: Dimensions) -> bool:
        """Says whether the kernel reads b with k contiguous."""

    @abc.abstractmethod
    def operand(self, problem: Dimensions, tile_n: int, tile_k: int) -> Operand:
        """Describes b for TMA."""

    @abc.abstractmethod
    def arrange(self, stored: jax.Array, problem: Dimensions, operand: Operand) -> jax.Array:
        """Gives the stored values the shape and the type that `operand` describes."""

    def staged_scales(self, problem: Dimensions, tile_n: int, tile_k: int) -> list[Operand]:
        """Describes any scales that pass through the pipeline, after a and b."""
        return []

    # How the `mma.sync` kernel loads b. A slice is the part of a stage that one `mma` sums over.

    @abc.abstractmethod
    def mma_sides(self, problem: Dimensions) -> tuple[Side, ...]:
        """Describes b, and any scales that pass through the pipeline after it."""

    @abc.abstractmethod
    def mma_least_tile_k(self, dtype: str) -> int:
        """Returns the smallest `tile_k` that the kernel can use."""

    @abc.abstractmethod
    def mma_slice(self, dtype: str, index: int) -> tuple[int, int | None]:
        """Returns where a slice starts along k, in the tile of a and in the tile of b.

        The second is None if the words that were loaded for the slice before hold this one too.
        """

    def mma_scales(
        self, dtype: str, index: int, read: ScaleReader, previous: SliceScales | None
    ) -> SliceScales | None:
        """Reads any staged scales of a slice, unless they are those of the previous slice."""
        return None

    @abc.abstractmethod
    def mma_fragments(
        self, dtype: str, index: int, words: Sequence[Register], scales: SliceScales | None
    ) -> Sequence[Register]:
        """Turns the loaded words into a slice's operands: two registers for each 8 columns."""

    @abc.abstractmethod
    def mma_instructions(self, dtype: str) -> float:
        """For the cost model, returns the instructions of `mma_fragments` for one register."""


class PlainArray(Format):
    """A format whose weights are an ordinary (k, n) or (n, k) array."""

    rank = 2
    transposable = True

    def arrays(self, weights: ArrayLike) -> tuple[jax.Array, None]:
        return jnp.asarray(weights), None

    def shape(self, weights: ArrayLike) -> tuple[int, ...]:
        return jnp.asarray(weights).shape

    def bits(self, dtype: str) -> int:
        return BITS[self.dtype or dtype]

    def unpack(self, stored: jax.Array, k: int, n: int) -> jax.Array:
        return stored

    def dequantized(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> tuple[jax.Array, jax.Array]:
        return a, b.astype(a.dtype)

    def reference(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> jax.Array:
        return reference.matmul(a, b, problem.transpose_b, jnp.float32)

    def mma_least_tile_k(self, dtype: str) -> int:
        return 2 * mma_k(dtype)

    def mma_slice(self, dtype: str, index: int) -> tuple[int, int]:
        start = index * mma_k(dtype)
        return start, start


class Native(PlainArray):
    """A format whose values the tensor cores multiply as they are."""

    def operand(self, problem: Dimensions, tile_n: int, tile_k: int) -> Operand:
        k_major = self.k_major(problem)
        copied = k_major != problem.transpose_b
        dtype = self.dtype or problem.dtype
        return matrix(problem.n, problem.k, tile_n, tile_k, dtype, k_major, copied)

    def arrange(self, stored: jax.Array, problem: Dimensions, operand: Operand) -> jax.Array:
        return operand.arrange(stored, k_first=not problem.transpose_b)

    def mma_fragments(
        self, dtype: str, index: int, words: Sequence[Register], scales: SliceScales | None
    ) -> Sequence[Register]:
        return words

    def mma_instructions(self, dtype: str) -> float:
        return 0


class Converted(Format):
    """A format whose values are converted to a's 16-bit type in registers, exactly.

    `ldmatrix` moves and transposes only 16-bit words, so each word holds several values. The
    conversions splice their bits into a float, because `cvt` runs at a fraction of the logic rate.
    """

    activations = ("bfloat16", "float16")

    @abc.abstractmethod
    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        """Returns the conversion in Pallas operations, for the `wgmma` kernel.

        `zero` is a 0 that the compiler cannot fold. `LOP3` takes only one immediate, so masking
        and splicing are one instruction only if `zero` keeps the other constant in a register.
        """

    @abc.abstractmethod
    def convert_register(self, dtype: str, words: Register, index: int) -> Register:
        """Converts the value of that index in both of a register's words.

        This is the conversion in one thread's code, for the `mma.sync` and `tcgen05` kernels.
        """

    @abc.abstractmethod
    def wgmma_fragments(
        self, dtype: str, convert: Converter, stage: Sequence[Ref], groups: Groups, tile_k: int
    ) -> Iterator[jax.Array]:
        """Yields a stage's (64, GROUP) left operands: one for each accumulator, then on along k.

        `stage` has the tile of b, and that of any scales.
        """

    @abc.abstractmethod
    def tcgen05_fragments(
        self,
        dtype: str,
        stage: Sequence[Register],
        column: Register,
        k: int,
        tile_n: int,
        tile_k: int,
    ) -> list[Register]:
        """Converts a warp's 16 columns from `column` on, at `GROUP` values from `k` on.

        `stage` has the addresses of the tile of b, and of any scales. Each register holds two
        neighbours along k, and the registers alternate between the upper and the lower 8 columns.
        """


@final
class Dense(Native):
    """Weights in the type of the activations."""

    name = "dense"
    dtype = None
    activations = FLOATS

    def k_multiple(self, dtype: str) -> int:
        return 32 // ITEMSIZE[dtype]

    def k_major(self, problem: Dimensions) -> bool:
        """tf32 instructions read only operands with k contiguous."""
        return problem.transpose_b or problem.dtype == "float32"

    def mma_sides(self, problem: Dimensions) -> tuple[Side, ...]:
        return (Side(problem.n, problem.k, problem.dtype, k_major=problem.transpose_b),)


@final
class EightBit(Native):
    """Both operands in FP8 or both in int8, each with its own scales.

    The scales of each operand are (batch, outer, k). Along an axis there is one scale, or one for
    each `BLOCK` values. Along m or n there may also be one for each value.

    Args:
      dtype: The type of b.
      blocks: Whether some scales change along k, or are shared by `BLOCK` rows or columns.
      by_column: Whether each column of b has its own scale in each block of k.
    """

    dequantizes = True
    scales_both = True
    scales_rank = 2

    def __init__(self, dtype: str, blocks: bool, by_column: bool = False) -> None:
        self._dtype, self.blocks, self.by_column = dtype, blocks, by_column
        self.name = f"{dtype}/{'blocks' if blocks else 'scaled'}{'/columns' if by_column else ''}"
        self.activations = FP8 if dtype in FP8 else (dtype,)
        self.accumulator = "float32" if dtype in FP8 else "int32"
        self.scale_block = BLOCK if blocks else None

    @classmethod
    def variants(cls) -> Iterator[Self]:
        for dtype in TYPES:
            yield cls(dtype, blocks=False)
            yield cls(dtype, blocks=True)
            yield cls(dtype, blocks=True, by_column=True)

    @property
    def dtype(self) -> str:
        return self._dtype

    def scale_bytes(self, problem: Dimensions) -> int:
        n = problem.n if self.by_column else math.ceil(problem.n / BLOCK)
        return 4 * (problem.m + n) * math.ceil(problem.k / BLOCK) if self.blocks else 0

    def promotion(self, problem: Dimensions) -> int | None:
        """Hopper sums FP8 products in only about 14 bits, and a long int32 sum could overflow."""
        exact = self.dtype == "int8" and problem.k < INT32_TERMS
        return None if exact and not self.blocks else BLOCK

    def dequantized(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> tuple[jax.Array, jax.Array]:
        a_scales, b_scales = scale_pair(scales)
        b = scaled(b, b_scales) if problem.transpose_b else scaled(b.mT, b_scales).mT
        return scaled(a, a_scales).astype(jnp.bfloat16), b.astype(jnp.bfloat16)

    def reference(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> jax.Array:
        a_scales, b_scales = scale_pair(scales)
        b = b if problem.transpose_b else b.mT
        if self.blocks or problem.k >= INT32_TERMS:
            return scaled(a, a_scales) @ scaled(b, b_scales).mT
        batch = max(len(a), len(b))
        a, b = (jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in (a, b))
        dimensions = ((2,), (2,)), ((0,), (0,))
        total = lax.dot_general(a, b, dimensions, preferred_element_type=self.accumulator)
        return total.astype(jnp.float32) * a_scales * b_scales.mT

    def k_multiple(self, dtype: str) -> int:
        return BLOCK

    def k_major(self, problem: Dimensions) -> bool:
        return True

    def mma_sides(self, problem: Dimensions) -> tuple[Side, ...]:
        """`ldmatrix` cannot transpose bytes, so b must have k contiguous."""
        return (Side(problem.n, problem.k, self.dtype, k_major=True),)


@final
class Int8(PlainArray, Converted):
    """An ordinary int8 array. It is read as (k, n / 2) words, of an even and an odd column."""

    name = "int8"
    dtype = "int8"
    paired = True

    def k_multiple(self, dtype: str) -> int:
        return GROUP

    def k_major(self, problem: Dimensions) -> bool:
        return False

    def operand(self, problem: Dimensions, tile_n: int, tile_k: int) -> Operand:
        words = math.ceil(problem.n / 2)
        copied = problem.transpose_b or problem.n % 2 == 1
        return matrix(words, problem.k, tile_n // 2, tile_k, "uint16", False, copied)

    def arrange(self, stored: jax.Array, problem: Dimensions, operand: Operand) -> jax.Array:
        """XLA needs no copy to view two neighbouring columns as one word."""
        k, words = operand.shape
        by_k = stored.mT if problem.transpose_b else stored
        neighbours = pad_to(by_k, (k, 2 * words)).reshape(-1, k, words, 2)
        return lax.bitcast_convert_type(neighbours, jnp.uint16)

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        return _int8_converter(dtype, zero)

    def convert_register(self, dtype: str, words: Register, index: int) -> Register:
        return pair_from_int8(words >> 8 * index, dtype)

    def wgmma_fragments(
        self, dtype: str, convert: Converter, stage: Sequence[Ref], groups: Groups, tile_k: int
    ) -> Iterator[jax.Array]:
        (tile,) = stage
        for k in range(0, tile_k, GROUP):
            for group in groups:
                words = _load_transposed(tile.at[pl.ds(k, GROUP), pl.ds(group * WGMMA_M, WGMMA_M)])
                yield convert(words, 0)  # The even columns.
                yield convert(words, 1)  # The odd columns.

    def mma_sides(self, problem: Dimensions) -> tuple[Side, ...]:
        return (Side(problem.n, problem.k, "uint16", k_major=False, per_word=(2, 1)),)

    def mma_fragments(
        self, dtype: str, index: int, words: Sequence[Register], scales: SliceScales | None
    ) -> Sequence[Register]:
        """Each two registers give the operand of the even columns, and then that of the odd."""
        return [
            self.convert_register(dtype, word, parity)
            for first in range(0, len(words), 2)
            for parity in (0, 1)
            for word in words[first : first + 2]
        ]

    def mma_instructions(self, dtype: str) -> float:
        return 3.5

    def tcgen05_fragments(
        self,
        dtype: str,
        stage: Sequence[Register],
        column: Register,
        k: int,
        tile_n: int,
        tile_k: int,
    ) -> list[Register]:
        lane = registers.thread() % WARP
        box = stage[0] + column // LINE * (tile_k * LINE)
        words = _load_swizzled(box, lane, column % LINE // CHUNK, range(k, k + GROUP, WARP))
        return [self.convert_register(dtype, word, parity) for word in words for parity in (0, 1)]


class Packed(Converted):
    """Weights that `quantize` has packed into the order in which the kernels read them.

    A uint16 word holds one column at `per_word` values of k, evenly spread over a `GROUP`. The
    words are stored as (n / PANEL, k / per_word, PANEL), so a block streams one contiguous panel,
    and a thread's values arrive where the tensor cores want them, with no shuffle.

    This class has the layout and the scales. A subclass has one type of value: it defines the
    abstract members here, and `converter` and `convert_register`. Both conversions must be exact.
    The value of a given `index` starts at bit `index * 16 // per_word` of its word.

    Weights in another layout need a subclass of `Converted`, or of `Native` if the tensor cores
    take them as they are. List such a class in `_CLASSES`, and make `of` return it.

    Args:
      group_size: The values along k that share a scale. The scales are then (k / group_size, n),
        and pass through the pipeline beside the words. With None, each column has one float32
        scale, which the epilogue applies.
      scale_dtype: The type of the scales of groups.
      zeros: Whether a row of zero points follows each row of scales.
    """

    rank = 3
    transposable = False
    dequantizes = True
    takes_zeros = False  # Whether the type may have zero points.
    default_group_size: int | None = None  # For rounding floats, if the user gives none.

    def __init__(
        self, group_size: int | None = None, scale_dtype: str = "float32", zeros: bool = False
    ) -> None:
        self.group_size, self.scale_dtype, self.zeros = group_size, scale_dtype, zeros
        self.name = self.family
        if group_size:
            self.name += f"/{group_size}/{scale_dtype}{'/zeros' if zeros else ''}"
        self.scaled = not group_size
        self.scales_rank = 2 if group_size else 1

    @classmethod
    def variants(cls) -> Iterator[Self]:
        yield cls()
        zeros = (False, True) if cls.takes_zeros else (False,)
        yield from itertools.starmap(cls, itertools.product(GROUP_SIZES, FLOATS, zeros))

    def with_groups(self, group_size: int, scale_dtype: str, zeros: bool) -> Self:
        """Returns the format that has this type of value, and scales for groups along k."""
        return type(self)(group_size, scale_dtype, zeros)

    # The type of the values.

    @property
    @abc.abstractmethod
    def family(self) -> str:
        """The start of the names of this class's formats."""

    @property
    @abc.abstractmethod
    def dtype(self) -> str:
        """JAX's name for the type, by which `quantize` finds this class."""

    @property
    @abc.abstractmethod
    def per_word(self) -> int:
        """The number of values in a 16-bit word: 2 or 4."""

    @property
    @abc.abstractmethod
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value."""

    @property
    @abc.abstractmethod
    def largest(self) -> float:
        """The magnitude that `quantize` scales the largest weight of a column or a group to."""

    @property
    @abc.abstractmethod
    def conversion_instructions(self) -> float:
        """For the cost model, the instructions that `convert_register` takes on average."""

    @abc.abstractmethod
    def rounded(self, x: jax.Array) -> jax.Array:
        """Rounds floats to the nearest values within `limits`."""

    @abc.abstractmethod
    def encode(self, values: jax.Array) -> jax.Array:
        """Returns each value's code, in the low bits of a uint8."""

    @abc.abstractmethod
    def decode(self, codes: jax.Array) -> jax.Array:
        """Returns the values that `encode` gives these codes."""

    def excess(self, dtype: str) -> int:
        """Returns how far both conversions' results lie above the true values.

        The kernels subtract it together with any zero point, which saves an instruction.
        """
        return 0

    def is_quantized(self, dtype: DTypeLike) -> bool:
        """Says whether `quantize` takes an array of this type as already rounded values."""
        return jnp.dtype(dtype).name == self.dtype

    def check_values(self, values: jax.Array, zeros: jax.Array | None) -> jax.Array | bool:
        """Raises if such values are out of range. For traced ones, returns whether they are in."""
        return True

    def normalized(
        self, values: jax.Array, zeros: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns such values as `encode` takes them, with their zero points moved to match."""
        return values, zeros

    # Storage.

    def pack(
        self, values: jax.Array, scales: jax.Array, zeros: jax.Array | None = None
    ) -> QuantizedWeights:
        """Packs (..., k, n) values, with scales and zero points in the shape described above."""
        *batch, k, n = values.shape
        padded_k, padded_n, bits = round_up(k, GROUP), round_up(n, PANEL), 16 // self.per_word
        codes = self.encode(pad_to(values.reshape(math.prod(batch), k, n), (padded_k, padded_n)))
        along_k = padded_k // GROUP, self.per_word, GROUP // self.per_word
        parts = codes.astype(jnp.uint16).reshape(*batch, *along_k, padded_n // PANEL, PANEL)
        shifted = (part << bits * index for index, part in enumerate(jnp.unstack(parts, axis=-4)))
        words = jnp.moveaxis(functools.reduce(jnp.bitwise_or, shifted), -2, -4)
        words = words.reshape(*batch, padded_n // PANEL, padded_k // self.per_word, PANEL)
        if zeros is not None:
            both = jnp.stack([scales, zeros.astype(scales.dtype)], axis=-2)
            scales = both.reshape(*batch, 2 * scales.shape[-2], n)
        scales = jnp.pad(scales, [*[(0, 0)] * (scales.ndim - 1), (0, padded_n - n)])
        return QuantizedWeights(words, scales, k, n, self)

    def unpack(self, stored: jax.Array, k: int, n: int) -> jax.Array:
        *batch, panels, rows, _ = stored.shape
        padded_k, bits = rows * self.per_word, 16 // self.per_word
        words = stored.reshape(*batch, panels, padded_k // GROUP, GROUP // self.per_word, PANEL)
        parts = [(words >> bits * index) & (2**bits - 1) for index in range(self.per_word)]
        codes = jnp.moveaxis(jnp.stack(parts, axis=-3).astype(jnp.uint8), -5, -2)
        return self.decode(codes.reshape(*batch, padded_k, panels * PANEL))[..., :k, :n]

    def arrays(self, weights: QuantizedWeights) -> tuple[jax.Array, jax.Array]:
        return weights._words, weights._scales

    def shape(self, weights: QuantizedWeights) -> tuple[int, ...]:
        return weights.shape

    def bits(self, dtype: str) -> int:
        return 16 // self.per_word

    # Scales.

    def _scale_row(self, k: int) -> int:
        """Returns the row of scales that applies at `k`. Any zero points are in the next row."""
        assert self.group_size
        return k // self.group_size * (2 if self.zeros else 1)

    def split_scales(self, dtype: str, scales: Scales) -> tuple[list[jax.Array], jax.Array | None]:
        """The main loop applies a group's scale in `dtype`.

        If that type is too narrow, a power of two is factored out of each column, and the epilogue
        applies that in float32.
        """
        scales = weight_scales(scales)
        if not self.group_size:
            return [], scales
        if not self.may_exceed(dtype):
            return [scales], None
        is_scale = jnp.arange(scales.shape[-2])[:, None] % (2 if self.zeros else 1) == 0
        wide = scales.astype(jnp.float32)
        largest = jnp.where(is_scale, abs(wide), 0).max(axis=-2)
        exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
        power = lax.bitcast_convert_type(exponent, jnp.float32)
        factor = jnp.maximum(power / LARGEST_FLOAT16_SCALE, jnp.finfo(jnp.float32).tiny)
        relative = jnp.where(is_scale, wide / factor[..., None, :], wide)
        return [relative.astype(scales.dtype)], factor

    def scale_bytes(self, problem: Dimensions) -> int:
        rows = self._scale_row(problem.k) if self.group_size else 1
        return rows * problem.n * ITEMSIZE[self.scale_dtype]

    def may_exceed(self, dtype: str) -> bool:
        """Integers times float16 scales are float16 weights, as in a GPTQ or AWQ checkpoint."""
        integers = jnp.issubdtype(self.dtype, jnp.integer)
        return dtype == "float16" and not (integers and self.scale_dtype == "float16")

    # The same matmul in XLA's operations.

    def dequantized(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> tuple[jax.Array, jax.Array]:
        """Where float16 is too narrow, tf32 replaces it: it has that precision and more range."""
        a = a.astype(jnp.float32) if self.may_exceed(a.dtype.name) else a
        weights = QuantizedWeights(b, weight_scales(scales), problem.k, problem.n, self)
        return a, weights.dequantize(a.dtype)

    def reference(
        self, problem: Dimensions, a: jax.Array, b: jax.Array, scales: Scales
    ) -> jax.Array:
        if self.group_size:
            a, b = self.dequantized(problem, a, b, scales)
            return jnp.matmul(a, b, preferred_element_type=jnp.float32)
        values = self.unpack(b, problem.k, problem.n)
        sums = reference.matmul(a, values, out_dtype=jnp.float32)
        return sums * weight_scales(scales)[:, None, : problem.n]

    # The `wgmma` and `tcgen05` kernels.

    def k_multiple(self, dtype: str) -> int:
        return max(GROUP, self.group_size or 0)

    def k_major(self, problem: Dimensions) -> bool:
        return False

    def operand(self, problem: Dimensions, tile_n: int, tile_k: int) -> Operand:
        shape = (math.ceil(problem.n / PANEL), round_up(problem.k, GROUP) // self.per_word, PANEL)
        tile = (tile_n // PANEL, tile_k // self.per_word, PANEL)
        return Operand(shape, tile, ("outer", "k", "fixed"), "uint16", swizzle=128, copied=False)

    def arrange(self, stored: jax.Array, problem: Dimensions, operand: Operand) -> jax.Array:
        return stored

    def staged_scales(self, problem: Dimensions, tile_n: int, tile_k: int) -> list[Operand]:
        if not self.group_size:
            return []
        shape = self._scale_row(problem.k), round_up(problem.n, PANEL)
        tile = self._scale_row(tile_k), tile_n
        return [Operand(shape, tile, ("k", "outer"), self.scale_dtype, swizzle=0, copied=False)]

    def wgmma_fragments(
        self, dtype: str, convert: Converter, stage: Sequence[Ref], groups: Groups, tile_k: int
    ) -> Iterator[jax.Array]:
        depth, excess = GROUP // self.per_word, self.excess(dtype)

        @functools.cache
        def load_scales(row: int, panel: int, plus: int = 0) -> jax.Array:
            window = stage[1].at[row, pl.ds(groups[panel] * PANEL, PANEL)]
            vector = plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            vector = vector.astype(dtype) + plus if plus else vector.astype(dtype)
            wide = lax.broadcast_in_dim(vector, (PANEL, depth), [0])
            return plgpu.layout_cast(wide, plgpu.Layout.WGMMA)

        def dequantize(x: jax.Array, k: int, panel: int) -> jax.Array:
            if self.zeros:
                x -= load_scales(self._scale_row(k) + 1, panel, excess)
            elif excess:
                x -= excess
            return x * load_scales(self._scale_row(k), panel) if self.group_size else x

        for k in range(0, tile_k, GROUP):
            for panel, group in enumerate(groups):
                words = _load_transposed(stage[0].at[group, pl.ds(k // self.per_word, depth)])
                parts = [
                    dequantize(convert(words, index), k + index * depth, panel)
                    for index in range(self.per_word)
                ]
                yield jnp.concatenate(parts, axis=1)

    def tcgen05_fragments(
        self,
        dtype: str,
        stage: Sequence[Register],
        column: Register,
        k: int,
        tile_n: int,
        tile_k: int,
    ) -> list[Register]:
        lane = registers.thread() % WARP
        panel = stage[0] + column // PANEL * (tile_k // self.per_word * LINE)
        depth, first_row = GROUP // self.per_word, k // self.per_word
        row, chunk = lane % 8 + lane // 16 * 8, column % PANEL // 8 + lane // 8 % 2
        words = _load_swizzled(panel, row, chunk, range(first_row, first_row + depth, 16))
        minus_excess = constant_pair(-self.excess(dtype), dtype)

        @functools.cache
        def load_scale(row: int, half: int) -> Register:
            itemsize = ITEMSIZE[self.scale_dtype]
            address = stage[1] + (column + lane // 4) * itemsize
            offset = (row * tile_n + 8 * half) * itemsize
            return load_shared_twice(address, offset, self.scale_dtype, dtype)

        @functools.cache
        def load_shift(row: int, half: int) -> Register:
            return fma_pairs(
                load_scale(row + 1, half), constant_pair(-1, dtype), minus_excess, dtype
            )

        def dequantize(x: Register, k: int, half: int) -> Register:
            if self.zeros:
                x = add_pairs(x, load_shift(self._scale_row(k), half), dtype)
            elif self.excess(dtype):
                x = add_pairs(x, minus_excess, dtype)
            if self.group_size:
                x = multiply_pairs(x, load_scale(self._scale_row(k), half), dtype)
            return x

        return [
            dequantize(self.convert_register(dtype, word, index), k + index * depth, position % 2)
            for index in range(self.per_word)
            for position, word in enumerate(words)
        ]

    # The `mma.sync` kernel. One load of words serves `per_word` slices.

    def mma_sides(self, problem: Dimensions) -> tuple[Side, ...]:
        n, k = round_up(problem.n, PANEL), problem.k
        words = Panels(n, round_up(k, GROUP), "uint16", k_major=False, per_word=(1, self.per_word))
        if not self.group_size:
            return (words,)
        rows = 2 if self.zeros else 1
        return words, GroupScales(n, k, self.scale_dtype, False, (1, self.group_size), rows)

    def mma_least_tile_k(self, dtype: str) -> int:
        return GROUP

    def mma_slice(self, dtype: str, index: int) -> tuple[int, int | None]:
        load, index_in_word = divmod(index, self.per_word)
        row, depth = load * mma_k(dtype), GROUP // self.per_word
        group, row_in_group = divmod(row, depth)
        k = group * GROUP + index_in_word * depth + row_in_group
        return k, row if index_in_word == 0 else None

    def mma_scales(
        self, dtype: str, index: int, read: ScaleReader, previous: SliceScales | None
    ) -> SliceScales | None:
        if not self.group_size:
            return None
        row = self._scale_row(self.mma_slice(dtype, index)[0])
        if index > 0 and row == self._scale_row(self.mma_slice(dtype, index - 1)[0]):
            return previous
        shifts = None
        if self.zeros:
            minus_excess, minus_one = (
                constant_pair(-self.excess(dtype), dtype),
                constant_pair(-1, dtype),
            )
            shifts = [fma_pairs(zero, minus_one, minus_excess, dtype) for zero in read(row + 1)]
        return SliceScales(read(row), shifts)

    def mma_fragments(
        self, dtype: str, index: int, words: Sequence[Register], scales: SliceScales | None
    ) -> Sequence[Register]:
        fragments = []
        for position, word in enumerate(words):
            x = self.convert_register(dtype, word, index % self.per_word)
            if scales and scales.shifts:
                x = add_pairs(x, scales.shifts[position // 2], dtype)
            elif self.excess(dtype):
                x = add_pairs(x, constant_pair(-self.excess(dtype), dtype), dtype)
            if scales:
                x = multiply_pairs(x, scales.factors[position // 2], dtype)
            fragments.append(x)
        return fragments

    def mma_instructions(self, dtype: str) -> float:
        return self.conversion_instructions + bool(self.excess(dtype)) + bool(self.group_size)


@final
class PackedInt8(Packed):
    """Packed int8 weights, two to a word."""

    family = "packed"
    dtype = "int8"
    per_word = 2
    limits = (-127, 127)
    largest = 127
    conversion_instructions = 3.5

    def __init__(
        self, group_size: int | None = None, scale_dtype: str = "float32", zeros: bool = False
    ) -> None:
        super().__init__(group_size, scale_dtype, zeros)
        # With one scale for each column, the gradients multiply the values as `Int8` weights.
        self.dequantizes = bool(group_size)

    def rounded(self, x: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(x), *self.limits).astype(jnp.int8)

    def encode(self, values: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(values, jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(codes, jnp.int8)

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        return _int8_converter(dtype, zero)

    def convert_register(self, dtype: str, words: Register, index: int) -> Register:
        return pair_from_int8(words >> 8 * index, dtype)


@final
class Fp8(Packed):
    """Packed FP8 (e4m3) weights, two to a word.

    Ampere cannot convert e4m3, and Hopper converts it slowly and only to float16. So the sign, the
    exponent and the mantissa are moved to their places in the wider float, and one multiplication
    corrects the exponent's bias. That reads NaN as 480, so `quantize` marks NaN in the scales.
    """

    family = "fp8"
    dtype = "float8_e4m3fn"
    per_word = 2
    limits = (-448, 448)
    largest = 448
    conversion_instructions = 4.5

    def rounded(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, *self.limits).astype(self.dtype)

    def encode(self, values: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(values, jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(codes, self.dtype)

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        narrow, wide = jnp.finfo(self.dtype), jnp.finfo(dtype)
        gap, rebias = wide.nexp - narrow.nexp, 2.0 ** (narrow.minexp - wide.minexp)

        def convert(words: jax.Array, index: int) -> jax.Array:
            if not arch.inline_ptx:  # The interpreter's CPU would flush the subnormals below.
                return self.decode((words >> 8 * index).astype(jnp.uint8)).astype(dtype)
            to_high_byte = 0 if index else 8
            sign = mosaic.shift_right(arch, words, -to_high_byte) & 0x8000
            rest = mosaic.shift_right(arch, words, gap - to_high_byte) & (0x7F00 >> gap)
            return lax.bitcast_convert_type(sign | rest, dtype) * rebias

        return convert

    def convert_register(self, dtype: str, words: Register, index: int) -> Register:
        return pair_from_e4m3(words if index else words << 8, dtype)


@final
class Int4(Packed):
    """Packed int4 weights, four to a word. A nibble holds its value plus 8.

    The nibble is spliced into the mantissa of a float whose last place is worth 1. One subtraction
    then removes that float, the 8 and any zero point.
    """

    family = "int4"
    dtype = "int4"
    per_word = 4
    limits = (-8, 7)
    largest = 7.5  # From here, rounding reaches both -8 and 7 within half a step.
    conversion_instructions = 1.75
    converted_per_cycle = 48
    takes_zeros = True
    default_group_size = 128

    def rounded(self, x: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(x), *self.limits).astype(jnp.int8)

    def encode(self, values: jax.Array) -> jax.Array:
        return (values + 8).astype(jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int8) - 8

    def excess(self, dtype: str) -> int:
        return _UNIT_FLOATS[dtype].value + 8

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        base = (zero + _UNIT_FLOATS[dtype].bits).astype(jnp.uint16)

        def convert(words: jax.Array, index: int) -> jax.Array:
            nibbles = mosaic.shift_right(arch, words, 4 * index) & 0xF
            return lax.bitcast_convert_type(nibbles | base, dtype)

        return convert

    def convert_register(self, dtype: str, words: Register, index: int) -> Register:
        return splice_bits(words >> 4 * index, 0xF, _UNIT_FLOATS[dtype].bits)

    def is_quantized(self, dtype: DTypeLike) -> bool:
        """Checkpoints keep int4 values in any integer type."""
        return bool(jnp.issubdtype(dtype, jnp.integer))

    def check_values(self, values: jax.Array, zeros: jax.Array | None) -> jax.Array:
        if zeros is None and jnp.issubdtype(values.dtype, jnp.unsignedinteger):
            raise ValueError("unsigned int4 values need zeros; pass zeros=8 if they are symmetric")
        wide = values.astype(jnp.float32)
        low, high = wide.min(initial=jnp.inf), wide.max(initial=-jnp.inf)
        valid = (low >= -8) & (high <= (7 if zeros is None else jnp.where(low < 0, 7, 15)))
        if not (isinstance(valid, jax.core.Tracer) or valid):
            raise ValueError(
                "int4 values must be unpacked, and lie from -8 to 7, or with zeros from 0 to 15; "
                f"these span {int(low)} to {int(high)}"
            )
        return valid if zeros is None else valid & (abs(zeros) <= MOST_ZERO).all()

    def normalized(
        self, values: jax.Array, zeros: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Values from 0 to 15 move down by 8 with their zero points, which changes no weight."""
        values = values.astype(jnp.int32)
        if zeros is not None:
            shift = 8 * (values.max(initial=0) > 7).astype(jnp.int32)
            values, zeros = values - shift, zeros.astype(jnp.int32) - shift
        return self.rounded(values), zeros


PACKED: tuple[type[Packed], ...] = (PackedInt8, Fp8, Int4)  # The classes that `quantize` can make.
_CLASSES: tuple[type[Format], ...] = (*PACKED, EightBit, Int8, Dense)
FORMATS = {format.name: format for kind in _CLASSES for format in kind.variants()}


def of(weights: ArrayLike | QuantizedWeights) -> Format:
    """Returns the format of b, if a holds floats of 16 bits or more.

    An array that is not int8 is `Dense`, which the API accepts only if it has the type of a.
    """
    if isinstance(weights, QuantizedWeights):
        return weights._format
    return Int8() if jnp.asarray(weights).dtype == jnp.int8 else Dense()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """A (..., k, n) matrix that is stored as `(values - zeros) * scales`.

    Make one with `quantize`, `from_gptq` or `from_awq`. It is a pytree. The layout of its leaves
    may change in any release, so save the arrays that you made it from.
    """

    # `Packed` describes both arrays. They are padded with zeros to whole panels.
    _words: jax.Array
    _scales: jax.Array
    _k: int = dataclasses.field(metadata={"static": True})
    _n: int = dataclasses.field(metadata={"static": True})
    _format: Packed = dataclasses.field(metadata={"static": True})
    _row_order: jax.Array | None = None

    def __getitem__(self, index: EllipsisType) -> Self:
        """Flax's layers read a parameter as `kernel[...]`."""
        if index is not ...:
            raise TypeError("quantised weights cannot be sliced; for a stack, use jax.tree.map")
        return self

    def __jax_array__(self) -> NoReturn:
        """`jnp.asarray` calls this. Dequantising here would hide that no kernel reads them."""
        raise TypeError(
            "quantised weights are not an array. Pass them as a matmul's right operand, or call "
            "dequantize(). A Flax layer needs promote_dtype=pk.promote_dtype and "
            "dot_general=pk.dot_general"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix, (..., k, n)."""
        return (*self._words.shape[:-3], self._k, self._n)

    @property
    def ndim(self) -> int:
        """The number of axes in `shape`."""
        return len(self.shape)

    @property
    def row_order(self) -> jax.Array | None:
        """With act-order, row i of `values` is row `row_order[i]` of the matrix. Otherwise None."""
        return self._row_order

    @property
    def group_size(self) -> int | None:
        """How many values along k share a scale, or None if a whole column does."""
        return self._format.group_size

    @property
    def scales(self) -> jax.Array:
        """The scales, which are (..., n) in float32, or with groups (..., k / group_size, n)."""
        scales = self._scales[..., : self._n]
        return scales[..., ::2, :] if self._format.zeros else scales

    @property
    def zeros(self) -> jax.Array | None:
        """The int8 zero points, in the scales' shape, if there are any."""
        return self._scales[..., 1::2, : self._n].astype(jnp.int8) if self._format.zeros else None

    @property
    def values(self) -> jax.Array:
        """The (..., k, n) values, unpacked into a new array. int4 comes as int8, from -8 to 7.

        With act-order the rows are sorted by group, as `row_order` says.
        """
        return self._format.unpack(self._words, self._k, self._n)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Returns the matrix that the weights stand for, computed in float32, as `dtype`."""
        values = self.values.astype(jnp.float32)
        if self.group_size:
            groups = self._k // self.group_size, self.group_size
            values = values.reshape(*self.shape[:-2], *groups, self._n)
        if (zeros := self.zeros) is not None:
            values -= zeros[..., None, :].astype(jnp.float32)
        values *= self.scales[..., None, :].astype(jnp.float32)
        matrix = values.reshape(*values.shape[: self.ndim - 2], self._k, self._n).astype(dtype)
        if self.row_order is None:
            return matrix
        return jnp.take_along_axis(matrix, jnp.argsort(self.row_order)[..., None], axis=-2)


def row_order(weights: ArrayLike | QuantizedWeights) -> jax.Array | None:
    """Returns the order in which the columns of a must meet these weights, unless it is theirs."""
    return weights.row_order if isinstance(weights, QuantizedWeights) else None


# Loads and conversions that several formats share.


class _UnitFloat(NamedTuple):
    """The power of two whose last place is worth 1, so its mantissa can hold a small integer."""

    bits: int
    value: int


_UNIT_FLOATS = {"bfloat16": _UnitFloat(0x4300, 128), "float16": _UnitFloat(0x6400, 1024)}


def _int8_converter(dtype: str, zero: jax.Array) -> Converter:
    unit = _UNIT_FLOATS[dtype]
    base = (zero + (unit.bits | 0x80 if dtype == "float16" else unit.bits)).astype(jnp.uint16)

    def as_float(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, dtype)

    def convert(words: jax.Array, index: int) -> jax.Array:
        if index:  # Swapping the bytes is one `PRMT`, where a 16-bit shift is three instructions.
            words = lax.optimization_barrier((words >> 8) | (words << 8))
        if dtype == "float16":  # Flipping the byte's sign bit adds 128 to its value.
            return as_float((words & 0xFF) ^ base) - (unit.value + 128)
        # bfloat16's mantissa has only 7 bits. The sign bit lands in the exponent and makes 256.
        return as_float((words & 0x7F) | base) - as_float((words & 0x80) | base)

    return convert


def _load_transposed(ref: Ref) -> jax.Array:
    return plgpu.load(transposed(ref), layout=plgpu.Layout.WGMMA)


def _load_swizzled(box: Register, row: Register, chunk: Register, starts: range) -> list[Register]:
    """Runs a transposing `ldmatrix` at each row in `starts`, in a box with a 128-byte swizzle.

    Each lane gives the `row`, counted from that start, and the 16-byte `chunk` that it addresses.
    """
    address = box + row * LINE + (chunk ^ row % 8) * CHUNK
    return [word for start in starts for word in load_matrices(address, start * LINE, True)]


def scaled(x: jax.Array, scales: jax.Array) -> jax.Array:
    """Returns a (..., outer, k) operand times its scales, in float32."""
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, x.shape[axis]):
            repeated = jnp.repeat(scales, BLOCK, axis)
            scales = lax.slice_in_dim(repeated, 0, x.shape[axis], axis=axis)
    return x.astype(jnp.float32) * scales
