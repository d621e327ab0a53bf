"""int4 and FP8 weights, and 8 bits on both sides, as compiled for an H100."""

import dataclasses
import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.search import MATMUL
from random_quantized import (
    E4M3,
    E5M2,
    EightBits,
    Weights,
    draw_config,
    draw_size,
    draw_weights,
    emulated,
    exact_scales,
    problem_of,
    tiered,
)
from support import assert_close, compile_clean, normal, spec, wide

pytestmark = pytest.mark.compiles
WEIGHTS = [
    *(Weights("int4", *x, "bfloat16") for x in itertools.product((32, 64, 128), (True, False))),
    Weights("int4", 128, True, "float16"),
    Weights("int4"),
    Weights(E4M3),
    Weights(E4M3, 128),
    Weights("int8", 64, scale_dtype="bfloat16"),
]
SCALES = [("1x128", "128x128"), ("row", "row"), ("tensor", "tensor"), ("1x128", "1x128")]
EIGHT_BITS = [
    *(EightBits(dtype, dtype, *scales) for dtype in (E4M3, "int8") for scales in SCALES),
    EightBits(E5M2, E4M3, "128x128", "row"),
]
in_float32 = functools.partial(pk.matmul, out_dtype="float32")


def both_scaled(a, b, scales, **options):
    return in_float32(a, b, transpose_b=True, scales=scales, **options)


def at_full_size(fn, m, *args):
    """The config for m rows of a 4096 by 4096 layer, and the least k that it can take."""
    problem = dataclasses.replace(problem_of(fn, *args), m=m, n=4096, k=4096)
    config = MATMUL.plan(problem, H100).config
    return config, config.tile_k * max(config.stages + 1, config.split_k * 2)


@pytest.mark.parametrize(
    "case", tiered([*itertools.product(map(str, WEIGHTS), (1, 4096))], [0], [17])
)
def test_weights_under_the_configs_for_decoding_and_for_prefill(case):
    (weights,), m = (x for x in WEIGHTS if str(x) == case[0]), case[1]
    dtype = "float16" if weights.scale_dtype == "float16" else "bfloat16"
    config, k = at_full_size(in_float32, m, spec((1, 128), dtype), weights.draw(0, (128, 8))[0])
    x, (w, values) = normal(0, (min(m, 133), k), dtype), weights.draw(1, (k, 200))
    with emulated() as emulation:
        assert_close(in_float32(x, w, config=config), wide(x) @ values)
    assert emulation.launches == 1


@pytest.mark.parametrize(
    "case", tiered([*itertools.product(map(str, EIGHT_BITS), (1, 4096))], [1], [10])
)
def test_eight_bits_under_the_configs_for_decoding_and_for_prefill(case):
    (form,), m = (x for x in EIGHT_BITS if str(x) == case[0]), case[1]
    operands, scales, _ = form.draw(0, 256, 256, 256)
    config, k = at_full_size(both_scaled, m, *operands, scales)
    operands, scales, want = form.draw(1, min(m, 133), 200, k - 16)
    with emulated():
        assert_close(both_scaled(*operands, scales, config=config), want)


@pytest.mark.parametrize("seed", tiered(range(48), [0], [1, 2, 3]))
def test_random_formats_shapes_epilogues_and_configs(seed):
    rng = random.Random(seed)
    m, n, k = draw_size(rng), draw_size(rng), draw_size(rng) + 128 * rng.randint(0, 3)
    options = {"out_dtype": rng.choice(["bfloat16", "float16", "float32"])}
    if seed % 2:
        types = rng.choice([("int8", "int8"), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)])
        form = EightBits(*types, *rng.choices(["tensor", "row", "1x128", "128x128"], k=2))
        (a, b), scales, want = form.draw(seed, m, n, k)
        if not (transpose_b := rng.random() < 0.7):
            b, scales = b.T, (scales[0], scales[1].T)
        options |= {"transpose_b": transpose_b, "scales": scales}
    else:
        weights = draw_weights(rng)
        k += -k % (weights.group_size or 1)
        a = normal(seed, (m, k), rng.choice(["bfloat16", "float16"]))
        b, values = weights.draw(seed, (k, n))
        want = wide(a) @ values
    for name, shape in (("bias", (n,)), ("residual", (m, n))):
        if rng.random() < 0.4:
            options[name] = normal(seed, shape, options["out_dtype"])
            want = want + wide(options[name])
    fn = functools.partial(pk.matmul, **options)
    config = draw_config(rng, MATMUL, problem_of(fn, a, b), "h100")
    with emulated(seed=seed, any_config=True):
        assert_close(fn(a, b, config=config), want)
    with pk.target("xla"):
        assert_close(fn(a, b), want)


