"""The simulator on whole kernels: against the emulator's counts, and against what a card allows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

import pallas_kernels as pk
from pallas_bench.codegen import compiler, launches
from pallas_bench.emulator.context import Emulation, emulating
from pallas_bench.predict import pallas
from pallas_bench.predict.values import Operands
from pallas_bench.simulator import census, constants, launch, workload
from pallas_bench.simulator.result import Buffer, NotSimulated
from pallas_kernels.hardware import CARDS, H100
from support import normal, spec

pytestmark = pytest.mark.compiles


def compiled(card, fn, *args):
    """Returns the one Pallas kernel of a function, and its buffers."""
    program = compiler.compile_for(card, fn, *args, sass=False)
    (call,) = (x for x in launches.listed(program.hlo) if x.is_pallas)
    values = Operands(program.jaxpr, lambda: jax.tree.leaves(args))
    shapes = [x.shape for x in call.operands]
    operands = enumerate(call.operands)
    buffers = [Buffer(x.bytes, functools.partial(values.of, shapes, i)) for i, x in operands]
    buffers += [Buffer(x.bytes) for x in call.results]
    return pallas.codes_by_launch(program)[call.name], buffers


def simulate(card, fn, *args, warm=False):
    return launch.simulate(*compiled(card, fn, *args), card, warm)


def total(simulation, counter):
    return sum(line[counter] for line in simulation.counts.values())


@pytest.mark.parametrize("name", ["h100", "a100", "b200"])
def test_a_large_matmul_keeps_the_tensor_cores_busy_and_no_more(name):
    card, size = CARDS[name], 4096
    run = simulate(card, pk.matmul, spec((size, size)), spec((size, size)))
    peak = constants.flops_per_cycle(card) * card.sms * card.boost_ghz * 1e9
    least = 2 * size**3 / peak
    assert least < run.seconds < 2 * least
    # The power limit lengthens each cycle, so the cores are busy for longer than at their peak.
    assert least / run.seconds < run.busy["tensor cores"] + 0.02 <= 1.02
    assert run.low < run.seconds < run.high
    assert "MMA" in run.roles[0].name
    for role in run.roles:
        assert sum(stall.share for stall in role.stalls) == pytest.approx(1)
        assert "/pallas_kernels/" in role.stalls[0].site and "emit.py" not in role.stalls[0].site


@pytest.mark.parametrize("name", ["h100", "a100"])
def test_it_counts_the_bytes_that_the_emulator_moves(name):
    a, b = normal(0, (256, 256)), normal(1, (256, 128))
    with emulating(emulation := Emulation(CARDS[name])):
        jax.block_until_ready(pk.matmul(a, b))
    run = simulate(CARDS[name], pk.matmul, a, b)
    assert total(run, "global_bytes") == emulation.tally.totals["global_bytes"]


def test_a_streaming_kernel_takes_as_long_as_its_bytes_unless_they_are_in_l2():
    large, small = spec((2**16, 4096)), spec((1024, 4096))
    run = simulate(H100, pk.softmax, large)
    assert run.limit == "HBM" and total(run, "global_bytes") == pytest.approx(2**30)
    assert 0.8 < 2**30 / run.seconds / (H100.datasheet_gbps * 1e9) < 0.95
    warm, cold = (simulate(H100, pk.softmax, small, warm=x) for x in (True, False))
    assert warm.busy["HBM"] == 0 and warm.seconds < cold.seconds


def test_a_trace_that_is_cut_short_gives_the_time_of_a_whole_one(monkeypatch):
    kernel = compiled(H100, pk.matmul, spec((4096, 4096)), spec((4096, 4096)))
    times = []
    for steps in (5_000, 10**6):
        monkeypatch.setattr(workload, "MAX_EVENTS", steps)
        times.append(launch.simulate(*kernel, H100, False).seconds)
    assert times[0] != times[1] and times[0] == pytest.approx(times[1], rel=0.03)


def test_a_grouped_matmul_takes_as_long_as_its_groups_need():
    x, w = spec((8192, 1024)), spec((4, 1024, 2048))
    full, half = (
        simulate(H100, pk.ragged_dot, x, w, np.array(sizes, np.int32))
        for sizes in ([2048] * 4, [2048, 0, 2048, 0])
    )
    assert 0.45 < half.seconds / full.seconds < 0.8
    with pytest.raises(NotSimulated, match="values that are not known"):
        simulate(H100, pk.ragged_dot, x, w, spec((4,), "int32"))


def test_a_sample_of_a_grid_with_empty_blocks_gives_the_time_of_the_whole_grid(monkeypatch):
    card, sizes = CARDS["a100"], np.array([4] * 16 + [0] * 16, np.int32)
    config = pk.MatmulConfig(tile_m=16, tile_n=64, tile_k=64, stages=4)
    dot = functools.partial(pk.ragged_dot, config=config)
    kernel = compiled(card, dot, spec((64, 512)), spec((32, 512, 4096)), sizes)
    times = []
    for lanes in (2**13, 2**19):
        monkeypatch.setattr(census, "SAMPLE_LANES", (lanes,))
        times.append(launch.simulate(*kernel, card, False).seconds)
    assert times[0] != times[1] and times[0] == pytest.approx(times[1], rel=0.07)


def triton_sum_of_tiles(a, b, rows_first):
    """Adds every tile of `a` to every tile of `b`. The grid's order decides what L2 can keep."""
    tile, tiles_a, tiles_b = a.shape[1], a.shape[0], b.shape[0]

    def body(a_ref, b_ref, out_ref):
        out_ref[...] = jnp.sum(a_ref[...] * b_ref[...], keepdims=True)

    def place(x, y):
        return (x, y) if rows_first else (y, x)

    return pl.pallas_call(
        body,
        out_shape=spec((tiles_a, tiles_b), "float32"),
        grid=place(tiles_a, tiles_b),
        in_specs=[
            pl.BlockSpec((1, tile), lambda *at: (place(*at)[0], 0)),
            pl.BlockSpec((1, tile), lambda *at: (place(*at)[1], 0)),
        ],
        out_specs=pl.BlockSpec((1, 1), place),
        compiler_params=pltriton.CompilerParams(),
    )(a, b)


