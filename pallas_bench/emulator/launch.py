"""The sizes and parameters of a kernel launch, and the reasons for a card to refuse one."""

import dataclasses
import math

import numpy as np

from pallas_bench.emulator import ptx
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.tensor_map import TensorMap
from pallas_kernels.hardware import SM_REGISTERS, Card

type Dim3 = tuple[int, ...]  # (x, y, z)

WARP = 32
# From "Technical Specifications per Compute Capability" in the CUDA programming guide.
MAX_GRID, MAX_BLOCK, MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
MAX_CLUSTER = 16  # Mosaic opts in to sizes above the portable 8.
MAX_PARAMETER_BYTES = 32764


@dataclasses.dataclass(frozen=True)
class Launch:
    grid: Dim3  # In blocks.
    cluster: Dim3
    block: Dim3
    dynamic_smem: int
    parameters: list[bytes]
    tensor_maps: dict[tuple[int, int], TensorMap]  # By parameter, and offset within it.

    @property
    def warps(self) -> int:
        return math.ceil(math.prod(self.block) / WARP)

    @property
    def cluster_grid(self) -> Dim3:
        return tuple(blocks // each for blocks, each in zip(self.grid, self.cluster, strict=True))

    def block_index[T: (int, np.ndarray)](self, cluster: T, rank: T) -> tuple[T, ...]:
        """Returns a block's x, y and z in the grid, from its cluster's number and its rank."""
        places = unravel(cluster, self.cluster_grid), self.cluster, unravel(rank, self.cluster)
        return tuple(outer * size + inner for outer, size, inner in zip(*places, strict=True))

    def check(self, module: ptx.Module, registers: int, card: Card) -> None:
        """Raises a `Hazard` if the card would refuse this launch."""
        threads, static = math.prod(self.block), static_smem(module)
        max_threads = min(module.max_threads or MAX_THREADS, MAX_THREADS)
        check_sizes(self.grid, self.block, max_threads)
        if math.prod(self.cluster) > MAX_CLUSTER:
            raise _refusal(f"clusters of {self.cluster}; the limit is {MAX_CLUSTER} blocks")
        if any(blocks % each for blocks, each in zip(self.grid, self.cluster, strict=True)):
            raise _refusal(
                f"clusters of {self.cluster}, which do not divide the grid of {self.grid}"
            )
        if self.dynamic_smem + static > card.arch.smem_bytes:
            raise _refusal(
                f"{self.dynamic_smem:,} dynamic and {static} static bytes of shared memory; "
                f"a block may have {card.arch.smem_bytes:,}"
            )
        if registers * self.warps * WARP > SM_REGISTERS:
            raise _refusal(
                f"{registers} registers for each of {threads} threads; an SM has {SM_REGISTERS:,}"
            )
        if sum(map(len, self.parameters)) > MAX_PARAMETER_BYTES:
            raise _refusal(f"more than {MAX_PARAMETER_BYTES:,} bytes of parameters")
        for tensor_map in self.tensor_maps.values():
            tensor_map.check()

    def resident_clusters(self, registers: int, card: Card) -> int:
        """Returns the most clusters of this launch that the card can run at once."""
        limits = card.arch.block_limits(self.warps * WARP, registers, self.dynamic_smem)
        blocks = min(limits.values())
        return max(1, card.sms * blocks // math.prod(self.cluster))


def check_sizes(grid: Dim3, block: Dim3, max_threads: int = MAX_THREADS) -> None:
    if not _within(grid, MAX_GRID):
        raise _refusal(f"a grid of {grid}; the limit is {MAX_GRID}")
    if math.prod(block) > max_threads or not _within(block, MAX_BLOCK):
        limit = f"the limit is {max_threads} threads"
        raise _refusal(f"blocks of {block}; {limit}")


def static_smem(module: ptx.Module) -> int:
    return sum(variable.size for variable in module.variables if variable.space == "shared")


def unravel[T: (int, np.ndarray)](number: T, shape: Dim3) -> tuple[T, T, T]:
    """Returns the x, y and z of a linear index, or of an array of them. x varies fastest."""
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


def _refusal(what: str) -> Hazard:
    return Hazard("launch", f"a card would refuse {what}")


def _within(sizes: Dim3, limits: Dim3) -> bool:
    return all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True))
