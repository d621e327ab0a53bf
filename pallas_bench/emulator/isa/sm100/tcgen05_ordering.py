"""The order of the asynchronous `tcgen05` operations, with their commits, waits and fences.

An operation has its effect when it is issued. Its reads and writes then count as running until a
wait covers it: `tcgen05.wait` for a load or a store, and for an MMA or a copy a wait that sees the
arrival of a later `tcgen05.commit`.
"""

import collections
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import mbarriers, spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.isa.sm100.tensor_memory import take_cta_group
from pallas_bench.emulator.ordering import ORDERED, SHARED_FENCED, Access, Agent, Clock
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Cluster

RULES = Rules()
_COMMITTED = ("mma", "cp")  # The kinds of operation that a `tcgen05.commit` tracks.


class _Handover(NamedTuple):
    """A `tcgen05.fence::before_thread_sync` that follows some of its warp's copies."""

    fence: int  # Its epoch among the warp's ordinary accesses.
    copies: int  # The epoch of the last copy before it.


class _ClusterState:
    """What each warp must know of the cluster's other warps."""

    def __init__(self, cluster: "Cluster") -> None:
        self.committed: list[Agent] = []  # The agents of every warp's MMAs and copies.
        # The fences of each warp that copies, by the agents of the warp and of its copies.
        self.handovers: dict[tuple[Agent, Agent], list[_Handover]] = {}


class Operations:
    """A warp's asynchronous `tcgen05` operations. Each kind has an agent, from its first use."""

    def __init__(self, warp: Warp) -> None:
        self._warp, self._cluster = warp, warp.cluster.parts[_ClusterState]
        self._agents: dict[str, Agent] = {}
        self._fenced = warp.cluster.new_clock().local[ORDERED]  # As known at the last fence.
        self._pipelined: dict[Agent, int] = {}  # Other warps' copies that precede its last MMA.
        self._commits: collections.deque[tuple[list[int], Clock, str]] = collections.deque()

    def begin_transfer(self, kind: str) -> Access:
        """Numbers an "ld" or an "st". It needs a fence after the wait for an MMA or a copy.

        ISA: 9.7.16.6.4.2 "Non-pipelined instructions, same thread".
        """
        clock = self._warp.clock.copy()
        clock.local[SHARED_FENCED] = clock.local[ORDERED]
        for agent in self._cluster.committed:
            clock.local[SHARED_FENCED, agent.index] = self._fenced[agent.index]
        return self._begin(kind, clock)

    def begin_copy(self) -> Access:
        """Numbers a copy. It is not pipelined after the warp's earlier MMAs or copies.

        ISA: 9.7.16.6.2 "Pipelined tcgen05 Instructions".
        """
        return self._begin("cp", self._warp.clock.copy())

    def begin_mma(self) -> Access:
        """Numbers an MMA. It is pipelined after the warp's earlier MMAs and copies.

        ISA: 9.7.16.6.2 "Pipelined tcgen05 Instructions".
        """
        for (issuer, copies), handovers in self._cluster.handovers.items():
            known = self._fenced[issuer.index]
            if seen := next((h for h in reversed(handovers) if h.fence <= known), None):
                self._pipelined[copies] = seen.copies
        return self._begin("mma", self._after_pipeline())

    def wait(self, kind: str) -> None:
        if agent := self._agents.get(kind):
            self._warp.clock.complete(agent, agent.epoch)

    def commit(self, barriers: list[int]) -> None:
        """Starts an arrival on the mbarriers at these addresses. Commits arrive in order."""
        self._commits.append((barriers, self._after_pipeline(), self._warp.site))
        self._warp.cluster.in_flight.append(self._arrive)

    def fence_before(self) -> None:
        if copies := self._agents.get("cp"):
            handovers = self._cluster.handovers.setdefault((self._warp.agent, copies), [])
            handovers.append(_Handover(self._warp.access().epoch, copies.epoch))

    def fence_after(self) -> None:
        self._fenced = self._warp.clock.local[ORDERED].copy()

    def _begin(self, kind: str, clock: Clock) -> Access:
        warp = self._warp
        if kind not in self._agents:
            self._agents[kind] = warp.cluster.new_agent(f"a `tcgen05.{kind}` of {warp.agent.name}")
            if kind in _COMMITTED:
                self._cluster.committed.append(self._agents[kind])
        return self._agents[kind].begin(warp.site, clock, asynchronous=True)

    def _after_pipeline(self) -> Clock:
        """Returns the warp's clock as it will be when its MMAs and copies so far are over."""
        clock = self._warp.clock.copy()
        for kind in _COMMITTED:
            if agent := self._agents.get(kind):
                clock.complete(agent, agent.epoch)
        for agent, epoch in self._pipelined.items():
            clock.complete(agent, epoch)
        return clock

    def _arrive(self) -> None:
        barriers, clock, site = self._commits.popleft()
        try:
            for barrier in barriers:
                mbarriers.find(self._warp, barrier).arrive(1, clock, site)
        except Hazard as hazard:
            hazard.site = site
            raise


def in_tensor_memory(access: Access) -> Access:
    """Returns an MMA's or a copy's access as tensor memory sees it, which has no proxies."""
    return access._replace(asynchronous=False)


@RULES.of("tcgen05.commit")
def _commit(op: Decoder) -> Effect:
    """Arrives on an mbarrier once the warp's earlier MMAs and copies have finished.

    A multicast arrives at the same offset in each block of its mask.

    ISA: 9.7.16.12.1 "tcgen05.commit".
    """
    take_cta_group(op)
    op.need("mbarrier::arrive::one")
    op.need("b64")
    window = 0 if op.take(*spaces.SHARED) else addresses.SHARED_WINDOW
    address = op.address(op.operands[0])
    mask = op.reader(op.operands[1], "b16") if op.take("multicast::cluster") else None

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            block, offset = warp.cluster.block_at(int(address(warp.registers)[lane]) - window)
            bits = int(mask(warp.registers)[lane]) if mask else 1 << block.rank
            barriers = [base + offset for base in addresses.blocks_in(bits)]
            for barrier in barriers:
                mbarriers.find(warp, barrier)
            warp.parts[Operations].commit(barriers)

    return Effect(run)


@RULES.of("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def _wait(op: Decoder) -> Effect:
    """Waits for all of the warp's earlier loads, or for all of its stores.

    ISA: 9.7.16.8.5 "tcgen05.wait".
    """
    kind = "ld" if "::ld" in op.instruction.opcode else "st"
    return Effect(lambda warp, lanes: warp.parts[Operations].wait(kind), converged=True)


@RULES.of("tcgen05.fence::before_thread_sync")
def _fence_before(op: Decoder) -> Effect:
    """Lets the MMAs of a warp that synchronises with this one follow this one's running copies.

    What the warp has already waited for needs no fence here, since any barrier passes that on.

    ISA: 9.7.16.11.1 "tcgen05.fence", 9.7.16.6.4.3 "Pipelined instructions, different thread".
    """
    return Effect(lambda warp, lanes: warp.parts[Operations].fence_before())


@RULES.of("tcgen05.fence::after_thread_sync")
def _fence_after(op: Decoder) -> Effect:
    """Orders the warp's later operations after those that it has learnt of through a barrier.

    ISA: 9.7.16.11.1 "tcgen05.fence".
    """
    return Effect(lambda warp, lanes: warp.parts[Operations].fence_after())
