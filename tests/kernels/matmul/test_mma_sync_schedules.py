"""The `mma.sync` kernel's options: a gate, warps along k, persistent blocks and uneven tiles."""

import contextlib
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen.compiler import compile_for
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.reduction import ops, reference
from random_matmuls import tiered
from support import assert_close, normal, spec, wide

A100 = CARDS["a100"]
BF16 = functools.partial(Problem, dtype="bfloat16", out_dtype="bfloat16")
SLOW = pytest.mark.slow
WEEKLY = (pytest.mark.slow, pytest.mark.weekly)
E4M3 = "float8_e4m3fn"
GATED = {"gated": True, "activation": "silu"}


def config(tile, warps, stages=3, split_k=1, **fields):
    sizes = zip(("tile_m", "tile_n", "tile_k"), tile, strict=True)
    counts = zip(("warps_m", "warps_n", "warps_k"), warps, strict=True)
    fields = {"persistent": False, **fields, **dict(sizes), **dict(counts)}
    return pk.MatmulConfig(kernel="sm80", stages=stages, split_k=split_k, **fields)


def operands(problem):
    """Returns a, b and the scales as the kernel takes them, and their product in float64."""
    batch, m, n, k, format = problem.batch, problem.m, problem.n, problem.k, problem.format
    a, scales = normal(0, (batch, m, k), problem.dtype), None
    plain_a = wide(a)
    if isinstance(format, formats.Packed):
        zeros = {"zeros": True} if format.zeros else {}
        floats = normal(1, (batch, k, n)) / 8
        weights = pk.quantize(floats, dtype=format.dtype, group_size=format.group_size, **zeros)
        assert weights._format == format
        (b, scales), plain_b = format.arrays(weights), wide(weights.dequantize())
    else:
        b = normal(1, (batch, k, n), format.dtype or problem.dtype)
        plain_b = wide(b)
    if format.scales_both:  # a has blocks of 128 by 128, and so has b unless it is `by_column`.
        rng, columns = np.random.default_rng(0), 1 if format.by_column else 128
        of_a = rng.uniform(0.5, 2, (batch, -(-m // 128), k // 128)).astype("float32")
        of_b = rng.uniform(0.5, 2, (batch, -(-n // columns), k // 128)).astype("float32")
        plain_a = plain_a * np.kron(of_a, np.ones((128, 128)))[:, :m]
        plain_b = plain_b * np.kron(of_b, np.ones((columns, 128)))[:, :n].mT
        scales = jnp.asarray(of_a), jnp.asarray(of_b)
    a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
    return (a, b, scales), plain_a @ plain_b


def gated(problem, linear):
    gate, up = np.split(linear, 2, axis=-1)
    out = wide(getattr(jax.nn, problem.activation)(jnp.float32(gate))) * up
    return [out, gate, up] if problem.saves_linear else [out]


def check(card, problem, config):
    # With one SM, each persistent block takes several tiles.
    plan = MATMUL.plan(problem, dataclasses.replace(CARDS[card], sms=1), config)
    assert plan.gates == problem.gated
    assert (plan.blocks < plan.items) == plan.persistent
    arrays, linear = operands(problem)
    bias = normal(2, (problem.batch, problem.n)) if problem.bias else None
    residual = normal(3, linear.shape, problem.residual) if problem.residual else None
    if problem.bias:
        linear = linear + wide(bias)[:, None]
    if problem.gated:
        wanted = gated(problem, linear)
    else:
        wanted = [linear + wide(residual) if problem.residual else linear]
    if problem.column_sums:
        wanted.append(wide(arrays[1]).sum(axis=1))
    with emulating(emulation := Emulation(plan.card, problem.m)):
        got = jax.block_until_ready(MATMUL.run(plan, *arrays, bias, residual))
    for result, want in zip(jax.tree.leaves(got), wanted, strict=True):
        assert_close(result, want, 2**-6)
    return emulation


CASES = {
    "gate-persistent": (
        "a100",
        BF16(100, 144, 72, **GATED, bias=True, saves_linear=True),
        config((48, 128, 32), (1, 4, 1), persistent=True),
        (),
    ),
    "sliced-k": (
        "a100",
        BF16(20, 22, 400, transpose_b=True, residual="float32", batch=2),
        config((16, 16, 128), (1, 1, 4)),
        (),
    ),
    "gate-int4-sliced": (
        "a10",
        BF16(9, 384, 384, weights="int4/32/bfloat16/zeros", **GATED),
        config((16, 64, 128), (1, 2, 2)),
        SLOW,
    ),
    "gate-int4-tma": (
        "rtx5090",
        BF16(40, 128, 256, weights="int4/128/bfloat16", **GATED),
        config((64, 32, 64), (4, 1, 1), tma=True),
        SLOW,
    ),
    "gate-int8": (
        "l4",
        BF16(30, 384, 96, weights="int8", **GATED, bias=True),
        config((16, 256, 32), (1, 4, 1)),
        SLOW,
    ),
    "gate-packed": (
        "a100",
        BF16(30, 128, 200, weights="packed", gated=True, activation="gelu", saves_linear=True),
        config((32, 64, 64), (2, 2, 1)),
        SLOW,
    ),
    "gate-blocks-uneven": (
        "l4",
        Problem(200, 384, 256, E4M3, "float32", f"{E4M3}/blocks", transpose_b=True, **GATED),
        config((96, 64, 128), (2, 2, 2)),
        SLOW,
    ),
    "persistent-all-prefetched": (
        "a100",
        BF16(96, 100, 100, column_sums="float32"),
        config((32, 64, 32), (2, 2, 1), split_k=2, persistent=True),
        SLOW,
    ),
    "gate-columns": (
        "a100",
        Problem(20, 128, 256, "int8", "float32", "int8/blocks/columns", transpose_b=True, **GATED),
        config((32, 64, 128), (2, 2, 1)),
        WEEKLY,
    ),
    "gate-tf32-sliced": (
        "a100",
        Problem(40, 72, 100, "float32", "float32", transpose_a=True, **GATED),
        config((32, 32, 32), (2, 1, 2), persistent=True),
        WEEKLY,
    ),
    "gate-tma-uneven-sliced": (
        "h100",
        BF16(100, 80, 300, transpose_b=True, **GATED),
        config((80, 64, 128), (1, 2, 4), tma=True),
        WEEKLY,
    ),
    "int8-sliced": (
        "a100",
        BF16(17, 70, 300, weights="int8", bias=True),
        config((16, 32, 256), (1, 1, 8)),
        WEEKLY,
    ),
}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "problem", "config"),
    [pytest.param(*case, marks=marks, id=name) for name, (*case, marks) in CASES.items()],
)
def test_options_give_the_reference(card, problem, config):
    check(card, problem, config)


def draw(seed):
    """Returns a card, a problem, and a config under which the kernel applies any gate."""
    rng = random.Random(seed)
    card = ["a100", "l4", "rtx5090"][seed % 3]
    weights = ["dense", "int8", "int4/64/bfloat16/zeros", "dense", "fp8"][seed % 5]
    is_gated, is_dense = seed % 2 == 0, weights == "dense"
    problem = BF16(
        m=rng.choice([1, 37, 100, 170]),
        n=rng.choice([128, 384] if is_gated and not is_dense else [48, 144, 272]),
        k=rng.choice([64, 192, 448]),
        weights=weights,
        transpose_b=is_dense and rng.random() < 0.5,
        bias=rng.random() < 0.5,
        batch=rng.choice([1, 1, 2]),
        **(GATED if is_gated else {"residual": rng.choice([None, "bfloat16"])}),
    )
    while True:
        warps = [rng.choice([1, 2, 4]) for _ in "mnk"]
        sizes = ([16, 32, 48, 80], [16, 32, 64], [32, 64, 128])
        tile = [count * rng.choice(each) for count, each in zip(warps, sizes, strict=True)]
        drawn = config(tile, warps, rng.randint(2, 4), persistent=rng.random() < 0.5)
        with contextlib.suppress(pk.ConfigError):
            plan = MATMUL.plan(problem, dataclasses.replace(CARDS[card], sms=1), drawn)
            if plan.gates == is_gated and (plan.blocks < plan.items) == plan.persistent:
                return card, problem, drawn


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(30, quick=(), slow=(3,)))
def test_random_options(seed):
    check(*draw(seed))


@pytest.mark.compiles
@pytest.mark.parametrize("tile_n", [pytest.param(128, marks=SLOW), pytest.param(256, marks=WEEKLY)])
def test_a_gate_has_no_bank_conflict(tile_n):
    emulation = check("a100", BF16(48, 256, 64, **GATED), config((48, tile_n, 32), (1, 4, 1)))
    assert emulation.tally.totals["bank_conflicts"] == 0


@pytest.mark.compiles
@SLOW
def test_a_gate_follows_a_norm():
    x, scale, w = normal(0, (1, 1, 256)), normal(1, (256,)), normal(2, (1, 256, 384)) / 8
    problem = BF16(1, 384, 256, **GATED, prologue=ops.norm(False, 1e-5))
    card = dataclasses.replace(A100, sms=1)
    plan = MATMUL.plan(problem, card, config((16, 64, 64), (1, 2, 2), persistent=True))
    assert plan.gates
    (want,) = gated(problem, wide(reference.rms_norm(x, scale, epsilon=1e-5)) @ wide(w))
    with emulating(Emulation(card, 0)):
        assert_close(MATMUL.run(plan, x, w, None, None, None, scale), want, 2**-6)


@pytest.mark.compiles
@SLOW
def test_groups_take_uneven_tiles_and_warps_along_k():
    x, w, sizes = normal(0, (120, 128)), normal(1, (3, 128, 40)), jnp.array([50, 0, 61])
    want = jax.lax.ragged_dot(jnp.float32(x), jnp.float32(w), sizes)
    with pb.emulate("a100"):
        got = pk.ragged_dot(x, w, sizes, config=config((48, 32, 64), (1, 2, 2)))
        assert_close(got, wide(want))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(BF16(15360, 3072, 384, **GATED), marks=SLOW),
        pytest.param(BF16(8192, 8192, 4096, **GATED, bias=True, saves_linear=True), marks=WEEKLY),
    ],
)
def test_a_large_gated_matmul_is_one_launch_that_does_not_spill(problem):
    plan = MATMUL.plan(problem, A100)
    assert plan.gates and plan.persistent
    a, b = spec((1, problem.m, problem.k)), spec((1, problem.k, problem.n))
    bias = spec((1, problem.n)) if problem.bias else None
    (kernel,) = compile_for(A100, functools.partial(MATMUL.run, plan), a, b, None, bias).kernels
    assert kernel.spill_bytes == 0


def test_a_second_half_that_is_not_aligned_is_gated_by_xla():
    assert not MATMUL.plan(BF16(512, 2 * 100, 512, **GATED), A100).gates
    assert not MATMUL.plan(BF16(512, 2 * 96, 512, weights="packed", **GATED), A100).gates


def test_a_shape_just_past_a_wave_gets_tiles_that_fill_the_last():
    assert MATMUL.plan(BF16(2049, 3072, 8192, transpose_b=True), A100).slot_use > 0.92


def test_a_transposed_a_needs_a_power_of_two():
    with pytest.raises(pk.ConfigError, match="tile_m=96 must be a power of two"):
        MATMUL.plan(BF16(512, 512, 512, transpose_a=True), A100, pk.MatmulConfig(tile_m=96))


@pytest.mark.parametrize("card", ["a100", "a10"])
def test_the_tuner_is_offered_blocks_of_both_kinds(card):
    space = MATMUL.tunable(BF16(4096, 4096, 4096)).search_space(CARDS[card])
    assert {config.persistent for config in space[:16]} == {False, True}
