"""The functions that `elementwise` rewrites, because Mosaic GPU cannot lower them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.reduction import primitives
from support import wide

ACTIVATIONS = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu
relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""
FUNCTIONS = {name: getattr(jax.nn, name) for name in ACTIVATIONS.split()} | {
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "erfc": lax.erfc,
    "log1p": jnp.log1p,
    "expm1": jnp.expm1,
    "rounding": lambda x: jnp.floor(x) + 3 * jnp.ceil(x) + 9 * jnp.round(x),
    "tan": lambda x: jnp.tan(lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0))),
}
_SIZES = np.concatenate([np.geomspace(1e-12, 80, 250), [0, 0.25, 1.5, 2.5, np.inf, np.nan]])
POINTS = np.float32([*_SIZES, *-_SIZES])


def _assert_as_accurate_as_xla(got, fn):
    with jax.enable_x64():
        want = np.asarray(jax.jit(fn)(wide(POINTS)))
    xla = wide(jax.jit(fn)(POINTS))
    finite = np.isfinite(want)
    np.testing.assert_array_equal(wide(got)[~finite], want[~finite])
    # 1 + tanh(x) cancels, in XLA too, so the tanh form of gelu is judged by XLA's worst error.
    cancelling = 2 * abs(xla - want)[finite].max() if fn is jax.nn.gelu else 0
    allowed = (1e-5 * abs(want) + 2 * abs(xla - want))[finite] + cancelling + 1e-30
    assert (abs(wide(got) - want)[finite] <= allowed).all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_rewritten_function_keeps_its_relative_accuracy(name):
    rewritten = jax.jit(functools.partial(primitives.lowerable, FUNCTIONS[name]))
    _assert_as_accurate_as_xla(rewritten(POINTS), FUNCTIONS[name])


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "name",
    [
        x if x in ("mish", "exact_gelu") else pytest.param(x, marks=pytest.mark.weekly)
        for x in FUNCTIONS
    ],
)
def test_activations_as_compiled(name):
    with pb.emulate():
        got = jax.block_until_ready(pk.elementwise(FUNCTIONS[name], POINTS))
    _assert_as_accurate_as_xla(got, FUNCTIONS[name])
