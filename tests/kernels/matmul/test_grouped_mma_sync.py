"""`ragged_dot` on the `mma.sync` kernel, in the paths that only cards with TMA take."""

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from random_quantized import Weights, emulated, grouped
from support import assert_close, normal

pytestmark = [pytest.mark.compiles, pytest.mark.slow]
SIZES = [5, 0, 70, 3]  # Groups start and end inside tiles, and 12 rows are left over.
X = normal(0, (90, 128))
BY_TMA = pk.MatmulConfig(kernel="sm80", tma=True)


def test_tma_starts_a_tile_at_any_row_and_the_gradients_are_right():
    w, grad = normal(1, (4, 128, 40)), normal(2, (90, 40))
    with emulated("rtx5090"):
        out, pull_back = jax.vjp(lambda x, w: pk.ragged_dot(x, w, SIZES, config=BY_TMA), X, w)
        wanted = grouped(X, w, SIZES), *grouped(X, w, SIZES, grad)
        for got, want in zip((out, *pull_back(grad)), wanted, strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("weights", [Weights("int8"), Weights("int4", 64, zeros=True)], ids=str)
def test_each_group_has_its_own_scales(weights):
    """The epilogue applies the scales of columns, and the main loop those of groups along k."""
    w, values = weights.draw(1, (4, 128, 72))
    with emulated("b200"):
        got = pk.ragged_dot(X, w, jnp.array(SIZES), config=BY_TMA)
        assert_close(got, grouped(X, values, SIZES))
