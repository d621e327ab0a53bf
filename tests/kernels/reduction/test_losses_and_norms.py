"""What training asks of the memory-bound ops, in their kernels and under the xla target."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.reduction import primitives
from support import assert_close, normal, wide


@pytest.fixture(params=["xla", "interpreter"])
def target(request):
    with pk.target(request.param):
        yield


def test_ignored_and_masked_rows_have_no_gradient(target):
    logits = normal(0, (5, 16), "float32").at[1].set(jnp.nan).at[2].set(-jnp.inf)
    labels = jnp.array([3, -100, 7, 99, 99])
    loss, pull_back = jax.vjp(lambda x: pk.cross_entropy(x, labels, ignore_index=-100), logits)
    (grad,) = pull_back(jnp.array([1.0, 1, 0, 0, 1]))
    assert_close(loss[:2], np.array([-jax.nn.log_softmax(logits[0])[3], 0]))
    assert_close(grad[0], wide(jax.nn.softmax(logits[0]) - jax.nn.one_hot(3, 16)))
    assert not grad[1:4].any()
    assert np.isnan(loss[3:]).all() and np.isnan(grad[4]).all()


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "labels",
    [
        np.int64([1, 2**32 + 1, 1 - 2**32]),
        np.uint64([1, 2**64 - 100, 2**32 + 1]),
        np.uint32([1, 2**32 - 100, 2**31 + 1]),
        np.uint8([1, 156, 255]),
        [1, 2**32 + 1, 2**32 - 100],
    ],
)
def test_a_label_never_wraps_into_range_or_onto_the_ignored_one(labels, x64):
    with pk.target("xla"), jax.enable_x64(x64):
        loss = pk.cross_entropy(np.zeros((3, 4), "float32"), labels, ignore_index=-100)
    np.testing.assert_allclose(loss, [np.log(4), np.nan, np.nan], rtol=1e-6)


def test_scale_and_bias_are_optional(target):
    x, vector = normal(0, (4, 8), "float32"), normal(1, (8,), "float32")
    standard = wide(jax.nn.standardize(x, epsilon=1e-6))
    assert_close(pk.layer_norm(x), standard)
    assert_close(pk.layer_norm(x, vector), standard * vector)
    assert_close(pk.layer_norm(x, bias=vector), standard + vector)
    assert_close(pk.rms_norm(x), wide(x) / np.sqrt((wide(x) ** 2).mean(axis=1, keepdims=True)))


@pytest.mark.parametrize("axis", [0, (0, 2), None])
def test_softmax_takes_any_axes(target, axis):
    x = normal(0, (2, 3, 4), "float32")
    assert_close(jax.jit(pk.softmax, static_argnums=1)(x, axis), wide(jax.nn.softmax(x, axis)))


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


X = np.ones((4, 2), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pk.elementwise(lax.lgamma, X), NotImplementedError, "uses `lgamma`"),
        (lambda: pk.elementwise(lambda x: x - x.max(), X), NotImplementedError, "`reduce_max`"),
        (lambda: pk.elementwise(lambda x: x * X[0], X), ValueError, "arrays must be its arguments"),
        (lambda: pk.elementwise(lambda x: (x, x), X), ValueError, "must return one array"),
        (lambda: pk.softmax(X, (0, -2)), ValueError, "must be distinct"),
        (lambda: pk.cross_entropy(X, [0] * 4, ignore_index=0.5), TypeError, "an int or None"),
        (lambda: pk.cross_entropy(X, [0] * 4, ignore_index=2**31), ValueError, "too large"),
    ],
)
def test_what_a_card_cannot_run_is_refused_everywhere(target, call, error, words):
    with pytest.raises(error, match=words):
        call()
