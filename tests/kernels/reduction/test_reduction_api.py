"""The public memory-bound ops: their axes, special values, `vmap` and argument checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from random_rows import OPERATIONS, draw
from support import assert_close, interpret, normal, spec, wide


@pytest.fixture(params=["xla", "interpreter"])
def target(request):
    with pk.target(request.param):
        yield


@pytest.mark.parametrize(
    ("shape", "axis", "keepdims"),
    [
        ((3, 4, 130), 1, True),
        ((3, 4, 5), (0, 1), False),
        ((3, 4, 5), (-1, 1), True),
        ((), None, False),
        ((0, 3), 0, False),
        ((5, 7), None, True),
    ],
)
def test_axes_behave_as_in_numpy(shape, axis, keepdims):
    x = normal(0, shape, "float32")
    got = interpret(functools.partial(pk.sum, axis=axis, keepdims=keepdims), x)
    assert_close(got, np.asarray(wide(x).sum(axis=axis, keepdims=keepdims)))


@pytest.mark.parametrize("axis", [0, (0, 2), None])
def test_softmax_takes_any_axes(target, axis):
    x = normal(0, (2, 3, 4), "float32")
    assert_close(jax.jit(pk.softmax, static_argnums=1)(x, axis), wide(jax.nn.softmax(x, axis)))


def test_scale_and_bias_are_optional(target):
    x, vector = normal(0, (4, 8), "float32"), normal(1, (8,), "float32")
    standard = wide(jax.nn.standardize(x, epsilon=1e-6))
    assert_close(pk.layer_norm(x), standard)
    assert_close(pk.layer_norm(x, vector), standard * vector)
    assert_close(pk.layer_norm(x, bias=vector), standard + vector)
    assert_close(pk.rms_norm(x), wide(x) / np.sqrt((wide(x) ** 2).mean(axis=1, keepdims=True)))


def test_special_rows():
    x = jnp.array([[-jnp.inf] * 3, [1, jnp.nan, 2], [0, 1, 2], [0, 1, 2]])
    np.testing.assert_array_equal(interpret(lambda x: pk.max(x, 1), x), [-np.inf, np.nan, 2, 2])
    assert np.isnan(interpret(pk.softmax, x)).all(axis=1).tolist() == [True, True, False, False]
    loss = interpret(pk.cross_entropy, x, jnp.array([0, 0, 3, -1]))
    assert np.isnan(loss).all()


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


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy", "elementwise"])
def test_vmap(name):
    _, args = draw(name, 2)
    ours, reference, _ = OPERATIONS[name]
    stacked = jnp.nan_to_num(jnp.stack([args[0], args[0][::-1]]), neginf=0)[:, :2].clip(-9, 9)
    others = [x[:2] if len(x) == len(args[0]) else x for x in args[1:]]
    axes = (0, *[None] * len(others))
    want = jax.vmap(reference, axes)(stacked.astype("float32"), *others)
    assert_close(interpret(jax.vmap(ours, axes), stacked, *others), wide(want), 2**-6)


X = np.ones((4, 8), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pk.sum(X, 2), ValueError, "axis 2 is out of range for an array with 2 axes"),
        (lambda: pk.sum(X, 1.0), TypeError, "axis must be None, an int or ints"),
        (lambda: pk.sum(X[None], (0, 2)), ValueError, "next to each other"),
        (lambda: pk.max(X.astype(int)), TypeError, "not int32"),
        (lambda: pk.max(X[:0]), ValueError, "zero-size"),
        (lambda: pk.softmax(1.0), ValueError, "last axis"),
        (lambda: pk.rms_norm(X, X[0, :3]), ValueError, r"scale must have shape \(8,\)"),
        (lambda: pk.cross_entropy(X, X[:, 0]), TypeError, "labels must be integers"),
        (lambda: pk.cross_entropy(X, jnp.arange(3)), ValueError, r"labels of shape \(4,\)"),
        (lambda: pk.elementwise(jnp.add, X, X[0]), ValueError, "does not broadcast"),
        (lambda: pk.softmax(X, config=pk.RowConfig(threads=3)), pk.ConfigError, "threads=3"),
        (lambda: jax.eval_shape(pk.sum, spec((2**31,))), ValueError, "at most 2,147,418,112"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pk.elementwise(lax.lgamma, X), NotImplementedError, "uses `lgamma`"),
        (lambda: pk.elementwise(lambda x: x - x.max(), X), NotImplementedError, "`reduce_max`"),
        (
            lambda: pk.elementwise(lambda x: x * X[0, :2], X[:, :2]),
            ValueError,
            "arrays must be its arguments",
        ),
        (lambda: pk.elementwise(lambda x: (x, x), X), ValueError, "must return one array"),
        (lambda: pk.softmax(X, (0, -2)), ValueError, "must be distinct"),
        (lambda: pk.cross_entropy(X, [0] * 4, ignore_index=0.5), TypeError, "an int or None"),
        (lambda: pk.cross_entropy(X, [0] * 4, ignore_index=2**31), ValueError, "too large"),
    ],
)
def test_what_a_card_cannot_run_is_refused_everywhere(target, call, error, words):
    with pytest.raises(error, match=words):
        call()
