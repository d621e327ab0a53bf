"""What only a Hopper card can show about attention. Run with `pytest -m gpu`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_bench.case import impl_named
from pallas_bench.measure import accuracy, inputs
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels import hardware
from pallas_kernels.attention.problem import Problem
from random_attention import assert_all_close, call, draw, expected, operands

pytestmark = pytest.mark.gpu
CASES = load(Origin("attention"), Options())


@pytest.mark.parametrize("config_index", [0, 1, 5])
@pytest.mark.parametrize("name", CASES)
def test_full_size_results_are_right_and_repeat_bit_for_bit(name, config_index, emulated, repeats):
    case = CASES[name].stand_in if emulated else CASES[name]
    config = impl_named(CASES[name], "pallas").tunable.search_space(hardware.current_card())[
        config_index
    ]
    impl = impl_named(case, "pallas")
    given = inputs.make(case, config_index)
    run = jax.jit(functools.partial(impl.fn, config=config))
    first = run(*given)
    assert accuracy.judge(case, first, accuracy.reference_output(case, given)).problem is None
    for _ in repeats:
        assert jax.tree.all(jax.tree.map(jnp.array_equal, run(*given), first))


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_and_configs(seed, emulated):
    problem, config, lengths = draw(seed, longest=400 if emulated else 1500)
    arrays = operands(problem, lengths, seed)
    results = call(problem, True, config=config)(*arrays, lengths)
    assert_all_close(results, expected(*arrays, problem.causal, lengths))


@pytest.mark.parametrize("queries", [1, 2, 7, 16, 17, 200])
def test_a_cache_of_every_length_hides_what_follows(queries):
    problem = Problem(1, queries, 1024, 9, 3, 64, causal=True, cached=True)
    step = call(problem, False)
    for length in np.array([0, 1, 63, 64, 65, 128, 500, 1023, 1024]):
        arrays = operands(problem, length)
        assert_all_close(step(*arrays, length), expected(*arrays, True, length))
