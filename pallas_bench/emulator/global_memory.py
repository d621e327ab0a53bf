"""A kernel's writable buffer in global memory, with the accesses that each element has seen."""

import collections
from collections.abc import Callable

import numpy as np

from pallas_bench.emulator import reports
from pallas_bench.emulator.hazards import Waivers
from pallas_bench.emulator.memory import Memory, granules
from pallas_bench.emulator.ordering import GLOBAL_FENCED, ORDERED, Access, Agent, Earlier
from pallas_bench.emulator.uninitialised import Uninitialised

_EPOCH_BITS = 32  # A stamp is an agent's serial number and an epoch; 0 is no access.


class GlobalBuffer(Memory):
    """An output buffer. Each element remembers its last writer, and its first and last reader.

    Too many agents may read an element to keep them all.
    """

    def __init__(
        self,
        name: str,
        data: np.ndarray,
        itemsize: int,
        waivers: Waivers,
        uninitialised: Uninitialised | None,
        woken: set[int],
    ) -> None:
        """`uninitialised` is None if `data` is an input.

        A cluster's number is added to `woken` when an element that it watches is written.
        """
        super().__init__(name, data)
        self._itemsize, self._waivers, self._uninitialised = itemsize, waivers, uninitialised
        self._writes = np.zeros(data.size // itemsize, np.int64)
        # The first and the last of the "reads" and of the "updates"; made when first needed.
        self._visits: dict[str, np.ndarray] = {}
        self._agents: dict[int, Agent] = {}  # Those that have used this buffer, by serial number.
        self._watchers: dict[int, set[int]] = {}  # Clusters, by element.
        self._woken = woken

    @property
    def written(self) -> np.ndarray:
        """A mask of the elements that have been stored to."""
        return self._writes != 0

    def written_by_cluster(self) -> dict[int, int]:
        """Returns how many elements each cluster was the last to write."""
        serials, counts = np.unique(self._writes[self.written] >> _EPOCH_BITS, return_counts=True)
        totals: dict[int, int] = collections.Counter()
        for serial, count in zip(serials.tolist(), counts.tolist(), strict=True):
            totals[self._agents[serial].cluster] += count
        return totals

    def watch(self, offsets: np.ndarray, cluster: int) -> None:
        """Wakes a cluster at the next write to any of these offsets."""
        for element in set((offsets // self._itemsize).tolist()):
            self._watchers.setdefault(element, set()).add(cluster)

    def note_read(self, index: np.ndarray, size: int, access: Access, atomic: bool) -> None:
        where = granules(index, size, self._itemsize)
        writes = self._writes.take(where)
        written = np.count_nonzero(writes)
        if written:
            self._check(where, access, "reads", "writes", writes)
        if self._uninitialised and written < writes.size:
            self._uninitialised.note(access, self.place(where[writes.argmin()] * self._itemsize))
        if not atomic:
            self._check_visits(where, access, "reads", "updates")
            self._add_visit(where, access, "reads")

    def note_write(
        self, index: np.ndarray, values: np.ndarray, access: Access, atomic: bool
    ) -> None:
        where = granules(index, values.shape[1], self._itemsize)
        if self._watchers:
            for element in self._watchers.keys() & where.tolist():
                self._woken.update(self._watchers.pop(element))
        self._check_visits(where, access, "writes", "reads")
        if np.count_nonzero(writes := self._writes.take(where)):

            def changed() -> np.ndarray:
                return self.changed(index, values, self._itemsize)

            self._check(where, access, "writes", "writes", writes, changed)
        if atomic:
            self._add_visit(where, access, "updates")
            return
        self._check_visits(where, access, "writes", "updates")
        for first, last in self._visits.values():  # This write is ordered after them all.
            first[where] = last[where] = 0
        self._writes[where] = self._stamp(access)

    def _stamp(self, access: Access) -> int:
        agent = access.agent
        self._agents[agent.serial] = agent
        return (agent.serial << _EPOCH_BITS) | access.epoch

    def _add_visit(self, where: np.ndarray, access: Access, verb: str) -> None:
        if verb not in self._visits:
            self._visits[verb] = np.zeros((2, self._writes.size), np.int64)
        first, last = self._visits[verb]
        first[where[first.take(where) == 0]] = last[where] = self._stamp(access)

    def _check_visits(
        self, where: np.ndarray, access: Access, verb: str, earlier_verb: str
    ) -> None:
        if earlier_verb in self._visits:
            stamps = self._visits[earlier_verb].take(where, axis=1)
            self._check(where, access, verb, earlier_verb, stamps)

    def _check(
        self,
        where: np.ndarray,
        access: Access,
        verb: str,
        earlier_verb: str,
        stamps: np.ndarray,
        changed: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """Reports the accesses among `stamps`, taken at `where`, that `access` does not follow.

        If `changed` is given, only the elements that it selects count.
        """
        row, found = GLOBAL_FENCED if access.asynchronous else ORDERED, []
        # Neighbours mostly hold one stamp, so a set of each run's first is quicker than sorting.
        flat = stamps.ravel()
        for stamp in sorted({flat.item(0), *flat[1:][flat[1:] != flat[:-1]].tolist()} - {0}):
            serial, epoch = divmod(stamp, 1 << _EPOCH_BITS)
            if access.clock.covers(self._agents[serial], epoch, row):
                continue
            touched = np.atleast_2d(stamps == stamp).any(axis=0)
            if (elements := where[touched & changed() if changed else touched]).size:
                earlier = Earlier(self._agents[serial], epoch, earlier_verb)
                found.append((int(elements[0]) * self._itemsize, earlier))
        if found:
            reports.conflicts(self, access, verb, found, self._waivers)
