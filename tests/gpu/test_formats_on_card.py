"""int4, FP8 and int8 formats and `ragged_dot`, at a layer's size. Run with `pytest -m gpu`."""

import random

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from random_quantized import E4M3, EightBits, Weights, draw_sizes, grouped
from support import assert_close, normal, wide

pytestmark = pytest.mark.gpu


def check(fn, args, wanted, repeats):
    first = jax.tree.leaves(fn(*args))
    for got, want in zip(first, wanted, strict=True):
        assert_close(got, want)
    for _ in repeats:
        assert all(map(jnp.array_equal, jax.tree.leaves(fn(*args)), first))


@pytest.mark.parametrize("m", [1, 1000])
@pytest.mark.parametrize(
    "weights", [Weights("int4", 128, True, "bfloat16"), Weights("int4", 32), Weights(E4M3)], ids=str
)
def test_quantised_weights(weights, m, emulated, repeats):
    m, size = (min(m, 70), 256) if emulated else (m, 4096)
    x, (w, values) = normal(0, (m, size)), weights.draw(1, (size, size))
    check(jax.jit(pk.matmul), (x, w), [wide(x) @ values], repeats)


@pytest.mark.parametrize("m", [1000, 1])
@pytest.mark.parametrize("scales", [("1x128", "128x128"), ("row", "row")], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, "int8"])
def test_eight_bits_on_both_sides(dtype, scales, m, emulated, repeats):
    m, size = (min(m, 70), 256) if emulated else (m, 4096)
    operands, given, want = EightBits(dtype, dtype, *scales).draw(0, m, size, size)
    fn = jax.jit(lambda a, b, scales: pk.matmul(a, b, transpose_b=True, scales=scales))
    check(fn, (*operands, given), [want], repeats)


@pytest.mark.parametrize("kernel", ["sm90", "sm80"])
@pytest.mark.parametrize(("m", "groups"), [(8, 64), (8192, 16)])
def test_ragged_dot_and_its_gradients(m, groups, kernel, emulated, repeats):
    m, groups, size = (min(m, 150), groups // 4, 64) if emulated else (m, groups, 1024)
    x, w, grad = normal(0, (m, size)), normal(1, (groups, size, size)), normal(2, (m, size))
    config = pk.MatmulConfig(kernel=kernel)

    @jax.jit
    def fn(x, w, sizes):
        out, pull_back = jax.vjp(lambda x, w: pk.ragged_dot(x, w, sizes, config=config), x, w)
        return out, pull_back(grad)

    for seed in range(3):
        sizes = draw_sizes(random.Random(seed), m, groups)
        wanted = grouped(x, w, sizes), *grouped(x, w, sizes, grad)
        check(fn, (x, w, jnp.array(sizes)), wanted, repeats)
