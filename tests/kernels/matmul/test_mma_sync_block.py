"""The `mma.sync` matmul's block, called on the refs of another kernel."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels import launch
from pallas_kernels.hardware import CARDS
from pallas_kernels.launch import GRID
from pallas_kernels.matmul import mma_sync
from pallas_kernels.matmul.mma_sync import Work
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import assert_close, normal, wide

pytestmark = [pytest.mark.compiles, pytest.mark.slow]
BOUNDS = [0, 5, 5, 64]
GROUPS = [slice(*BOUNDS[index : index + 2]) for index in range(3)]


def by_groups(card, problem, a, b, shape, work, **fields):
    config = pk.MatmulConfig(tile_m=64, tile_n=64, tile_k=32, split_k=1, **fields)
    plan = MATMUL.plan(problem, CARDS[card], config)

    def body(operands, epilogue, bounds, out, buffer):
        group, zero = lax.axis_index(GRID), jnp.int32(0)
        own = work(Work(group, zero, zero, zero), bounds[group], bounds[group + 1])
        mma_sync.compute_tile(plan, own, operands, epilogue, [out], buffer)

    with pb.emulate(card):
        return wide(
            launch.launch(
                *(body, *plan.kernel_inputs(a, b), jnp.array(BOUNDS)),
                name="by_groups",
                out_type=jax.ShapeDtypeStruct(shape, "float32"),
                clusters=len(GROUPS),
                scratch=[mma_sync.buffer_type(plan)],
                **mma_sync.launch_options(plan),
            )
        )


@pytest.mark.parametrize("card", ["a100", "rtx5090"])
def test_a_tile_may_start_and_end_at_any_row(card):
    def work(whole, start, end):
        return whole._replace(m=start, m_end=end)

    a, b = normal(0, (1, 64, 72)), normal(1, (3, 72, 40))
    got = by_groups(card, Problem(64, 40, 72, "bfloat16", "float32"), a, b, (1, 64, 40), work)
    for group, rows in enumerate(GROUPS[::2]):
        assert_close(got[0, rows], wide(a)[0, rows] @ wide(b)[2 * group], 1e-5)


def test_a_tile_may_sum_any_range_of_k():
    def work(whole, start, end):
        return whole._replace(k_range=(start, end))

    a, b = normal(0, (1, 64, 48)), normal(1, (1, 64, 40))
    problem = Problem(48, 40, 64, "bfloat16", "float32", transpose_a=True)
    got = by_groups("a100", problem, a, b, (3, 48, 40), work, tma=False)
    assert_close(got, jnp.stack([wide(a)[0, ks].T @ wide(b)[0, ks] for ks in GROUPS]), 1e-5)
