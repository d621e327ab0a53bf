"""The memory-bound kernels against float64, each shape both interpreted and compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_kernels.hardware import H100
from pallas_kernels.reduction import ops
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.search import REDUCTION
from random_rows import OPERATIONS, check, draw
from support import assert_close, compile_clean, interpret, normal, spec, wide

CHECKS = [(name, seed) for name in OPERATIONS for seed in (0, 1, 2, 3, 4, 6, 9)]


@pytest.mark.parametrize(("name", "seed"), CHECKS)
def test_values_and_gradients(name, seed):
    check(name, *draw(name, seed), run=interpret)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(("name", "seed"), CHECKS)
def test_compiled(name, seed):
    fn, args = draw(name, seed)
    program = compile_clean(fn, *args)
    assert not any(kernel.count("UTMA") or kernel.count("HGMMA") for kernel in program.kernels)


@settings(max_examples=300)
@given(st.integers(128, 300_000), st.sampled_from(["float32", "bfloat16"]), st.integers(0, 7))
def test_windows_stay_in_their_segment_and_count_each_column_once(width, dtype, shift):
    geometry = default_geometry(Problem(op=ops.SOFTMAX, rows=9, width=width, dtype=dtype))
    if not geometry.windowed:
        return
    assert sum(count * length for _, count, length in geometry.runs) == width
    for _, _, length in geometry.runs:
        windows = geometry.windows(length)
        late = shift % geometry.vector * any(window.shifted for window in windows)
        counts = np.zeros(length, int)
        for window in windows:
            columns = window.start + late * window.shifted + np.arange(window.size)
            assert columns[0] >= 0 and columns[-1] < length
            keep = {"before": columns < late, "from": columns >= late + window.counted_from}
            counts[columns[keep.get(window.counts, ...)]] += 1
        assert (counts == 1).all()


def default_geometry(problem):
    return REDUCTION.plan(problem, H100, REDUCTION.tunable(problem).complete(H100, {}))


@pytest.mark.parametrize(("rows", "width"), [(1, 2**28), (4, 262_144)])
def test_a_few_long_rows_fill_the_card(rows, width):
    for op in (ops.SOFTMAX, ops.ALONG_ROWS["sum"]):
        geometry = default_geometry(Problem(op=op, rows=rows, width=width, dtype="float32"))
        assert geometry.blocks * geometry.parts >= H100.sms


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


def test_a_full_reduction_of_many_segments_takes_two_of_our_launches():
    x = normal(0, (129 * 128 + 5,), "float32")
    total = functools.partial(pk.sum, config=pk.RowConfig(segment=128))
    assert_close(interpret(total, x), np.asarray(wide(x).sum()))
    assert str(jax.make_jaxpr(total)(x)).count("name=pallas_sum") == 2


def test_special_rows():
    x = jnp.array([[-jnp.inf] * 3, [1, jnp.nan, 2], [0, 1, 2], [0, 1, 2]])
    np.testing.assert_array_equal(interpret(lambda x: pk.max(x, 1), x), [-np.inf, np.nan, 2, 2])
    assert np.isnan(interpret(pk.softmax, x)).all(axis=1).tolist() == [True, True, False, False]
    loss = interpret(pk.cross_entropy, x, jnp.array([0, 0, 3, -1]))
    assert np.isnan(loss).all()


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


@pytest.mark.compiles
def test_writing_in_place_needs_no_copy():
    add = functools.partial(pk.elementwise, jnp.add, in_place=True)
    hlo = compiler.compile_for(H100, add, *[spec((1024, 1024))] * 2, donate=1).hlo
    assert "output_to_operand_aliasing" in hlo
    assert " copy(" not in hlo and " fusion(" not in hlo
