"""Swizzled tiles in shared memory: how a block fills them, and how a warp reads its fragments."""

import dataclasses
import functools
from collections.abc import Callable

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.instructions import CHUNK
from pallas_kernels.thread.registers import Integer, Predicate, Register

LINE = 128  # The bytes that shared memory's 32 banks span.
_CHUNK_BITS = LINE - CHUNK  # The address bits that choose a 16-byte chunk within a line.

type Corner = tuple[Register, Register]  # A tile's first row and first column in its matrix.
type Copy = Callable[[], None]  # Issues a copy, so that a main loop can choose when to.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matrix:
    """A row-major matrix in global memory, whose rows are whole chunks. Outside it lie zeros.

    A subclass can gather its chunks from elsewhere, as long as each row is `stride` elements after
    the row before.

    Attributes:
      rows: The number of rows, or None if no tile reaches past the last row.
      columns: The number of columns, or None if no tile reaches past the last column.
    """

    address: Register
    stride: int
    rows: Integer | None
    columns: int | None

    def position(self, column: Register) -> Register:
        """Returns the offset of a column in row 0, in elements and in 64 bits."""
        return column.wide()

    def holds(self, row: Register, below: int, column: Register) -> Predicate:
        """Returns whether the chunk at (`row + below`, `column`) lies inside the matrix."""
        in_rows = self.rows is None or row < self.rows - below
        return in_rows & (self.columns is None or column < self.columns)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tile:
    """The layout of a row-major tile whose chunks are permuted, so that banks do not conflict.

    Its width is a power of two. The offset of an element is therefore the XOR of the offsets of the
    single bits of its row and column. So a thread keeps only a few addresses in registers, and
    reaches the rest through immediates. The permutation repeats every 8 rows.

    Attributes:
      by_words: Warps read the tile down its columns, one 32-bit word at a time, and not with
        `ldmatrix`. That needs another permutation.
      in_strips: The tile is stored as strips that are one line wide, since TMA swizzles nothing
        wider.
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
        """Returns an element's distance from the start of the tile, in bytes."""
        width, byte = self.strip_bytes, column * ITEMSIZE[self.dtype]
        if width < self.row_bytes:
            byte = byte // width * (self.rows * width) + byte % width
        rows_per_line = max(1, LINE // width)
        swizzle = row // rows_per_line * (2 * CHUNK if self.by_words else CHUNK)
        return (row * width + byte) ^ (swizzle & (_CHUNK_BITS * self.swizzled) & (width - 1))

    def moved(self, offset: Register, rows: int, columns: int) -> tuple[Register, int]:
        """Moves an element's offset by a constant number of rows and columns.

        Returns a register and an immediate, whose sum is the new offset. `rows` and `columns` must
        have no bit in common with the element's own row and column, except that a move by whole
        groups of 8 rows may start from any row.
        """
        step = self.offset(rows, columns)
        return offset ^ (step & _CHUNK_BITS), step & ~_CHUNK_BITS

    def copies(
        self, threads: int, start: Register, matrix: Matrix, corner: Corner, live: Predicate
    ) -> list[Copy]:
        """Returns this thread's share of the `cp.async` that fill the tile at the address `start`.

        If `live` is false, the copies read nothing and write zeros.
        """
        itemsize, thread = ITEMSIZE[self.dtype], registers.thread()
        chunks_per_row = self.row_bytes // CHUNK
        rows_per_copy = threads // chunks_per_row
        row, column = thread // chunks_per_row, thread % chunks_per_row * (CHUNK // itemsize)
        first_target = self.offset(row, column)
        row, column = row + corner[0], column + corner[1]
        element = row.wide() * matrix.stride + matrix.position(column)
        first_source = matrix.address + element * itemsize

        def copy(below: int) -> None:
            target, immediate = self.moved(first_target, below, 0)
            source = first_source + below * matrix.stride * itemsize
            inside = matrix.holds(row, below, column) & live
            # The last copy may have more threads than there are chunks left.
            chunks_left = (self.rows - below) * chunks_per_row
            enabled = threads <= chunks_left or thread < chunks_left
            instructions.copy_async(start + target, immediate, source, inside, enabled)

        return [functools.partial(copy, below) for below in range(0, self.rows, rows_per_copy)]


class SumsTile(Tile):
    """A tile of float32 sums, which a warp writes as `mma` leaves them, and reads along its rows.

    One access covers 32 bytes of four rows, or 64 bytes of two. So a row's lowest bit chooses
    the half of a line, and its next bit the quarter.
    """

    def offset[T: (int, Register)](self, row: T, column: T) -> T:
        swizzle = row % 2 * (LINE // 2) + row // 2 % 2 * (LINE // 4)
        byte = row * self.row_bytes + column * ITEMSIZE[self.dtype]
        return byte ^ (swizzle & (self.row_bytes - 1))


@dataclasses.dataclass(frozen=True)
class FragmentReader:
    """Reads one warp's `mma.sync` operands from a tile. The "outer" axis is m for a, and n for b.

    Attributes:
      k_major: The tile's rows run along k.
      first: Where the warp's part of the outer axis starts, which is a multiple of the part's size.
        That size is a power of two, or with `k_major` any multiple of 16.
      left: The tile holds the left operand, a.
      first_k: Where the warp's part of k starts. It is a multiple of that part's size, which is a
        power of two.
    """

    tile: Tile
    k_major: bool
    first: Register
    left: bool
    first_k: Integer = 0

    def load(self, start: Register, outer: int, k: int) -> list[Register]:
        """Loads 16 of the outer axis by one `mma`'s k, from the tile at the address `start`.

        Returns four registers: the left operand of one `mma`, or the right operands of two.
        """
        lane = registers.thread() % WARP

        def address(own: tuple[Register, Register], outer: int, k: int) -> tuple[Register, int]:
            own_outer, own_k = own[0], own[1] + self.first_k
            if self.k_major:
                offset, immediate = self.tile.moved(self.tile.offset(own_outer, own_k), outer, k)
            else:
                offset, immediate = self.tile.moved(self.tile.offset(own_k, own_outer), k, outer)
            return start + offset, immediate

        if self.tile.by_words:  # `ldmatrix` can transpose only 16-bit values.
            own = self.first + lane // 4, lane % 4
            places = (address(own, outer + i, k + j) for i, j in map(self._quarter, range(4)))
            return [instructions.load_words("shared", *place, 1)[0] for place in places]

        # Each group of eight lanes addresses the eight rows of one quarter.
        lane_outer, lane_k = self._quarter(lane // 8)
        if self.k_major:
            lane_outer += lane % 8
        else:
            lane_k += lane % 8
        place = address((self.first + lane_outer, lane_k), outer, k)
        return instructions.load_matrices(*place, transposed=not self.k_major)

    def _quarter[T: (int, Register)](self, index: T) -> tuple[T, T]:
        """Returns where the values of one of the four registers start, as (outer, k)."""
        if self.left:
            along_outer, along_k = index % 2, index // 2
        else:
            along_outer, along_k = index // 2, index % 2
        return along_outer * 8, along_k * (CHUNK // ITEMSIZE[self.tile.dtype])