@pytest.mark.parametrize("dtype", tiered(["bfloat16", "float16"], slow=[0]))
def test_every_fp8_weight_is_converted_exactly(dtype):
    values = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)
    w = jnp.tile(values, (64, 1))
    with emulated():
        got = in_float32(jnp.eye(64, dtype=dtype), pk.quantize(w, 1.0))
    np.testing.assert_array_equal(got, wide(w))


@pytest.mark.parametrize("size", tiered([128, 32], [0]))
def test_int4_reads_little_more_than_its_packed_bytes(size):
    """Under the config for one token. Each tile also reads that token, which stays in L2."""
    weights = Weights("int4", size, False, "bfloat16")
    config, _ = at_full_size(pk.matmul, 1, spec((1, 128)), weights.draw(0, (128, 8))[0])
    k, n = 4096, 2 * config.tile_n
    x, (w, values) = normal(0, (1, k)), weights.draw(1, (k, n))
    with emulated() as emulation:
        assert_close(pk.matmul(x, w, config=config), wide(x) @ values)
    packed = k * n // 2 + 2 * n * k // size
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(w)) == packed
    others = 2 * x.nbytes // (1 + (config.multicast == "a")) + 2 * n
    assert packed <= emulation.tally.totals["global_bytes"] - others < 1.01 * packed


@pytest.mark.parametrize("form", tiered([EIGHT_BITS[0], EIGHT_BITS[2], EIGHT_BITS[5]], slow=[1]))
def test_eight_bits_are_one_launch_and_fp8_sums_leave_the_tensor_cores_every_128(form):
    blocks = {"tensor": (), "row": (4096,), "1x128": (4096, 32), "128x128": (32, 32)}
    scales = tuple(spec(blocks[x], "float32") for x in (form.a_scales, form.b_scales))
    program = compile_clean(both_scaled, *[spec((4096, 4096), form.a)] * 2, scales)
    opcodes = [i.opcode.split(".")[0] for i in program.kernels[0].main_loop()]
    if form.a == "int8":
        assert "IGMMA" in opcodes
    else:  # Four `wgmma`s are 128 deep, and each thread then adds half a row of the 64.
        columns = next(i.opcode for i in program.kernels[0].main_loop() if "QGMMA" in i.opcode)
        added = opcodes.count("FADD") + opcodes.count("FFMA")
        assert added >= opcodes.count("QGMMA") // 4 * int(columns.split("x")[1]) // 2 > 0
    assert launches.count(program.hlo).launches == 1


@pytest.mark.slow
@pytest.mark.weekly
def test_int8_sums_that_would_overflow_int32_are_promoted():
    a = jnp.full((1, 2**17), -128, "int8")
    with emulated():
        assert in_float32(a, a, transpose_b=True) == 2.0**31


@pytest.mark.parametrize("dtype", tiered(["int4", E4M3], slow=[0]))
def test_batches_of_rounded_weights_and_the_activations_gradient(dtype):
    x, grad = normal(0, (2, 24, 128)), normal(1, (2, 24, 72))
    w = pk.quantize(normal(2, (2, 128, 72)), dtype=dtype, group_size=64)
    with emulated():
        out, pull_back = jax.vjp(lambda x: pk.matmul(x, w), x)
        assert_close(out, wide(x) @ wide(w.dequantize()))
        assert_close(pull_back(grad)[0], wide(grad) @ wide(w.dequantize()).mT)


@pytest.mark.slow
@pytest.mark.weekly
def test_the_gradients_of_eight_bit_operands_scales():
    a, b = normal(0, (2, 24, 256), E4M3), normal(1, (72, 256), E4M3)
    scales, grad = (exact_scales(2, (2, 24)), exact_scales(3, (1, 2))), normal(4, (2, 24, 72))

    def gradients():
        return jax.vjp(lambda scales: both_scaled(a, b, scales), scales)[1](jnp.float32(grad))[0]

    with pk.target("xla"):
        wanted = gradients()
    with emulated():
        for got, want in zip(gradients(), wanted, strict=True):
            assert_close(got, wide(want), 2**-6)
