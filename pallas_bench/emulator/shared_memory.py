"""A block's shared memory. Each granule remembers its last writer, and every reader since."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_bench.emulator import addresses, reports
from pallas_bench.emulator.hazards import Hazard, Waivers
from pallas_bench.emulator.memory import Memory, granules
from pallas_bench.emulator.ordering import ORDERED, SHARED_FENCED, Access, Agent, Clock, Earlier
from pallas_bench.emulator.uninitialised import Uninitialised

type Where = np.ndarray | slice  # The indices of some granules.
# Says which granules a write changes. It is a function because the answer is rarely needed.
type Changed = Callable[[], np.ndarray | bool]
type Found = list[tuple[int, Earlier]]  # Some accesses, each with a position that it touched.


class _Footprint(NamedTuple):
    """What an access of some items covers."""

    items: np.ndarray  # Their positions in `Memory.items`.
    granules: np.ndarray  # Those of each item in turn.
    distinct: Where  # The same, as a slice if they leave no gap.
    start: int
    end: int
    aligned: bool


@functools.lru_cache(maxsize=2**11)  # Loops and blocks return to the same addresses.
def _footprint(offset_bytes: bytes, size: int, granule: int) -> _Footprint:
    offsets = np.frombuffer(offset_bytes, np.int64)
    start, end = int(offsets.min()), int(offsets.max()) + size
    covered = granules(offsets // size, size, granule)
    span = slice(start // granule, -(-end // granule))
    aligned = not (offsets % size).any()
    dense = aligned and len(np.unique(covered)) == span.stop - span.start
    return _Footprint(offsets // size, covered, span if dense else covered, start, end, aligned)


class _AccessLog:
    """Each agent's latest access to each granule, for a kind that cannot race with itself."""

    def __init__(self, verb: str, size: int) -> None:
        self.verb = verb
        self.rows: dict[Agent, int] = {}
        self.agents = np.zeros(0, np.intp)  # Each row's column in a clock.
        self.epochs = self._room = np.zeros((0, size), np.int32)  # `_room` has spare rows.

    def add(self, where: Where, access: Access) -> None:
        if access.agent not in self.rows:
            self.rows[access.agent] = len(self.rows)
            self.agents = np.append(self.agents, access.agent.index)
            if len(self.rows) > len(self._room):
                self._room = np.zeros((4 * len(self.rows), self.epochs.shape[1]), np.int32)
                self._room[: len(self.epochs)] = self.epochs
            self.epochs = self._room[: len(self.rows)]
        self.epochs[self.rows[access.agent]][where] = access.epoch

    def drop(self, where: Where) -> None:
        if self.rows:
            self.epochs[:, where] = 0

    def unknown_to(self, known: np.ndarray, where: Where) -> Found:
        """Returns every access to `where` that `known` lacks."""
        if not self.rows:
            return []
        epochs = self.epochs[:, where] if isinstance(where, slice) else self.epochs.take(where, 1)
        late = epochs > known[self.agents, None]
        if not np.count_nonzero(late):
            return []
        return [
            (position, Earlier(agent, int(epochs[row, position]), self.verb))
            for agent, row in self.rows.items()
            for position in _first_of_each(epochs[row], late[row])
        ]


