"""TMA's proxy rules, copies between blocks, and the modes that move rows from anywhere."""

import json

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import instruction_runs as runs
import pallas_bench as pb
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels.hardware import H100

spec = jax.ShapeDtypeStruct
X = np.arange(64, dtype=np.uint32)
SIGNAL = "mbarrier::complete_tx::bytes"
START = """mov.u32 lane, %laneid; setp.ne.u32 p, lane, 0; @p exit; mov.u32 u, %cluster_ctarank;
mbarrier.init.shared.b64 [smem+128], 1; barrier.cluster.arrive; barrier.cluster.wait;"""
EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [smem+128], 16;"
WAIT = "mbarrier.try_wait.parity.shared.b64 p, [smem+128], 0;"
LOAD = f"{EXPECT} cp.async.bulk.shared::cta.global.{SIGNAL} [smem], [out], 16, [smem+128];"
STORE = """cp.async.bulk.global.shared::cta.bulk_group [out], [smem+16], 16;
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
FILL = "st.shared.v4.b32 [smem+16], {7, 7, 7, 7}; fence.proxy.async.shared::cta;"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def in_place(code, seed, blocks=1):
    """Runs the code in one lane of each block of a cluster, with `out` starting as `X`."""
    sizes = f"i32 {blocks}, i32 1, i32 1"
    host = runs.HOST.replace("i32 1, i32 1, i32 1, i32 0, i32 0, i32 0", f"{sizes}, {sizes}")
    text = runs.module(START + code, "sm_90a")
    kernel = Kernel(text, "Used 32 registers", host, 1, [spec(X.shape, X.dtype)], {0: 0})
    return Emulation(H100, seed).launch(kernel, [X])[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_store_after_an_awaited_load_of_the_same_bytes_needs_no_global_fence(seed):
    assert in_place(FILL + LOAD + WAIT + STORE, seed)[:5].tolist() == [7, 7, 7, 7, 4]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "faulty", "mended"),
    [
        ("race", FILL + LOAD + STORE + WAIT, FILL + LOAD + WAIT + STORE),
        (
            "race",
            f"{LOAD} st.global.b32 [out], 9; {WAIT}",
            f"{LOAD} {WAIT} st.global.b32 [out], 9;",
        ),
        (
            "fence",
            f"st.global.b32 [out], 9; fence.proxy.async.shared::cta; {LOAD} {WAIT}",
            f"st.global.b32 [out], 9; fence.proxy.async.global; {LOAD} {WAIT}",
        ),
        (
            "fence",
            f"{FILL} ld.global.b32 d, [out]; st.global.b32 [out+32], d; {STORE}",
            f"{FILL} ld.global.b32 d, [out]; st.global.b32 [out+32], d; fence.proxy.async; {STORE}",
        ),
    ],
    ids=["store under a load", "write under a load", "write then load", "read then store"],
)
def test_a_real_fault_in_global_memory_is_reported(kind, faulty, mended, seed):
    in_place(mended, seed)
    with pytest.raises(pb.Hazard, match="output 0") as caught:
        in_place(faulty, seed)
    assert caught.value.kind == kind


@pytest.mark.parametrize("seed", range(6))
def test_any_block_that_receives_a_multicast_may_overwrite_its_source(seed):
    load = f"cp.async.bulk.shared::cluster.global.{SIGNAL}.multicast::cluster"
    code = f"""{FILL} {EXPECT} {SYNC} setp.eq.u32 q, u, 0;
    @q {load} [smem], [out], 16, [smem+128], 3;
    {WAIT} @q bra END; {STORE} END: {SYNC}"""
    assert in_place(code, seed, blocks=2)[0] == 7


def exchange(opcode, fence="fence.proxy.async;", meanwhile="", to="t", end=SYNC):
    """Each block sends 10 + its rank onto the other's 100, and stores what it then has."""
    return f"""add.u32 d, u, 10; st.shared.v4.b32 [smem+16], {{d, d, d, d}};
    st.shared.v4.b32 [smem], {{100, 100, 100, 100}}; {fence} {EXPECT} {SYNC}
    xor.b32 t, u, 1; mapa.shared::cluster.u32 a, smem, {to};
    {opcode} [a], [smem+16], 16, [a+128]; {meanwhile} {WAIT}
    ld.shared.b32 d, [smem+12]; mad.wide.u32 out, u, 4, out; st.global.b32 [out], d; {end}"""


