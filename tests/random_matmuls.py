"""Seeded matmul problems and configs, for the interpreter, the compiler and the card."""

import collections
import contextlib
import dataclasses
import random

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import hardware
from pallas_kernels.dtypes import FLOATS
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import normal, wide


def tiered(count, quick, slow):
    """Seeds to parametrize over: some by default, some more in CI, and the others weekly."""
    weekly = [pytest.mark.slow, pytest.mark.weekly]
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(quick, ())
    return [pytest.param(seed, marks=marks.get(seed, weekly)) for seed in range(count)]


def assert_seeds_cover(paths_of, seeds, count):
    """Checks that `seeds` take every path that any of the first `count` seeds takes.

    `paths_of(seed)` maps each of a kernel's choices to the way in which that seed's plan goes.
    """
    by_seed = [set(paths_of(seed).items()) for seed in range(count)]
    reached = set().union(*by_seed)
    assert reached - set().union(*(by_seed[seed] for seed in seeds)) == set()
    ways = collections.Counter(choice for choice, _ in reached)
    assert [choice for choice in ways if ways[choice] < 2] == [], "no seed takes another way"


def _problem(rng, seed):
    def size():
        return rng.choice([1, 8, 16, 64]) * rng.randint(1, 5) + rng.choice([0, 0, 0, 1, 200, 256])

    weights = ["dense", "int8", "packed", "dense"][seed % 4]
    dense = weights == "dense"
    return Problem(
        batch=rng.choice([1, 1, 1, 2]),
        m=size(),
        n=size(),
        k=rng.choice([size(), 64 * rng.randint(3, 7)]),
        dtype=rng.choice(["bfloat16", "float16", *["float32"] * dense]),
        out_dtype=rng.choice(["bfloat16", "float16", "float32"]),
        weights=weights,
        transpose_a=dense and rng.random() < 0.3,
        transpose_b=weights != "packed" and rng.random() < 0.4,
        bias=rng.random() < 0.5,
        activation=rng.choice([None, None, "gelu", "silu", "relu"]),
    )


def draw(seed):
    problem = _problem(rng := random.Random(seed), seed)
    plans = [
        MATMUL.plan(problem, hardware.H100, c)
        for c in MATMUL.tunable(problem).search_space(hardware.H100)
    ]
    quick = [plan for plan in plans if plan.items * plan.steps <= 40] or plans[:1]
    plan = rng.choice([plan for plan in quick if (plan.split_k > 1) == (seed % 5 == 0)] or quick)
    fields = vars(plan.config)
    return problem, pk.MatmulConfig(**fields | {"stages": rng.randint(1, plan.stages)})


def mma_sync_fields(rng):
    """Any values of the sm80 kernel's fields, which need not fit each other."""
    warps_m, warps_n = rng.choice([(1, 4), (2, 2), (4, 1), (1, 8), (2, 4), (4, 2), (8, 1)])
    return {
        "kernel": "sm80",
        "stages": rng.randint(2, 5),
        "tile_m": warps_m * rng.choice([16, 32, 64, 128]),
        "tile_n": warps_n * rng.choice([16, 32, 64]),
        "tile_k": rng.choice([16, 32, 64, 64, 128, 128, 256]),
        "warps_m": warps_m,
        "warps_n": warps_n,
        "split_k": rng.choice([1, 1, 1, 2, 3]),
    }


def draw_mma_sync(seed):
    """A plan of the sm80 kernel. Any 24 seeds in a row cover each format on each generation."""
    rng = random.Random(seed)
    card = hardware.CARDS[["a100", "a10", "l4", "h100", "b200", "rtx5090"][seed // 4 % 6]]
    problem = _problem(rng, seed)
    fusion = rng.choice(
        [
            {},
            {"residual": rng.choice(FLOATS)},
            {"saves_linear": True, "residual": rng.choice([None, problem.out_dtype])},
            {"derivative": rng.choice(["gelu", "silu", "relu"]), "activation": None},
        ]
    )
    if problem.weights == "dense" and not problem.transpose_b and rng.random() < 0.6:
        fusion = {"column_sums": rng.choice(FLOATS)}
    problem = dataclasses.replace(problem, **fusion)
    return mma_sync_plan(rng, problem, card)


def mma_sync_plan(rng, problem, card):
    """Under any config that fits. Most load by TMA where the card and the problem allow."""
    tma = rng.choice([None, None, None, False])
    while True:
        with contextlib.suppress(pk.ConfigError):
            return MATMUL.plan(problem, card, pk.MatmulConfig(**mma_sync_fields(rng), tma=tma))


def operands(problem, seed):
    """The kernel's arguments, and the answer in float64."""
    p = problem
    a = normal(seed, (p.batch, p.m, p.k), p.dtype) / (8 if p.weights == "dense" else 512)
    b = normal(seed + 1, (p.batch, p.k, p.n), p.dtype if p.weights == "dense" else "int8")
    bias = normal(seed + 2, (p.batch, p.n), p.dtype) if p.bias else None
    want, scales = wide(a) @ wide(b), None
    if p.weights == "packed":
        packed = pk.quantize(b, normal(seed + 3, (p.batch, p.n), "float32"))
        b, scales, want = packed._words, packed._scales, want * wide(packed.scales)[:, None]
    want = want + wide(bias)[:, None] if p.bias else want
    want = wide(getattr(jax.nn, p.activation)(want)) if p.activation else want
    return (a.mT if p.transpose_a else a, b.mT if p.transpose_b else b, scales, bias), want
