"""The two ways to fill a pipeline's slots: every thread's `cp.async`, or one thread's TMA."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.instructions import await_mbarrier
from pallas_kernels.thread.registers import GlobalArray, Integer, Predicate, Register, select
from pallas_kernels.thread.tiles import Matrix, Tile

# The two ways to fill a pipeline's slots: every thread's `cp.async`, or one thread's TMA.


MBARRIER_BYTES = 8
type Corner = tuple[Register, Register]


class Source(NamedTuple):
    """Where one of a stage's tiles comes from.

    Attributes:
      matrix: What `cp.async` reads.
      array: What TMA reads: (batch, rows, columns), or (batch, panels, rows, a panel's columns).
      corner: From a step to its tile's first row and column.
    """

    tile: Tile
    matrix: Matrix
    array: GlobalArray
    batch: Integer
    corner: Callable[[Register], Corner]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loader:
    """By `cp.async`. A slot is an offset from `start`, and has the sources' tiles in order."""

    start: Register
    stages: int
    stage_bytes: int
    threads: int
    sources: Sequence[Source]

    def open(self) -> None:
        pass

    def copies(self, slot: Register, step: Register, live: Predicate) -> list[Callable[[], None]]:
        """This thread's share, not yet issued. Unless `live`, they read nothing."""
        copies, target = [], self.start + slot
        for tile, matrix, *_, corner in self.sources:
            copies += tile.copies(self.threads, target, matrix, corner(step), live)
            target += tile.bytes
        return copies

    def commit(self) -> None:
        instructions.commit_copies()

    def wait(self, slot: Register, parity: Register, live: Predicate) -> None:
        """For the oldest stage, and for the block. `parity` is that of the slot's earlier uses."""
        instructions.await_copies(self.stages - 2)

    def close(self) -> None:
        instructions.await_copies(0)  # Those past the end write zeros.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TmaLoader(Loader):
    """No thread computes an address or checks an edge. `barriers` has room for one each slot."""

    barriers: Register

    def open(self) -> None:
        def initialise() -> None:
            for index in range(self.stages):
                instructions.init_mbarrier(self.barriers + index * MBARRIER_BYTES)
            instructions.fence_async_proxy()

        instructions.in_one_thread(True, initialise)
        instructions.block_barrier()

    def copies(self, slot: Register, step: Register, live: Predicate) -> list[Callable[[], None]]:
        def issue() -> None:
            barrier, target = self._barrier(slot), self.start + slot
            instructions.fence_async_proxy()  # After `ldmatrix` has read the slot.
            instructions.expect_bytes(barrier, sum(source.tile.bytes for source in self.sources))
            for source in self.sources:
                _copy_tile(source, source.corner(step), target, barrier)
                target += source.tile.bytes

        return [lambda: instructions.in_one_thread(live, issue)]

    def commit(self) -> None:
        pass

    def wait(self, slot: Register, parity: Register, live: Predicate) -> None:
        registers.when(
            live, lambda _: instructions.await_mbarrier(self._barrier(slot), parity), None
        )
        instructions.block_barrier()

    def close(self) -> None:
        instructions.block_barrier()

    def _barrier(self, slot: Register) -> Register:
        return self.barriers + slot // self.stage_bytes * MBARRIER_BYTES


def _copy_tile(source: Source, corner: Corner, target: Register, barrier: Register) -> None:
    """One box for each of the tile's strips."""
    tile, array, (row, column) = source.tile, source.array, corner
    width, paneled = tile.strip_bytes // array.itemsize, len(array.shape) == 4
    box = (1, 1, tile.rows, width) if paneled else (1, tile.rows, width)
    descriptor = array.descriptor(box, tile.strip_bytes if tile.swizzled else None)
    batch, first = column * 0 + source.batch, column * (ITEMSIZE[tile.dtype] // array.itemsize)
    for strip in range(tile.row_bytes // tile.strip_bytes):
        at, panel = first + strip * width, array.shape[-1]
        place = (batch, at // panel, row, at % panel) if paneled else (batch, row, at)
        instructions.copy_box(
            target + strip * tile.rows * tile.strip_bytes, descriptor, place, barrier
        )


# The multi-stage main loop: copies run stages ahead, and `ldmatrix` one `mma` ahead.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """All warps multiply, and meet at one barrier in each step.

    Attributes:
      loader: Owns the slots, at least 2, and fills them.
      slices: How many parts of a stage are read into registers in turn. At least 2.
      fetch: `(slot's address, slice, last)` to a slice's fragments. `last` are those of the slice
        before, or None for slice 0.
      multiply: `(step, slice, fragments, sums)` to the new sums.
      inspect: `(slot's address, sums)` to the new sums, once for each whole stage.
    """

    loader: Loader
    slices: int
    fetch: Callable[[Register, int, Any], Any]
    multiply: Callable[[Register, int, Any, Any], Any]
    inspect: Callable[[Register, Any], Any] = lambda slot, sums: sums

    def run[T](self, steps: Integer, sums: T) -> T:
        """When this returns, the block is done with the slots."""
        loader, start, zero = self.loader, self.loader.start, registers.constant(0)
        ahead, last_slot = loader.stages - 1, (loader.stages - 1) * loader.stage_bytes

        def fill(step: Register, _: None) -> None:
            live = (isinstance(steps, int) and ahead <= steps) or step < steps
            for copy in loader.copies(step * loader.stage_bytes, step, live):
                copy()
            loader.commit()

        def one_step(step: Register, carry: Any) -> Any:
            # Every warp finished reading the slot `writing` before the last barrier.
            reading, writing, parity, fragments, sums = carry
            copies = loader.copies(writing, step + ahead, step < steps - ahead)
            sums = self.inspect(start + reading, sums)
            for index in range(self.slices - 1):
                following = self.fetch(start + reading, index + 1, fragments)
                for copy in copies[index :: self.slices - 1]:
                    copy()
                sums, fragments = self.multiply(step, index, fragments, sums), following
            loader.commit()
            after = registers.select(reading < last_slot, reading + loader.stage_bytes, 0)
            parity = registers.select(reading < last_slot, parity, parity ^ 1)
            loader.wait(after, parity, step < steps - 1)
            following = self.fetch(start + after, 0, None)
            sums = self.multiply(step, self.slices - 1, fragments, sums)
            return after, reading, parity, following, sums

        loader.open()
        registers.loop(ahead, fill, None)
        loader.wait(zero, zero, steps > 0)
        first = zero, registers.constant(last_slot), zero, self.fetch(start, 0, None)
        *_, sums = registers.loop(steps, one_step, (*first, sums))
        loader.close()
        return sums


# Places in a ring of buffers, whose mbarriers lie side by side in shared memory.


BARRIER_BYTES = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cursor:
    """A slot of a ring, and the parity of the laps before this one."""

    slot: Register
    parity: Register
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def at(cls, item: Register, size: int) -> "Cursor":
        return cls(item % size, item // size & 1, size)

    def advanced(self) -> "Cursor":
        following = self.slot + 1
        within = following.differs(self.size)
        parity = select(within, self.parity, self.parity ^ 1)
        return Cursor(select(within, following, 0), parity, self.size)

    def place(self, first: Integer, stride: int = BARRIER_BYTES) -> Register:
        return self.slot * stride + first

    def await_this_lap(self, barriers: Register) -> None:
        await_mbarrier(self.place(barriers), self.parity)

    def await_last_lap(self, barriers: Register) -> None:
        """Returns at once in the first lap."""
        await_mbarrier(self.place(barriers), self.parity ^ 1)
