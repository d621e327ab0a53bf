"""Vector clocks, which say whether one memory access happens before another.

An agent is anything that makes accesses in sequence: a warp, a warpgroup's `wgmma`s, a warp's bulk
stores, or the copies that land on one mbarrier. Its accesses are numbered from 1, and such a number
is an epoch. A clock holds, for each agent, the last epoch that is known to be over. Barriers pass
clocks from warp to warp, so a race is found whichever of the two accesses the schedule happened to
run first.

ISA: 8.6 "Proxies", 8.7.1 "Conflict and Data-races", 8.9.5 "Causality Order".
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from pallas_bench.emulator import epoch_trees

# A clock's rows. An asynchronous operation may only follow an ordinary access if a proxy fence
# lies between them too, so the last two rows count the accesses that such a fence has followed.
ORDERED, SHARED_FENCED, GLOBAL_FENCED = range(3)

# A clock that belongs to no cluster and never changes, as a release leaves it. It has a tree for
# each row.
type Published = tuple[epoch_trees.Tree, ...]
NOTHING: Published = (None, None, None)


@dataclasses.dataclass(eq=False, slots=True)
class Agent:
    name: str
    cluster: int
    index: int  # Its column in the clocks of its cluster.
    serial: int  # Its place among all the agents of the launch.
    sites: list[str] = dataclasses.field(default_factory=list)  # Of each access so far.
    is_warp: bool = False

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
    remote: Published = NOTHING  # The same for other clusters, learnt through atomics.

    def copy(self) -> "Clock":
        return Clock(self.cluster, self.local.copy(), self.remote)

    def join(self, other: "Clock") -> None:
        """Orders this clock after everything that another of its cluster is ordered after."""
        np.maximum(self.local, other.local, out=self.local)
        if other.remote is not self.remote:
            self.remote = combined(self.remote, other.remote)

    def publish(self) -> Published:
        """Returns what this clock knows now, in the form that any cluster can learn."""
        own = tuple(epoch_trees.leaf(self.cluster, epochs) for epochs in self.local)
        return combined(self.remote, own)

    def learn(self, published: Published) -> None:
        """Orders this clock after one that was published."""
        self.remote = combined(self.remote, published)
        for epochs, tree in zip(self.local, published, strict=True):
            if (own := epoch_trees.find(tree, self.cluster)) is not None:
                np.maximum(epochs, own, out=epochs)

    def complete(self, agent: Agent, epoch: int) -> None:
        """Records that an agent's asynchronous operations up to `epoch` are over.

        They end with a proxy fence of their own, so this sets every row.
        """
        if epoch > self.local[ORDERED, agent.index]:
            self.local[:, agent.index] = epoch

    def fence_proxy(self, row: int) -> None:
        """Records in `row` that a proxy fence follows every access known so far."""
        self.local[row] = self.local[ORDERED]
        if self.remote[row] is not self.remote[ORDERED]:
            self.remote = (*self.remote[:row], self.remote[ORDERED], *self.remote[row + 1 :])

    def covers(self, agent: Agent, epoch: int, row: int = ORDERED) -> bool:
        """Returns whether the agent's access number `epoch` is known to be over."""
        if agent.cluster == self.cluster:
            return epoch <= self.local.item(row, agent.index)
        known = epoch_trees.find(self.remote[row], agent.cluster)
        return known is not None and epoch <= known.item(agent.index)


def combined(a: Published, b: Published) -> Published:
    """Returns what two published clocks know between them."""
    both = tuple(map(epoch_trees.merge, a, b))
    return a if both == a else b if both == b else both


class Access(NamedTuple):
    agent: Agent
    epoch: int
    clock: Clock  # What is known to come before it.
    asynchronous: bool
    checked: bool = True  # False for a load whose used bytes are checked on their own.


class Earlier(NamedTuple):
    """An access that a memory remembers."""

    agent: Agent
    epoch: int
    verb: str


class Read(NamedTuple):
    """A warp's read that takes part in a hazard."""

    serial: int  # Of the warp's agent.
    epoch: int
    place: tuple[str, int] | None  # A memory's name and an offset, or None for every byte read.


def read_by_warp(
    agent: Agent, epoch: int, verb: str, place: tuple[str, int] | None = None
) -> Read | None:
    """Describes an access if it is a warp's own read, which may be a load that is never used."""
    return Read(agent.serial, epoch, place) if verb == "reads" and agent.is_warp else None
