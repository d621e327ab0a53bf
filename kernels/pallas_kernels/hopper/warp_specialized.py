"""The skeleton of the Hopper kernels: in each block, one producer feeds some consumers.

A warpgroup is four warps, and Pallas calls it a "thread": a kernel's code is that of one warpgroup.
The producer is a block's last warpgroup. It only issues TMA loads, so it gives most of its
registers to the consumers, which multiply with `wgmma` and store the results.

`run` launches such blocks. A `Pipeline` carries tiles from the producer to the consumers, and an
`OrderBarrier` makes the consumers take turns on the tensor cores. Both are pytrees: outside a
kernel their fields describe scratch memory, and inside it they are the refs of that memory.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import launch
from pallas_kernels._jax.mosaic import Ref, as_ref
from pallas_kernels.hopper import smem
from pallas_kernels.indexing import divide

WGMMA_M = 64  # The rows of one `wgmma`, and so of one accumulator.

# The function that the producer runs, and the one that each consumer runs.
type Roles = tuple[Callable[[], None], Callable[[], None]]


def run(
    make_roles: Callable[..., Roles],
    *operands: object,
    consumers: int,
    registers: tuple[int, int] | None,
    scratch: Sequence[object],
    producer_warp: bool = False,
    **launch_options: Any,
) -> Any:
    """Launches a warp-specialised kernel, and returns its outputs.

    Args:
      make_roles: Every warpgroup calls `make_roles(warpgroup, *operands, *outputs, *scratch)`, with
        its own index and the kernel's refs. It then runs its role.
      operands: The kernel's inputs, each an array or a pytree of arrays.
      consumers: The number of consumer warpgroups.
      registers: The registers of a producer's thread and of a consumer's, which `setmaxnreg` sets.
      scratch: Descriptions of shared memory and barriers. Each `Pipeline` and `OrderBarrier` among
        them is opened before the roles start, and closed after they end.
      producer_warp: Whether only one of the producer's warps works. It may then use only scalars.
      launch_options: The other arguments of `launch.launch`.
    """

    def body(*refs: object) -> None:
        warpgroup = lax.axis_index(launch.WARPGROUP)
        produce, consume = make_roles(warpgroup, *refs)
        pipelines, orders = _find(Pipeline, refs), _find(OrderBarrier, refs)

        def producer() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="decrease")
            if producer_warp:
                plgpu.warp_map(lambda warp: pl.when(warp == 0)(produce_and_close))
            else:
                produce_and_close()

        def produce_and_close() -> None:
            produce()
            for pipeline in pipelines:
                pipeline.close()

        def consumer() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="increase")
            for pipeline in pipelines:
                pipeline.open(warpgroup, consumers)
            for order in orders:
                order.open(warpgroup)
            consume()
            for order in orders:
                order.close(warpgroup)
            # Shared memory must outlive the TMA stores that still read it.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        lax.cond(warpgroup == consumers, producer, consumer)

    return launch.launch(
        body,
        *operands,
        warpgroups=consumers + 1,
        scratch=scratch,
        approx_math=True,
        # Mosaic would put a barrier around ordinary accesses to shared memory. None is needed,
        # because where such accesses both read and write a buffer, each thread has its own part.
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
        **launch_options,
    )


def _find[T](kind: type[T], tree: object) -> list[T]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A ring of slots in shared memory, which the producer fills by TMA and the consumers read.

    A stage is the tiles of one step of a main loop, and a slot is the place that holds a stage.
    The ring runs on from one output tile to the next, so a tile's first stages load during the
    epilogue of the tile before. `plgpu.emit_pipeline_warp_specialized` offers that only without
    overlapped `wgmma`s, and it cannot hand alternate tiles to alternate warpgroups.

    There are two ways to use it. `produce`, `wait`, `read` and `release` take an item, which is the
    number of stages that the pipeline has carried before this one. A kernel that tracks its own
    slots and issues its own copies uses `acquire`, `full` and `free`.

    Attributes:
      buffers: For each tile of a stage, a list of buffers that hold its columns side by side. The
        first axis of each is the slot.
      full: A barrier for each slot, which completes when all of the stage's copies have landed.
      empty: A barrier for each slot, which completes when all of its readers have released it.
      multicast: Whether the two blocks of a cluster write into each other's slots.
      readers: The number of warpgroups in a block that read each stage.
      stages: The number of slots.
    """

    buffers: Sequence[Sequence[Ref]]
    full: Ref
    empty: Ref
    multicast: bool = dataclasses.field(metadata={"static": True})
    readers: int = dataclasses.field(metadata={"static": True})
    stages: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, buffers: Sequence[Sequence[Ref]], readers: int, multicast: bool = False
    ) -> Pipeline:
        """Describes a pipeline in which one copy fills each buffer's slot."""
        flat = jax.tree.leaves(buffers)
        barriers = cls.barriers_only(
            stages=flat[0].shape[0], copies=len(flat), readers=readers, multicast=multicast
        )
        return dataclasses.replace(barriers, buffers=buffers)

    @classmethod
    def barriers_only(
        cls, *, stages: int, copies: int, readers: int, multicast: bool, teams: int = 1
    ) -> Pipeline:
        """Describes a pipeline whose buffers the kernel keeps, with `copies` loads in each stage.

        Whoever waits on a barrier must see every one of its phases. So if several `teams` of
        readers take turns, each team gets its own `stages` full barriers.
        """
        full = as_ref(plgpu.Barrier(num_arrivals=copies, num_barriers=stages * teams))
        if multicast:  # A copy overwrites the slot in both blocks, so both must have released it.
            empty = as_ref(
                plgpu.ClusterBarrier(
                    collective_axes=(launch.CLUSTER,), num_arrivals=readers, num_barriers=stages
                )
            )
        else:
            empty = as_ref(plgpu.Barrier(num_arrivals=readers, num_barriers=stages))
        return cls((), full, empty, multicast, readers, stages)

    def open(self, consumer: jax.Array, consumers: int) -> None:
        """Marks every slot as empty. Each consumer calls this before anything else."""

        @pl.when(True if self.readers == consumers else consumer == 0)
        def _free_all() -> None:
            pl.loop(0, self.stages)(self.free)

    def close(self) -> None:
        """Waits for the last releases, so that no block exits while another still signals it."""
        pl.loop(0, self.stages)(self.acquire)

    def acquire(self, slot: jax.Array) -> None:
        """Makes the producer wait until it may overwrite a slot."""
        plgpu.barrier_wait(self.empty.at[slot])

    def free(self, slot: jax.Array) -> None:
        """Tells the producer that this consumer has finished with a slot.

        The `wgmma`s that read the slot must be complete. If threads loaded from it, a fence must
        come first.
        """
        plgpu.barrier_arrive(self.empty.at[slot])

    def produce(self, item: jax.Array, *windows: Ref) -> None:
        """Waits for an item's slot, and starts to load one window of global memory a tile."""
        slot = self._slot(item)
        self.acquire(slot)
        cluster = launch.CLUSTER if self.multicast else None
        for window, buffers in zip(windows, self.buffers, strict=True):
            for columns, buffer in zip(smem.split_like(window, buffers), buffers, strict=True):
                rows = smem.as_rows(buffer.at[slot])
                plgpu.copy_gmem_to_smem(columns, rows, self.full.at[slot], collective_axes=cluster)

    def wait(self, item: jax.Array) -> None:
        """Makes a consumer wait until an item has landed."""
        plgpu.barrier_wait(self.full.at[self._slot(item)])

    def read(self, item: jax.Array) -> list[list[Ref]]:
        """Returns an item's tiles, in the form in which `wgmma` reads them."""
        slot = self._slot(item)
        return [[smem.as_tiles(buffer.at[slot]) for buffer in tile] for tile in self.buffers]

    def release(self, item: jax.Array) -> None:
        """Frees an item's slot."""
        self.free(self._slot(item))

    def _slot(self, item: jax.Array) -> jax.Array:
        _, slot = divide(item, self.stages)
        return slot


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OrderBarrier:
    """Makes the consumers issue their `wgmma`s in turn. All must take the same number of turns.

    Each consumer waits on a barrier of its own, and ends its turn by arriving on the next one's.
    """

    barriers: Ref
    consumers: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def among(cls, consumers: int) -> OrderBarrier:
        return cls(as_ref(plgpu.Barrier(num_barriers=consumers)), consumers)

    def open(self, consumer: jax.Array) -> None:
        """Has the last consumer give the first one its first turn."""
        pl.when(consumer == self.consumers - 1)(functools.partial(self.arrive, consumer))

    def close(self, consumer: jax.Array) -> None:
        """Has the first consumer wait for the end of the last turn, so that no arrival is left."""
        pl.when(consumer == 0)(functools.partial(self.wait, consumer))

    def wait(self, consumer: jax.Array) -> None:
        """Waits for this consumer's turn."""
        plgpu.barrier_wait(self.barriers.at[consumer])

    def arrive(self, consumer: jax.Array) -> None:
        """Passes the turn from this consumer to the next."""
        _, following = divide(consumer + 1, self.consumers)
        plgpu.barrier_arrive(self.barriers.at[following])

    @contextlib.contextmanager
    def turn(self, consumer: jax.Array) -> Iterator[None]:
        self.wait(consumer)
        yield
        self.arrive(consumer)


# Accumulators. If ptxas finds an instruction that touches the registers of a running `wgmma`, it
# makes every `wgmma` synchronous. The optimisation barriers below keep such instructions away.


def with_accumulators[T](body: Callable[..., T], *columns: int, dtype: str = "float32") -> T:
    """Calls `body` with one zeroed (WGMMA_M, count) accumulator for each count of `columns`."""
    accumulators = (plgpu.ACC((WGMMA_M, count), jnp.dtype(dtype)) for count in columns)
    return pl.run_scoped(body, *accumulators)


def result(acc: Ref, still_running: int = 0) -> jax.Array:
    """Waits for all but the last `still_running` `wgmma`s, and returns an accumulator's value."""
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(acc, wait_n=still_running))


def rounded(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds values in pairs. If they were rounded singly, ptxas would serialise the `wgmma`s."""
    return value if value.dtype == dtype else lax.optimization_barrier(value.astype(dtype))
