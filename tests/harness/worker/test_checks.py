"""What the check passes, fails and doubts, as a worker runs it."""

import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
from pallas_bench.execute import planning, selection
from pallas_bench.measure import accuracy, clocks, device, sampling
from pallas_bench.options import Options
from pallas_bench.suites import Origin
from pallas_bench.worker import serve
from support import spec

X = spec((32, 64), "float32")


def double(x):
    return 2 * x


def rows(mine, xla=double, kind="xla", x=X, **fields):
    impls = [pb.Impl("xla", xla)] if xla else []
    case = pb.Case("c", [x], [*impls, pb.Impl("mine", mine, kind=kind)], **fields)
    options = Options(benchmark_repetitions=2, max_time=0.01, cache="warm")
    planner = planning.Planner(device.probe(), options, pathlib.Path())
    (task,) = planner.plan(selection.variants_of(Origin("s"), case)).on_device
    return serve.perform(task, case)


@pytest.mark.parametrize("fields", [{}, {"xla": None, "reference": double}])
def test_a_row_cannot_loosen_its_tolerance_by_returning_a_narrower_type(fields):
    assert rows(lambda x: (2.012 * x).astype("bfloat16"), **fields)[-1].status == "wrong"


def test_without_a_baseline_narrow_inputs_allow_a_narrow_output():
    def wide(x):
        return 3 * x.astype("float32")

    assert rows(lambda x: 3 * x, None, x=spec((64,)), reference=wide)[0].status == "ok"


def test_precision_sets_the_default_tolerance():
    def mine(x):
        return 2 * jax.lax.reduce_precision(x, 8, 10)

    assert [rows(mine, precision=p)[1].status for p in (None, "tf32")] == ["wrong", "ok"]


def test_the_timed_calls_are_checked_too():
    first, calls = [], itertools.count()

    def replays(x):
        first.append(2 * np.asarray(x))
        return first[0]

    def drifts(x):
        return np.asarray(x) * (2 if next(calls) < 2 else 1)

    for mine in (replays, drifts):
        xla, row = rows(mine, kind="host")
        assert (xla.status, row.status, row.time_ms, row.speedup) == ("ok", "wrong", None, None)
        assert row.message.startswith("after timing")


TYPES = {
    "complex64": jnp.fft.fft,
    "float8_e4m3fn": lambda x: x.astype("float8_e4m3fn"),
    "float4_e2m1fn": lambda x: x.astype("float4_e2m1fn"),
    "int4": lambda x: x.astype("int4"),
    "uint32": lambda x: (x > 0).astype("uint32") + jnp.uint32(2**32 - 2),
    "bool": lambda x: x > 0,
    "key": lambda x: jax.vmap(jax.random.key)((x[0] > 0).astype("uint32")),
}


@pytest.mark.parametrize("name", TYPES)
def test_every_type_passes_when_right_and_fails_when_wrong(name):
    fn = TYPES[name]
    assert [row.status for row in rows(lambda x: fn(-x), fn)] == ["ok", "wrong"]


def test_the_imaginary_part_counts():
    assert rows(lambda x: jnp.fft.fft(x).conj(), jnp.fft.fft)[1].status == "wrong"


def test_64_bit_outputs_are_held_to_64_bits():
    with jax.enable_x64():
        x = jnp.linspace(1e100, 2e100, 64)
        case = pb.Case("c", [spec((64,), "float64")], [pb.Impl("xla", jnp.sqrt)])
        want = accuracy.reference_output(case, [x])
        assert accuracy.judge(case, jnp.sqrt(x), want).problem is None
        assert accuracy.judge(case, jnp.sqrt(x) * (1 + 1e-9), want).problem
        exact, large = pb.Case("c", [], case.impls, tolerance=0), jnp.array([5, 2**60])
        assert f"(1,): {2**60 + 1}" in accuracy.judge(exact, large.at[1].add(1), large).problem


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: jnp.log(x).sum(-1), "all NaN"),
        (lambda x: (x, jnp.full(3, jnp.inf)), "output[1] is all NaN or infinity"),
        (jnp.zeros_like, "zeros would pass"),
        (lambda x: x[:0], "empty"),
        (lambda x: (x, 0 * x), None),
    ],
)
def test_a_reference_that_proves_nothing_is_flagged(fn, words):
    row = rows(fn, fn)[1]
    assert [words in doubt for doubt in row.doubts] == ([True] if words else [])
    assert set(row.doubts) <= set(row.warnings)


@pytest.mark.parametrize("value", [40.0, np.nan, 3.001])
def test_a_wrong_row_names_the_output_the_index_and_both_values(value):
    case = pb.Case("c", [], [pb.Impl("xla", double)], tolerance=1e-5)
    want = {"loss": jnp.ones(()), "grads": [jnp.full((2, 40, 70), 3.0)]}
    got = want | {"grads": [want["grads"][0].at[1, 17, 65].set(value)]}
    said = f"output['grads'][0] at (1, 17, 65): {np.float32(value):.9g}, where the reference has 3"
    assert accuracy.judge(case, got, want).problem.endswith(said)


def test_each_part_of_the_output_may_have_its_own_tolerance():
    def parts(first, second):
        return lambda x: (first * x, [second * x])

    assert rows(parts(1.05, 1), parts(1, 1), tolerance=(0.1, 0.01))[1].status == "ok"
    assert rows(parts(1, 1.05), parts(1, 1), tolerance=(0.1, 0.01))[1].status == "wrong"


@pytest.mark.parametrize(("slow_calls", "median", "flagged"), [(50, 1, False), (84, 1, True)])
def test_a_slow_start_is_waited_out_or_flagged(monkeypatch, slow_calls, median, flagged):
    now, made = [0.0], itertools.count()

    def call():
        now[0] += 0.02 if next(made) < slow_calls else 0.001

    for module in (clocks, sampling):
        monkeypatch.setattr(module, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    times = {"warmup_seconds": 0.02, "block_seconds": 0.01, "max_seconds": 0.5}
    schedule = sampling.Schedule(clock="wall", rounds=50, on_gpu=False, seed=0, **times)
    sampling.sample([series := sampling.Series(call, lambda: None)], schedule)
    assert np.median(series.samples_ms) == pytest.approx(median)
    assert bool(sampling.drift(series.samples_ms)) == flagged
