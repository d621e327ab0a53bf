"""The Hopper kernels' skeleton: a persistent grid, and a producer and some consumers a block."""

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

from pallas_kernels import launch
from pallas_kernels._jax.mosaic import Ref, as_ref
from pallas_kernels.hopper.pipeline import Pipeline
from pallas_kernels.indexing import divide

# The Hopper kernels' skeleton: a persistent grid, and a producer and some consumers a block.


type Roles = tuple[Callable[[], None], Callable[[], None]]  # The producer's work, and a consumer's.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OrderBarrier:
    """Makes the consumers issue their `wgmma`s in turn."""

    barriers: Ref
    consumers: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def among(cls, consumers: int) -> "OrderBarrier":
        return cls(as_ref(plgpu.Barrier(num_barriers=consumers)), consumers)

    def wait(self, consumer: jax.Array) -> None:
        plgpu.barrier_wait(self.barriers.at[consumer])

    def arrive(self, consumer: jax.Array) -> None:
        plgpu.barrier_arrive(self.barriers.at[divide(consumer + 1, self.consumers)[1]])

    @contextlib.contextmanager
    def turn(self, consumer: jax.Array) -> Iterator[None]:
        self.wait(consumer)
        yield
        self.arrive(consumer)


def run(
    make_roles: Callable[..., Roles],
    *operands: Any,
    consumers: int,
    registers: tuple[int, int] | None,
    scratch: Sequence[Any],
    producer_warp: bool = False,
    **geometry: Any,
) -> Any:
    """Runs the roles that `make_roles(warpgroup, *operands, *outputs, *scratch)` gives, on refs.

    It opens and closes the pipelines and order barriers among `scratch`. `registers` are those
    per thread in the producer and in a consumer, set by `setmaxnreg`. With `producer_warp`, the
    producer is one warp and not four, so it may use only scalars. The rest is as for `launch`.
    """

    def body(*refs: Any) -> None:
        warpgroup = lax.axis_index(launch.WARPGROUP)
        produce, consume = make_roles(warpgroup, *refs)
        pipelines = [ref for ref in refs if isinstance(ref, Pipeline)]
        orders = [ref for ref in refs if isinstance(ref, OrderBarrier)]

        def produce_and_close() -> None:
            produce()
            for pipeline in pipelines:
                pipeline.close()

        def producer() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="decrease")
            if producer_warp:
                plgpu.warp_map(lambda warp: pl.when(warp == 0)(produce_and_close))
            else:
                produce_and_close()

        def consumer() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="increase")
            for pipeline in pipelines:
                pipeline.open(warpgroup, consumers)
            for order in orders:  # The last consumer lets the first begin.
                pl.when(warpgroup == consumers - 1)(functools.partial(order.arrive, warpgroup))
            consume()
            for order in orders:
                pl.when(warpgroup == 0)(functools.partial(order.wait, warpgroup))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        lax.cond(warpgroup == consumers, producer, consumer)

    return launch.launch(
        body,
        *operands,
        warpgroups=consumers + 1,
        scratch=scratch,
        approx_math=True,
        # Where ordinary accesses both read and write a buffer, each thread keeps to its own part.
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
        **geometry,
    )


# Accumulators, and the care that ptxas needs to keep `wgmma` asynchronous.


WGMMA_M = 64  # Of one `wgmma`, and so of one accumulator.


def with_accumulators(body: Callable[..., Any], *columns: int, dtype: str = "float32") -> Any:
    return pl.run_scoped(
        body, *(plgpu.ACC((WGMMA_M, count), jnp.dtype(dtype)) for count in columns)
    )


def result(acc: Ref, still_running: int = 0) -> jax.Array:
    """Waits for all but the last `wgmma`s. The barrier keeps uses of the value after the wait."""
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(acc, wait_n=still_running))


def rounded(value: jax.Array, dtype: Any) -> jax.Array:
    """Keeps values rounded in pairs. Rounding them singly makes ptxas serialise the `wgmma`s."""
    return value if value.dtype == dtype else lax.optimization_barrier(value.astype(dtype))
