"""What only a Hopper card can show. Run with `pytest -m gpu`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
import random_rows
from pallas_bench.case import impl_named
from pallas_bench.measure import accuracy, clocks, inputs
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels import hardware
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import draw, operands
from support import assert_close, normal, wide

pytestmark = pytest.mark.gpu
CASES = load(Origin("matmul"), Options())


def prepared(full, case, config_index=None, seed=0):
    """`case` under a config of `full`."""
    impl, card = impl_named(full, "pallas"), hardware.current_card()
    config = impl.tunable.complete(card, impl.config)
    if config_index is not None:
        config = impl.tunable.search_space(card)[config_index]
    given = inputs.make(case, seed)
    args = impl.prepare(*given) if impl.prepare else given
    return functools.partial(jax.jit(functools.partial(impl.fn, config=config)), *args), given


@pytest.mark.parametrize("config_index", [None, 1, 3])
@pytest.mark.parametrize("name", CASES)
def test_full_size_results_are_right_and_repeat_bit_for_bit(name, config_index, emulated, repeats):
    case = CASES[name].stand_in if emulated else CASES[name]
    call, given = prepared(CASES[name], case, config_index, seed=config_index or 0)
    first = call()
    expected = accuracy.reference_output(case, given)
    assert accuracy.judge(case, first, expected).problem is None
    assert all(jnp.array_equal(call(), first) for _ in repeats)


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(seed):
    problem, config = draw(seed)
    args, want = operands(problem, seed)
    # Four SMs give each block several tiles, as a large problem would.
    plan = MATMUL.plan(problem, dataclasses.replace(hardware.current_card(), sms=4), config)
    assert_close(execute(plan, *args), want, 2**-7)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("name", random_rows.OPERATIONS)
def test_memory_bound_kernels(name, seed):
    random_rows.check(name, *random_rows.draw(name, seed), run=lambda fn, *args: fn(*args))


def test_a_full_sum_repeats_bit_for_bit(emulated, repeats):
    x = jax.random.normal(jax.random.key(0), (2 ** (21 if emulated else 26) + 3,))
    total = jax.jit(pk.sum)
    first = total(x)
    assert_close(first, np.asarray(wide(x).sum()), least_scale=x.size**0.5)
    assert all(total(x) == first for _ in repeats)


def test_gradients():
    args = normal(0, (1000, 768)) / 16, normal(1, (768, 520)), normal(2, (520,))

    def ours(a, b, bias):
        return pk.matmul(a, b, bias=bias, activation="gelu").astype("float32").sum()

    def plain(a, b, bias):
        return jax.nn.gelu(jnp.matmul(a, b, precision="highest") + bias).sum()

    want = jax.grad(plain, (0, 1, 2))(*(x.astype("float32") for x in args))
    for got, expected in zip(jax.grad(ours, (0, 1, 2))(*args), want, strict=True):
        assert_close(got, np.asarray(expected), 2**-6)


def test_the_clock_against_a_known_load(card, emulated):
    """No card moves bytes above its datasheet rate, and the wall clock encloses the device's."""
    x = jnp.ones(2 ** (22 if emulated else 28), "float32")
    call = clocks.Rotating(jax.jit(jnp.negative).lower(x).compile(), [[x]], carry=0)
    clocks.wall_ms(call, 20)  # To warm up.
    kernels = clocks.traced_kernels(lambda: clocks.wall_ms(call, 4))
    assert len(kernels) == 4 and clocks.profiler_works()
    ms = np.median(clocks.busy_ms(kernels, launches=1))
    assert ms <= 1.1 * clocks.wall_ms(call, 20)
    if card.known:
        assert ms >= 2 * x.nbytes / (card.datasheet_gbps * 1e6)


def test_the_command_times_our_kernel_with_cupti(bench_on_card):
    run = bench_on_card("--suite=matmul", "--benchmark_filter=^f16", "--impls=pallas,xla")
    row = run.row("f16_matmul_m=4096,n=4096,k=4096", "pallas")
    assert (run.status, row["status"], row["interpreted"]) == (0, "ok", False)
    assert (row["clock"], row["cache"], row["launches"]) == ("cupti", "cold", 1)


@pytest.mark.parametrize("suite", ["gpt2", "llama"])
def test_every_row_of_a_language_model_is_right(suite, bench_on_card, emulated):
    some = ["--benchmark_filter=prefill", "--impls=pallas,xla"] if emulated else []
    run = bench_on_card(f"--suite={suite}", "--weights=random:tiny", "--count=200", *some)
    assert {(row["status"], row["interpreted"]) for row in run.rows} == {("ok", False)}, run.stdout
