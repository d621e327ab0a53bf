"""`dot_general` and `flax_attention`, alone and inside NNX's and Linen's layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import pallas_bench as pb
import pallas_kernels as pk
from random_quantized import Checkpoint
from support import assert_close, normal, wide

HALF = {"dtype": jnp.bfloat16}
LINEAR = {"dot_general": pk.dot_general}
ATTENTION = {
    "attention_fn": pk.flax_attention,
    "qkv_dot_general": pk.dot_general,
    "out_dot_general": pk.dot_general,
}


@pytest.fixture(autouse=True)
def on_xla():
    with pk.target("xla"):
        yield


@pytest.mark.parametrize(
    ("left", "right", "contracted", "batch"),
    [
        ((3, 5, 8), (8, 6), ((2,), (0,)), ((), ())),
        ((5, 8), (6, 8), ((1,), (1,)), ((), ())),
        ((3, 2, 4), (4, 5, 2), ((2, 1), (0, 2)), ((), ())),
        ((5, 2, 8, 3), (3, 8, 6, 2), ((2,), (1,)), ((3, 1), (0, 3))),
        ((8,), (8,), ((0,), (0,)), ((), ())),
        ((3,), (4,), ((), ()), ((), ())),
        ((3, 0), (0, 4), ((1,), (0,)), ((), ())),
    ],
)
def test_dot_general_has_laxs_meaning(left, right, contracted, batch):
    a, b, numbers = normal(0, left), normal(1, right), (contracted, batch)
    got = jax.jit(lambda a, b: pk.dot_general(a, b, numbers, None, "float32"))(a, b)
    assert got.dtype == "float32"
    assert_close(got, wide(lax.dot_general(a, b, numbers, preferred_element_type="float32")))


def _nnx(layer, *sizes, **fixed):
    def build(x, arguments, **call):
        graph, state = nnx.split(layer(*sizes, rngs=nnx.Rngs(0), **HALF, **fixed, **arguments))
        return lambda state, x: nnx.merge(graph, state)(x, **call), state

    return build


def _linen(layer, *sizes):
    def build(x, arguments, **call):
        module, key = layer(*sizes, **HALF, **arguments), jax.random.key(0)
        return functools.partial(module.apply, **call), jax.jit(layer(*sizes).init)(key, x)

    return build


KEYS = np.arange(12) < np.array([12, 5])[:, None]
MASK = {"mask": linen.make_attention_mask(np.ones((2, 12)), KEYS)}  # Of floats.
LAYERS = {
    "nnx.Linear": (_nnx(nnx.Linear, 64, 40), LINEAR, {}),
    "nnx.MultiHeadAttention": (
        _nnx(nnx.MultiHeadAttention, 2, 64, decode=False),
        ATTENTION,
        MASK | {"is_causal": True},
    ),
    "linen.Dense": (_linen(linen.Dense, 40), LINEAR, {}),
    "linen.MultiHeadAttention": (_linen(linen.MultiHeadDotProductAttention, 2), ATTENTION, MASK),
}


def _check_layer(name):
    (build, ours, call), x = LAYERS[name], normal(0, (2, 12, 64))

    def results(arguments):
        apply, state = build(x, arguments, **call)

        def run(state, x):
            out, pull_back = jax.vjp(apply, state, x)
            of_state, of_x = pull_back(out)
            return out, of_x, jnp.concatenate([y.ravel() for y in jax.tree.leaves(of_state)])

        return jax.block_until_ready(jax.jit(run)(state, x))

    for got, want in zip(results(ours), results({}), strict=True):
        assert_close(got, wide(want), 0.03)


@pytest.mark.parametrize(
    "name", [x if x == "nnx.Linear" else pytest.param(x, marks=pytest.mark.slow) for x in LAYERS]
)
def test_a_layer_keeps_its_output_and_gradients(name):
    _check_layer(name)


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.compiles
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_them_as_compiled_kernels(name):
    with pb.emulate():
        _check_layer(name)


ACT_ORDER = Checkpoint(act_order=True)
QUANTIZED = {"dot_general": pk.dot_general, "promote_dtype": pk.promote_dtype}


@pytest.mark.parametrize(
    ("left", "stack", "contracted", "batch"),
    [
        ((3, 64, 5), (), ((1,), (0,)), ((), ())),
        ((5, 3, 64), (2, 3), ((2,), (2,)), ((1,), (1,))),
    ],
)
def test_dot_general_has_laxs_meaning_for_quantised_weights(left, stack, contracted, batch):
    a, numbers = normal(0, left, "float16"), (contracted, batch)
    w, matrix = ACT_ORDER.draw(1, (*stack, 64, 8))
    got = pk.dot_general(a, w, numbers, None, "float32")
    assert_close(got, wide(lax.dot_general(a.astype("f"), matrix.astype("f"), numbers)))


@pytest.mark.parametrize("layer", [nnx.Linear, nnx.LinearGeneral, linen.Dense])
@pytest.mark.parametrize("dtype", [None, pytest.param(jnp.float16, marks=pytest.mark.slow)])
def test_a_layer_takes_quantised_weights(layer, dtype):
    x, (w, matrix) = normal(0, (2, 5, 64)), ACT_ORDER.draw(1, (64, 8))
    options = QUANTIZED | {"dtype": dtype, "bias_init": nnx.initializers.ones}
    if layer is linen.Dense:
        module = layer(8, kernel_init=lambda *_: w, **options)
        got = jax.jit(module.apply)(module.init(jax.random.key(0), x), x)
    else:
        module = layer(64, 8, rngs=nnx.Rngs(0), **options)
        module.kernel = nnx.Param(w)
        got = nnx.jit(lambda module, x: module(x))(module, x)
    assert got.dtype == (dtype or x.dtype)
    assert_close(got, wide(x) @ matrix + 1, 0.01)


def test_flaxs_own_promotion_of_quantised_weights_names_ours():
    layer = nnx.Linear(64, 8, rngs=nnx.Rngs(0), **HALF, **LINEAR)
    layer.kernel = nnx.Param(ACT_ORDER.draw(1, (64, 8))[0])
    with pytest.raises(TypeError, match=r"needs promote_dtype=pk\.promote_dtype"):
        layer(normal(0, (5, 64)))


@pytest.mark.parametrize("dtype", [None, jnp.float16])
@pytest.mark.parametrize("types", [("bfloat16", "float32"), ("int8", "int32")])
def test_plain_arrays_are_promoted_as_flax_does(types, dtype):
    arrays = *(np.ones(2, name) for name in types), None
    want = nnx.nn.dtypes.promote_dtype(arrays, dtype=dtype)
    for got in pk.promote_dtype(arrays, dtype=dtype), pk.promote_dtype(*arrays, dtype=dtype):
        assert [x.dtype for x in got[:2]] == [x.dtype for x in want[:2]] and got[2] is None


def test_quantised_weights_are_contracted_only_along_k():
    with pytest.raises(ValueError, match="axis 0 alone must be contracted"):
        pk.dot_general(normal(0, (5, 8)), ACT_ORDER.draw(1, (64, 8))[0], (((1,), (1,)), ((), ())))


def test_attention_takes_several_batch_axes():
    q, k, bias = normal(0, (2, 3, 6, 2, 8)), normal(1, (2, 3, 12, 2, 8)), normal(2, (2, 6, 12))
    mask = KEYS[:, None, None, None]
    got = jax.jit(pk.flax_attention)(q, k, k, bias, mask)
    want = jax.jit(linen.dot_product_attention)(*map(wide, (q, k, k, bias)), mask)
    assert_close(got, wide(want), 0.02)


Q, W = np.ones((1, 4, 1, 8), jnp.bfloat16), np.ones((4, 4), "float32")
PLAIN = ((1,), (0,)), ((), ())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pk.flax_attention(Q, Q, Q, dropout_rate=0.1), NotImplementedError, "dropout"),
        (lambda: pk.flax_attention(Q, Q, Q, module=object()), NotImplementedError, "sow_weights"),
        (lambda: pk.flax_attention(Q, Q, Q, dtype="float32"), TypeError, "dtype=jnp.bfloat16"),
        (lambda: pk.dot_general(W, W, PLAIN, "exact"), ValueError, "must be a lax.Precision"),
        (lambda: pk.dot_general(W, W[:3], PLAIN), TypeError, "contracting dimensions"),
    ],
)
def test_what_the_kernels_cannot_do_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
