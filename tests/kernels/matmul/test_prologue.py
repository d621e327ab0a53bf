"""The matmul of one token, with its norm or gate in the same launch."""

import jax
import jax.numpy as jnp
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.matmul import prologue
from pallas_kernels.matmul.api import matmul_after
from pallas_kernels.reduction import reference
from support import assert_close, normal, spec, wide


def gated(x):
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("k", "vectors", "int8"), [(576, 1, False), (2048, 2, True), (8256, 0, False)]
)
def test_the_row_is_made_first(k, vectors, int8):
    x = normal(0, (1, 1, k if vectors else 2 * k)) + 1
    given = [normal(1 + i, (k,)) for i in range(vectors)]
    if vectors:
        deferred = prologue.norm(x, *given, epsilon=1e-5)
        row = (reference.rms_norm, reference.layer_norm)[vectors - 1](x, *given, epsilon=1e-5)
    else:
        deferred, row = prologue.swiglu(x), gated(x.astype("float32")).astype(x.dtype)
    w, residual = normal(3, (k, 128)) / k**0.5, normal(4, (1, 1, 128))
    weights = pk.quantize(w) if int8 else w
    assert deferred.fusible
    with pb.emulate(seed=k):
        got = matmul_after(deferred, weights, residual=residual).block_until_ready()
    assert_close(got, wide(row) @ wide(weights.dequantize() if int8 else w) + wide(residual))


@pytest.mark.parametrize("shape", [(2, 768), (1, 64), (1, 200), (1, 16384)])
def test_other_rows_keep_a_launch_of_their_own(shape):
    assert not prologue.norm(spec(shape), spec(shape[1:]), epsilon=1e-5).fusible
