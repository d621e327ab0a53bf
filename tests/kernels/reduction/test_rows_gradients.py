"""The norms' gradients where column sums go through shared memory: resident rows and clusters."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels.hardware import H100, Arch, scaled
from pallas_kernels.reduction import kernel, ops
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.search import REDUCTION
from random_rows import GRADIENT_SCHEDULES, check, scheduled
from support import compile_clean, interpret

AMPERE = scaled("ampere", 108, Arch(capability=(8, 6)))
SCHEDULES = pytest.mark.parametrize("schedule", GRADIENT_SCHEDULES.values(), ids=GRADIENT_SCHEDULES)


@SCHEDULES
def test_values(schedule):
    check(schedule[0], *scheduled(*schedule), run=interpret)


@pytest.mark.compiles
@SCHEDULES
def test_compiled(schedule):
    fn, args = scheduled(*schedule)
    program = compile_clean(fn, *args)
    clustered = any("fence.acquire" in kernel.ptx for kernel in program.kernels)
    assert clustered == (schedule[-1].cluster > 1)


def test_the_interpreter_sees_a_missing_cluster_barrier(monkeypatch):
    monkeypatch.setattr(kernel, "cluster_barrier", lambda *_: None)
    fn, args = scheduled("rms_norm", 2, 128, "float32", pk.RowConfig(cluster=2))
    with pytest.raises(Exception, match=r"(?i)\brace"):
        interpret(fn, *args)


def test_vmap_over_clusters():
    fn, (x, scale) = scheduled("rms_norm", 2, 128, "float32", pk.RowConfig(cluster=2))

    def second_of_two(x, scale):
        return [both[1] for both in jax.vmap(fn, (0, None))(jnp.stack([x * x, x]), scale)]

    check("rms_norm", second_of_two, [x, scale], run=interpret)


def geometries(centred, rows, width, dtype="bfloat16", card=H100):
    """The search space, of which the first is the default."""
    problem = Problem(
        op=ops.norm_backward(centred), rows=rows, width=width, dtype=dtype, matrices=2
    )
    tunable = REDUCTION.tunable(problem)
    configs = tunable.search_space(card)
    assert configs[0] == tunable.complete(card, {})
    return [REDUCTION.plan(problem, card, config) for config in configs]


@settings(max_examples=200)
@given(
    st.booleans(),
    (st.integers(5, 200) | st.integers(200, 6000)).map(lambda tiles: 16 * tiles),
    st.integers(1, 16) | st.integers(17, 146),
    st.sampled_from(["bfloat16", "float32"]),
)
@pytest.mark.slow
def test_the_default_moves_the_least_bytes_with_a_block_for_every_eight_rows(
    centred, rows, windows, dtype
):
    width = 128 * (windows if dtype == "bfloat16" else min(windows, 110))
    default = geometries(centred, rows, width, dtype)[0]
    assert default.bytes_moved <= 1.05 * default.problem.bytes
    assert default.blocks >= min(rows // max(8, default.tile_rows) - 7, 112)


@pytest.mark.parametrize("shape", [(1024, 1024), (1024, 768), (2048, 4096), (8192, 768)])
@pytest.mark.parametrize("centred", [False, True])
def test_common_shapes_fill_the_card_and_may_be_tuned_to_no_cluster(centred, shape):
    default, *others = geometries(centred, *shape)
    assert default.bytes_moved <= 1.05 * default.problem.bytes
    assert default.blocks >= 128
    assert any(other.blocks_per_group == 1 and other.blocks >= default.blocks for other in others)


def test_a_few_rows_are_spread_over_one_cluster():
    default = geometries(True, 8, 4096)[0]
    assert (default.blocks, default.groups) == (8, 1)


def test_other_cards_get_no_cluster():
    choices = geometries(True, 1024, 7680, card=AMPERE)
    assert choices[0].resident
    assert {geometry.blocks_per_group for geometry in choices} == {1}


@pytest.mark.parametrize(
    ("card", "fields", "words"),
    [
        (H100, {"cluster": 3}, "must be 1, 2, 4 or 8"),
        (H100, {"cluster": 2, "resident": False}, "only to resident rows"),
        (AMPERE, {"cluster": 2}, "needs a Hopper card, not ampere"),
        (AMPERE, {"resident": True}, "bytes of shared memory"),
    ],
)
def test_impossible_schedules_are_named(card, fields, words):
    tunable = REDUCTION.tunable(geometries(True, 1024, 16384)[0].problem)
    with pytest.raises(pk.ConfigError, match=words):
        tunable.complete(card, fields)
