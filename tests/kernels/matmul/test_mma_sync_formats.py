"""int4 and FP8 weights, and 8-bit operands on both sides, on the `mma.sync` kernel."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen.compiler import compile_for
from pallas_kernels.dtypes import FLOATS
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from random_matmuls import mma_sync_plan, tiered
from support import assert_close, normal, spec, wide

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
WEEKLY = (pytest.mark.slow, pytest.mark.weekly)


def sizes(rng):
    return rng.choice([1, 16, 40, 129, 200]), rng.choice([1, 24, 64, 130, 264])


# Every push has each type with groups, zero points under both loaders, and a split of k.
@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(30, quick=(0, 11), slow=(2, 6, 7, 24)))
def test_random_packed_weights(seed):
    """Any 15 seeds in a row cover each type on each generation."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    kind = ["int4", "int8", E4M3][seed % 3]
    card = ["a100", "l4", "rtx5090", "a10", "b200"][seed % 5]
    (m, n), dtype, batch = sizes(rng), rng.choice(FLOATS[:2]), rng.choice([(), (), (2,)])
    group = rng.choice([32, 64, 128] + [None] * (kind != "int8"))
    k = group * rng.randint(2, 5) if group else rng.choice([24, 200, 320])
    shape = (*batch, k // group, n) if group else (*batch, n)
    if kind == "int4":
        values = jnp.asarray(data.integers(-8, 8, (*batch, k, n)), "int8")
    else:
        values = normal(seed, (*batch, k, n), "int8" if kind == "int8" else "float32").astype(kind)
    zeros = data.integers(-8, 8, shape) if kind == "int4" and group and seed % 2 == 0 else None
    scales = jnp.asarray(data.uniform(0.5, 2, shape) / 16, rng.choice(FLOATS))
    a, bias = normal(seed + 1, (*batch, m, k), dtype), normal(seed + 2, (n,), dtype)
    weights = pk.quantize(values, scales, dtype=kind, zeros=zeros)

    def spread(x):
        return np.repeat(wide(x), group, axis=-2) if group else wide(x)[..., None, :]

    plain = (wide(values) - (0 if zeros is None else spread(zeros))) * spread(scales)
    problem = Problem(m, n, k, dtype, "float32", weights._format.name, batch=math.prod(batch))
    config = mma_sync_plan(rng, problem, CARDS[card]).config
    with pb.emulate(card, seed):
        got = pk.matmul(a, weights, out_dtype="float32", config=config, bias=bias)
        # A group's scale is rounded to the activations' type, and so is the scaled weight.
        tolerance = 2 * float(jnp.finfo(dtype).eps) if group else 2e-5
        assert_close(got, wide(a) @ plain + wide(bias), tolerance)


# Every push has int8 and FP8 with scales for rows and for blocks, mixed FP8, and both loaders.
@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(30, quick=(1, 5), slow=(0, 4, 6, 22)))
def test_random_eight_bit_operands(seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    card = ["a100", "l4", "rtx5090", "l4", "h100", "rtx5090", "b200", "a10"][seed % 8]
    types = ["int8"] * 2
    if CARDS[card].arch.fp8 and seed % 3:
        types = [rng.choice([E4M3, E5M2]) for _ in "ab"]
    (m, n), k, batch = sizes(rng), rng.choice([40, 128, 300, 512]), rng.choice([(), (), (2,)])
    operands, scales, plain = [], [], []
    for outer, dtype in zip((m, n), types, strict=True):
        x = normal(seed + outer, (*batch, outer, k), "int8" if dtype == "int8" else "float32")
        block = rng.choice([(outer, k), (1, k), (1, 128), (128, 128)])
        shape = [math.ceil(size / each) for size, each in zip((outer, k), block, strict=True)]
        scale = data.uniform(0.5, 2, (*batch, *shape)).astype("float32")
        operands.append(x.astype(dtype)), scales.append(scale)
        plain.append(wide(operands[-1]) * np.kron(scale, np.ones(block))[..., :outer, :k])
    (a, b), transpose_b = operands, rng.random() < 0.7
    if not transpose_b:
        b, scales[1] = b.mT, scales[1].mT
    problem = Problem(m, n, k, types[0], "float32", f"{types[1]}/blocks", transpose_b=transpose_b)
    config = mma_sync_plan(rng, problem, CARDS[card]).config
    with pb.emulate(card, seed):
        got = pk.matmul(a, b, transpose_b, "float32", config, scales=tuple(scales))
        assert_close(got, plain[0] @ plain[1].mT, 2e-5)


@pytest.mark.compiles
@pytest.mark.parametrize("dtype", [pytest.param(x, marks=pytest.mark.slow) for x in FLOATS[:2]])
def test_every_fp8_weight_is_converted_exactly(dtype):
    codes = np.arange(256, dtype="uint8").reshape(32, 8)
    values = jnp.asarray(np.where(codes % 128 == 127, 0, codes).astype("uint8")).view(E4M3)
    with pb.emulate("a100"):
        got = pk.matmul(jnp.eye(32, dtype=dtype), pk.quantize(values, 1.0))
        np.testing.assert_array_equal(wide(got), wide(values))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("scales", [(), (32, 2)])
def test_the_largest_int8_sums_are_exact(scales):
    a = jnp.full((32, 256), -128, "int8")
    b = a.at[::2].set(127)
    with pb.emulate("a100"):
        got = pk.matmul(a, b, True, "float32", scales=(jnp.ones(scales), 1.0))
        np.testing.assert_array_equal(wide(got), wide(a) @ wide(b).T)


@pytest.mark.parametrize("card", ["a100", "a10"])
def test_fp8_by_fp8_is_refused_before_ada(card):
    with pk.target(card), pytest.raises(pk.ConfigError, match="FP8 by FP8 needs sm_89 or later"):
        jax.eval_shape(pk.matmul, *[spec((128, 128), E4M3)] * 2)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("card", ["a100", "l4", "rtx5090"])
@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize("keywords", [{"dtype": "int4", "zeros": True}, {"dtype": E4M3}], ids=str)
def test_packed_weights_do_not_spill(card, m, keywords):
    weights = jax.eval_shape(functools.partial(pk.quantize, **keywords), spec((4096, 4096)))
    (kernel,) = compile_for(CARDS[card], pk.matmul, spec((m, 4096)), weights).kernels
    assert kernel.spill_bytes == 0


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize(
    ("card", "dtype", "opcode"),
    [("a100", "int8", "IMMA"), ("l4", E4M3, "QMMA"), ("rtx5090", E4M3, "QMMA")],
)
@pytest.mark.parametrize("b_scales", [(4096,), (32, 32), (4096, 32)], ids=str)
def test_eight_bit_operands_use_their_own_instruction_and_do_not_spill(
    card, dtype, opcode, b_scales
):
    def multiply(a, b, *scales):
        return pk.matmul(a, b, transpose_b=True, scales=scales)

    scales = (spec(shape, "float32") for shape in ((4096, *b_scales[1:]), b_scales))
    (kernel,) = compile_for(
        CARDS[card], multiply, *[spec((4096, 4096), dtype)] * 2, *scales
    ).kernels
    assert kernel.spill_bytes == 0
    assert any(x.opcode.startswith(opcode) for x in kernel.instructions)


def test_a_promoted_tile_counts_both_sets_of_sums():
    problem = Problem(512, 512, 512, E4M3, "bfloat16", f"{E4M3}/blocks", transpose_b=True)
    with pytest.raises(pk.ConfigError, match="needs 256 accumulator registers"):
        MATMUL.plan(problem, CARDS["l4"], pk.MatmulConfig(tile_m=128, tile_n=256))
