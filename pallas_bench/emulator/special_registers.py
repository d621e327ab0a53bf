"""`%tid`, `%ctaid` and the other read-only registers of the ISA's chapter 10."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.emulator.launch import WARP, unravel
from pallas_bench.emulator.warp import LANE, Warp

# Not in PTX: it stands for the address of the block's shared memory.
SHARED_BASE = "%shared_base"

_VECTORS: dict[str, Callable[[Warp], Sequence[int | np.ndarray]]] = {
    "%tid": lambda w: unravel(w.index * WARP + LANE, w.grid.launch.block),
    "%ntid": lambda w: w.grid.launch.block,
    "%ctaid": lambda w: w.block.index,
    "%nctaid": lambda w: w.grid.launch.grid,
    "%clusterid": lambda w: w.cluster.index,
    "%nclusterid": lambda w: w.grid.launch.cluster_grid,
    "%cluster_ctaid": lambda w: unravel(w.block.rank, w.grid.launch.cluster),
    "%cluster_nctaid": lambda w: w.grid.launch.cluster,
}
_SCALARS: dict[str, Callable[[Warp], int | np.ndarray]] = {
    "%laneid": lambda w: LANE,
    "%warpid": lambda w: w.index,
    "%lanemask_lt": lambda w: (1 << LANE) - 1,
    "%cluster_ctarank": lambda w: w.block.rank,
    "%cluster_nctarank": lambda w: math.prod(w.grid.launch.cluster),
    "%dynamic_smem_size": lambda w: w.grid.launch.dynamic_smem,
    SHARED_BASE: lambda w: (w.block.rank << addresses.RANK_BITS) + addresses.SHARED_START,
}
NAMES = {*_SCALARS, *(f"{name}.{axis}" for name in _VECTORS for axis in "xyz")}


def fill(warp: Warp) -> None:
    """Sets the special registers that a warp's program reads."""
    for register, slot in warp.program.special.items():
        name, _, axis = register.partition(".")
        value = _VECTORS[name](warp)["xyz".index(axis)] if axis else _SCALARS[name](warp)
        warp.registers[slot] = np.full(WARP, value, np.uint32)
