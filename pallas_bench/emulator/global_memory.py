"""A kernel's writable buffer in global memory, with the accesses that each element has seen."""

import collections
from collections.abc import Callable, Sequence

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
        agents: Sequence[Agent],
        waivers: Waivers,
        uninitialised: Uninitialised | None,
    ) -> None:
        """`agents` are those of the whole launch. `uninitialised` is None if `data` is an input."""
        super().__init__(name, data)
        self._itemsize, self._agents, self._waivers = itemsize, agents, waivers
        self._uninitialised = uninitialised
        self._stamps: dict[str, np.ndarray] = {}  # By verb; made when first needed.

    @property
    def written(self) -> np.ndarray:
        """A mask of the elements that have been stored to."""
        if "writes" not in self._stamps:
            return np.zeros(self.data.size // self._itemsize, bool)
        return self._stamps["writes"][0] != 0

    def written_by_cluster(self) -> dict[int, int]:
        """Returns how many elements each cluster was the last to write."""
        stamps = self._table("writes", rows=1)[0]
        serials, counts = np.unique(stamps[stamps != 0] >> _EPOCH_BITS, return_counts=True)
        totals: dict[int, int] = collections.Counter()
        for serial, count in zip(serials.tolist(), counts.tolist(), strict=True):
            totals[self._agents[serial].cluster] += count
        return totals

    def note_read(self, index: np.ndarray, size: int, access: Access, atomic: bool) -> None:
        where = granules(index, size, self._itemsize)
        self._check(where, access, "reads", "writes")
        if self._uninitialised and not (stamps := self._table("writes", rows=1)[0][where]).all():
            self._uninitialised.note(access, self.place(where[stamps.argmin()] * self._itemsize))
        if not atomic:
            self._check(where, access, "reads", "updates")
            self._add(where, access, "reads")

    def note_write(
        self, index: np.ndarray, values: np.ndarray, access: Access, atomic: bool
    ) -> None:
        where = granules(index, values.shape[1], self._itemsize)
        self._check(where, access, "writes", "reads")
        self._check(
            where, access, "writes", "writes", lambda: self.changed(index, values, self._itemsize)
        )
        if atomic:
            self._add(where, access, "updates")
            return
        self._check(where, access, "writes", "updates")
        for stamps in self._stamps.values():  # This write is ordered after them all.
            stamps[:, where] = 0
        self._table("writes", rows=1)[0][where] = _stamp(access)

    def _table(self, verb: str, rows: int) -> np.ndarray:
        if verb not in self._stamps:
            self._stamps[verb] = np.zeros((rows, self.data.size // self._itemsize), np.int64)
        return self._stamps[verb]

    def _add(self, where: np.ndarray, access: Access, verb: str) -> None:
        first, last = self._table(verb, rows=2)
        first[where[first[where] == 0]] = last[where] = _stamp(access)

    def _check(
        self,
        where: np.ndarray,
        access: Access,
        verb: str,
        earlier_verb: str,
        changed: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """Reports the earlier accesses of one kind that `access` is not ordered after."""
        if earlier_verb not in self._stamps:
            return
        stamps = self._stamps[earlier_verb].take(where, axis=1)
        if not np.count_nonzero(stamps):
            return
        if changed:
            stamps = stamps * changed()
        row = GLOBAL_FENCED if access.asynchronous else ORDERED
        for stamp in np.unique(stamps[stamps != 0]).tolist():
            serial, epoch = divmod(stamp, 1 << _EPOCH_BITS)
            if not access.clock.covers(self._agents[serial], epoch, row):
                offset = where[(stamps == stamp).any(axis=0)][0] * self._itemsize
                earlier = Earlier(self._agents[serial], epoch, earlier_verb)
                reports.conflicts(self, access, verb, [(offset, earlier)], self._waivers)


def _stamp(access: Access) -> int:
    return (access.agent.serial << _EPOCH_BITS) | access.epoch
