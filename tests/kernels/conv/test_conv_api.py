"""`conv2d` against `lax.conv_general_dilated`, in the interpreter."""

import dataclasses
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import tuning
from pallas_kernels.conv.api import conv2d, problem_of
from pallas_kernels.conv.problem import OPERANDS, ConvConfig, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.conv.wgmma import execute
from pallas_kernels.hardware import H100
from random_convs import arrays, draw, plain, value_and_gradients
from random_matmuls import tiered
from support import assert_close, interpret, normal, spec, wide


@pytest.mark.parametrize("seed", tiered(12, quick=range(4), slow=range(12)))
def test_random_problems_and_configs(seed):
    plan = draw(seed)
    given, answers = arrays(plan.problem, seed)
    operands = [given[name] for name in OPERANDS[plan.problem.computes]]
    got = interpret(functools.partial(execute, plan), *operands)
    assert_close(got, answers[plan.problem.computes])


def test_values_and_gradients_at_an_odd_size():
    given, answers = arrays(problem_of(spec((2, 5, 3, 6)), spec((3, 3, 6, 10))))
    grad, x, kernel = given.values()
    got = interpret(jax.jit(functools.partial(value_and_gradients, conv2d)), x, kernel, grad)
    for value, answer in zip(got, answers.values(), strict=True):
        assert_close(value, answer)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_vmap(axes):
    shapes = (1, 3, 2, 4), (3, 3, 4, 5)
    operands = [
        normal(seed, shape if axis is None else (2, *shape), "float32")
        for seed, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]
    got = interpret(jax.vmap(conv2d, axes), *operands)
    assert_close(got, wide(jax.vmap(plain, axes)(*operands)))


@pytest.mark.parametrize(
    ("wanted", "passes"), [(0, {"forward", "input_grad"}), (1, {"forward", "kernel_grad"})]
)
def test_only_the_wanted_gradient_is_computed_and_by_our_kernel(wanted, passes):
    gradient = jax.grad(lambda *operands: conv2d(*operands).sum(), wanted)
    program = str(jax.make_jaxpr(gradient)(spec((2, 4, 4, 8)), spec((3, 3, 8, 8))))
    assert {name for name in OPERANDS if f"pallas_conv_{name}" in program} == passes
    assert "conv_general_dilated" not in program


@pytest.mark.parametrize(
    ("x", "kernel"),
    [((0, 4, 4, 3), (3, 3, 3, 5)), ((2, 4, 4, 0), (3, 3, 0, 5)), ((2, 4, 0, 3), (1, 1, 3, 5))],
)
def test_empty_arrays(x, kernel):
    np.testing.assert_array_equal(conv2d(jnp.ones(x), jnp.ones(kernel)), np.zeros((*x[:3], 5)))


@pytest.mark.parametrize(
    ("x", "kernel", "error", "message"),
    [
        (spec((4, 4, 3)), spec((3, 3, 3, 8)), ValueError, r"x must be .* not \(4, 4, 3\)"),
        (spec((1, 4, 4, 3)), spec((5, 5, 3, 8)), ValueError, r"\(3, 3, 3, out_channels\), not"),
        (spec((1, 4, 4, 3)), spec((3, 3, 4, 8)), ValueError, r"not \(3, 3, 4, 8\)"),
        (spec((1, 4, 4, 3)), spec((3, 3, 3, 8), "float32"), TypeError, "bfloat16 with float32"),
        (spec((1, 4, 4, 3), "int8"), spec((3, 3, 3, 8), "int8"), TypeError, "int8 with int8"),
    ],
)
def test_bad_operands(x, kernel, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(conv2d, x, kernel)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tiling": "rows"}, "'images', 'pixels' or 'lines'"),
        ({"multicast": "b"}, "True or False"),
        ({"stages": 0}, "positive integer"),
        ({"tile_m": 100}, "tile_m=100 must be a multiple of 64"),
        ({"tile_m": 512}, "limit of 256"),
        ({"tile_n": 96}, "tile_n=96 must be a multiple of 64"),
        ({"split_k": 10}, "leaves a part empty"),
    ],
)
def test_bad_configs(fields, message):
    with pytest.raises(pk.ConfigError, match=message):
        convolve = functools.partial(conv2d, config=ConvConfig(**fields))
        jax.eval_shape(convolve, spec((2, 4, 4, 64)), spec((3, 3, 64, 64)))


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.builds(
        Problem,
        batch=st.integers(1, 2048),
        height=st.integers(1, 70),
        width=st.integers(1, 70),
        in_channels=st.integers(1, 1400),
        out_channels=st.integers(1, 1400),
        size=st.sampled_from([1, 3]),
        dtype=st.sampled_from(["bfloat16", "float32"]),
        computes=st.sampled_from(list(OPERANDS)),
    )
)
def test_every_problem_has_a_default_that_fits_and_reads_back(problem):
    tunable = CONV.tunable(problem)
    config = tunable.complete(H100, {})
    assert config == tunable.search_space(H100)[0] == tunable.complete(H100, vars(config))
    assert CONV.plan(problem, H100, config).tiles.accumulator_registers <= 128


def test_a_tuned_config_is_used_for_its_own_pass_only(tmp_path):
    problem = problem_of(spec((512, 7, 7, 64)), spec((3, 3, 64, 64)))
    tunable = CONV.tunable(problem)
    tuned = tunable.search_space(H100)[-1]
    tuning.store_entry(tmp_path / "tuning.json", tuning.entry_for(tunable, H100, tuned, 1.0))
    gradient = CONV.tunable(dataclasses.replace(problem, computes="input_grad"))
    with pk.tuning_cache(tmp_path / "tuning.json"):
        assert tuning.choose(tunable, H100, {}) == (tuned, "cache")
        assert tuning.choose(gradient, H100, {})[1] == "heuristic"
