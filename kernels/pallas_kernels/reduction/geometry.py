"""How a config divides a matrix among blocks and threads. `kernel.py` explains the schedule.

A block is one warpgroup. It holds one segment of some rows in registers at a time. Pallas has no
masked load or store, which leaves two ways to cover a segment:

- As a tile: up to 32 threads take each row, and the width must divide evenly among them. The block
  then holds several rows at once.
- As windows: all 128 threads take one row, of any width from 128. Each window is a slice of the
  flattened array. Windows may overlap, but they stay inside the segment, so that no two blocks
  write the same element.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, STATIC_SMEM_BYTES, Card
from pallas_kernels.indexing import round_up
from pallas_kernels.reduction.ops import RowOp
from pallas_kernels.search import config_of, validate

THREADS = 128
VECTOR_BYTES = 16  # The widest load of one thread.
CLUSTERS = (1, 2, 4, 8)
MAX_ELEMENTS = 2**31 - 2**16  # Offsets are int32.
MAX_VALUES_PER_THREAD = 256
MOST_TILES_PER_BLOCK = 16
FEWEST_BLOCKS_PER_SM = 64  # With this many, the SMs all end at nearly the same time.
_DRIVER_SMEM_BYTES = 1024  # The driver keeps this much of an SM's shared memory for each block.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowConfig:
    """The schedule of a sum, maximum, softmax, norm, cross entropy or elementwise function.

    Fixed rules fill in fields left as None. The kernel of a gradient chooses its own config.

    Attributes:
      threads: The number of threads that share a row. It may be 128, if the row is at least that
        wide. It may also be a power of two up to 32 that divides the row's width, and a block then
        takes several rows at once.
      segment: The number of a row's columns that a block holds in registers at once.
      resident: How a softmax or a norm treats a row that is longer than a segment. If True, the row
        stays in shared memory and is read once. If False, each segment gets its own block and the
        row is read twice, which can still be faster for a few long rows.
      blocks_per_sm: The number of blocks to launch for each SM, if the op reduces down the columns.
        Each block loops over rows and keeps a partial result for each column.
      cluster: The number of blocks that share a resident row. In a norm's gradient, it is the
        number of blocks that add up their column sums in shared memory. It is 1, or on a card with
        clusters (Hopper, B200 and B300) also 2, 4 or 8.
    """

    threads: int | None = None
    segment: int | None = None
    resident: bool | None = None
    blocks_per_sm: int | None = None
    cluster: int | None = None

    def __post_init__(self) -> None:
        validate(self, resident=(True, False))


def label(config: RowConfig) -> str:
    cluster = f" cluster {config.cluster}" if config.cluster != 1 else ""
    return f"{config.threads} thr x{config.segment}{' res' if config.resident else ''}{cluster}"


@dataclasses.dataclass(frozen=True)
class Problem:
    op: RowOp
    rows: int
    width: int
    dtype: str
    matrices: int = 1  # The number of inputs of shape (rows, width).

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        return f"{self.matrices}x{self.rows}x{self.width},{self.dtype}"

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def bytes(self) -> int:
        """The least possible traffic, in which each matrix is read or written once."""
        return (self.matrices + self.op.writes_matrix) * self.rows * self.width * self.itemsize


class Run(NamedTuple):
    """Consecutive segments of one length, which one loop can visit."""

    first: int
    segments: int
    length: int


@dataclasses.dataclass(frozen=True)
class Window:
    """The `size` elements from column `start` of a segment, in loads of `vector` elements.

    A row may start off a 16-byte boundary. Its "shift" is then the number of elements before the
    next boundary, which the kernel computes as it runs.

    Attributes:
      shifted: The window starts later by the shift, so that its loads are aligned.
      counts: Which of its elements a reduction counts, since windows overlap. That is "all" of
        them, those "before" the shift, or those "from" column `counted_from` plus the shift on.
    """

    start: int
    size: int
    vector: int
    shifted: bool = False
    counts: Literal["all", "before", "from"] = "all"
    counted_from: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Geometry:
    """The plan of a memory-bound kernel: a problem and a complete `RowConfig`, on a card."""

    problem: Problem
    card: Card
    threads: int
    segment: int
    resident: bool
    blocks_per_sm: int
    cluster: int

    @property
    def config(self) -> RowConfig:
        return config_of(self, RowConfig)

    # How a block's threads cover a segment.

    @property
    def windowed(self) -> bool:
        """Whether a segment is covered by windows, and not by a tile."""
        return self.threads == THREADS

    @property
    def tile_rows(self) -> int:
        """The number of rows that a block holds at once."""
        return THREADS // self.threads

    @property
    def rows(self) -> int:
        """The number of rows after padding, which only a problem smaller than one tile needs."""
        return max(self.problem.rows, self.tile_rows)

    @property
    def vector(self) -> int:
        """The number of elements in a thread's widest load."""
        widest = VECTOR_BYTES // self.problem.itemsize
        return widest if self.windowed else math.gcd(widest, self.problem.width // self.threads)

    @property
    def misaligned(self) -> bool:
        """Whether some rows start off a 16-byte boundary."""
        return self.windowed and self.problem.rows > 1 and self.problem.width % self.vector > 0

    def windows(self, length: int) -> list[Window]:
        """Covers a segment's interior with the widest loads that fit, and its ends with scalars."""
        shifted = self.misaligned and length >= 3 * THREADS
        vector = self.vector if shifted or not self.misaligned else 1
        largest_shift = vector - 1 if shifted else 0
        interior = (length - largest_shift) // THREADS * THREADS
        windows = [Window(0, THREADS, 1, counts="before")] if shifted else []
        start = 0
        while start < interior:
            size = (interior - start) // (THREADS * vector) * THREADS * vector
            if size:
                windows.append(Window(start, size, vector, shifted))
            start += size
            vector //= 2
        for end in range(length, interior, -THREADS):
            windows.append(Window(end - THREADS, THREADS, 1, counts="from", counted_from=interior))
        return windows

    # How a row is cut into segments, and how blocks share those.

    @property
    def segments(self) -> int:
        """The number in a row. The last one absorbs a remainder that is too short for a window."""
        whole, remainder = divmod(self.problem.width, self.segment)
        shortest = THREADS if self.windowed else 1
        return max(1, whole + (remainder >= shortest))

    @property
    def last_length(self) -> int:
        """The length of a row's last segment."""
        return self.problem.width - (self.segments - 1) * self.segment

    @property
    def runs(self) -> list[Run]:
        """A row's segments: those of the usual length, and then the last one if it differs."""
        usual = self.segments - (self.last_length != self.segment)
        runs = [Run(0, usual, self.segment), Run(usual, self.segments - usual, self.last_length)]
        return [run for run in runs if run.segments]

    @property
    def parts(self) -> int:
        """The number of pieces of a row whose blocks work apart, and never wait for each other."""
        return 1 if self.resident else self.segments

    @property
    def streamed(self) -> bool:
        """Whether rows are read twice: for their statistics, and again for the output."""
        return bool(self.parts > 1 and self.problem.op.summarize and self.problem.op.emit)

    @property
    def blocks_per_row(self) -> int:
        """The number of blocks of a cluster that hold one resident row between them."""
        return 1 if self.problem.op.column_reductions else self.cluster

    @property
    def segments_per_block(self) -> int:
        """The most segments of a resident row that one of its blocks holds."""
        return math.ceil(self.segments / self.blocks_per_row)

    # How blocks share the rows, and add up their column totals.

    @property
    def blocks(self) -> int:
        """The number of blocks down the matrix. Block b takes tiles b, b + blocks, and so on."""
        tiles = self.rows // self.tile_rows
        if not self.problem.op.column_reductions:
            return math.ceil(tiles / self._tiles_per_block)
        # Partial sums must stay near 4% of the traffic. A plain column sum gives a block many rows
        # and fills the card with narrow segments. A norm's gradient needs whole rows, so it gives
        # a block few, and up to eight blocks share one row of partial sums.
        rows_per_block = 8 if self.problem.op.summarize else 200 // self.problem.itemsize
        blocks = min(self._blocks_per_wave // self.parts, self.rows // rows_per_block, tiles)
        # All of a block's rows must have the same shift, and clusters must be whole.
        multiple = max(self.vector if self.misaligned else 1, self.cluster)
        return min(tiles, max(multiple, blocks // multiple * multiple))

    @property
    def _tiles_per_block(self) -> int:
        """A block that only summarises a segment soon ends, so it takes several if there are many.

        Otherwise its place on the SM would be empty for much of the time, until the next starts.
        """
        if self.problem.op.emit or self.parts == 1:
            return 1
        per_sm = self.rows // self.tile_rows * self.parts // self.card.sms
        return min(max(1, per_sm // FEWEST_BLOCKS_PER_SM), MOST_TILES_PER_BLOCK)

    @property
    def _blocks_per_wave(self) -> int:
        """The number of blocks that the card runs at once."""
        per_sm = self.blocks_per_sm
        if self.resident:
            per_sm = min(per_sm, self.resident_blocks)
        # SMs come in pairs, and pairs in uneven groups that a cluster cannot straddle. So a tenth
        # of the SMs is lost to clusters of more than two.
        usable_tenths = 9 if self.cluster > 2 else 10
        return self.card.sms * per_sm * usable_tenths // 10

    @property
    def blocks_per_group(self) -> int:
        """The number of blocks of a cluster that add up their column sums on chip.

        It is less than the config's `cluster` if there are too few rows.
        """
        return math.gcd(self.cluster // self.blocks_per_row, self.blocks)

    @property
    def groups(self) -> int:
        """The number of rows of partial column totals that the kernel writes."""
        return self.blocks // self.blocks_per_group

    @property
    def sums_in_smem(self) -> bool:
        """Whether a block's column sums pass through shared memory."""
        return self.problem.op.reduces_both_ways and (self.resident or self.blocks_per_group > 1)

    @property
    def partials_stride(self) -> int:
        """The length of a row of partial column totals, with its padding."""
        return round_up(self.problem.width, THREADS if self.sums_in_smem else 1)

    # Shared memory.

    @property
    def sums_length(self) -> int:
        """The length of a buffer of column sums, with room to misalign it as a row is."""
        return round_up(self.problem.width, THREADS) + self.vector * self.misaligned

    @property
    def scratch_bytes(self) -> int:
        """The shared memory that Mosaic needs for reductions across warps."""
        return THREADS * self.vector * 4

    @property
    def resident_bytes(self) -> int:
        """All the shared memory of a block whose row is resident."""
        buffers = [
            min(run.segments, self.segments_per_block) * window.size * self.problem.itemsize
            for run in self.runs
            for window in self.windows(run.length)
        ]
        matrices = self.problem.matrices * sum(round_up(size, SMEM_ALIGNMENT) for size in buffers)
        terms = len(self.problem.op.column_reductions)
        sums = terms * round_up(4 * self.sums_length, SMEM_ALIGNMENT)
        barriers = SMEM_ALIGNMENT if self.cluster > 1 else 0
        row_totals = SMEM_ALIGNMENT if self.blocks_per_row > 1 else 0
        return matrices + sums + barriers + row_totals + self.scratch_bytes + STATIC_SMEM_BYTES

    @property
    def resident_blocks(self) -> int:
        """The number of blocks with resident rows that fit on one SM."""
        available = self.card.arch.smem_bytes + _DRIVER_SMEM_BYTES
        return available // (self.resident_bytes + _DRIVER_SMEM_BYTES)

    # Traffic to global memory.

    @property
    def bytes_moved(self) -> int:
        """The bytes of every load and store of a matrix, and of the partial results."""
        problem, op = self.problem, self.problem.op

        def covered(length: int) -> int:
            return sum(window.size for window in self.windows(length)) if self.windowed else length

        row = (self.segments - 1) * covered(self.segment) + covered(self.last_length)
        rows = round_up(self.rows, self.tile_rows)
        passes = problem.matrices * (1 + self.streamed) + op.writes_matrix
        return passes * rows * row * problem.itemsize + self.partial_bytes

    @property
    def partial_bytes(self) -> int:
        """The bytes of partial column totals and statistics, which are written and read back."""
        op = self.problem.op
        partials = self.groups * self.partials_stride * len(op.column_reductions)
        if op.summarize and self.parts > 1:
            partials += op.statistics * self.rows * self.segments
        return 2 * ITEMSIZE["float32"] * partials

    def config_errors(self) -> Iterator[str]:
        op, width = self.problem.op, self.problem.width
        if self.threads not in (1, 2, 4, 8, 16, 32, THREADS):
            yield f"threads={self.threads} must be a power of two up to 32, or 128"
        if (width < THREADS) if self.windowed else (width % self.threads):
            yield f"a row of {width} cannot be shared by threads={self.threads}"
        multiple = THREADS if self.windowed else self.threads * self.vector
        if self.segment < width and self.segment % multiple:
            yield f"segment={self.segment} must be a multiple of {multiple}"
        if self.resident and not (self.windowed and op.summarize and op.emit):
            yield f"resident=True does not apply to {op.name} on {self.threads} threads"
        if self.resident and self.resident_bytes > self.card.arch.smem_bytes:
            need = f"a resident row of {width} needs {self.resident_bytes:,} bytes of shared memory"
            yield f"{need}; a block has {self.card.arch.smem_bytes:,}"
        if self.cluster not in CLUSTERS:
            yield f"cluster={self.cluster} must be 1, 2, 4 or 8"
        if self.cluster > self.card.arch.max_cluster:
            yield f"cluster={self.cluster} needs a Hopper card, not {self.card.name}"
        if self.cluster > 1 and not (self.resident or (op.reduces_both_ways and self.parts == 1)):
            yield f"cluster={self.cluster} applies only to resident rows and to a norm's gradient"
        if (values := min(self.segment, width) // self.threads) > MAX_VALUES_PER_THREAD:
            gives = f"segment={self.segment} gives each of {self.threads} threads {values} values"
            yield f"{gives}; the limit is {MAX_VALUES_PER_THREAD}"
