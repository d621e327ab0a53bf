"""Code of JAX's or Triton's that breaks the ISA's letter in a way that is known to work on cards.

A user cannot change such code, so it only warns. docs/hazards.md gives each pattern's evidence.
"""

from collections.abc import Callable
from typing import NamedTuple

from pallas_bench.emulator import source


class Use(NamedTuple):
    """One of two accesses that conflict."""

    agent: str  # Its name, such as "warp 0 of block 0" or "a TMA load".
    verb: str
    site: str
    cluster: int


class Conflict(NamedTuple):
    """Two accesses that lack a barrier ("race") or a fence ("fence") between them."""

    kind: str
    space: str
    position: int
    earlier: Use
    later: Use


class Pattern(NamedTuple):
    owner: str
    description: str
    matches: Callable[[Conflict], bool]


def _refill_after_loads(conflict: Conflict) -> bool:
    """Returns whether JAX's code both frees and refills a stage that ordinary loads have read."""
    kind, space, position, earlier, later = conflict
    if (kind, space, earlier.verb, later.agent) != ("fence", "shared", "reads", "a TMA load"):
        return False
    if not (line := source.origin_of(later.site).in_jax):
        return False
    stages = source.buffers_at(later.site, space, position)
    if not set(stages) & set(source.buffers_at(earlier.site, space, position)):
        return False  # The loads read another buffer, whose memory the stage now takes.
    if line.function != "emit_pipeline_warp_specialized":
        return True
    # With `manual_consumed_barriers`, the user frees the stage, and so the fence is theirs.
    return any(
        origin.primitive == "barrier_arrive" and origin.in_jax and stage in origin.buffers
        for origin in source.source_of(later.site).origins.values()
        for stage in stages
    )


def _triton_reads_accumulator(conflict: Conflict) -> bool:
    """Returns whether Triton's code has waited for an MMA, and lacks only the fence after that."""
    is_fence = (conflict.kind, conflict.space) == ("fence", "tensor")
    return is_fence and source.source_of(conflict.later.site).by_triton


PATTERNS = (
    Pattern(
        "JAX", "refills a stage that loads have read, with no proxy fence", _refill_after_loads
    ),
    Pattern("Triton", "omits `tcgen05.fence` after it waits for an MMA", _triton_reads_accumulator),
)


def match(conflict: Conflict) -> Pattern | None:
    return next((pattern for pattern in PATTERNS if pattern.matches(conflict)), None)
