"""How a memory-bound operation is described, so that one kernel can run them all."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

type Stats = tuple[jax.Array, ...]  # Each has one float32 value a row.


class Inputs(NamedTuple):
    matrices: Sequence[Any]  # (rows, width)
    vectors: Sequence[Any] = ()  # (width,)
    given: Sequence[Any] = ()  # (rows,)


class Outputs(NamedTuple):
    matrices: Sequence[Any] = ()  # None or one.
    stats: Sequence[Any] = ()
    columns: Sequence[Any] = ()


class Values(NamedTuple):
    """Some elements of a row in float32, with the parameters and index of their columns."""

    matrices: Sequence[jax.Array]
    vectors: Sequence[jax.Array]
    column: jax.Array


class Segment(Protocol):
    """The part of a row that a block holds. `fn` is called as `fn(values, *stats)`."""

    @property
    def length(self) -> int: ...

    def reduce(self, kind: str, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowOp:
    """Reduce each row to statistics, then map its elements. Either half may be missing.

    `given` below are the inputs that have one value a row, such as labels.

    Attributes:
      summarize: `(segment, *given)` to that segment's statistics.
      statistics: How many of those there are.
      merge: `(lengths, *stats)` to a row's statistics, where each is (segments, rows).
      settle: `(width, *stats, *given)` to what `emit` and the caller need.
      emit: `(values, *settled, *given)` to the output elements, if any, then the column terms.
      column_reductions: "sum" or "max" for each term that is reduced down its column.
        With `summarize`, they must be "sum", and its statistics must be means along the row.
      values_per_thread: The most elements of a row that a thread can hold without spilling.
      approximate: Use the hardware's `exp`, `log` and `rsqrt`, good to a few last places.
    """

    name: str
    summarize: Callable[..., Stats] | None = None
    statistics: int = 1
    merge: Callable[..., Stats] | None = None
    settle: Callable[..., Stats] | None = None
    emit: Callable[..., tuple[Any, ...]] | None = None
    writes_matrix: bool = False
    column_reductions: tuple[str, ...] = ()
    values_per_thread: int = 128
    approximate: bool = True

    @property
    def reduces_both_ways(self) -> bool:
        """A norm's gradient: a block needs whole rows, and keeps a sum for every column."""
        return bool(self.summarize and self.column_reductions)
