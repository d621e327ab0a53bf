"""FLOPs are counted from a function's trace."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_bench.predict import flops
from support import spec

ONE = 2 * 8 * 16 * 16  # The FLOPs of `x @ w`.


def counted(fn, dtype="bfloat16"):
    return flops.count(jax.make_jaxpr(fn)(spec((8, 16), dtype), spec((16, 16), dtype)))


@pytest.mark.parametrize(
    ("fn", "products"),
    [
        (jnp.matmul, 1),
        (jax.checkpoint(jax.jit(jnp.matmul)), 1),
        (jax.grad(lambda x, w: jax.nn.relu(x @ w).sum(), (0, 1)), 3),
        (lambda x, w: lax.fori_loop(0, 5, lambda _, x: x @ w, x), 5),
        (lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w @ w), 2),
        (lambda x, w: lax.ragged_dot(x, jnp.stack([w] * 4), jnp.full(4, 2)), 1),
        (lambda x, w: lax.conv(x[:, :, None], w[:, :, None], (1,), "SAME"), 1),
    ],
)
def test_products_are_counted_wherever_they_are(fn, products):
    assert counted(fn) == (products * ONE, "bf16")


@pytest.mark.parametrize(
    ("dtype", "asked", "precision"),
    [
        ("float32", None, "tf32"),
        ("float32", "highest", None),
        ("float32", "BF16_BF16_F32", "bf16"),
        ("float16", None, "f16"),
        ("int8", None, "int8"),
        ("float8_e4m3fn", None, "fp8"),
    ],
)
def test_the_precision_is_what_the_tensor_cores_multiply(dtype, asked, precision):
    assert counted(functools.partial(jnp.matmul, precision=asked), dtype) == (ONE, precision)


def test_elementwise_work_has_no_flops():
    assert counted(lambda x, w: jnp.tanh(x)) == (0, None)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ w, x @ w),
        lambda x, w: pk.softmax(x @ w),
    ],
)
def test_there_is_no_count_where_it_could_be_too_low(fn):
    with pk.target("h100"):
        assert counted(fn) is None
