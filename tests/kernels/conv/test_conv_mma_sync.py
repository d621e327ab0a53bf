"""`conv2d` on the `mma.sync` kernel, and under the target that has no kernels."""

import functools

import jax
import pytest

import pallas_bench as pb
import pallas_kernels as pk
import random_convs
from pallas_bench.codegen.compiler import compile_for
from pallas_kernels.conv import problem
from pallas_kernels.conv.problem import OPERANDS, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import CARDS
from random_matmuls import assert_seeds_cover, tiered
from support import assert_close, normal, spec, wide

SEEDS = 36
# Every push runs these seeds, which together take every path in `paths_of`.
QUICK_SEEDS = (0, 4, 8)
SLOW_SEEDS = (2, 7, 15, 17, 18, 22, 24, 33, 34)


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(SEEDS, QUICK_SEEDS, SLOW_SEEDS))
def test_random_passes_and_configs(seed):
    plan = random_convs.draw_mma_sync(seed)
    given, answers = random_convs.arrays(plan.problem, seed)
    with pb.emulate(plan.card.name, seed):
        got = CONV.run(plan, *(given[name] for name in OPERANDS[plan.problem.computes]))
        assert_close(got, answers[plan.problem.computes], 2**-7, least_scale=1)


def paths_of(seed):
    plan = random_convs.draw_mma_sync(seed)
    problem = plan.problem
    paths = {"window": (problem.computes, problem.size)}
    if problem.size == 3:  # Otherwise the kernel is a plain matmul.
        windowed = problem.out_channels if problem.computes == "input_grad" else problem.in_channels
        paths |= {
            "tf32": (problem.computes, problem.dtype == "float32"),
            "split of k": (problem.computes, plan.tiles.split_k > 1),
            "padded channels": (problem.computes, windowed * ITEMSIZE[problem.dtype] % 16 > 0),
        }
    return paths


def test_every_push_checks_every_path():
    assert_seeds_cover(paths_of, QUICK_SEEDS + SLOW_SEEDS, SEEDS)


@pytest.mark.parametrize(
    "target", ["xla", pytest.param("a100", marks=[pytest.mark.compiles, pytest.mark.slow])]
)
def test_the_epilogue_and_its_gradients(target):
    """Neither count of channels fills whole 16-byte copies, so every pass pads its windows."""
    args = [
        normal(i, x, "float16") / 4
        for i, x in enumerate([(2, 3, 5, 6), (3, 3, 6, 12), (12,), (2, 3, 5, 12)])
    ]

    def results(convolve, *args):
        def layer(x, kernel, bias, residual):
            return convolve(x, kernel, bias=bias, activation="silu", residual=residual)

        out, pull_back = jax.vjp(layer, *args)
        return layer(*args), *pull_back(out)

    want = results(problem.reference, *(x.astype("float32") for x in args))
    with pk.target(target) if target == "xla" else pb.emulate(target):
        ours = jax.jit(functools.partial(results, pk.conv2d))
        assert ("pallas_conv2d" in str(ours.trace(*args).jaxpr)) == (target != "xla")
        for got, expected in zip(ours(*args), want, strict=True):
            assert_close(got, wide(expected), 2**-7)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("computes", OPERANDS)
def test_no_pass_spills_or_copies_its_images(computes):
    problem = Problem(1024, 15, 15, 64, 256, 3, "bfloat16", computes)
    plan = CONV.plan(problem, CARDS["a100"])
    args = [spec(problem.shapes[name]) for name in OPERANDS[computes]]
    program = compile_for(plan.card, functools.partial(CONV.run, plan), *args)
    assert [kernel.spill_bytes for kernel in program.kernels] == [0]
    assert " pad(" not in program.hlo and " transpose(" not in program.hlo
    assert CONV.label(problem, plan.config).startswith("sm80 ")


@pytest.mark.parametrize(
    ("card", "fields", "message"),
    [
        ("a100", {"tiling": "images"}, "sm80 kernel, .* has no tiling"),
        ("h100", {"tile_k": 32}, "sm90 kernel, .* has no tile_k"),
        ("b200", {"kernel": "sm100"}, "no sm100 kernel for b200"),
    ],
)
def test_another_generations_field_is_refused(card, fields, message):
    convolve = functools.partial(pk.conv2d, config=pk.ConvConfig(**fields))
    with pk.target(card), pytest.raises(pk.ConfigError, match=message):
        jax.eval_shape(convolve, spec((2, 4, 4, 8)), spec((3, 3, 8, 8)))
