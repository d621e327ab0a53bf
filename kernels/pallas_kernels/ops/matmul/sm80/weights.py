"""How the kernel reads each format of b: its tile, its place in memory, and its fragments."""

import dataclasses
from collections.abc import Sequence

import jax

from pallas_kernels.core import ITEMSIZE, round_up
from pallas_kernels.ops.matmul.formats.packed import GROUP, PANEL
from pallas_kernels.ops.matmul.operand import pad_to
from pallas_kernels.ops.matmul.problem import Problem
from pallas_kernels.sm80.compat import Register
from pallas_kernels.sm80.instructions import CHUNK, low_bytes_as_floats, mma_k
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

    def tile(self, outer: int, k: int) -> Tile:
        rows, columns = self.words(outer, k)
        by_words = self.dtype == "float32" and not self.k_major
        return Tile(rows=rows, columns=columns, dtype=self.dtype, by_words=by_words)

    def matrix(self, address: Register, covered_outer: int, covered_k: int) -> Matrix:
        """Only an edge that the tiles overhang is checked."""
        sizes = zip(self.shape, self.words(covered_outer, covered_k), strict=True)
        rows, columns = (size if size < covered else None for size, covered in sizes)
        return Matrix(address=address, stride=self.shape[1], rows=rows, columns=columns)


class Dense:
    least_warp_n = 16
    paired = False  # Whether `mma`s come in pairs, for the even and the odd of 16 columns.
    instructions_per_register = 0.0  # To convert a fragment.

    def side(self, problem: Problem) -> Side:
        return Side(problem.n, problem.k, problem.dtype, problem.transpose_b)

    def copied(self, problem: Problem) -> bool:
        """Whether XLA must pad or transpose b first."""
        return self.side(problem).padded

    def arrange(self, b: jax.Array, problem: Problem) -> jax.Array:
        return pad_to(b, self.side(problem).shape)

    def matrix(self, problem: Problem, address: Register, *covered: int) -> Matrix:
        return self.side(problem).matrix(address, *covered)

    def least_tile_k(self, dtype: str) -> int:
        return 2 * mma_k(dtype)

    def place(self, index: int, dtype: str) -> tuple[int, int | None]:
        """Where a stage's slice lies along k: in a, and in b's tile unless the last one has it."""
        return index * mma_k(dtype), index * mma_k(dtype)

    def operands(self, index: int, loaded: Sequence[Register], dtype: str) -> Sequence[Register]:
        """A slice's registers as `mma` takes them: a pair for each 8 columns."""
        return loaded


class Int8(Dense):
    """`ldmatrix` transposes 16-bit words, each of which holds an even and an odd column."""

    least_warp_n = 32
    paired = True
    instructions_per_register = 3.5

    def side(self, problem: Problem) -> Side:
        return Side(problem.n, problem.k, "uint16", False, per_word=(2, 1))

    def copied(self, problem: Problem) -> bool:
        return problem.transpose_b or super().copied(problem)

    def arrange(self, b: jax.Array, problem: Problem) -> jax.Array:
        k, words = self.side(problem).shape
        return pad_to(b.mT if problem.transpose_b else b, (k, 2 * words))

    def operands(self, index: int, loaded: Sequence[Register], dtype: str) -> Sequence[Register]:
        pairs = zip(loaded[::2], loaded[1::2], strict=True)
        words = (word >> shift for pair in pairs for shift in (0, 8) for word in pair)
        return [low_bytes_as_floats(word, dtype) for word in words]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Panels(Matrix):
    """(panels, `height`, PANEL) words, with the panels side by side."""

    height: int

    def position(self, column: Register) -> Register:
        return (column // PANEL).wide() * (self.height * PANEL) + (column % PANEL).wide()


class Packed(Dense):
    """A word holds one column at two values of k, half a group apart: a load gives two slices."""

    instructions_per_register = 3.5

    def side(self, problem: Problem) -> Side:
        n, k = round_up(problem.n, PANEL), round_up(problem.k, GROUP)
        return Side(n, k, "uint16", False, per_word=(1, 2))

    def arrange(self, b: jax.Array, problem: Problem) -> jax.Array:
        return b

    def matrix(self, problem: Problem, address: Register, *covered: int) -> Matrix:
        plain = vars(super().matrix(problem, address, *covered)) | {"stride": PANEL}
        return _Panels(**plain, height=self.side(problem).shape[0])

    def least_tile_k(self, dtype: str) -> int:
        return GROUP

    def place(self, index: int, dtype: str) -> tuple[int, int | None]:
        row, high = index // 2 * mma_k(dtype), index % 2
        group, within = divmod(row, GROUP // 2)
        return group * GROUP + high * GROUP // 2 + within, None if high else row

    def operands(self, index: int, loaded: Sequence[Register], dtype: str) -> Sequence[Register]:
        return [low_bytes_as_floats(word >> 8 * (index % 2), dtype) for word in loaded]


WEIGHTS = {"dense": Dense(), "int8": Int8(), "packed": Packed()}  # By the names of the formats.
