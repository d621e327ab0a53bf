"""Cluster launch control: a running cluster takes over the work of one that has not started."""

import math
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules, elements
from pallas_bench.emulator.isa.sm90 import bulk_copies
from pallas_bench.emulator.launch import unravel
from pallas_bench.emulator.program import Compute, Effect, Lanes
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Cluster

RULES = Rules()


class _Requests:
    """How many more requests a cluster is granted.

    A card may refuse any request. Here the seed grants each cluster from one to three. If the
    clusters start as on a card, every request is granted until the queue is empty.
    """

    def __init__(self, cluster: "Cluster") -> None:
        grid = cluster.grid
        self.left = math.inf if grid.queued else 1 + (grid.seed + cluster.number) % 3


@RULES.of("clusterlaunchcontrol.try_cancel.async")
def _try_cancel(op: Decoder) -> Effect:
    """Tries to cancel a cluster that has not started, and writes the answer to shared memory.

    The ISA leaves the 16-byte answer opaque. Here it holds the x, y and z of the cancelled
    cluster's first block, and then 1 if a cluster was cancelled.

    ISA: 9.7.13.17 "clusterlaunchcontrol.try_cancel".
    """
    op.need("mbarrier::complete_tx::bytes")
    op.need("b128")
    window = 0 if op.take(*spaces.SHARED) else addresses.SHARED_WINDOW
    everywhere = op.take("multicast::cluster::all")
    readers = [*map(op.address, op.operands)]

    def run(warp: Warp, lanes: Lanes) -> None:
        cluster, launch, requests = warp.cluster, warp.grid.launch, warp.cluster.parts[_Requests]
        for lane in np.flatnonzero(lanes).tolist():
            answer, requests.left = np.zeros(4, np.uint32), requests.left - 1
            if requests.left >= 0 and (number := warp.grid.cancel()) is not None:
                answer[:] = *np.multiply(unravel(number, launch.cluster_grid), launch.cluster), 1
            places = (int(read(warp.registers)[lane]) - window for read in readers)
            start, signal = (cluster.block_at(place)[1] for place in places)
            bits = 2 ** len(cluster.blocks) - 1 if everywhere else 1 << warp.block.rank
            signals = {base: base + signal for base in addresses.blocks_in(bits)}
            bulk_copies.deliver(warp, answer.view(np.uint8), start, signals)

    return Effect(run)


@RULES.of("clusterlaunchcontrol.query_cancel")
def _query(op: Decoder) -> Compute | Effect:
    """Reads from an answer whether a cluster was cancelled, or the index of its first block.

    ISA: 9.7.13.18 "clusterlaunchcontrol.query_cancel".
    """
    op.need("b128")
    if op.take("is_canceled"):
        return op.lanewise(lambda x: _fields(x)[3] == 1, op.need("pred"), "b128")
    op.need("get_first_ctaid")
    op.need("v4")
    kind, answer = op.need("b32"), op.reader(op.operands[1], "b128")
    writers = [op.writer(name, kind) for name in elements(op.operands[0])]

    def run(warp: Warp, lanes: Lanes) -> None:
        fields = _fields(answer(warp.registers))
        if (fields[3][lanes] != 1).any():
            raise Hazard("out of bounds", "it asks for the block of a request that failed")
        for write, field in zip(writers, fields, strict=True):
            write(warp.registers, field)

    return Effect(run)


def _fields(answers: np.ndarray) -> np.ndarray:
    return answers.view(np.uint32).reshape(-1, 4).T.copy()
