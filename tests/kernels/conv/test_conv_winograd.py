"""Winograd's convolution against `lax.conv_general_dilated`, and the errors in its docstring."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_kernels.conv.api import problem_of
from pallas_kernels.conv.winograd import winograd
from random_convs import arrays, plain, value_and_gradients
from support import assert_close, interpret, spec, wide


def all_passes(convolve, x, kernel, run=lambda fn, *args: fn(*args)):
    given, answers = arrays(problem_of(x, kernel))
    grad, x, kernel = given.values()
    got = run(jax.jit(functools.partial(value_and_gradients, convolve)), x, kernel, grad)
    return zip(got, answers.values(), strict=True)


def on_tf32(product):
    """Rounds the operands of a product, and of its gradients, as the kernels do."""
    tf32 = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    rounded = jax.custom_vjp(lambda a, b: product(tf32(a), tf32(b)))
    rounded.defvjp(
        lambda a, b: jax.vjp(product, tf32(a), tf32(b)),
        lambda pull_back, grad: pull_back(tf32(grad)),
    )
    return rounded


def errors(precision, tile):
    dtype, wrap = ("float32", on_tf32) if precision == "tf32" else (precision, lambda fn: fn)
    convolve = (
        functools.partial(winograd, matmul=wrap(jnp.matmul), tile=tile) if tile else wrap(plain)
    )
    pairs = all_passes(convolve, spec((4, 15, 15, 64), dtype), spec((3, 3, 64, 64), dtype))
    return [np.linalg.norm(wide(got) - want) / np.linalg.norm(want) for got, want in pairs]


@pytest.mark.parametrize(("tile", "height", "width"), [(2, 1, 5), (4, 7, 8), (4, 2, 13)])
def test_values_and_gradients(tile, height, width):
    operands = spec((2, height, width, 3), "float32"), spec((3, 3, 3, 5), "float32")
    for got, want in all_passes(functools.partial(winograd, tile=tile), *operands):
        # The transforms mix the taps, so one that sees only padding gets the others' rounding.
        assert_close(got, want, least_scale=1)


def test_values_and_gradients_on_our_matmul():
    convolve = functools.partial(winograd, matmul=pk.matmul)
    for got, want in all_passes(convolve, spec((2, 5, 3, 8)), spec((3, 3, 8, 8)), interpret):
        assert_close(got, want, 2**-6)


@pytest.mark.parametrize(
    ("precision", "tile", "documented"),
    [("tf32", 4, 1.4e-3), ("float16", 4, 1.7e-3), ("bfloat16", 2, 5.4e-3)],
)
def test_the_documented_errors(precision, tile, documented):
    assert max(errors(precision, tile)) == pytest.approx(documented, rel=0.1)


@pytest.mark.parametrize(
    ("dtype", "products"), [("float32", 36), ("float16", 36), ("bfloat16", 16)]
)
def test_the_products_are_one_batched_matmul_and_only_bfloat16_has_the_small_tile(dtype, products):
    batches = []

    def matmul(a, b):
        batches.append((len(a), a.dtype))
        return a @ b

    operands = spec((1, 8, 8, 4), dtype), spec((3, 3, 4, 4), dtype)
    jax.eval_shape(functools.partial(winograd, matmul=matmul), *operands)
    assert batches == [(products, dtype)]