def test_a_grid_order_that_streams_an_array_again_and_again_is_bound_by_hbm():
    few, many = spec((16, 2**14), "float32"), spec((1024, 2**14), "float32")
    good, bad = (
        simulate(CARDS["a100"], functools.partial(triton_sum_of_tiles, rows_first=x), few, many)
        for x in (True, False)
    )
    assert total(good, "global_bytes") == total(bad, "global_bytes")
    assert bad.limit == "HBM" and bad.seconds > 1.3 * good.seconds


def triton_copy(x, live, stride=1, branch=False):
    """Copies every `stride`th value of each row before `live[0]`, under a mask or a branch."""
    rows, width = x.shape[0], x.shape[1] // stride

    def body(x_ref, live_ref, out_ref):
        row = pl.program_id(0)
        source, wanted = x_ref.at[row, jnp.arange(width) * stride], row < live_ref[0]
        if branch:
            pl.when(wanted)(lambda: pltriton.store(out_ref.at[row], jnp.exp(source[...])))
        else:
            out_ref[row] = pltriton.load(source, mask=jnp.full(width, wanted), other=0)

    out, params = spec((rows, width), x.dtype), pltriton.CompilerParams()
    return pl.pallas_call(body, out_shape=out, grid=(rows,), compiler_params=params)(x, live)


ROWS = spec((4096, 4096), "float32")
ROWS_BYTES = 4 * 4096**2


def test_a_mask_counts_by_its_values_or_else_as_all_true():
    known, unknown = np.array([1024], np.int32), spec((1,), "int32")
    moved = [total(simulate(H100, triton_copy, ROWS, x), "global_bytes") for x in (known, unknown)]
    assert moved[0] < 1.5 * ROWS_BYTES and moved[1] == pytest.approx(2 * ROWS_BYTES, rel=0.05)


def test_blocks_that_skip_their_work_move_nothing():
    run = simulate(H100, functools.partial(triton_copy, branch=True), ROWS, np.int32([1024]))
    assert total(run, "global_bytes") == pytest.approx(ROWS_BYTES / 2, rel=0.1)


def test_a_strided_load_takes_as_long_as_its_whole_sectors():
    run = simulate(H100, functools.partial(triton_copy, stride=8), ROWS, np.int32([4096]))
    assert run.seconds > ROWS_BYTES / (H100.datasheet_gbps * 1e9)


def test_a_store_that_comes_after_the_trace_ends_is_counted(monkeypatch):
    kernel = compiled(H100, pk.matmul, spec((2048, 2**15)), spec((2**15, 2048)))
    moved = []
    for events in (1_000, 10**6):
        monkeypatch.setattr(workload, "MAX_EVENTS", events)
        moved.append(total(launch.simulate(*kernel, H100, False), "global_bytes"))
    assert moved[0] == pytest.approx(moved[1], rel=1e-4)


def triton_loop(x, keep_going):
    def body(x_ref, out_ref):
        out_ref[...] = jax.lax.while_loop(keep_going, lambda v: v * 0.5, x_ref[...])

    return pl.pallas_call(body, out_shape=x, compiler_params=pltriton.CompilerParams())(x)


def test_a_loop_on_the_data_is_refused_by_name():
    fn = functools.partial(triton_loop, keep_going=lambda v: jnp.max(v) > 1)
    with pytest.raises(NotSimulated, match=r"its branches depend on .*`ld\.shared"):
        simulate(H100, fn, spec((1024,), "float32"))


def test_a_kernel_that_runs_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(census, "MAX_BLOCKS_RUN", 100)
    with pytest.raises(NotSimulated, match="more than 100 basic blocks"):
        simulate(H100, pk.matmul, spec((4096, 4096)), spec((4096, 4096)))


def test_an_instruction_without_a_model_is_refused_by_name():
    code, buffers = compiled(H100, pk.matmul, spec((4096, 4096)), spec((4096, 4096)))
    sparse = dataclasses.replace(code, ptx=code.ptx.replace("mma_async.", "mma_async.sp."))
    with pytest.raises(NotSimulated, match=r"no model of `wgmma\.mma_async\.sp"):
        launch.simulate(sparse, buffers, H100, False)
