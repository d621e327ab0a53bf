"""The main loop over k, in which one `wgmma` runs while the next is prepared."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import Ref
from pallas_kernels.sm90 import Pipeline

CONSUMERS = 2

# Given a slot, issues one `wgmma` each time that it is advanced.
type Mmas = Callable[[jax.Array], Iterator[None]]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A block's `index`-th work tile takes `steps` consecutive slots of the pipeline.

    Where tiles differ in their steps, `before` is the sum of those of the earlier tiles.
    """

    pipeline: Pipeline
    steps: Any
    pingpong: bool
    # Whether consumers read stages into registers, which TMA does not see without a fence.
    register_reads: bool
    before: jax.Array | None = None

    @property
    def in_flight(self) -> int:
        """How many `wgmma`s run on while the next is prepared, and so how late a slot is freed."""
        return min(1, self.pipeline.stages - 1)

    def produce(self, index: jax.Array, load: Callable[[jax.Array, jax.Array, Ref], None]) -> None:
        """Calls `load(step, slot, barrier)` for each step of a tile, as slots come free."""

        def produce_slot(step: jax.Array, slot: jax.Array) -> jax.Array:
            self.pipeline.acquire(slot)
            load(step, slot, self._full(index, slot))
            return self._after(slot)

        lax.fori_loop(0, self.steps, produce_slot, self._first_slot(index))

    def consume(
        self,
        index: jax.Array,
        mmas: Mmas,
        unroll: int,
        turn: AbstractContextManager[None],
        fold: Callable[[jax.Array, Any], Any] = lambda slot, total: total,
        total: Any = None,
    ) -> Any:
        """Multiplies each stage of a tile, issuing within `turn`. No `wgmma` is left running.

        While a stage's first `wgmma` runs, `fold(slot, total)` may read it. Returns the last total.
        """

        def consume_slot(slot: jax.Array, previous: jax.Array | None, total: Any) -> Any:
            plgpu.barrier_wait(self._full(index, slot))
            for issued, _ in enumerate(mmas(slot)):
                plgpu.wgmma_wait(self.in_flight)
                if self.in_flight and issued == 0 and previous is not None:
                    self._release(previous)
                if issued == 0:
                    total = fold(slot, total)
            if not self.in_flight:
                self._release(slot)
            return slot, total

        def advance(state: Any, count: int) -> Any:
            for _ in range(count):
                state = consume_slot(self._after(state[0]), *state)
            return state

        rounds, rest = divmod(self.steps - 1, unroll) if unroll > 1 else (self.steps - 1, 0)
        with turn:
            state = consume_slot(self._first_slot(index), None, total)
            state = advance(state, rest)  # Placed after the loop, these make ptxas serialise.
            if self.before is not None or rounds:
                state = lax.fori_loop(0, rounds, lambda _, state: advance(state, unroll), state)
        last, total = state
        if self.in_flight:
            plgpu.wgmma_wait(0)
            self._release(last)
        return total

    def consume_serially(self, index: jax.Array, add: Callable[..., Any], total: Any) -> Any:
        """Calls `add(step, slot, total, release)` on each stage, and returns the last total."""

        def consume_slot(step: jax.Array, state: Any) -> Any:
            slot, total = state
            plgpu.barrier_wait(self._full(index, slot))
            return self._after(slot), add(step, slot, total, lambda: self._release(slot))

        return lax.fori_loop(0, self.steps, consume_slot, (self._first_slot(index), total))[1]

    def skip(self, index: jax.Array) -> None:
        """Releases each stage of a tile unread."""

        def pass_on(step: jax.Array, slot: jax.Array, total: None, release: Any) -> None:
            # In a cluster, one thread releases for all four warps. With no `wgmma` to hold them
            # together, a late one would miss the stage's phase.
            if self.pipeline.multicast:
                plgpu.commit_smem()
            release()

        self.consume_serially(index, pass_on, None)

    def _release(self, slot: jax.Array) -> None:
        if self.register_reads:
            plgpu.commit_smem()
        self.pipeline.free(slot)

    def _full(self, index: jax.Array, slot: jax.Array) -> Ref:
        if self.pingpong:
            slot += lax.rem(index, jnp.int32(CONSUMERS)) * self.pipeline.stages
        return self.pipeline.full.at[slot]

    def _first_slot(self, index: jax.Array) -> jax.Array:
        stages = self.pipeline.stages
        before = index * (self.steps % stages) if self.before is None else self.before
        return lax.rem(before, jnp.int32(stages))

    def _after(self, slot: jax.Array) -> jax.Array:
        stages = self.pipeline.stages
        if stages.bit_count() == 1:
            return (slot + 1) & (stages - 1)
        return lax.select(slot == stages - 1, jnp.int32(0), slot + 1)
