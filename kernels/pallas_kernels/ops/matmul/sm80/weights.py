"""How the kernel reads each format of b: its tiles, its place in memory, and its fragments.

A new format is a class here and a line in `READERS`. The main loop does not change.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_kernels.core import round_up
from pallas_kernels.ops.matmul.formats import dense, eight_bit, fp8, int4, int8, packed
from pallas_kernels.ops.matmul.formats.packed import GROUP, PANEL
from pallas_kernels.ops.matmul.operand import pad_to
from pallas_kernels.ops.matmul.problem import Problem
from pallas_kernels.ops.matmul.sm80.sides import GroupScales, Panels, Side
from pallas_kernels.sm80 import pairs
from pallas_kernels.sm80.compat import Register
from pallas_kernels.sm80.instructions import mma_k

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
        return [pairs.from_int8(word, self.dtype) for word in words]


class Packed(Dense):
    """A word holds one column at several values of k, so one load serves as many slices."""

    conversion = 3.5  # The instructions of `convert`.

    def convert(self, words: Register, nth: int) -> Register:
        """The nth value of each of the two words, plus the format's excess."""
        return pairs.from_int8(words >> 8 * nth, self.dtype)

    @property
    def format(self) -> packed.Packed:
        format = self.problem.format
        assert isinstance(format, packed.Packed)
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
        excess, minus_one = (pairs.of(x, self.dtype) for x in (-format.excess(self.dtype), -1))
        shifts = [pairs.fma(zero, minus_one, excess, self.dtype) for zero in read(2 * group + 1)]
        return read(2 * group), shifts

    def operands(self, index: int, loaded: Sequence[Register], scales: Any) -> Sequence[Register]:
        (factors, shifts), dtype, values = scales or (None, None), self.dtype, []
        excess = self.format.excess(dtype)
        for at, words in enumerate(loaded):
            value = self.convert(words, index % self.format.per_word)
            if shifts or excess:
                shift = shifts[at // 2] if shifts else pairs.of(-excess, dtype)
                value = pairs.add(value, shift, dtype)
            values.append(pairs.multiply(value, factors[at // 2], dtype) if factors else value)
        return values


class Fp8(Packed):
    """Only Ada and later cards can convert e4m3, so its fields are moved as `fp8.Fp8` explains."""

    conversion = 4.5

    def convert(self, words: Register, nth: int) -> Register:
        return pairs.from_e4m3(words if nth else words << 8, self.dtype)


class Int4(Packed):
    conversion = 1.75

    def convert(self, words: Register, nth: int) -> Register:
        return pairs.spliced(words >> 4 * nth, 0xF, int4.BASES[self.dtype][0])


READERS: dict[type, type[Dense]] = {
    dense.Dense: Dense,
    eight_bit.EightBit: EightBit,
    int8.Int8: Int8,
    packed.Packed: Packed,
    fp8.Fp8: Fp8,
    int4.Int4: Int4,
}
