"""Errors planted in the small rows and columns of real kernels' outputs.

The harness's check and the tests' `assert_close` must both pass each kernel as it is, and fail
the planted errors.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.measure import accuracy
from support import assert_close, normal, rounding_of, wide

pytestmark = [pytest.mark.compiles, pytest.mark.slow]


def graded(seed, shape, axis, dtype="bfloat16"):
    """Normal values, whose rows (axis 0) or columns (axis 1) span five decades."""
    scales = np.random.default_rng(seed).permutation(np.logspace(-5, 0, shape[axis]))
    return (normal(seed, shape, "float32") * np.expand_dims(scales, 1 - axis)).astype(dtype)


def gradient(attention, index):
    def run(q, k, v, grad):
        return jax.vjp(attention, q, k, v)[1](grad)[index]

    return run


def plain_attention(q, k, v):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=jnp.tri(q.shape[1], dtype=bool))
    return jnp.einsum("bnts,bsnh->btnh", weights, v)


def plain_rms_norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def heads():
    return [normal(seed, (1, 384, 1, 64)) for seed in range(4)]


def one_huge_row():
    return [normal(0, (64, 256)).at[3].add(1e4)]


causal = functools.partial(pk.attention, is_causal=True)
# Each has our kernel, its reference, its arguments, and the axis whose lines differ in size.
KERNELS = {
    "dv": (gradient(causal, 2), gradient(plain_attention, 2), heads, 0),
    "dk": (gradient(causal, 1), gradient(plain_attention, 1), heads, 0),
    "matmul rows": (
        pk.matmul,
        jnp.matmul,
        lambda: [graded(0, (64, 128), 0), normal(1, (128, 96))],
        0,
    ),
    "matmul columns": (
        pk.matmul,
        jnp.matmul,
        lambda: [normal(0, (64, 128)), graded(1, (128, 96), 1)],
        1,
    ),
    "norm": (
        pk.rms_norm,
        plain_rms_norm,
        lambda: [normal(0, (32, 256)), graded(1, (1, 256), 1)[0]],
        1,
    ),
    "row maximum": (functools.partial(pk.max, axis=-1), lambda x: x.max(-1), one_huge_row, 1),
}
# Each takes a line and its neighbour in size, and returns what a faulty kernel gives for the line.
ERRORS = {
    "dropped": lambda line, other: 0 * line,
    "negated": lambda line, other: -line,
    "counted twice": lambda line, other: 2 * line,
    "half as large again": lambda line, other: 1.5 * line,
    "another line added": lambda line, other: line + other,
}
# The terms of dk's smallest row nearly cancel, so it is under four times its own rounding error.
WITHIN_ROUNDING = [("dropped", 0), ("counted twice", 0), ("half as large again", 0)]


@functools.cache
def run(name):
    ours, plain, make, axis = KERNELS[name]
    args = make()
    with pb.emulate("h100"):
        got = np.asarray(jax.jit(lambda *xs: ours(*xs))(*args))
    case = pb.Case(name, args, [pb.Impl("xla", plain)], tolerance=2**-6)
    want = accuracy.reference_output(case, args)
    for_harness = functools.cache(functools.partial(accuracy.rounding_errors, case, args))
    for_tests = rounding_of(plain, *map(wide, args))()

    def by_harness(output):
        return accuracy.judge(case, output, want, rounding=for_harness).problem is None

    def by_tests(output):
        try:
            assert_close(output, wide(want), case.tolerance, rounding_error=for_tests)
        except AssertionError:
            return False
        return True

    return got, axis, {"harness": by_harness, "assert_close": by_tests}


def planted(got, axis, error, rank):
    """`got` with an error in the line that is this many places from the smallest."""
    output = got.copy()
    lines = np.moveaxis(output.reshape(-1, got.shape[-1]), axis, 0)
    order = np.argsort((wide(lines) ** 2).sum(axis=1))
    lines[order[rank]] = ERRORS[error](wide(lines[order[rank]]), wide(lines[order[rank + 1]]))
    return output


@pytest.mark.parametrize("name", KERNELS)
def test_the_kernel_passes_and_the_planted_errors_fail(name):
    got, axis, checks = run(name)
    for passes in checks.values():
        assert passes(got)
        plants = itertools.product(ERRORS, (0, 3, 9))
        missed = [plant for plant in plants if passes(planted(got, axis, *plant))]
        assert missed == (WITHIN_ROUNDING if name == "dk" else [])
