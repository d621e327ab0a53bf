"""The order of work tiles, and how evenly the blocks share them."""

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.scheduler import TILE_OVERHEAD, TileScheduler
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import H100, scaled


def runs_of(schedule):
    """Yields the positions that each block takes."""
    successors = schedule.successors()
    for position in range(schedule.clusters):
        run = []
        while position < schedule.tiles:
            run.append(position)
            position = position + schedule.clusters if successors is None else successors[position]
        yield run


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 7), st.integers(1, 7))
def test_a_schedule_hands_out_every_tile_once(sms, heads, ranks, section):
    card = scaled("small", sms)
    steps = tuple(range(ranks, 0, -1))
    schedule = TileScheduler(
        card=card, heads=heads, steps_by_rank=steps, head_bytes=card.l2_bytes // 2 // section
    )
    visited = [position for run in runs_of(schedule) for position in run]
    assert sorted(visited) == list(range(schedule.tiles))
    head, rank = (x[: schedule.tiles].tolist() for x in schedule.locate(jnp.arange(49)))
    assert sorted(zip(head, rank, strict=True)) == list(np.ndindex(heads, ranks))
    assert [(s, steps[r]) for s, r in zip(head, rank, strict=True)] == schedule.in_order()


@pytest.mark.parametrize(
    "sizes",
    [(4, 4096, 4096, 16, 16, 128), (16, 1024, 1024, 12, 12, 64), (1, 8192, 8192, 32, 8, 128)],
)
def test_causal_work_is_spread_evenly(sizes):
    schedule = ATTENTION.plan(Problem(*sizes, causal=True), H100).scheduler
    costs = np.array(schedule.in_order())[:, 1] + TILE_OVERHEAD
    loads = [costs[run].sum() for run in runs_of(schedule)]
    assert np.mean(loads) >= 0.97 * max(loads)
