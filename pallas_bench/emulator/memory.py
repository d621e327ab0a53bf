"""Bytes that instructions load and store, with checks on bounds and alignment."""

import collections
import functools
from collections.abc import Callable, Sequence

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.ordering import Access, Published

POISON = 0xFF  # Fills what was never written. It is NaN in every float type.


class Memory:
    """A memory that cannot race: a thread's own, or a constant. Subclasses add the race checks.

    An access moves items of `size` bytes at some byte offsets, as an array of (items, size).
    """

    space = "global"  # Or "shared" or "tensor". A report's advice depends on it.

    def __init__(self, name: str, data: np.ndarray, start: int = 0, writable: bool = True) -> None:
        self.name, self.data, self.start, self.writable = name, data, start, writable
        self.released: dict[int, Published] = {}  # What releases left at each offset.
        # If set, `guard(access, verb, place)` is called before each load and store.
        self.guard: Callable[[Access, str, str], None] | None = None
        self._items: dict[int, np.ndarray] = {}

    def load(
        self, offsets: np.ndarray, size: int, access: Access, atomic: bool = False
    ) -> np.ndarray:
        index = self.locate(offsets, size, "reads")
        if access.checked:
            if self.guard:
                self.guard(access, "reads", self.place(offsets[0]))
            self.note_read(index, size, access, atomic)
        return self.items(size).take(index).view(np.uint8).reshape(-1, size)

    def store(
        self, offsets: np.ndarray, values: np.ndarray, access: Access, atomic: bool = False
    ) -> None:
        size = values.shape[1]
        index = self.locate(offsets, size, "writes")
        if self.guard:
            self.guard(access, "writes", self.place(offsets[0]))
        self.note_write(index, values, access, atomic)
        self.items(size)[index] = values.view(_item_type(size))[:, 0]

    def update(
        self,
        offsets: np.ndarray,
        fn: Callable[..., np.ndarray],
        operands: Sequence[np.ndarray],
        access: Access,
    ) -> np.ndarray:
        """Atomically replaces each item by `fn(item, *operands)`, and returns the old items.

        Operands have a row of typed values for each item. Items at one address take turns.
        """
        dtype, size = operands[0].dtype, operands[0][0].nbytes
        old = self.load(offsets, size, access, atomic=True)
        distinct = len(set(offsets.tolist()))
        if distinct == len(offsets):
            new = fn(old.view(dtype), *operands)
        elif distinct == 1 and isinstance(fn, np.ufunc):
            values = fn.accumulate(np.concatenate([old[:1].view(dtype), *operands]), dtype=dtype)
            offsets, old, new = offsets[:1], values[:-1].view(np.uint8), values[-1:]
        else:
            offsets, firsts, places = np.unique(offsets, return_index=True, return_inverse=True)
            new = old[firsts].view(dtype)
            for turn in _turns(places):
                old[turn] = (before := new[places[turn]]).view(np.uint8)
                new[places[turn]] = fn(before, *(operand[turn] for operand in operands))
        self.store(offsets, new.view(np.uint8), access, atomic=True)
        return old

    def locate(self, offsets: np.ndarray, size: int, verb: str) -> np.ndarray:
        """Checks the items' bounds and alignment, and returns their positions in `items(size)`."""
        self.check_range(int(offsets.min()), int(offsets.max()) + size, verb)
        if np.bitwise_or.reduce(offsets) % size:
            first = offsets[offsets % size != 0][0]
            raise Hazard(
                "out of bounds",
                f"it {verb} {size} bytes at {self.place(first)}, a misaligned address",
            )
        return offsets >> (size.bit_length() - 1)

    def check_range(self, first: int, end: int, verb: str) -> None:
        if first < self.start or end > self.data.size:
            stray = first if first < self.start else end - 1
            size = self.data.size - self.start
            raise Hazard("out of bounds", f"it {verb} {self.place(stray)}, which has {size:,}")
        if verb == "writes" and not self.writable:
            raise Hazard("out of bounds", f"it writes {self.place(first)}, which is read-only")

    def place(self, offset: int) -> str:
        """Describes an offset for a report."""
        return f"byte {offset - self.start:,} of {self.name}"

    def position(self, offset: int) -> int:
        """Returns where an offset is in the kernel's own layout of this memory, for a report."""
        return offset - self.start

    def items(self, size: int) -> np.ndarray:
        """Returns a view of the memory as opaque items of `size` bytes."""
        if size not in self._items:
            self._items[size] = self.data[: self.data.size // size * size].view(_item_type(size))
        return self._items[size]

    def note_read(self, index: np.ndarray, size: int, access: Access, atomic: bool) -> None:
        """Is called before each load, for a subclass to check and record it."""

    def note_write(
        self, index: np.ndarray, values: np.ndarray, access: Access, atomic: bool
    ) -> None:
        """Is called before each store, for a subclass to check and record it."""

    def changed(self, index: np.ndarray, values: np.ndarray, granule: int) -> np.ndarray:
        """Returns which granules a store would change.

        Mosaic's replicated layouts make several warps store one value to one address, which is
        harmless. So two stores race only where their values differ.
        """
        old = self.items(values.shape[1]).take(index).view(np.uint8).reshape(values.shape)
        return (old != values).reshape(-1, min(granule, values.shape[1])).any(axis=1)


def _turns(places: np.ndarray) -> list[np.ndarray]:
    """Splits some items' positions into turns, so that no turn has two items at one place."""
    turns: dict[int, list[int]] = collections.defaultdict(list)
    taken: dict[int, int] = collections.defaultdict(int)
    for position, place in enumerate(places.tolist()):
        turns[taken[place]].append(position)
        taken[place] += 1
    return [*map(np.array, turns.values())]


@functools.cache
def _item_type(size: int) -> np.dtype:
    """Returns a type for items of `size` bytes. NumPy copies its numeric types fastest."""
    return np.dtype(f"u{size}" if size <= 8 else "c16" if size == 16 else f"V{size}")


def granules(index: np.ndarray, size: int, granule: int) -> np.ndarray:
    """Returns the granules that some items cover. Races are found a granule at a time."""
    if size <= granule:
        return index // (granule // size)
    each = size // granule
    return (index[:, None] * each + np.arange(each)).ravel()
