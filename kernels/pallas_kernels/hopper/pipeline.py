"""A pipeline: stages of shared memory that a producer fills by TMA and consumers read.

It runs on from one output tile to the next, so a tile's first stages load during the epilogue
before. `plgpu.emit_pipeline_warp_specialized` offers that only without overlapped `wgmma`, and
cannot hand alternate tiles to alternate warpgroups.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref, as_ref
from pallas_kernels.hopper import smem
from pallas_kernels.indexing import divide
from pallas_kernels.launch import CLUSTER


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Holds scratch types outside a kernel, and their refs inside.

    An item is a count of the stages that the pipeline has carried, and a slot is a stage's place.
    For `produce` and `read`, each buffer is a list of blocks of columns.
    """

    buffers: Sequence[Any]
    full: Ref
    empty: Ref
    multicast: bool = dataclasses.field(metadata={"static": True})
    readers: int = dataclasses.field(metadata={"static": True})
    stages: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        buffers: Sequence[Any],
        readers: int,
        multicast: bool = False,
        *,
        copies: int | None = None,
        teams: int = 1,
    ) -> "Pipeline":
        """`readers` warpgroups read each stage, which `copies` TMA loads fill.

        Whoever waits on a barrier must see all its phases. So where `teams` of readers take turns,
        each team has its own `full` barriers.
        """
        blocks = jax.tree.leaves(buffers)
        stages = blocks[0].shape[0]
        full = plgpu.Barrier(num_arrivals=copies or len(blocks), num_barriers=stages * teams)
        empty: Any = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        if multicast:  # It overwrites the slot in both blocks, so both must have released it.
            empty = plgpu.ClusterBarrier(
                collective_axes=(CLUSTER,), num_arrivals=readers, num_barriers=stages
            )
        return cls(buffers, as_ref(full), empty, multicast, readers, stages)

    def open(self, consumer: jax.Array, consumers: int) -> None:
        """Marks every slot empty. Each consumer calls this once, first."""

        @pl.when(True if self.readers == consumers else consumer == 0)
        def _() -> None:
            pl.loop(0, self.stages)(self.free)

    def close(self) -> None:
        """Awaits the last releases, so that no block exits under its neighbour's signals."""
        pl.loop(0, self.stages)(self.acquire)

    def acquire(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.empty.at[slot])

    def free(self, slot: jax.Array) -> None:
        """Call after the `wgmma`s that read it are done, and after a fence if registers did."""
        plgpu.barrier_arrive(self.empty.at[slot])

    def produce(self, item: jax.Array, *windows: Ref) -> None:
        self.acquire(slot := self._slot(item))
        shared = CLUSTER if self.multicast else None
        for window, blocks in zip(windows, self.buffers, strict=True):
            for part, block in zip(smem.split_like(window, blocks), blocks, strict=True):
                stage = smem.as_rows(block.at[slot])
                plgpu.copy_gmem_to_smem(part, stage, self.full.at[slot], collective_axes=shared)

    def wait(self, item: jax.Array) -> None:
        plgpu.barrier_wait(self.full.at[self._slot(item)])

    def read(self, item: jax.Array) -> list[list[Ref]]:
        slot = self._slot(item)
        return [[smem.as_tiles(block.at[slot]) for block in blocks] for blocks in self.buffers]

    def release(self, item: jax.Array) -> None:
        self.free(self._slot(item))

    def _slot(self, item: jax.Array) -> jax.Array:
        return divide(item, self.stages)[1]
