"""Ragged shapes with no XLA launch around the kernel: its compiled code in the emulator."""

import functools

import jax
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import operands
from support import assert_close, compile_clean, spec

pytestmark = pytest.mark.compiles
bf16 = functools.partial(Problem, dtype="bfloat16", out_dtype="bfloat16")
by_n = functools.partial(bf16, transpose_b=True, bias=True)


@pytest.mark.parametrize(
    ("problem", "fields"),
    [
        # Operands: several lines along k, along n, in int8, and more rows than one copy takes.
        (bf16(12, 128, 256, batch=2), {"tile_k": 128, "split_k": 1}),
        (bf16(140, 200, 72), {"tile_m": 64, "tile_n": 128, "multicast": "b"}),
        (bf16(136, 72, 69, transpose_a=True), {}),
        (bf16(12, 144, 104, weights="int8", bias=True), {}),
        (bf16(300, 16, 72, transpose_b=True), {"tile_m": 512, "split_k": 1}),
        # Outputs: staged with each swizzle, and with none.
        (by_n(70, 131, 64), {"tile_n": 64}),
        (by_n(70, 29, 64, batch=2), {"tile_n": 32}),
        (by_n(70, 5, 64), {"tile_n": 16}),
        (bf16(12, 75, 72, weights="packed", out_dtype="float32", bias=True), {}),
    ],
)
def test_one_launch_gives_the_right_values(problem, fields):
    plan = MATMUL.plan(problem, H100, pk.MatmulConfig(**fields))
    args, want = operands(problem, 0)
    fn = functools.partial(execute, plan)
    with pb.emulate("h100"):
        assert_close(jax.jit(fn)(*args), want)
    assert launches.count(compile_clean(fn, *args).hlo) == (1, 0, 0)


@pytest.mark.parametrize(
    ("m", "n", "k", "transpose_b"),
    [
        (1, 4096, 4096, False),
        (12, 4096, 4096, False),
        (200, 192, 320, False),
        (1024, 50257, 768, True),
        (1000, 1000, 1000, False),
        (1000, 1008, 1008, False),
    ],
)
def test_the_default_at_full_size_is_one_launch(m, n, k, transpose_b):
    def layer(a, b, bias):
        return pk.matmul(a, b, transpose_b, bias=bias)

    args = spec((m, k)), spec((n, k) if transpose_b else (k, n)), spec((n,))
    assert launches.count(compile_clean(layer, *args).hlo) == (1, 0, 0)
