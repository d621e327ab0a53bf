"""The convolution and CIFAR-10 on a Hopper card. Run with `pytest -m gpu`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels import hardware
from pallas_kernels.conv.api import conv2d, problem_of
from pallas_kernels.conv.problem import OPERANDS
from pallas_kernels.conv.wgmma import execute
from random_convs import arrays, draw, value_and_gradients
from support import assert_close, normal, spec, wide

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(96))
def test_random_problems(seed):
    # Four SMs give each block several tiles, as a large problem would.
    plan = draw(seed, dataclasses.replace(hardware.current_card(), sms=4))
    given, answers = arrays(plan.problem, seed)
    got = execute(plan, *(given[x] for x in OPERANDS[plan.problem.computes]))
    assert_close(got, answers[plan.problem.computes], 2**-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("batch", "side", "in_channels", "out_channels"),
    [
        (512, 31, 24, 64),
        (2000, 7, 256, 256),
        (512, 3, 256, 256),
        (2, 64, 320, 320),
        (2, 8, 1280, 1280),
    ],
)
def test_full_size_results_are_right_and_repeat_bit_for_bit(
    batch, side, in_channels, out_channels, dtype, emulated, repeats
):
    if emulated:
        batch, side = min(batch, 9), min(side, 5)
        in_channels, out_channels = min(in_channels, 80), min(out_channels, 80)
    shapes = (batch, side, side, in_channels), (3, 3, in_channels, out_channels)
    given, answers = arrays(problem_of(*(spec(shape, dtype) for shape in shapes)))
    grad, x, kernel = given.values()
    run = jax.jit(functools.partial(value_and_gradients, conv2d))
    first = run(x, kernel, grad)
    for got, want in zip(first, answers.values(), strict=True):
        assert_close(got, want, 2**-7)
    for _ in repeats:
        assert all(map(jnp.array_equal, run(x, kernel, grad), first))


@pytest.mark.parametrize("swap", [False, True])
def test_a_tile_wider_than_a_one_tile_output(swap):
    a, b = normal(0, (64, 256)), normal(1, (256, 64))
    config = pk.MatmulConfig(tile_n=128, swap=swap, split_k=1)
    assert_close(pk.matmul(a, b, config=config), wide(a) @ wide(b))


def test_the_suite_checks_and_times_every_row(bench_on_card, emulated):
    some = ["--benchmark_filter=input_grad.*3x3x256x256"] if emulated else []
    run = bench_on_card("--suite=cifar", "--steps=3", *some)
    assert run.status == 0, run.stdout
    assert {(row["status"], row["interpreted"]) for row in run.rows} == {("ok", False)}