COPY = f"cp.async.bulk.shared::cluster.shared::cta.{SIGNAL}"
ADD = f"cp.reduce.async.bulk.shared::cluster.shared::cta.{SIGNAL}.add.u32"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("opcode", "expected"), [(COPY, [11, 10]), (ADD, [111, 110])])
def test_blocks_exchange_their_shared_memory(opcode, expected, seed):
    assert in_place(exchange(opcode), seed, blocks=2)[:2].tolist() == expected


@pytest.mark.parametrize("opcode", [COPY, ADD])
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("fence", {"fence": ""}),
        ("race", {"meanwhile": "st.shared.b32 [smem+16], 0;"}),
        ("race", {"end": ""}),
        ("out of bounds", {"to": "u"}),
    ],
    ids=["no fence", "source overwritten", "early exit", "to itself"],
)
def test_a_faulty_exchange_is_reported(opcode, kind, fault):
    for seed in range(6):
        with pytest.raises(pb.Hazard) as caught:
            in_place(exchange(opcode, **fault), seed, blocks=2)
        assert caught.value.kind == kind


@pytest.mark.compiles
def test_rows_are_gathered_and_scattered():
    x, rng = np.arange(64 * 32, dtype="f4").reshape(64, 32), np.random.default_rng(0)
    sources, targets = rng.integers(-2, 68, 64, "i4"), rng.permutation(64).astype("i4")
    sources[:2] = -1, 64  # Rows outside the tensor read as zeros.

    def body(x, sources, targets, out, smem, loaded):
        def rows(ref):
            return plgpu.load(ref, layout=plgpu.Layout.TMA_INDICES, optimized=False)

        plgpu.copy_gmem_to_smem(x.at[rows(sources)], smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(smem, out.at[rows(targets)])
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
    with pb.emulate("b200"):
        out = plgpu.kernel(body, out_type=spec(x.shape, x.dtype), scratch_types=scratch)(
            x, sources, targets
        )
    inside = (sources >= 0) & (sources < 64)
    np.testing.assert_array_equal(out[targets], x[sources % 64] * inside[:, None])


@pytest.mark.compiles
@pytest.mark.skipif(not hasattr(plgpu, "im2col_ref"), reason="this JAX has no im2col copies")
def test_im2col_reads_one_pixel_of_each_window():
    x = np.arange(1, 1 + 2 * 5 * 7 * 32, dtype="f4").reshape(2, 5, 7, 32)
    window, padding, first, rows = (3, 2), ((1, 1), (0, 2)), 21, 64  # It runs past the last image.

    def body(x, start, out, smem, loaded):
        view = plgpu.im2col_ref(x, window_shape=window, padding=padding)
        plgpu.copy_gmem_to_smem(view.at[pl.ds(start[0], rows), 2, 1, :], smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(smem, out)
        plgpu.wait_smem_to_gmem(0)

    swizzled = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)
    scratch = [plgpu.SMEM((rows, 32), x.dtype, transforms=swizzled), plgpu.Barrier()]
    with pb.emulate("h100"):
        out = plgpu.kernel(body, out_type=spec((rows, 32), x.dtype), scratch_types=scratch)(
            x, np.int32([first])
        )
    pixels = np.pad(x, ((0, 1), *padding, (0, 0)))[:, 2:, 1:].reshape(-1, 32)
    np.testing.assert_array_equal(out, pixels[first : first + rows])


@pytest.mark.compiles
def test_mosaics_profiler_runs_with_a_warning_that_it_gives_no_times(tmp_path, caplog):
    def body(x, out):
        with jax.named_scope("add"):
            out[...] = x[...] + 1

    x = np.ones(128, "f4")
    params = plgpu.CompilerParams(profile_space=8, profile_dir=str(tmp_path))
    with pb.emulate("h100"):
        out = plgpu.kernel(body, out_type=spec(x.shape, x.dtype), compiler_params=params)(x)
        jax.effects_barrier()
    np.testing.assert_array_equal(out, x + 1)
    (trace,) = tmp_path.iterdir()
    assert "add" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert "are not times" in caplog.text
