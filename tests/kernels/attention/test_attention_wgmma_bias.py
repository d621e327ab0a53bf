"""Hopper's kernels with a bias or a dense mask, and with heads other than 64 and 128."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.attention import masks
from pallas_kernels.attention.problem import Masks, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.wgmma_plan import HEAD_SIZES
from pallas_kernels.hardware import H100
from random_attention import call, check
from support import compile_clean, normal, spec

WEEKLY = [pytest.mark.slow, pytest.mark.weekly]


def check_on_two_sms(problem, bias=None, mask=None, **options):
    """`bias` is a shape and a type. With so few SMs, a block takes several work tiles."""
    problem = dataclasses.replace(problem, biased=bias is not None, masked=mask is not None)
    assert ATTENTION.plan(problem, H100).kernel == "sm90"
    if bias:
        options["bias"] = normal(0, *bias)
    if mask:
        options["mask"] = np.random.default_rng(0).random(mask) < 0.5
    with emulating(Emulation(dataclasses.replace(H100, sms=2))):
        check(problem, **options)


@pytest.mark.compiles
def test_a_shared_bias_with_a_mask_on_the_keys():
    bias = (1, 2, 72, 256), "bfloat16"
    check_on_two_sms(Problem(2, 72, 256, 2, 1, 16), bias, (2, 1, 1, 256), gradients=False)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("problem", "bias", "mask"),
    [
        # The consumers take one gradient each, dQ overwrites Q, and each store is in parts.
        pytest.param(
            Problem(1, 136, 136, 2, 1, 256, causal=True), None, None, marks=pytest.mark.slow
        ),
        # The heads of a group have different masks, and dS needs zeros in the skipped tiles.
        pytest.param(
            Problem(1, 131, 150, 2, 1, 80, causal=True),
            ((1, 2, 131, 150), "bfloat16"),
            (1, 2, 131, 150),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Problem(1, 72, 150, 2, 2, 96), ((1, 1, 1, 150), "float32"), None, marks=pytest.mark.slow
        ),
        pytest.param(
            Problem(2, 136, 192, 2, 1, 32, dtype="float16"),
            ((1, 2, 136, 192), "float16"),
            (2, 1, 1, 192),
            marks=WEEKLY,
        ),
        pytest.param(
            Problem(1, 131, 150, 1, 1, 256), ((1, 1, 131, 150), "float32"), None, marks=WEEKLY
        ),
        pytest.param(
            Problem(2, 100, 90, 2, 2, 48), ((2, 2, 100, 1), "float32"), (2, 1, 100, 1), marks=WEEKLY
        ),
        pytest.param(
            Problem(2, 1, 200, 4, 2, 192, cached=True, segmented=True),
            ((1, 4, 1, 200), "bfloat16"),
            (2, 1, 1, 200),
            marks=WEEKLY,
        ),
    ],
    ids=lambda x: x.key if isinstance(x, Problem) else "",
)
def test_values_and_gradients(problem, bias, mask):
    check_on_two_sms(problem, bias, mask)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("head_size", "biased"),
    [
        pytest.param(
            *case, marks=pytest.mark.slow if case in [(256, False), (32, True)] else WEEKLY
        )
        for case in itertools.product(HEAD_SIZES, (False, True))
    ],
)
def test_training_is_three_clean_kernels_and_nothing_else(head_size, biased):
    problem, x = Problem(2, 2048, 2048, 8, 8, head_size, causal=True), spec((2, 2048, 8, head_size))
    bias = spec((2, 8, 2048, 2048)) if biased else None
    run = call(problem, gradients=True, config=pk.AttentionConfig(fused_backward=False))
    assert launches.count(compile_clean(run, x, x, x, x, None, bias).hlo) == (3, 0, 0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 1, 256), (1, 4, 256, 1), (2, 4, 1, 1)])
def test_a_shared_mask_stays_small_and_lists_the_same_tiles(shape, transposed):
    problem = Problem(2, 256, 256, 4, 2, 64, causal=True, masked=True)
    tiling = masks.Tiling(problem, 128, 64, transposed, heads_per_list=2 if transposed else 1)
    runs = np.random.default_rng(0).random([*shape[:2], *(-(-n // 32) for n in shape[2:])]) < 0.5
    mask = runs.repeat(32, 2).repeat(32, 3)[:, :, : shape[2], : shape[3]]
    make_tables = jax.jit(lambda dense: masks.make_tables(tiling, Masks(dense=dense)))
    shared, full = make_tables(mask), make_tables(np.broadcast_to(mask, (*shape[:2], 256, 256)))
    np.testing.assert_array_equal(shared.tile_lists, full.tile_lists)
    assert shared.dense_bits.size <= mask.size