class SharedMemory(Memory):
    space = "shared"

    def __init__(
        self,
        name: str,
        size: int,
        granule: int,
        agents: Sequence[Agent],
        waivers: Waivers,
        uninitialised: Uninitialised,
    ) -> None:
        """`granule` is the kernel's narrowest access, and `agents` are those of the cluster."""
        data = uninitialised.memory(addresses.SHARED_START + size)
        super().__init__(name, data, addresses.SHARED_START)
        self.freed = False
        self._granule, self._agents, self._waivers = granule, agents, waivers
        self._uninitialised = uninitialised
        count = -(-data.size // granule)
        self._writers, self._write_epochs = np.zeros(count, np.intp), np.zeros(count, np.int32)
        self._reads, self._atomics = _AccessLog("reads", count), _AccessLog("updates", count)

    def load(
        self, offsets: np.ndarray, size: int, access: Access, atomic: bool = False
    ) -> np.ndarray:
        shape = self._footprint(offsets, size, "reads")
        if access.checked:
            self._read(shape.distinct, access, atomic)
        return self.items(size).take(shape.items).view(np.uint8).reshape(-1, size)

    def store(
        self, offsets: np.ndarray, values: np.ndarray, access: Access, atomic: bool = False
    ) -> None:
        items = self.items(size := values.shape[1])
        index, where, *_ = self._footprint(offsets, size, "writes")
        if atomic:
            self._check(where, access, "updates", [self._reads])
            self._atomics.add(where, access)
        else:
            self._write(where, access, lambda: self.changed(index, values, self._granule))
        items[index] = values.view(items.dtype)[:, 0]

    def read_range(self, start: int, size: int, access: Access) -> np.ndarray:
        """Reads the source of a bulk copy."""
        self._read(self._span(start, size, "reads"), access, atomic=False)
        return self.data[start : start + size].copy()

    def reserve_range(self, start: int, size: int, access: Access) -> None:
        """Marks the target of a bulk copy as being written, when the copy is issued."""
        self._write(self._span(start, size, "writes"), access, lambda: True)

    def fill_range(self, start: int, data: np.ndarray, access: Access) -> None:
        """Writes the target of a bulk copy, when the copy lands."""
        self.check_alive()
        where = self._span(start, data.size, "writes")
        self._writers[where], self._write_epochs[where] = access.agent.index, access.epoch
        self.data[start : start + data.size] = data

    def signal(self, offset: int, access: Access) -> None:
        """Records another block's arrival on an mbarrier here, which this block must outlive."""
        self._reads.add(np.array([offset // self._granule]), access)

    def free(self, known: Clock, block: str) -> None:
        """Checks at the block's exit that `known`, its warps' joint clock, covers every access."""
        everything, row = slice(0, None), known.local[ORDERED]
        found = self._unknown_writes(row, everything, lambda: True)
        if found := found + self._reads.unknown_to(row, everything):
            reports.early_exit(self, block, self._at_offsets(everything, found), self._waivers)
        self.freed = True

    def check_alive(self) -> None:
        if self.freed:
            raise Hazard("race", f"it uses {self.name}, but that block has exited")

    def _footprint(self, offsets: np.ndarray, size: int, verb: str) -> _Footprint:
        shape = _footprint(offsets.astype(np.int64, copy=False).tobytes(), size, self._granule)
        if shape.start < self.start or shape.end > self.data.size or not shape.aligned:
            self.locate(offsets, size, verb)  # Reports the fault.
        return shape

    def _span(self, start: int, size: int, verb: str) -> slice:
        self.check_range(start, start + size, verb)
        return slice(start // self._granule, (start + size) // self._granule)

    def _read(self, where: Where, access: Access, atomic: bool) -> None:
        self._check(where, access, "reads", [] if atomic else [self._atomics])
        self._note_unwritten(where, access)
        if not atomic:
            self._reads.add(where, access)

    def _note_unwritten(self, where: Where, access: Access) -> None:
        epochs = self._write_epochs[where]
        if np.count_nonzero(epochs) < epochs.size:
            offset = self._offset_in(where, int(epochs.argmin()))
            self._uninitialised.note(access, lambda site: reports.place(self, offset, site))

    def _offset_in(self, where: Where, position: int) -> int:
        granule = where.start + position if isinstance(where, slice) else where[position]
        return granule * self._granule

    def _at_offsets(self, where: Where, found: Found) -> Found:
        return [(self._offset_in(where, position), earlier) for position, earlier in found]

    def _write(self, where: Where, access: Access, changed: Changed) -> None:
        self._check(where, access, "writes", [self._reads, self._atomics], changed)
        self._writers[where], self._write_epochs[where] = access.agent.index, access.epoch
        # Whatever is ordered after this write is ordered after those accesses too, so drop them.
        self._reads.drop(where)
        self._atomics.drop(where)

    def _check(
        self,
        where: Where,
        access: Access,
        verb: str,
        others: Sequence[_AccessLog],
        changed: Changed = lambda: True,
    ) -> None:
        self.check_alive()
        known = access.clock.local[SHARED_FENCED if access.asynchronous else ORDERED]
        found = self._unknown_writes(known, where, changed)
        for log in others:
            found += log.unknown_to(known, where)
        if found:
            reports.conflicts(self, access, verb, self._at_offsets(where, found), self._waivers)

    def _unknown_writes(self, known: np.ndarray, where: Where, changed: Changed) -> Found:
        writers, epochs = self._writers[where], self._write_epochs[where]
        late = epochs > known.take(writers)
        if not np.count_nonzero(late) or not np.count_nonzero(late := late & changed()):
            return []
        return [
            (position, Earlier(self._agents[writers[position]], int(epochs[position]), "writes"))
            for position in _first_of_each(writers << 32 | epochs, late)
        ]


def _first_of_each(values: np.ndarray, mask: np.ndarray) -> list[int]:
    """Returns the first position of each distinct value that the mask selects, in order."""
    positions = np.flatnonzero(mask)
    _, firsts = np.unique(values[positions], return_index=True)
    return sorted(positions[firsts].tolist())
