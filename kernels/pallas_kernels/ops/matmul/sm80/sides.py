"""An operand's shape in memory, and the tile of it that a stage holds."""

import dataclasses

from pallas_kernels.core import ITEMSIZE, round_up
from pallas_kernels.ops.matmul.formats.packed import PANEL
from pallas_kernels.sm80.compat import Register
from pallas_kernels.sm80.instructions import CHUNK
from pallas_kernels.sm80.tiles import Matrix, Tile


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
