"""The choices that decide how fast a memory-bound kernel runs, but not what it computes."""

import dataclasses
import math
from collections.abc import Iterator

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, STATIC_SMEM_BYTES, Card
from pallas_kernels.indexing import round_up
from pallas_kernels.reduction.operation import RowOp
from pallas_kernels.search import config_of, validate

# The choices that decide how fast a memory-bound kernel runs, but not what it computes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowConfig:
    """A schedule for a memory-bound kernel. A heuristic fills in the fields left as None.

    Attributes:
      threads: Threads that share a row: a power of two up to 32, or 128.
      segment: Columns that a block holds in registers at once.
      resident: Keep a longer row in shared memory, and so read it once, not twice.
      blocks_per_sm: Blocks to launch for each SM, where sums run down the columns.
      cluster: Blocks that hold a resident row between them, or that add up a norm gradient's
        column sums on chip: 1, or on Hopper 2, 4 or 8.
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


# The launch geometry that every memory-bound kernel shares.
#
# A block is one warpgroup. It holds one segment of some rows in registers. A longer row is resident,
# with its segments kept in the shared memory of one block or of a cluster, or else each segment gets
# a block of its own.
#
# Pallas has no masked load or store, which leaves two ways to cover a segment:
#
# - Up to 32 threads a row, where the width divides evenly among them.
# - All 128 on one row, as windows into the flattened array. Windows may overlap, but they stay
#   inside the segment, so that no two blocks write the same element.


THREADS = 128
VECTOR_BYTES = 16
CLUSTERS = (1, 2, 4, 8)
MAX_ELEMENTS = 2**31 - 2**16  # Offsets are int32.


@dataclasses.dataclass(frozen=True)
class Problem:
    op: RowOp
    rows: int
    width: int
    dtype: str
    matrices: int = 1  # Inputs of shape (rows, width).

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        return f"{self.matrices}x{self.rows}x{self.width},{self.dtype}"

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def bytes(self) -> int:
        """The least traffic: each matrix read or written once."""
        return (self.matrices + self.op.writes_matrix) * self.rows * self.width * self.itemsize


@dataclasses.dataclass(frozen=True)
class Window:
    """`size` elements from `start`. A `shifted` one starts later by the row's misalignment."""

    start: int
    size: int
    vector: int
    shifted: bool = False
    # Which of its elements no other window counts: "all", "before" the shifted windows, or
    # those from column `counted_from` on (itself shifted, in a misaligned row).
    counts: str = "all"
    counted_from: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Geometry:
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

    @property
    def windowed(self) -> bool:
        return self.threads == THREADS

    @property
    def tile_rows(self) -> int:
        return THREADS // self.threads

    @property
    def rows(self) -> int:
        """Fewer rows than one tile are padded."""
        return max(self.problem.rows, self.tile_rows)

    @property
    def vector(self) -> int:
        """Elements in a thread's widest load."""
        widest = VECTOR_BYTES // self.problem.itemsize
        return widest if self.windowed else math.gcd(widest, self.problem.width // self.threads)

    @property
    def misaligned(self) -> bool:
        """Whether some rows start off a 16-byte boundary."""
        return self.windowed and self.problem.rows > 1 and self.problem.width % self.vector > 0

    @property
    def segments(self) -> int:
        """The last one takes in a remainder that is too short for a window."""
        whole, rest = divmod(self.problem.width, self.segment)
        return max(1, whole + (rest >= (THREADS if self.windowed else 1)))

    @property
    def parts(self) -> int:
        """Blocks along a row."""
        return 1 if self.resident else self.segments

    @property
    def runs(self) -> list[tuple[int, int, int]]:
        """The segments as (first, count, length), where equal ones run together."""
        whole = self.segments - (self.last_length != self.segment)
        runs = [(0, whole, self.segment), (whole, self.segments - whole, self.last_length)]
        return [run for run in runs if run[1]]

    @property
    def sharers(self) -> int:
        """Blocks that hold one resident row between them."""
        return 1 if self.problem.op.column_reductions else self.cluster

    @property
    def share(self) -> int:
        """The most segments that one of those holds."""
        return math.ceil(self.segments / self.sharers)

    @property
    def scratch_bytes(self) -> int:
        """Shared memory for reductions that cross warps."""
        return THREADS * self.vector * 4

    @property
    def resident_bytes(self) -> int:
        held = [(min(count, self.share), length) for _, count, length in self.runs]
        sizes = (count * window.size for count, length in held for window in self.windows(length))
        each = sum(round_up(size * self.problem.itemsize, SMEM_ALIGNMENT) for size in sizes)
        matrices, terms = self.problem.matrices * each, len(self.problem.op.column_reductions)
        sums = terms * round_up(4 * self.sums_length, SMEM_ALIGNMENT)
        barriers = SMEM_ALIGNMENT * ((self.cluster > 1) + (self.sharers > 1))  # And a row's totals.
        return matrices + sums + barriers + self.scratch_bytes + STATIC_SMEM_BYTES

    @property
    def last_length(self) -> int:
        return self.problem.width - (self.segments - 1) * self.segment

    @property
    def streamed(self) -> bool:
        """Whether rows are read twice: for their statistics, and again for the output."""
        return bool(self.parts > 1 and self.problem.op.summarize and self.problem.op.emit)

    @property
    def blocks(self) -> int:
        """Blocks along the rows. Block b takes tiles b, b + blocks, and so on."""
        tiles = self.rows // self.tile_rows
        if not self.problem.op.column_reductions:
            return tiles
        # Partial sums must stay near 4% of the traffic. A plain column sum gives a block many rows
        # and fills the card with narrow segments. A norm's gradient needs whole rows, so it gives
        # a block few, and up to eight blocks share one row of partial sums.
        rows_each = 8 if self.problem.op.summarize else 200 // self.problem.itemsize
        blocks = min(self._slots // self.parts, self.rows // rows_each, tiles)
        # A block's rows must be aligned alike, and clusters must be whole.
        step = max(self.vector if self.misaligned else 1, self.cluster)
        return min(tiles, max(step, blocks // step * step))

    @property
    def resident_blocks(self) -> int:
        """Those that fit on an SM. The driver keeps 1 KiB of its shared memory for each."""
        return (self.card.arch.smem_bytes + 1024) // (self.resident_bytes + 1024)

    @property
    def _slots(self) -> int:
        """Blocks that run at once. One more would make a second wave."""
        each = (
            min(self.blocks_per_sm, self.resident_blocks) if self.resident else self.blocks_per_sm
        )
        # SMs come in pairs, and pairs in uneven groups that a cluster cannot straddle.
        return self.card.sms * each * (9 if self.cluster > 2 else 10) // 10

    @property
    def peers(self) -> int:
        """Blocks that add up their column sums: fewer than asked for if there are too few rows."""
        return math.gcd(self.cluster // self.sharers, self.blocks)

    @property
    def groups(self) -> int:
        """Rows of partial column totals."""
        return self.blocks // self.peers

    @property
    def sums_in_smem(self) -> bool:
        return self.problem.op.reduces_both_ways and (self.resident or self.peers > 1)

    @property
    def pitch(self) -> int:
        """The length of a row of partial column totals."""
        return round_up(self.problem.width, THREADS if self.sums_in_smem else 1)

    @property
    def sums_length(self) -> int:
        """The length of a block's sums in shared memory, which start as its rows do."""
        return round_up(self.problem.width, THREADS) + self.vector * self.misaligned

    def windows(self, length: int) -> list[Window]:
        """Covers a segment with the widest loads that fit, and its ends with single values."""
        shifted = self.misaligned and length >= 3 * THREADS
        vector = self.vector if shifted or not self.misaligned else 1
        inner = (length - shifted * (vector - 1)) // THREADS * THREADS
        windows = [Window(0, THREADS, 1, counts="before")] if shifted else []
        start = 0
        while start < inner:
            if size := (inner - start) // (THREADS * vector) * THREADS * vector:
                windows.append(Window(start, size, vector, shifted))
            start, vector = start + size, vector // 2
        ends = range(length, inner, -THREADS)
        return windows + [Window(end - THREADS, THREADS, 1, False, "from", inner) for end in ends]

    @property
    def bytes_moved(self) -> int:
        """Every load and store of a matrix, and the partial results, written and read back."""
        problem, op = self.problem, self.problem.op

        def covered(length: int) -> int:
            return sum(window.size for window in self.windows(length)) if self.windowed else length

        row = (self.segments - 1) * covered(self.segment) + covered(self.last_length)
        rows = math.ceil(self.rows / self.tile_rows) * self.tile_rows
        passes = problem.matrices * (1 + self.streamed) + op.writes_matrix
        return passes * rows * row * problem.itemsize + self.partial_bytes

    @property
    def partial_bytes(self) -> int:
        op = self.problem.op
        partials = self.groups * self.pitch * len(op.column_reductions)
        if op.summarize and self.parts > 1:
            partials += op.statistics * self.rows * self.segments
        return 2 * 4 * partials

    def config_errors(self) -> Iterator[str]:
        op, width = self.problem.op, self.problem.width
        if self.threads not in (1, 2, 4, 8, 16, 32, THREADS):
            yield f"threads={self.threads} must be a power of two up to 32, or 128"
        if width < THREADS if self.windowed else width % self.threads:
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
        if (values := min(self.segment, width) // self.threads) > 256:
            gives = f"segment={self.segment} gives each of {self.threads} threads {values} values"
            yield f"{gives}; the limit is 256"
