"""A kernel's writable buffer in global memory, with the accesses that each element has seen."""

import collections
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pallas_bench.emulator import reports
from pallas_bench.emulator.hazards import Waivers
from pallas_bench.emulator.memory import Memory, granules
from pallas_bench.emulator.ordering import GLOBAL_FENCED, ORDERED, Access, Agent, Earlier
from pallas_bench.emulator.uninitialised import Uninitialised

_EPOCH_BITS = 32  # A stamp is an agent's serial number and an epoch; 0 is no access.


@dataclasses.dataclass
class Traffic:
    """What the clusters of one launch pass to each other through its buffers, by their numbers."""

    # For each cluster, the others whose writes it has read.
    sources: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    # For each cluster, a checksum of its writes that does not depend on their order.
    checksums: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    woken: set[int] = dataclasses.field(default_factory=set)  # Their watched element was written.

    def with_sources(self, clusters: Iterable[int]) -> set[int]:
        """Returns these clusters and all those that they depend on, directly or not."""
        found = set(pending := list(clusters))
        while pending:
            new = self.sources.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found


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
        traffic: Traffic,
    ) -> None:
        """`uninitialised` is None if `data` is an input."""
        super().__init__(name, data)
        self._itemsize, self._waivers, self._uninitialised = itemsize, waivers, uninitialised
        self._writes = np.zeros(data.size // itemsize, np.int64)
        # The first and the last of the "reads" and of the "updates"; made when first needed.
        self._visits: dict[str, np.ndarray] = {}
        self._agents: dict[int, Agent] = {}  # Those that have used this buffer, by serial number.
        self._watchers: dict[int, set[int]] = {}  # Clusters, by element.
        self._traffic, self._name_checksum = traffic, zlib.crc32(name.encode())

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
            offset = where[writes.argmin()] * self._itemsize
            self._uninitialised.note(access, lambda site: self.place(offset))
        if not atomic:
            self._check_visits(where, access, "reads", "updates")
            self._add_visit(where, access, "reads")
        elif "updates" in self._visits:
            for _, agent, _ in self._accesses_in(self._visits["updates"][1].take(where)):
                self._note_source(access, agent)

    def note_write(
        self, index: np.ndarray, values: np.ndarray, access: Access, atomic: bool
    ) -> None:
        where = granules(index, values.shape[1], self._itemsize)
        checksum = zlib.crc32(values.tobytes(), zlib.crc32(index.tobytes(), self._name_checksum))
        self._traffic.checksums[access.agent.cluster] += checksum
        if self._watchers:
            for element in self._watchers.keys() & where.tolist():
                self._traffic.woken.update(self._watchers.pop(element))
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

    def _accesses_in(self, stamps: np.ndarray) -> Iterator[tuple[int, Agent, int]]:
        """Yields each distinct stamp, with its agent and its epoch."""
        # Neighbours mostly hold one stamp, so a set of each run's first is quicker than sorting.
        firsts = {stamps.item(0), *stamps[1:][stamps[1:] != stamps[:-1]].tolist()}
        for stamp in sorted(firsts - {0}):
            serial, epoch = divmod(stamp, 1 << _EPOCH_BITS)
            yield stamp, self._agents[serial], epoch

    def _note_source(self, read: Access, writer: Agent) -> None:
        if writer.cluster != read.agent.cluster:
            self._traffic.sources.setdefault(read.agent.cluster, set()).add(writer.cluster)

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
        for stamp, agent, epoch in self._accesses_in(stamps.ravel()):
            if verb == "reads":
                self._note_source(access, agent)
            if access.clock.covers(agent, epoch, row):
                continue
            touched = np.atleast_2d(stamps == stamp).any(axis=0)
            if (elements := where[touched & changed() if changed else touched]).size:
                earlier = Earlier(agent, epoch, earlier_verb)
                found.append((int(elements[0]) * self._itemsize, earlier))
        if found:
            reports.conflicts(self, access, verb, found, self._waivers)
