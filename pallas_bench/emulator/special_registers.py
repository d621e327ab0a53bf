"""`%tid`, `%ctaid` and the other read-only registers of the ISA's chapter 10."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.emulator.launch import WARP, Launch, unravel
from pallas_bench.emulator.warp import LANE, Warp

# Not in PTX: it stands for the address of the block's shared memory.
SHARED_BASE = "%shared_base"


class Place(NamedTuple):
    """Where threads are in a launch. Each number is an integer, or an array with one for each."""

    launch: Launch
    cluster: Any
    rank: Any  # Of the block in its cluster.
    warp: Any
    lane: Any


_VECTORS: dict[str, Callable[[Place], Sequence[int | np.ndarray]]] = {
    "%tid": lambda at: unravel(at.warp * WARP + at.lane, at.launch.block),
    "%ntid": lambda at: at.launch.block,
    "%ctaid": lambda at: at.launch.block_index(at.cluster, at.rank),
    "%nctaid": lambda at: at.launch.grid,
    "%clusterid": lambda at: unravel(at.cluster, at.launch.cluster_grid),
    "%nclusterid": lambda at: at.launch.cluster_grid,
    "%cluster_ctaid": lambda at: unravel(at.rank, at.launch.cluster),
    "%cluster_nctaid": lambda at: at.launch.cluster,
}
_SCALARS: dict[str, Callable[[Place], int | np.ndarray]] = {
    "%laneid": lambda at: at.lane,
    "%warpid": lambda at: at.warp,
    "%lanemask_eq": lambda at: 1 << at.lane,
    "%lanemask_le": lambda at: (2 << at.lane) - 1,
    "%lanemask_lt": lambda at: (1 << at.lane) - 1,
    "%lanemask_ge": lambda at: ~((1 << at.lane) - 1),
    "%lanemask_gt": lambda at: ~((2 << at.lane) - 1),
    "%cluster_ctarank": lambda at: at.rank,
    "%cluster_nctarank": lambda at: math.prod(at.launch.cluster),
    "%dynamic_smem_size": lambda at: at.launch.dynamic_smem,
    SHARED_BASE: lambda at: (at.rank << addresses.RANK_BITS) + addresses.SHARED_START,
}
_OF_THE_CLUSTER = "%ctaid", "%clusterid"  # All the others are the same in every cluster.
NAMES = {*_SCALARS, *(f"{name}.{axis}" for name in _VECTORS for axis in "xyz")}


class Volatile(NamedTuple):
    """A register that is worked out anew each time that an instruction reads it."""

    kind: str
    read: Callable[[Warp], int]


def _ticks(warp: Warp) -> int:
    """Stands in for every clock and timer. It is a count of the emulator's steps, and not a time.

    It grows from each reading to the next, in whichever warp, and repeats under the same seed.
    """
    return warp.grid.instructions


def _sm(warp: Warp) -> int:
    """Deals the blocks out to the SMs in turn. The ISA leaves their placement open."""
    block = warp.cluster.number * len(warp.cluster.blocks) + warp.block.rank
    return block % warp.grid.card.sms


VOLATILE = {
    **dict.fromkeys(("%clock64", "%globaltimer"), Volatile("b64", _ticks)),
    **dict.fromkeys(("%clock", "%globaltimer_lo"), Volatile("b32", lambda w: _ticks(w) % 2**32)),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), Volatile("b32", lambda w: _ticks(w) >> 32)),
    "%smid": Volatile("b32", _sm),
    "%nsmid": Volatile("b32", lambda warp: warp.grid.card.sms),
}


def value(register: str, place: Place) -> int | np.ndarray:
    name, _, axis = register.partition(".")
    return _VECTORS[name](place)["xyz".index(axis)] if axis else _SCALARS[name](place)


def fill(warps: Sequence[Warp]) -> None:
    """Sets the special registers that the program reads, in the warps of one block."""
    grid, cluster, rank = warps[0].grid, warps[0].cluster.number, warps[0].block.rank

    def lanes_of(register: str, warp: int) -> np.ndarray:
        place = Place(grid.launch, cluster, rank, warp, LANE)
        return np.full(WARP, value(register, place), np.uint32)

    for register, slot in grid.program.special.items():
        if register.startswith(_OF_THE_CLUSTER):
            values = [lanes_of(register, 0)] * len(warps)
        elif not (values := grid.special_values.get((register, rank), [])):
            values = [lanes_of(register, warp.index) for warp in warps]
            grid.special_values[register, rank] = values
        for warp, lanes in zip(warps, values, strict=True):
            warp.registers[slot] = lanes
