"""Decides which of a program's bytes L2 serves, and which go to or come from HBM.

The harness rotates over copies of a call's inputs, so they come from HBM unless the run is warm.
But an array that one launch has just written or read is still in L2 for the next.
"""

from collections.abc import Sequence

from pallas_bench.codegen.launches import Launch
from pallas_bench.predict.library import Traffic
from pallas_kernels.hardware import Card

# A large card's L2 has two halves, and each keeps its own copy of the lines that its SMs read.
USABLE_L2_SHARE = 0.5


def of(launches: Sequence[Launch], card: Card, warm: bool) -> list[Traffic]:
    """Returns the traffic of each launch. If `warm`, the same buffers served the call before."""
    capacity = USABLE_L2_SHARE * card.l2_bytes
    if warm and _footprint(launches) <= capacity:
        return [Traffic(0, launch.bytes) for launch in launches]
    hits = (
        sum(x.bytes for x in launch.reads if x.distance is not None and x.distance <= capacity)
        for launch in launches
    )
    return [Traffic(launch.bytes - hit, hit) for launch, hit in zip(launches, hits, strict=True)]


def _footprint(launches: Sequence[Launch]) -> int:
    """Returns the bytes that a call touches. Each trip of a loop is taken to touch new ones."""
    first_reads = (
        launch.calls * read.bytes
        for launch in launches
        for read in launch.reads
        if read.distance is None
    )
    return sum(first_reads) + sum(launch.written_bytes for launch in launches)
