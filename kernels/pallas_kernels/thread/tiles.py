"""Swizzled tiles in shared memory: how a block fills them, and how a warp reads its fragments."""

import dataclasses
import functools
from collections.abc import Callable

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.instructions import CHUNK
from pallas_kernels.thread.registers import Integer, Predicate, Register

LINE = 128  # The bytes that shared memory's banks span.
_SWIZZLED = LINE - CHUNK  # The address bits that choose a line's chunk.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matrix:
    """A row-major matrix in global memory, whose rows are whole chunks. Outside it lie zeros.

    `rows` and `columns` are None where no tile overhangs them. A subclass can gather its chunks
    from elsewhere, as long as a row is always `stride` values after the one before.
    """

    address: Register
    stride: int
    rows: Integer | None
    columns: int | None

    def position(self, column: Register) -> Register:
        """Of a column in row 0, in values and in 64 bits."""
        return column.wide()

    def holds(self, row: Register, below: int, column: Register) -> Predicate:
        """Whether the chunk at (`row + below`, `column`) is to be read."""
        in_rows = self.rows is None or row < self.rows - below
        return in_rows & (self.columns is None or column < self.columns)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tile:
    """Row-major, with each line's chunks permuted so that no access has a bank conflict.

    Its sizes are powers of two. An offset is then the XOR of those of its row's and column's bits,
    so a thread keeps at most a few addresses, and the rest are immediates.

    Attributes:
      by_words: It is read down its columns, a 32-bit word at a time, and not by `ldmatrix`.
      in_strips: It is stored in strips of one line's width, since TMA swizzles nothing wider.
    """

    rows: int
    columns: int
    dtype: str
    by_words: bool = False
    in_strips: bool = False
    swizzled: bool = True

    @property
    def row_bytes(self) -> int:
        return self.columns * ITEMSIZE[self.dtype]

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def strip_bytes(self) -> int:
        return min(self.row_bytes, LINE) if self.in_strips else self.row_bytes

    def offset[T: (int, Register)](self, row: T, column: T) -> T:
        width, byte = self.strip_bytes, column * ITEMSIZE[self.dtype]
        if width < self.row_bytes:
            byte = byte // width * (self.rows * width) + byte % width
        turn = row // max(1, LINE // width) * (2 * CHUNK if self.by_words else CHUNK)
        return (row * width + byte) ^ (turn & (_SWIZZLED * self.swizzled) & (width - 1))

    def moved(self, own: Register, rows: int, columns: int) -> tuple[Register, int]:
        """An offset, moved by rows and columns that share no bit with its own: as a sum."""
        step = self.offset(rows, columns)
        return own ^ (step & _SWIZZLED), step & ~_SWIZZLED

    def copies(
        self,
        threads: int,
        start: Register,
        matrix: Matrix,
        corner: tuple[Register, Register],
        live: Predicate,
    ) -> list[Callable[[], None]]:
        """This thread's share of the `cp.async` that fill the tile at `start`, not yet issued.

        Unless `live`, they read nothing.
        """
        itemsize, thread = ITEMSIZE[self.dtype], registers.thread()
        across = self.row_bytes // CHUNK
        row, column = thread // across, thread % across * (CHUNK // itemsize)
        own, down = self.offset(row, column), threads // across
        row, column = row + corner[0], column + corner[1]
        first = matrix.address + (row.wide() * matrix.stride + matrix.position(column)) * itemsize

        def copy(below: int) -> None:
            target, offset = self.moved(own, below, 0)
            source = first + below * matrix.stride * itemsize
            inside = matrix.holds(row, below, column) & live
            instructions.copy_async(start + target, offset, source, inside)

        if down > self.rows:  # There are more threads than chunks.
            return [lambda: registers.when(thread < self.rows * across, lambda _: copy(0), None)]
        return [functools.partial(copy, below) for below in range(0, self.rows, down)]


@dataclasses.dataclass(frozen=True)
class Fragments:
    """Reads one warp's `mma` operands from a tile. "outer" is the axis that is not summed.

    Attributes:
      k_major: The tile's rows run along k.
      first: Where the warp's part of the outer axis starts: a multiple of its power-of-two size.
      left: The fragments are a's, and not b's.
    """

    tile: Tile
    k_major: bool
    first: Register
    left: bool

    def load(self, start: Register, outer: int, k: int) -> list[Register]:
        """16 of the outer axis by one `mma`'s k: a's four registers, or two pairs of b's."""
        lane, half_k = registers.thread() % WARP, CHUNK // ITEMSIZE[self.tile.dtype]

        def quarter[T: (int, Register)](index: T) -> tuple[T, T]:
            along_outer, along_k = (index % 2, index // 2) if self.left else (index // 2, index % 2)
            return along_outer * 8, along_k * half_k

        def address(own: tuple[Register, Register], *step: int) -> tuple[Register, int]:
            order = 1 if self.k_major else -1
            moved, offset = self.tile.moved(self.tile.offset(*own[::order]), *step[::order])
            return start + moved, offset

        if self.tile.by_words:  # `ldmatrix` transposes only 16-bit values.
            own = self.first + lane // 4, lane % 4
            places = (address(own, outer + i, k + j) for i, j in map(quarter, range(4)))
            return [instructions.load_words("shared", *place, 1)[0] for place in places]
        i, j = quarter(lane // 8)
        i, j = (i + lane % 8, j) if self.k_major else (i, j + lane % 8)
        return instructions.load_matrices(*address((self.first + i, j), outer, k), not self.k_major)
