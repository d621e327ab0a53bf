"""Vector clocks, which say whether one memory access happens before another.

An agent is anything that makes accesses in sequence: a warp, a warpgroup's `wgmma`s, a warp's bulk
stores, or the copies that land on one mbarrier. Its accesses are numbered from 1, and such a number
is an epoch. A clock holds, for each agent, the last epoch that is known to be over. Barriers pass
clocks from warp to warp, so a race is found whichever of the two accesses the schedule happened to
run first.

ISA: 8.6 "Proxies", 8.7.1 "Conflict and Data-races", 8.9.5 "Causality Order".
"""

import dataclasses
from typing import NamedTuple

import numpy as np

# A clock's rows. An asynchronous operation may only follow an ordinary access if a proxy fence
# lies between them too, so the last two rows count the accesses that such a fence has followed.
ORDERED, SHARED_FENCED, GLOBAL_FENCED = range(3)


@dataclasses.dataclass(eq=False, slots=True)
class Agent:
    name: str
    cluster: int
    index: int  # Its column in the clocks of its cluster.
    serial: int  # Its place among all the agents of the launch.
    sites: list[str] = dataclasses.field(default_factory=list)  # Of each access so far.

    @property
    def epoch(self) -> int:
        return len(self.sites)

    def begin(self, site: str, clock: "Clock", asynchronous: bool) -> "Access":
        """Numbers this agent's next access, which comes after everything in `clock`."""
        self.sites.append(site)
        return Access(self, len(self.sites), clock, asynchronous)


@dataclasses.dataclass(eq=False, slots=True)
class Clock:
    cluster: int
    local: np.ndarray  # (rows, agents of this cluster)
    # The same for other clusters, learnt through atomics. These arrays are never changed in place.
    remote: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def copy(self) -> "Clock":
        return Clock(self.cluster, self.local.copy(), self.remote.copy())

    def join(self, other: "Clock") -> None:
        """Orders this clock after everything that `other` is ordered after."""
        self._learn(other.cluster, other.local)
        for cluster, known in other.remote.items():
            self._learn(cluster, known)

    def complete(self, agent: Agent, epoch: int) -> None:
        """Records that an agent's asynchronous operations up to `epoch` are over.

        They end with a proxy fence of their own, so this sets every row.
        """
        if epoch > self.local[ORDERED, agent.index]:
            self.local[:, agent.index] = epoch

    def fence_proxy(self, row: int) -> None:
        """Records in `row` that a proxy fence follows every access known so far."""
        self.local[row] = self.local[ORDERED]
        for cluster, known in self.remote.items():
            self.remote[cluster] = known.copy()
            self.remote[cluster][row] = known[ORDERED]

    def covers(self, agent: Agent, epoch: int, row: int = ORDERED) -> bool:
        """Returns whether the agent's access number `epoch` is known to be over."""
        known = self.local if agent.cluster == self.cluster else self.remote.get(agent.cluster)
        return known is not None and epoch <= known[row, agent.index]

    def _learn(self, cluster: int, known: np.ndarray) -> None:
        if cluster == self.cluster:
            np.maximum(self.local, known, out=self.local)
        else:
            self.remote[cluster] = np.maximum(self.remote.get(cluster, known), known)


class Access(NamedTuple):
    agent: Agent
    epoch: int
    clock: Clock  # What is known to come before it.
    asynchronous: bool


class Earlier(NamedTuple):
    """An access that a memory remembers."""

    agent: Agent
    epoch: int
    verb: str
