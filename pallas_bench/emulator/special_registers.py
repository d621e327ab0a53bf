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
    "%lanemask_lt": lambda at: (1 << at.lane) - 1,
    "%cluster_ctarank": lambda at: at.rank,
    "%cluster_nctarank": lambda at: math.prod(at.launch.cluster),
    "%dynamic_smem_size": lambda at: at.launch.dynamic_smem,
    SHARED_BASE: lambda at: (at.rank << addresses.RANK_BITS) + addresses.SHARED_START,
}
NAMES = {*_SCALARS, *(f"{name}.{axis}" for name in _VECTORS for axis in "xyz")}


def value(register: str, place: Place) -> int | np.ndarray:
    name, _, axis = register.partition(".")
    return _VECTORS[name](place)["xyz".index(axis)] if axis else _SCALARS[name](place)


def fill(warp: Warp) -> None:
    """Sets the special registers that a warp's program reads."""
    place = Place(warp.grid.launch, warp.cluster.number, warp.block.rank, warp.index, LANE)
    for register, slot in warp.program.special.items():
        warp.registers[slot] = np.full(WARP, value(register, place), np.uint32)
