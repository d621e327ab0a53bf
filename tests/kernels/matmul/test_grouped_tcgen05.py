"""`ragged_dot` and its gradients on the `tcgen05` kernel, as compiled for a B200."""

import contextlib
import dataclasses
import random

import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels import hardware
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_kernels.matmul.problem import Problem
from random_quantized import draw_size, draw_sizes, draw_weights, emulated, grouped, tiered
from support import assert_close, normal

B200 = CARDS["b200"]
KINDS = ("floats", "transposed", "quantised", "gradient")


def draw_plan(rng, problem, multicast):
    while True:
        config = pk.MatmulConfig(
            stages=rng.randint(1, 5),
            tile_m=rng.choice([16, 32, 48, 64, 96, 128, 192, 256]),
            tile_n=rng.choice([128, 128, 256]),
            tile_k=rng.choice([32, 64, 64, 128]),
            multicast=multicast,
            panel=rng.randint(1, 3),
        )
        with contextlib.suppress(pk.ConfigError):
            return RAGGED_DOT.plan(problem, hardware.current_card(), config)


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(range(48), [7], [0, 2, 3, 5, 6]))
def test_random_sizes_formats_and_configs(seed):
    """Any eight seeds in a row take each of `KINDS` with single blocks and with pairs."""
    rng, kind, multicast = random.Random(seed), KINDS[seed % 4], ("none", "a")[seed // 4 % 2]
    m, n, k = 2 * draw_size(rng) + 1, draw_size(rng), draw_size(rng)
    groups = rng.choice([1, 3, 5, 33] if kind == "gradient" else [1, 3, 5, 32, 70])
    sizes = draw_sizes(rng, m, groups)
    dtypes = ["bfloat16", "float16", "float32"]
    dtype = rng.choice(dtypes if kind in ("floats", "transposed") else dtypes[:2])
    if kind == "quantised":
        weights = draw_weights(rng)
        k += -k % (weights.group_size or 1)
        w, values = weights.draw(seed, (groups, k, n))
    else:
        w = values = normal(seed, (groups, k, n), dtype)
    x, out, format = normal(seed + 1, (m, k), dtype), rng.choice(dtypes), formats.of(w)
    matmul = Problem(m, n, k, dtype, out, format.name, transpose_b=kind == "transposed")
    y, scales = format.arrays(w.mT if matmul.transpose_b else w)
    want = grouped(x, values, sizes)
    if kind == "gradient":
        y = normal(seed + 2, (m, n), dtype)
        want = grouped(x, values, sizes, y)[1]
    with emulated("b200", seed, sms=rng.choice([2, 6]), any_config=True):
        plan = draw_plan(rng, GroupedProblem(matmul, groups, kind == "gradient"), multicast)
        assert plan.config.kernel == "sm100"
        got = RAGGED_DOT.run(plan, x, y, scales, jnp.array(sizes))
        assert_close(got, want, 2**-10 * (dtype == "float32") + 2e-5 + float(jnp.finfo(out).eps))


def test_only_the_weights_gradient_in_float32_goes_to_the_mma_sync_kernel():
    for dtype in ("bfloat16", "float32"):
        forward = GroupedProblem(Problem(8192, 2048, 1024, dtype, dtype), 16)
        gradient = dataclasses.replace(forward, weight_gradient=True)
        kernels = [RAGGED_DOT.plan(x, B200).config.kernel for x in (forward, gradient)]
        assert kernels == ["sm100", "sm80" if dtype == "float32" else "sm100"]
