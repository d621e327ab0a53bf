"""What `pb.emulate` yields and raises, and what it passes on from the process around it."""

import contextlib
import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from pallas_bench.emulator import grid, isa
from pallas_bench.emulator.hazards import NotEmulated
from support import spec

pytestmark = pytest.mark.compiles
ROW = spec((128,), "float32")
X = np.arange(256, dtype="float32")


def on_two_blocks(body, out_type):
    return jax.jit(plgpu.kernel(body, out_type=out_type, grid=(2,), grid_names=("block",)))


def own_part():
    return pl.ds(128 * lax.axis_index("block"), 128)


@functools.partial(on_two_blocks, out_type=spec((256,), "float32"))
def double(x_gmem, out_gmem):
    out_gmem[own_part()] = 2 * x_gmem[own_part()]


@functools.partial(on_two_blocks, out_type=ROW)
def clash(x_gmem, out_gmem):
    out_gmem[...] = x_gmem[own_part()]


def mosaic(body, out_type):
    return plgpu.kernel(body, out_type=out_type)


@pytest.mark.parametrize("make", [mosaic, pl.pallas_call])
def test_a_kernel_with_no_operand(make):
    def fill(out):
        out[...] = jnp.full(128, 7.0)

    with pb.emulate():
        np.testing.assert_array_equal(make(fill, ROW)(), np.full(128, 7.0))


def test_it_yields_launches_counters_and_hazards():
    with pytest.warns(RuntimeWarning, match="race") as warned, pb.emulate(warn="race") as run:
        assert (run.launches, run.counters["global_bytes"], run.hazards) == (0, 0, [])
        double(double(X))
        assert (run.launches, run.counters["global_bytes"], run.hazards) == (2, 4 * X.nbytes, [])
        clash(X), clash(X)
    assert [hazard.kind for hazard in run.hazards] == ["race"] and len(warned) == 1


@pytest.mark.parametrize("later_error", [False, True])
def test_a_hazard_is_raised_by_the_call_and_again_on_leaving(later_error):
    with pytest.raises(pb.Hazard) as on_leaving, pb.emulate() as run:
        with pytest.raises(pb.Hazard, match="race") as inside:
            clash(jnp.asarray(X) + 1)  # XLA may still be computing this input.
        np.testing.assert_array_equal(double(X), 2 * X)
        assert not later_error
    assert [on_leaving.value] == [inside.value] == run.hazards
    jax.effects_barrier()  # It raises if JAX still holds the callback's error.


def test_an_inner_context_keeps_its_hazards_to_itself():
    with pb.emulate() as outer, pytest.raises(pb.Hazard), pb.emulate():
        clash(X)
    assert (outer.launches, outer.hazards) == (0, [])


def test_ctrl_c_is_a_keyboard_interrupt(monkeypatch):
    with pb.emulate():
        double(X)  # JAX has a faster path for later calls.
    monkeypatch.setattr(
        grid.Grid, "run", lambda *_: signal.default_int_handler(signal.SIGINT, None)
    )
    with pytest.raises(KeyboardInterrupt), pb.emulate():
        with contextlib.suppress(Exception):
            double(X)
        pytest.fail("the interrupt was taken for an error")


def test_a_launch_that_is_cut_short_raises_even_if_it_was_caught():
    def body(x, out):
        out[...] = lax.fori_loop(0, 2**30, lambda _, value: value * 0.5 + 1, x[...])

    with (
        pytest.raises(RuntimeError, match="limit of 1,000 warp instructions"),
        pb.emulate(max_instructions=1000),
        contextlib.suppress(Exception),
    ):
        mosaic(body, ROW)(X[:128])


def test_a_refusal_may_be_handled_inside(monkeypatch):
    def refuse(*_):
        raise NotEmulated("no rule")

    monkeypatch.setattr(isa, "decode", refuse)
    with pb.emulate() as run, pytest.raises(pb.Unsupported, match="no rule"):
        mosaic(lambda x, out: out.set(x[...]), ROW)(X[:128])
    assert not run.launches


@pytest.mark.parametrize("make", [mosaic, pl.pallas_call])
def test_subnormals_are_kept(make):
    def body(bits, out):
        value = lax.bitcast_convert_type(bits[...], jnp.float32)
        out[...] = lax.bitcast_convert_type(value + value, jnp.int32)

    bits = np.random.default_rng(0).integers(1, 2**22, 128, "int32")
    with pb.emulate():
        np.testing.assert_array_equal(make(body, spec((128,), "int32"))(bits), 2 * bits)


@pytest.mark.parametrize("to_folder", [False, True])
def test_mosaics_dump_variables_work(to_folder, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    if to_folder:
        monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    with pb.emulate():
        got = mosaic(lambda x, out: out.set(x[...] + 1), ROW)(X[:128])
    np.testing.assert_array_equal(got, X[:128] + 1)
    printed = capfd.readouterr().out
    saved = "".join(file.read_text() for file in tmp_path.glob("*.ptx"))
    assert (printed.count(".entry"), saved.count(".entry")) == (not to_folder, to_folder)
    assert "ptxas info" not in printed


def test_devices_describe_the_card_inside_only():
    device = jax.devices()[0]
    with pb.emulate("a100"):
        assert (device.device_kind, device.compute_capability) == ("NVIDIA A100-SXM4-80GB", "8.0")
        assert (device.core_count, device.shared_memory_per_block_optin) == (108, 163 * 1024)
        assert device.platform == jax.default_backend() == "cpu"
    assert device.device_kind == "cpu" and not hasattr(device, "compute_capability")


def test_lowering_for_cuda_gives_the_real_kernel():
    with pb.emulate():
        text = double.trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "callback" not in text


@pytest.mark.slow
def test_bench_interprets_a_refused_pallas_call_that_was_made_beforehand(monkeypatch):
    def refuse(*_):
        raise NotEmulated("no rule")

    call = pl.pallas_call(lambda x, out: out.set(3 * x[...]), ROW)
    monkeypatch.setattr(isa, "decode", refuse)
    row = pb.bench(call, jnp.asarray(X[:128]), baseline=lambda x: 3 * x, max_time=0.01)[0]
    assert (row.status, row.checked_on) == ("ok", "interpreter")
