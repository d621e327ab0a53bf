"""The public fusions around a matmul."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels import reference
from pallas_kernels.hardware import H100
from pallas_kernels.op import recording_problems
from support import assert_close, normal, spec, wide


def swiglu(x):
    gate, up = np.split(wide(x), 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def matmuls_of(fn, *args):
    """The problems of the matmuls that a function runs. Those that a rule replaces come first."""
    with pk.target("h100"), recording_problems() as problems:
        jax.eval_shape(lambda *args: fn(*args), *args)
    return [problem for problem in problems if hasattr(problem, "prologue")]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("k", "vectors", "int8"), [(576, 1, False), (2048, 2, True), (8256, 0, False)]
)
def test_one_row_is_made_in_the_matmuls_launch(k, vectors, int8):
    x = normal(0, (1, 1, k if vectors else 2 * k)) + 1
    given = [normal(1 + i, (k,)) for i in range(vectors)]
    w, residual = normal(3, (k, 128)) / k**0.5, normal(4, (1, 1, 128))
    weights = pk.quantize(w) if int8 else w
    if vectors:
        norm = (pk.RMSNorm, pk.LayerNorm)[vectors - 1](*given, epsilon=1e-5)
        row = (reference.rms_norm, reference.layer_norm)[vectors - 1](x, *given, epsilon=1e-5)
        fused = functools.partial(pk.norm_matmul, x, norm)
    else:
        row, fused = swiglu(x).astype(x.dtype), functools.partial(pk.swiglu_matmul, x)
    with emulating(run := Emulation(H100, k)):
        got = jax.jit(fused)(weights, residual=residual).block_until_ready()
    assert run.launches == 1
    assert_close(got, wide(row) @ wide(weights.dequantize() if int8 else w) + wide(residual))


@pytest.mark.parametrize(
    ("rows", "k", "fused"),
    [(1, 768, True), (2, 768, False), (1, 64, False), (1, 200, False), (1, 16384, False)],
)
def test_other_rows_give_the_norm_a_launch_of_its_own(rows, k, fused):
    layer = functools.partial(pk.gated_matmul, norm=pk.RMSNorm())
    (problem,) = matmuls_of(layer, spec((rows, k)), spec((k, 256)))
    assert problem.gated and bool(problem.prologue) == fused


def test_mapped_rows_become_one_matmul_that_reads_the_weights_once():
    layer = jax.vmap(lambda x, w: pk.norm_matmul(x, pk.RMSNorm(), w), (0, None))
    last = matmuls_of(layer, spec((5, 256)), spec((256, 64)))[-1]
    assert (last.batch, last.m, last.prologue) == (1, 5, None)


def test_a_gated_matmuls_gradient_starts_with_one_launch():
    def forward(x, w):
        return jax.vjp(pk.gated_matmul, x, w)[0]

    last = matmuls_of(forward, spec((256, 128)), spec((128, 512)))[-1]
    assert last.gated and last.saves_linear


@pytest.mark.parametrize("transpose_b", [False, True])
def test_both_layouts_of_gated_weights_mean_the_same(transpose_b):
    x, w, bias = normal(0, (3, 8), "float32"), normal(1, (8, 10), "float32"), normal(2, (10,))
    joined = w.T if transpose_b else w
    halves = joined.reshape((2, 5, 8) if transpose_b else (8, 2, 5))
    with pk.target("xla"):
        for weights, b in ((joined, bias), (halves, bias.reshape(2, 5))):
            got = pk.gated_matmul(x, weights, bias=b, transpose_b=transpose_b)
            assert_close(got, swiglu(wide(x) @ wide(w) + wide(bias)))


@pytest.mark.parametrize(("rows", "k", "hidden"), [(0, 128, 8), (1, 0, 8), (1, 128, 0)])
@pytest.mark.parametrize("gated", [False, True])
def test_an_empty_mlp_still_adds_its_bias_and_residual(rows, k, hidden, gated):
    x, residual = jnp.ones((rows, k), "bfloat16"), jnp.ones((rows, 4), "bfloat16")
    up, down = jnp.zeros((k, hidden * (1 + gated)), x.dtype), jnp.zeros((hidden, 4), x.dtype)
    options = {"down_bias": jnp.ones(4), "residual": residual, "gated": gated}
    got = pk.mlp(x, up, down, **options, norm=pk.RMSNorm())
    np.testing.assert_array_equal(got, np.full((rows, 4), 2))


def test_a_norms_epsilon_may_be_an_array():
    with pk.target("xla"):
        for epsilon in (3, 8):
            got, _ = pk.norm_with_skip(X, pk.RMSNorm(epsilon=jnp.float32(epsilon)))
            assert_close(got, X / np.sqrt(1 + epsilon))


X, W = np.ones((2, 8), "float32"), np.ones((8, 6), "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.gated_matmul(X, W[:, :5]), ValueError, "w must be (k, 2n)"),
        (lambda: pk.gated_matmul(X, W.reshape(8, 3, 2)), ValueError, "array of (k, 2, n)"),
        (lambda: pk.gated_matmul(X, W, bias=X[0, :3]), ValueError, "must have shape (6,)"),
        (lambda: pk.gated_matmul(X, W, "tanh"), ValueError, "activation must be"),
        (lambda: pk.gated_matmul(X.astype("int8"), W), TypeError, "x must be one of"),
        (lambda: pk.norm_matmul(X, X[0], W), TypeError, "norm must be pallas_kernels.RMSNorm"),
        (lambda: pk.norm_matmul(X, pk.RMSNorm(W[0]), W), ValueError, "scale must have shape (8,)"),
        (lambda: pk.norm_matmul(X, pk.RMSNorm(), W[None]), ValueError, "w must be one matrix"),
        (lambda: pk.swiglu_matmul(X[:, :7], W), ValueError, "x must be (..., 2k)"),
        (lambda: pk.swiglu_matmul(X, W), ValueError, "w takes 8 features, but is given 4"),
        (lambda: pk.norm_matmul(X, W, pk.RMSNorm()), TypeError, "bias), not an array"),
        (lambda: pk.mlp(X, W, W.T, "gelu"), TypeError, "pass activation='gelu'"),
        (lambda: pk.mlp(X, W, W.T, gated="no"), TypeError, "gated must be True or False"),
        (lambda: pk.mlp(X, W, W.T, None, W[0]), ValueError, "in the layer down: bias must"),
        (lambda: pk.mlp(X, W, W), ValueError, "down takes 8 features, but is given 6"),
        (lambda: pk.mlp(X, W, W.T, residual=X[0]), ValueError, "the result's shape, (2, 8)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
