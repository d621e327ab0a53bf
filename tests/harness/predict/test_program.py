"""A program's prediction adds up its launches. The simulator is replaced by one that records."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

import pallas_kernels as pk
from pallas_bench.codegen import compiler, launches
from pallas_bench.predict import pallas, program
from pallas_bench.results import outlook
from pallas_bench.simulator.result import NotSimulated, Role, Simulation, Stall
from pallas_kernels.hardware import H100
from support import spec

pytestmark = pytest.mark.compiles

SITE = f"{__file__}:3"
STALLS = [Stall("loads", SITE, 0.99), Stall("a barrier", SITE, 0.01)]
SIMULATION = Simulation(
    1e-3, 0.9e-3, 1.2e-3, True, "HBM", {"HBM": 0.9}, [Role("all", STALLS)], {SITE: {"barriers": 2}}
)


@pytest.fixture
def simulate(monkeypatch):
    """Makes a function the simulator, and returns the list that gets the arguments of its calls."""
    monkeypatch.setattr(pallas, "_outcomes", {})

    def install(outcome=lambda buffers: SIMULATION):
        calls = []

        def recorded(code, buffers, card, warm):
            calls.append((buffers, warm))
            return outcome(buffers)

        monkeypatch.setattr(pallas.simulator, "simulate", recorded)
        return calls

    return install


def compiled(fn, *args):
    return compiler.compile_for(H100, fn, *args, sass=False)


def triton_increment(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    block = pl.BlockSpec((16, 256), lambda i: (i, 0))
    options = {"in_specs": [block], "out_specs": block, "compiler_params": triton.CompilerParams()}
    return pl.pallas_call(kernel, x, grid=(len(x) // 16,), **options)(x)


@pytest.mark.parametrize("kernel", [pk.softmax, triton_increment])
def test_each_call_finds_its_own_code_among_kernels_of_one_name(kernel):
    def fn(flag, a, b, c, d, e):
        for _ in range(2):
            e = kernel(e)
        b = lax.fori_loop(0, 3, lambda _, x: kernel(x), b + e[0, 0])
        c, d = lax.cond(flag, lambda: (kernel(c), d), lambda: (c, kernel(d)))
        return kernel(a + b[0, 0]), c, d

    # Both kernels have a block for each 16 rows.
    built = compiled(fn, spec((), "bool"), *(spec((16 * n, 256)) for n in range(1, 6)))
    codes, calls = pallas.codes_by_launch(built), launches.pallas_calls(built.hlo)
    assert len(calls) == 6 and len(set(map(id, codes.values()))) == 5
    for name, call in calls.items():
        assert 16 * codes[name].geometry.grid[0] == call.arrays[0].shape[0]


def test_a_kernel_in_a_loop_is_simulated_once_and_counted_each_time(simulate):
    calls = simulate()
    built = compiled(lambda x: lax.fori_loop(0, 7, lambda _, x: pk.softmax(x), x), spec((16, 256)))
    prediction, counts = program.predict(built, H100, warm=False)
    assert program.predict(built, H100, warm=False) == (prediction, counts) and len(calls) == 1
    assert [buffer.bytes for buffer in calls[0][0]] == [2 * 16 * 256] * 2

    ours, xla = prediction["kernels"]
    assert (ours["launches"], ours["time_ms"], ours["high_ms"]) == pytest.approx((7, 7, 8.4))
    assert (ours["by"], xla["by"], prediction["by"]) == ("simulator", "model", "simulator")
    assert prediction["time_ms"] == pytest.approx(7 + xla["time_ms"])
    assert (prediction["limit"], prediction["checked"]) == ("HBM", True)
    assert [(x["cause"], x["source"]) for x in ours["stalls"]] == [("loads", "import json")]
    assert counts[SITE]["barriers"] == 14
    assert json.loads(json.dumps(prediction, allow_nan=False)) == prediction


def test_a_kernel_that_reads_a_fresh_intermediate_is_warm(simulate):
    calls = simulate()
    program.predict(
        compiled(lambda x: pk.softmax(pk.softmax(x)), spec((16, 256))), H100, warm=False
    )
    assert [warm for _, warm in calls] == [False, True]


def test_a_simulation_that_read_values_is_not_used_for_other_values(simulate):
    class Values:
        def __init__(self, value):
            self.value = value

        def of(self, shapes, index):
            assert (shapes, index) == (((16, 256),), 0)
            return np.array(self.value)

    seen = []
    simulate(lambda buffers: seen.append(buffers[0].values()) or SIMULATION)
    for value in (1, 2):
        program.predict(
            compiled(pk.softmax, spec((16, 256))), H100, warm=False, values=Values(value)
        )
    assert seen == [1, 2]


def test_a_refused_kernel_gets_the_roofline_of_the_flops_that_are_left(simulate):
    def refuse(buffers):
        raise NotSimulated("it uses frobnicate")

    simulate(refuse)
    built = compiled(lambda x, w: pk.softmax(x @ w), spec((16, 256)), spec((256, 256)))
    one_ms = round(H100.sustained_tflops * 1e9)
    flops = 2 * 16 * 256 * 256 + one_ms
    prediction, counts = program.predict(built, H100, warm=False, flops=flops, precision="bf16")
    kernel = prediction["kernels"][0]
    assert kernel["time_ms"] == pytest.approx(1, rel=1e-9) and kernel["limit"] == "tensor cores"
    assert kernel["high_ms"] > 5 * kernel["low_ms"]
    assert kernel["refused"] == prediction["refused"] == "it uses frobnicate"
    assert (prediction["by"], prediction["checked"], counts) == ("model", False, None)


def test_a_loop_with_run_time_trips_is_compared_with_nothing():
    def fn(x, trips):
        return lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x)

    built = compiled(fn, spec((1024, 1024)), spec((), "int32"))
    prediction = program.predict(built, H100, warm=False).prediction
    assert "run time" in prediction["refused"] and outlook.time_ms(prediction) is None
    assert prediction["high_ms"] > 50 * prediction["time_ms"]


def test_xlas_many_launches_share_a_few_lines():
    def fn(x, *weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    built = compiled(fn, spec((64, 64)), *(spec((64 * n, 64 * n + 64)) for n in range(1, 8)))
    prediction = program.predict(built, H100, warm=False).prediction
    kernels = prediction["kernels"]
    assert len(kernels) == program.MAX_XLA_KERNELS + 1
    assert sum(kernel["launches"] for kernel in kernels) == launches.count(built.hlo).launches
    assert sum(kernel["time_ms"] for kernel in kernels) == pytest.approx(prediction["time_ms"])


@pytest.mark.compiles
def test_a_kernel_with_quantised_weights_counts_as_unchecked():
    x, w = spec((256, 1024)), spec((1024, 1024))
    plain, narrow = (
        program.predict(compiled(pk.matmul, x, weights), H100, warm=False).prediction
        for weights in (w, spec(w.shape, "int8"))
    )
    assert plain["checked"] and not narrow["checked"]
    assert narrow["high_ms"] / narrow["low_ms"] > 1.2 * plain["high_ms"] / plain["low_ms"]


@pytest.mark.compiles
def test_a_range_stops_at_the_datasheets_bandwidth():
    found = program.predict(compiled(pk.softmax, spec((2**16, 4096))), H100, warm=False)
    assert 2**30 / found.prediction["low_ms"] / 1e6 == pytest.approx(H100.datasheet_gbps, rel=0.01)
