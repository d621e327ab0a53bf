"""Pipelines through shared memory, in thread code.

Shared memory holds a ring of slots. Each slot holds one stage, which is the tiles of one step of
the main loop. `Pipeline` is the main loop of the `mma.sync` kernels, in which every warp both loads
and multiplies, and a `Loader` fills its slots. `Cursor` is for the `tcgen05` kernel, in which each
warp has one role and walks the ring on its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.instructions import MBARRIER_BYTES, await_mbarrier
from pallas_kernels.thread.registers import GlobalArray, Integer, Predicate, Register, select
from pallas_kernels.thread.tiles import Copy, Corner, Matrix, Tile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline[Operands, Sums]:
    """The multi-stage main loop. All warps multiply, and they meet at one barrier in each step.

    The copies into shared memory run `stages - 1` steps ahead of the multiplication. Each stage is
    cut along k into slices, and the loads into registers run one slice ahead.

    Attributes:
      loader: Owns the slots, of which there are at least 2, and fills them.
      slices: The number of slices in a stage, at least 2.
      fetch: `fetch(slot_address, slice, previous)` loads a slice's operands into registers.
        `previous` has the operands of the slice before, or is None for slice 0.
      multiply: `multiply(step, slice, operands, sums)` returns the new sums.
      inspect: `inspect(slot_address, sums)` may read a whole stage, and returns the new sums.
    """

    loader: Loader
    slices: int
    fetch: Callable[[Register, int, Operands | None], Operands]
    multiply: Callable[[Register, int, Operands, Sums], Sums]
    inspect: Callable[[Register, Sums], Sums] = lambda slot_address, sums: sums

    def run(self, steps: Integer, sums: Sums) -> Sums:
        """Runs the loop, after `loader.prefetch(steps)`, and returns the final sums.

        The block is then done with the slots.
        """
        loader, start, zero = self.loader, self.loader.start, registers.constant(0)
        ahead = loader.stages - 1
        last_slot = ahead * loader.stage_bytes
        all_prefetched = isinstance(steps, int) and steps <= ahead

        def one_step(step: Register, state: _State[Operands, Sums]) -> _State[Operands, Sums]:
            read_slot, write_slot, parity, operands, sums = state
            # Every warp finished reading `write_slot` before the last barrier.
            live = step < steps - ahead
            copies = [] if all_prefetched else loader.copies(write_slot, step + ahead, live)
            sums = self.inspect(start + read_slot, sums)
            for index in range(self.slices - 1):
                next_operands = self.fetch(start + read_slot, index + 1, operands)
                for copy in copies[index :: self.slices - 1]:  # Spread between the `mma`s.
                    copy()
                sums = self.multiply(step, index, operands, sums)
                operands = next_operands
            loader.commit()

            # The last slice is multiplied while the next stage's first slice is loaded.
            next_slot = select(read_slot < last_slot, read_slot + loader.stage_bytes, 0)
            parity = select(read_slot < last_slot, parity, parity ^ 1)
            loader.wait(next_slot, parity, step < steps - 1)
            next_operands = self.fetch(start + next_slot, 0, None)
            sums = self.multiply(step, self.slices - 1, operands, sums)
            return _State(next_slot, read_slot, parity, next_operands, sums)

        loader.wait(zero, zero, steps > 0)
        first = _State(zero, registers.constant(last_slot), zero, self.fetch(start, 0, None), sums)
        last = registers.loop(steps, one_step, first)
        loader.close()
        return last.sums


class _State[Operands, Sums](NamedTuple):
    """What one step of a `Pipeline` hands to the next."""

    read_slot: Register
    write_slot: Register
    parity: Register  # It flips each time that `read_slot` wraps around.
    operands: Operands
    sums: Sums


class TileSource(NamedTuple):
    """Where one of a stage's tiles comes from.

    Attributes:
      offset: Where the tile starts in its slot, in bytes.
      matrix: What `cp.async` reads.
      array: What TMA reads. Its axes are (batch, rows, columns), or for weights that are packed in
        panels, (batch, panels, rows, a panel's columns).
      batch: The index along the array's first axis.
      corner: Maps a step to its tile's first row and column.
    """

    tile: Tile
    offset: int
    matrix: Matrix
    array: GlobalArray
    batch: Integer
    corner: Callable[[Register], Corner]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loader:
    """Fills a pipeline's slots with `cp.async`, which every thread issues.

    A slot is given by its offset from the address `start`.
    """

    start: Register
    stages: int
    stage_bytes: int
    threads: int
    sources: Sequence[TileSource]

    def prefetch(self, steps: Integer) -> None:
        """Starts the copies of a loop's first steps, into every slot but the last."""
        ahead = self.stages - 1

        def fill(step: Register, _: None) -> None:
            live = (isinstance(steps, int) and ahead <= steps) or step < steps
            for copy in self.copies(step * self.stage_bytes, step, live):
                copy()
            self.commit()

        registers.loop(ahead, fill, None)

    def copies(self, slot: Register, step: Register, live: Predicate) -> list[Copy]:
        """Returns this thread's copies of a step's tiles. If `live` is false, they read nothing."""
        copies = []
        for source in self.sources:
            target, corner = self.start + slot + source.offset, source.corner(step)
            copies += source.tile.copies(self.threads, target, source.matrix, corner, live)
        return copies

    def commit(self) -> None:
        """Marks the end of one stage's copies."""
        instructions.commit_copies()

    def wait(self, slot: Register, parity: Register, live: Predicate) -> None:
        """Waits for the oldest stage, which is in `slot`, and for all threads of the block.

        `parity` is that of the number of times that the slot has been filled before.
        """
        instructions.await_copies(self.stages - 2)

    def close(self) -> None:
        """Waits until the block is done with the slots."""
        instructions.await_copies(0)  # The copies past the last step still write zeros.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TmaLoader(Loader):
    """Fills a pipeline's slots with TMA, so that no thread computes an address or checks an edge.

    Attributes:
      barriers: The address of room for one mbarrier for each slot.
    """

    barriers: Register

    def prefetch(self, steps: Integer) -> None:
        """Also initialises the barriers, so a block may call this only once."""

        def initialise() -> None:
            for index in range(self.stages):
                instructions.init_mbarrier(self.barriers + index * MBARRIER_BYTES, arrivals=1)
            instructions.fence_async_proxy()

        instructions.in_one_thread(True, initialise)
        instructions.block_barrier()
        super().prefetch(steps)

    def copies(self, slot: Register, step: Register, live: Predicate) -> list[Copy]:
        def issue() -> None:
            barrier, target = self._barrier(slot), self.start + slot
            instructions.fence_async_proxy()  # TMA overwrites what `ldmatrix` has just read.
            instructions.expect_bytes(barrier, sum(source.tile.bytes for source in self.sources))
            for source in self.sources:
                _copy_tile(source, source.corner(step), target + source.offset, barrier)

        return [lambda: instructions.in_one_thread(live, issue)]

    def commit(self) -> None:
        """Does nothing, since each slot's barrier counts its own bytes."""

    def wait(self, slot: Register, parity: Register, live: Predicate) -> None:
        registers.only_if(live, lambda: await_mbarrier(self._barrier(slot), parity))
        instructions.block_barrier()

    def close(self) -> None:
        instructions.block_barrier()

    def _barrier(self, slot: Register) -> Register:
        return self.barriers + slot // self.stage_bytes * MBARRIER_BYTES


def _copy_tile(source: TileSource, corner: Corner, target: Register, barrier: Register) -> None:
    """Starts one TMA load for each of a tile's strips."""
    tile, array, (row, column) = source.tile, source.array, corner
    width = tile.strip_bytes // array.itemsize
    in_panels, panel_width = len(array.shape) == 4, array.shape[-1]
    box = (1, 1, tile.rows, width) if in_panels else (1, tile.rows, width)
    descriptor = array.descriptor(box, tile.strip_bytes if tile.swizzled else None)
    batch = column * 0 + source.batch  # A register, even if the index is a constant.
    first_column = column * (ITEMSIZE[tile.dtype] // array.itemsize)  # In the array's elements.
    for strip in range(tile.row_bytes // tile.strip_bytes):
        column = first_column + strip * width
        if in_panels:
            box_corner = [batch, column // panel_width, row, column % panel_width]
        else:
            box_corner = [batch, row, column]
        strip_target = target + strip * tile.rows * tile.strip_bytes
        instructions.copy_box(strip_target, descriptor, box_corner, barrier)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cursor:
    """A position in a ring of `size` buffers, whose mbarriers lie side by side in shared memory.

    Attributes:
      slot: The index of the buffer.
      parity: The parity of the barriers' current phase. It flips each time that the slot wraps.
    """

    slot: Register
    parity: Register
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def at(cls, step: Register, size: int) -> Cursor:
        """Returns the cursor that has advanced `step` times from the start."""
        return cls(step % size, step // size & 1, size)

    def advanced(self) -> Cursor:
        next_slot = self.slot + 1
        in_ring = next_slot.differs(self.size)
        parity = select(in_ring, self.parity, self.parity ^ 1)
        return Cursor(select(in_ring, next_slot, 0), parity, self.size)

    def address(self, first: Integer, stride: int = MBARRIER_BYTES) -> Register:
        """Returns the address of this slot's barrier or buffer, given that of slot 0's."""
        return self.slot * stride + first

    def await_phase(self, barriers: Register) -> None:
        """Waits until this slot's barrier completes its current phase, as a consumer does."""
        await_mbarrier(self.address(barriers), self.parity)

    def await_previous_phase(self, barriers: Register) -> None:
        """Waits for the phase before, as a producer does. A slot's first use does not wait."""
        await_mbarrier(self.address(barriers), self.parity ^ 1)
