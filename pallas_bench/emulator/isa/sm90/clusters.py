"""The cluster barrier, addresses in other blocks' shared memory, and waits for other grids."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator import addresses, dependent_launch
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.ordering import Clock
from pallas_bench.emulator.program import Compute, Effect, Lanes, Wait
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Cluster

RULES = Rules()
_RANK_FIELD = 0xFF << addresses.RANK_BITS


@dataclasses.dataclass
class _Round:
    clock: Clock
    arrived: set[Warp] = dataclasses.field(default_factory=set)


class _Barrier:
    """A cluster's one barrier."""

    def __init__(self, cluster: "Cluster") -> None:
        self.current = _Round(cluster.new_clock())
        self.joined: dict[Warp, _Round] = {}  # Until each warp has waited.


@RULES.of("barrier.cluster.arrive")
def _arrive(op: Decoder) -> Effect:
    """Arrives at the cluster barrier without waiting.

    ISA: 9.7.13.3 "barrier.cluster".
    """
    op.skip("aligned")
    relaxed = op.take("release", "relaxed") == "relaxed"

    def run(warp: Warp, lanes: Lanes) -> None:
        barrier = warp.cluster.parts[_Barrier]
        if warp in barrier.joined:
            raise Hazard("race", f"{warp.agent.name} arrives twice at the cluster barrier")
        if warp in barrier.current.arrived:
            barrier.current = _Round(warp.cluster.new_clock())
        barrier.current.arrived.add(warp)
        barrier.current.clock.join(warp.release(relaxed))
        barrier.joined[warp] = barrier.current

    return Effect(run, converged=True)


@RULES.of("barrier.cluster.wait")
def _wait(op: Decoder) -> Effect:
    """Waits until every running warp of the cluster has arrived.

    ISA: 9.7.13.3 "barrier.cluster".
    """
    op.skip("aligned", "acquire")

    def run(warp: Warp, lanes: Lanes) -> Wait:
        cluster = warp.cluster
        warp.count("barriers")
        joined = cluster.parts[_Barrier].joined.pop(warp, None) or _Round(cluster.new_clock())
        return Wait(
            lambda: joined.arrived.issuperset(cluster.warps),
            lambda: f"the cluster barrier, which {len(joined.arrived)} warps have reached",
            lambda: warp.acquire(joined.clock),
        )

    return Effect(run, converged=True)


@RULES.of("mapa")
def _map_address(op: Decoder) -> Compute:
    """Gives the address of the same offset in another block's shared memory.

    ISA: 9.7.9.23 "mapa".
    """
    op.skip("shared::cluster")
    kind = op.need("u32", "u64")

    def mapped(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return address - (address & _RANK_FIELD) + (rank << addresses.RANK_BITS)

    return op.lanewise(mapped, kind, kind, "u32")


@RULES.of("getctarank")
def _rank_of_address(op: Decoder) -> Compute:
    """Gives the rank of the block whose shared memory an address lies in.

    ISA: 9.7.9.24 "getctarank".
    """
    op.skip("shared::cluster")

    def rank(address: np.ndarray) -> np.ndarray:
        return ((address & _RANK_FIELD) >> addresses.RANK_BITS).astype(np.uint32)

    return op.lanewise(rank, "u32", op.need("u32", "u64"))


@RULES.of("griddepcontrol.wait")
def _wait_for_earlier_kernels(op: Decoder) -> Effect:
    """Orders the warp after the earlier kernels, which here have always ended.

    ISA: 9.7.13.13 "griddepcontrol".
    """
    return Effect(lambda warp, lanes: warp.clock.complete(warp.cluster.earlier_kernels, 1))


@RULES.of("griddepcontrol.launch_dependents")
def _launch_dependents(op: Decoder) -> Effect:
    """Records whether the next kernel may start before this one has waited for the last.

    ISA: 9.7.13.13 "griddepcontrol".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        if warp.program.starts_early and not dependent_launch.has_waited(warp.clock):
            warp.grid.signalled_before_waiting = True

    return Effect(run)
