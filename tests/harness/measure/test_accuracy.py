import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_bench as pb
from pallas_bench.measure import accuracy, inputs, lines
from pallas_bench.options import Options
from pallas_bench.suites.matmul.case import matmul_case
from pallas_kernels.matmul.problem import Problem
from support import assert_close, normal, spec, wide

CASE = pb.Case("c", [spec((4,))], [pb.Impl("xla", jnp.negative)], tolerance=4e-3)
WANT = normal(0, (1000, 1001), "float32")


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(0, 1000), st.sampled_from([np.nan, np.inf, 30.0]))
def test_one_bad_value_anywhere_fails(row, column, value):
    assert accuracy.judge(CASE, WANT.at[row, column].set(value), WANT).problem


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_rounding_passes_and_zeros_fail_at_any_scale(scale):
    want = WANT * scale
    verdict = accuracy.judge(CASE, want.astype("bfloat16"), want)
    assert verdict.problem is None and 1e-3 < verdict.rel_error < 3e-3
    assert accuracy.judge(CASE, jnp.zeros_like(want), want).problem


def test_infinities_and_nans_must_be_where_the_reference_has_them():
    want = jnp.array([1, -jnp.inf, jnp.nan])
    assert accuracy.judge(CASE, want, want) == accuracy.Verdict(0)
    assert accuracy.judge(CASE, jnp.array([1, jnp.inf, jnp.nan]), want).problem
    assert accuracy.judge(CASE, jnp.array([1, -jnp.inf, 0]), want).problem


def test_structure_is_checked():
    assert "shape" in accuracy.judge(CASE, WANT.T, WANT).problem
    assert "0 arrays" in accuracy.judge(CASE, None, WANT).problem
    assert accuracy.judge(CASE, (WANT, 0 * WANT), (WANT, WANT)).problem


def test_a_small_reference_is_computed_in_float64():
    case = pb.Case("c", [spec((), "float32")], [pb.Impl("xla", lambda x: (x + 1e9) - 1e9 * x)])
    assert accuracy.reference_output(case, [jnp.float32(1)]) == 1


def test_the_tf32_tolerance_allows_tf32_but_not_bf16_or_a_lost_step():
    problem = Problem(m=64, n=64, k=1024, dtype="float32", out_dtype="float32")
    case = matmul_case("c", problem, Options())
    a, b = map(np.asarray, inputs.make(case, 0))
    want = accuracy.reference_output(case, (a, b))

    def product(mask, k=1024):
        x, y = (wide((v.view(np.uint32) & mask).view(np.float32)) for v in (a[:, :k], b[:k]))
        return accuracy.judge(case, np.float32(x @ y), want).problem

    assert product(0xFFFFE000) is None
    assert product(0xFFFF0000) and product(0xFFFFFFFF, k=1016)


def test_inputs_are_seeded_normal_and_have_no_repeated_rows():
    case = pb.Case("c", [spec((1024, 4096), "float32"), spec((64, 64), "int8")], CASE.impls)
    x, w = inputs.make(case, 1)
    assert abs(x.std() - 1) < 0.01 and abs(wide(w).std() - inputs.SPREADS["int8"]) < 2
    assert len(np.unique(x[:, :4], axis=0)) == 1024
    assert (x == inputs.make(case, 1)[0]).all() and (x != inputs.make(case, 2)[0]).any()


def judged(reference, args, output, tolerance=4e-3):
    case = pb.Case("c", args, [pb.Impl("xla", reference)], tolerance=tolerance)
    rounding = functools.partial(accuracy.rounding_errors, case, args)
    return accuracy.judge(case, output, accuracy.reference_output(case, args), rounding=rounding)


@pytest.mark.parametrize("size", [64, 1100])  # The larger is judged by compiled code.
@pytest.mark.parametrize("line", ["row", "column"])
def test_a_small_line_is_judged_on_its_own_scale(size, line):
    x = np.array(normal(0, (size, size), "float32"))
    small = np.s_[5] if line == "row" else np.s_[:, 5]
    x[small] *= 1e-6
    got = (2 * x).astype(jnp.bfloat16)
    assert judged(lambda x: x + x, [x], got).problem is None
    got[small] *= -1
    assert judged(lambda x: x + x, [x], got).problem.startswith(f"{line} 5, judged on its own")


def test_a_line_that_is_small_because_terms_cancel_keeps_their_rounding_error():
    def in_a_scan(a, b):
        return jax.lax.map(jax.checkpoint(lambda pair: jax.nn.relu(pair[0] - pair[1])), (a, b))

    a, b = (np.array(normal(seed, (16, 32), "float32")) for seed in range(2))
    b[5] = a[5] * (1 + 1e-5)
    rounded = np.maximum(wide(a.astype(np.float16)) - b, 0).astype(np.float32)
    assert rounded[5].max() > 1e-4
    assert judged(in_a_scan, [a, b], rounded).problem is None
    rounded[5] *= 60
    assert judged(in_a_scan, [a, b], rounded).problem.startswith("row 5")


def test_one_huge_value_hides_no_others():
    x = normal(0, (40, 16), "float32").at[0].add(1e4)
    got = np.array(x.max(axis=1))
    got[1:] = 0
    assert judged(lambda x: x.max(axis=1), [x], got).problem
    with pytest.raises(AssertionError, match="BadLine"):
        assert_close(got.astype(jnp.bfloat16), wide(x.max(axis=1)))


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["bfloat16", "float16"]))
def test_rounding_alone_passes_however_the_lines_are_scaled(rows, columns, dtype):
    rng = np.random.default_rng(rows * 41 + columns)
    scales = 10 ** rng.uniform(-6, 1, (rows, 1)) * 10 ** rng.uniform(-6, 1, columns)
    want = rng.standard_normal((rows, columns)) * scales
    got, tolerance = want.astype(dtype), float(jnp.finfo(dtype).eps)
    assert lines.worst(got, want, tolerance, rounding_error=lambda: 0 * want) is None


def test_a_dict_must_have_the_references_keys():
    x = WANT[:4]
    assert accuracy.judge(CASE, [{"a": x}], ({"a": x},)).problem is None
    problem = accuracy.judge(CASE, {"a": x, "c": x}, {"a": x, "b": x}).problem
    assert problem == "it returns output['c'] in place of output['b']"
