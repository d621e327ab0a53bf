"""`attention` against `jax.nn.dot_product_attention`, in the combinations that JAX's tests use."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from support import assert_close, normal, spec, wide

LENGTH, HEADS, SIZE = 128, 4, 32
SCORES = (HEADS, LENGTH, LENGTH)
CAUSAL, TRIANGLE = {"is_causal": True}, {"mask": np.tri(LENGTH, dtype=bool)[None, None]}
PADDED = {
    "query_seq_lengths": np.array([64, 32], "int32"),
    "key_value_seq_lengths": np.array([32, 64], "int32"),
}
EVERY_KEY = {"mask": np.ones((1, 1, LENGTH), bool)}
COMBINATIONS = {
    **{
        f"{dtype}-groups_of_{group}-{'vmap' if mapped else 'batch'}": {
            "dtype": dtype,
            "group": group,
            "mapped": mapped,
        }
        for dtype, group, mapped in itertools.product(
            ("bfloat16", "float16"), (1, 2, 4), (False, True)
        )
    },
    "bias": {"bias": (1, *SCORES)},
    "causal": CAUSAL,
    "padded": PADDED,
    "mask": TRIANGLE,
    "causal-padded": CAUSAL | PADDED,
    "mask-padded": TRIANGLE | PADDED,
    "causal-bias": CAUSAL | {"bias": (1, *SCORES)},
    "causal-window": CAUSAL | {"local_window_size": (3, 2)},
    "left_window": {"local_window_size": (3, 0)},
    "own_bias-batch": EVERY_KEY | {"bias": (2, *SCORES)},
    "own_bias-vmap": EVERY_KEY | {"bias": (2, *SCORES), "mapped": True},
    "one_bias-vmap": EVERY_KEY | {"bias": (1, *SCORES), "mapped": True, "batch": 1},
    "residual": {"return_residual": True, "group": 2},
    "residual-vmap": {"return_residual": True, "mapped": True},
    "residual-padded": PADDED | {"return_residual": True, "scale": 0.3},
}


def compare(dtype="bfloat16", group=1, mapped=False, batch=2, bias=None, **options):
    q, kv = (batch, LENGTH, HEADS, SIZE), (batch, LENGTH, HEADS // group, SIZE)
    shapes = [q, q, kv, kv, bias]
    arrays = [shape and normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]

    @functools.partial(jax.jit, static_argnums=0)
    def results(attention, grad, *operands):
        def attend(q, k, v, bias):
            found = attention(q, k, v, bias=bias, **options)
            return found if options.get("return_residual") else (found, None)

        out, pull_back, lse = jax.vjp(
            jax.vmap(attend) if mapped else attend, *operands, has_aux=True
        )
        return jax.tree.leaves((out, pull_back(grad))), lse

    got, got_lse = results(pk.attention, *arrays)
    want, lse = results(jax.nn.dot_product_attention, *jax.tree.map(jnp.float32, arrays))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, wide(theirs), 2 * float(jnp.finfo(dtype).eps))
    if lse is not None:
        np.testing.assert_allclose(wide(got_lse), lse, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", ["float16-groups_of_2-vmap", "causal-bias", "residual-padded"])
def test_under_the_xla_target(name):
    with pk.target("xla"):
        compare(**COMBINATIONS[name])


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("name", COMBINATIONS)
def test_as_compiled_kernels(name):
    with pb.emulate("h100"):
        compare(**COMBINATIONS[name])


X = spec((2, 64, 4, 32))


@pytest.mark.parametrize(
    ("attend", "error", "message"),
    [
        (lambda x: pk.attention(*[jnp.float32(x)] * 3), TypeError, "not in float32"),
        (lambda x: pk.attention(x, x, x, x[0, 0, 0, :1]), TypeError, "pass bias= and mask= by"),
        (lambda x: pk.attention(x, x, x, implementation="xla"), TypeError, "implementation"),
        (lambda x: pk.attention(query=x, key=x, value=x), TypeError, "query|'q'"),
        (lambda x: pk.attention(x, x, x, scale=x[0, 0, 0, 0]), TypeError, "known while tracing"),
        (lambda x: pk.attention(x, x, x, scale=-1), ValueError, "scale must be positive"),
        (lambda x: pk.attention(x, x, x, local_window_size=(4, -1)), ValueError, "negative"),
        (lambda x: pk.attention(x, x, x, local_window_size=1.5), TypeError, "two integers"),
        (lambda x: pk.attention(x, x, x, mask=np.ones(64)), TypeError, "additive mask is a bias"),
        (lambda x: pk.attention(x, x, x, bias=np.ones((3, 1, 1))), ValueError, "bias must broad"),
        (lambda x: pk.attention(x, x, x, segment_ids=np.arange(9)), ValueError, r"\(2, 64\)"),
        (lambda x: pk.attention(x[:, :9], x, x, segment_ids=np.arange(9)), ValueError, "tuple"),
        (
            lambda x: pk.attention(x, x, x, kv_length=3, key_value_seq_lengths=3),
            ValueError,
            "not both",
        ),
        (
            lambda x: pk.attention(x, x, x, config=pk.AttentionConfig(pingpong=True)),
            pk.ConfigError,
            "pingpong is for the sm90 kernel",
        ),
        (
            lambda x: pk.attention(x, x, x, config=pk.AttentionConfig(kernel="sm90")),
            pk.ConfigError,
            "does not take heads of 32",
        ),
    ],
)
def test_what_differs_is_refused_by_name(attend, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(attend, X)
