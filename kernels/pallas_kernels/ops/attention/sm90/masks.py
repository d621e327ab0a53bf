"""Which keys a query sees: always the first so many."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import Ref, divide
from pallas_kernels.ops.attention import registers
from pallas_kernels.ops.attention.problem import Problem
from pallas_kernels.sm90 import ROWS


@dataclasses.dataclass(frozen=True)
class Mask:
    """One sequence's mask. If it is causal, query i sees the keys up to i + `offset`."""

    length: jax.Array
    offset: jax.Array
    causal: bool
    rows_per_query: int = 1

    @classmethod
    def of(
        cls, problem: Problem, lengths: Ref | None, batch: jax.Array, rows_per_query: int = 1
    ) -> "Mask":
        length, offset = registers.varying(jnp.int32(problem.keys), batch), jnp.int32(0)
        if lengths is not None:
            given = lengths[batch if lengths.shape[0] > 1 else 0]
            length = lax.max(lax.min(given, length), jnp.int32(0))
            offset = length - problem.queries
        return cls(length, offset, problem.causal, rows_per_query)

    def seen_by(self, row: jax.Array) -> jax.Array:
        if not self.causal:
            return self.length
        query = divide(row, self.rows_per_query)[0]
        return jnp.maximum(jnp.minimum(query + self.offset + 1, self.length), 0)

    def first_to_see(self, key: jax.Array) -> jax.Array:
        """The first query that sees a key which counts."""
        return jnp.maximum(key - self.offset, 0) if self.causal else jnp.int32(0)

    def tiles_touched(self, last_row: jax.Array, tile_kv: int) -> jax.Array:
        """At least one, so that rows with no keys need no code of their own."""
        return lax.max(divide(self.seen_by(last_row) + tile_kv - 1, tile_kv)[0], jnp.int32(1))

    def tiles_unmasked(self, first_row: jax.Array, tile_kv: int) -> jax.Array:
        return divide(self.seen_by(first_row), tile_kv)[0]

    def apply(self, scores: jax.Array, first_row: jax.Array, first_key: jax.Array) -> jax.Array:
        seen = self.seen_by(first_row + registers.indices((ROWS, registers.STRIP), 0))
        room = seen - first_key - registers.indices((ROWS, registers.STRIP), 1)
        return registers.map_strips(lambda x, start: jnp.where(room > start, x, -jnp.inf), scores)

    def apply_transposed(
        self, scores: jax.Array, first_key: jax.Array, first_query: jax.Array, overhangs: bool
    ) -> jax.Array:
        """The same where each row is a key. Keys past the end are masked only with `overhangs`."""
        key = first_key + registers.indices((ROWS, registers.STRIP), 0)
        early = self.first_to_see(key) - first_query - registers.indices((ROWS, registers.STRIP), 1)
        if overhangs:
            early = jnp.where(key < self.length, early if self.causal else 0, scores.shape[1])
        return registers.map_strips(lambda x, start: jnp.where(early > start, -jnp.inf, x), scores)


def steps_by_rank(problem: Problem, rows: int, tile_q: int, tile_kv: int) -> tuple[int, ...]:
    """Of each tile of queries, the last first. A cache is taken to be full."""
    ends = range(math.ceil(rows / tile_q) * tile_q, 0, -tile_q)
    seen = (end + problem.diagonal if problem.causal else problem.keys for end in ends)
    return tuple(max(1, math.ceil(min(keys, problem.keys) / tile_kv)) for keys in seen)


def reaches_edges(problem: Problem, tile_kv: int) -> bool:
    """Whether any step needs a mask."""
    return problem.causal or problem.cached or problem.keys % tile_kv != 0
