"""The two ways to fill a pipeline's slots: every thread's `cp.async`, or one thread's TMA."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.sm80 import compat, instructions
from pallas_kernels.sm80.compat import GlobalArray, Integer, Predicate, Register
from pallas_kernels.sm80.tiles import Matrix, Tile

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
        compat.when(live, lambda _: instructions.await_mbarrier(self._barrier(slot), parity), None)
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
