"""How a kernel's loads see an operand: its shape in global memory, and the tile in one stage.

`Operand` serves the `wgmma` and `tcgen05` kernels, and `Side` serves the `mma.sync` kernel. In
both, the "outer" axis is the one that is not summed: m for a, and n for b.
"""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hopper import smem
from pallas_kernels.indexing import round_up
from pallas_kernels.thread.instructions import CHUNK
from pallas_kernels.thread.registers import Register
from pallas_kernels.thread.tiles import Matrix, Tile

# Packed weights store this many columns together: the rows of one `wgmma`, and one 128-byte line.
PANEL = 64


def pad_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Pads every axis of `x` but the first, which is the batch, with zeros up to `shape`."""
    extra = [(0, want - have) for want, have in zip(shape, x.shape[1:], strict=True)]
    return x if x.shape[1:] == shape else jnp.pad(x, [(0, 0), *extra])


@dataclasses.dataclass(frozen=True)
class Operand:
    """An operand as TMA sees it.

    Attributes:
      shape: One matrix in global memory.
      tile: The part of that matrix which one stage holds.
      axes: For each axis, the index that moves the tile along it.
      swizzle: The span in bytes of the swizzle in shared memory, or 0 for none.
      copied: Whether XLA must pad or transpose the array before the launch.
      ragged: Whether the array is no whole number of swizzle tiles, so TMA loads it as plain rows.
    """

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    axes: tuple[Literal["outer", "k", "fixed"], ...]
    dtype: str
    swizzle: int
    copied: bool
    ragged: bool = False

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.tile) * ITEMSIZE[self.dtype]

    @property
    def line(self) -> int:
        """The number of elements that one swizzle pattern spans."""
        return self.swizzle // ITEMSIZE[self.dtype]

    def padded(self) -> "Operand":
        """Returns the operand padded to whole tiles of the widest swizzle."""
        rows, width = self.shape
        shape = round_up(rows, 8), round_up(width, smem.SWIZZLES[0] // ITEMSIZE[self.dtype])
        return dataclasses.replace(self, shape=shape, copied=True, ragged=False)

    def arrange(self, x: jax.Array, k_first: bool) -> jax.Array:
        """Transposes and pads `x` to this operand's shape. `k_first` says if its rows are k."""
        return pad_to(x if k_first == (self.axes[0] == "k") else x.mT, self.shape)


def matrix(
    outer: int, k: int, tile_outer: int, tile_k: int, dtype: str, k_major: bool, copied: bool
) -> Operand:
    """Describes an ordinary matrix. `k_major` says whether the kernel needs k to be contiguous.

    The matrix is padded only if it is copied anyway, or if TMA cannot take its row stride. TMA
    fills any other ragged edge with zeros.
    """
    itemsize = ITEMSIZE[dtype]
    rows, width = (outer, k) if k_major else (k, outer)
    tile = (tile_outer, tile_k) if k_major else (tile_k, tile_outer)
    ragged = not (smem.rows_tile(rows) and smem.widest_swizzle(width * itemsize))
    swizzle = smem.widest_swizzle(0 if ragged or copied else width * itemsize, tile[1] * itemsize)
    assert swizzle, "the tile was not checked"
    axes: tuple[Literal["outer", "k"], ...] = ("outer", "k") if k_major else ("k", "outer")
    operand = Operand((rows, width), tile, axes, dtype, swizzle, copied, ragged)
    return operand.padded() if copied or width * itemsize % 16 else operand


@dataclasses.dataclass(frozen=True)
class Side:
    """An operand as the `mma.sync` kernel sees it: a matrix of words of type `dtype`.

    Attributes:
      k_major: Whether k is the contiguous axis.
      per_word: How many values a word holds along the outer axis, and along k.
    """

    outer: int
    k: int
    dtype: str
    k_major: bool
    per_word: tuple[int, int] = (1, 1)

    def words[T: (int, Register)](self, outer: T, k: T) -> tuple[T, T]:
        """Converts a position or a size from values to the rows and columns of words."""
        along_outer, along_k = outer // self.per_word[0], k // self.per_word[1]
        return (along_outer, along_k) if self.k_major else (along_k, along_outer)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of words, with each row padded to whole 16-byte chunks."""
        rows, columns = self.words(round_up(self.outer, self.per_word[0]), self.k)
        return rows, round_up(columns, CHUNK // ITEMSIZE[self.dtype])

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * ITEMSIZE[self.dtype]

    @property
    def padded(self) -> bool:
        """Whether XLA must pad the rows before the launch."""
        along_outer, along_k = self.per_word
        if self.k_major:
            return self.shape[1] * along_k != self.k
        return self.shape[1] * along_outer != self.outer

    @property
    def by_words(self) -> bool:
        """Whether threads load single words, since `ldmatrix` transposes only 16-bit values."""
        return self.dtype == "float32" and not self.k_major

    def arrange(self, x: jax.Array, k_first: bool) -> jax.Array:
        """Transposes and pads `x` to this side's shape. `k_first` says if its rows are k."""
        rows, words = self.shape
        return pad_to(x.mT if k_first == self.k_major else x, (rows, words * self.per_word[0]))

    def tile(self, outer: int, k: int, tma: bool) -> Tile:
        rows, columns = self.words(outer, k)
        return Tile(
            rows=rows, columns=columns, dtype=self.dtype, by_words=self.by_words, in_strips=tma
        )

    def matrix(self, address: Register, covered_outer: int, covered_k: int) -> Matrix:
        """Returns the matrix at `address`. Loads check only the edges that the tiles overhang."""
        covered = self.words(covered_outer, round_up(covered_k, self.per_word[1]))
        sizes = zip(self.shape, covered, strict=True)
        rows, columns = (size if size < reach else None for size, reach in sizes)
        return Matrix(address=address, stride=self.shape[1], rows=rows, columns=columns)


class Panels(Side):
    """Packed weights, which are (panels, rows, PANEL) words, read as if they lay side by side."""

    def arrange(self, x: jax.Array, k_first: bool) -> jax.Array:
        return x

    def matrix(self, address: Register, covered_outer: int, covered_k: int) -> Matrix:
        plain = dataclasses.replace(super().matrix(address, covered_outer, covered_k), stride=PANEL)
        return _SideBySide(**vars(plain), height=self.shape[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SideBySide(Matrix):
    height: int

    def position(self, column: Register) -> Register:
        return (column // PANEL).wide() * (self.height * PANEL) + (column % PANEL).wide()


@dataclasses.dataclass(frozen=True)
class GroupScales(Side):
    """The scales of groups along k. A tile holds whole groups.

    Attributes:
      rows: The rows that each group has: one of scales, and perhaps one of zero points.
    """

    rows: int = 1

    @property
    def by_words(self) -> bool:
        return False

    def words[T: (int, Register)](self, outer: T, k: T) -> tuple[T, T]:
        return k // self.per_word[1] * self.rows, outer

    def tile(self, outer: int, k: int, tma: bool) -> Tile:
        rows, columns = self.words(outer, max(k, self.per_word[1]))
        return Tile(rows=rows, columns=columns, dtype=self.dtype, swizzled=False)
