"""The instructions of Ampere and Blackwell, on kernels that are not ours, and with faults."""

import dataclasses
import functools
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from planting import FIRST, LAST, drop, edit, operand, outcome, record, skip_waits

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.suites.peers.jax_kernels import shipped
from pallas_kernels.hardware import CARDS
from pallas_kernels.hopper.smem import tiled
from support import OLD_JAX, assert_close, normal, spec, wide

pytestmark = pytest.mark.compiles
LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


def test_one_process_compiles_for_several_generations():
    for name in ("a100", "b200", "h100"):
        (kernel,) = compiler.compile_for(CARDS[name], pk.sum, spec((256,))).kernels
        assert kernel.assembled_for == CARDS[name].arch.name


def test_sharded_arguments_compile_for_as_many_cards():
    mesh = jax.sharding.AbstractMesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    rows = jax.P("rows")
    x = jax.ShapeDtypeStruct((256, 256), "float32", sharding=jax.NamedSharding(mesh, rows))
    softmax = jax.shard_map(pk.softmax, in_specs=rows, out_specs=rows)
    program = compiler.compile_for(CARDS["h100"], lambda x: softmax(x).sum(), x, sass=False)
    assert len(program.kernels) == 1 and "all-reduce" in program.hlo


def pipelined_mma(a, b, fence):
    """`emit_pipeline` loads by `cp.async`, or by TMA where there is one."""

    def body(a_ref, b_ref, out_ref):
        def step(_, a_smem, b_smem, acc):
            left = plgpu.load(a_smem, layout=plgpu.Layout.MMA_LHS(a.dtype))
            right = plgpu.load(b_smem, layout=plgpu.Layout.MMA_RHS(a.dtype))
            if fence:
                plgpu.commit_smem()
            return plgpu.mma(acc, left, right)

        specs = [
            plgpu.BlockSpec((64, 32), lambda k: (0, k), transforms=tiled(a.dtype, 64)),
            plgpu.BlockSpec((32, 64), lambda k: (k, 0), transforms=tiled(a.dtype, 128)),
        ]
        zeros = plgpu.layout_cast(jnp.zeros((64, 64)), plgpu.Layout.MMA_ACC(a.dtype))
        out_ref[...] = plgpu.emit_pipeline(
            step, grid=(len(b) // 32,), max_concurrent_steps=3, in_specs=specs, init_carry=zeros
        )(a_ref, b_ref)

    return plgpu.kernel(body, out_type=spec((64, 64), "float32"), compiler_params=LANE)(a, b)


def jax_matmul(collective):
    theirs = shipped("blackwell_matmul_mgpu")
    config = theirs.TuningConfig(128, 64, 64, 2, collective)
    return functools.partial(theirs.matmul_kernel, config=config)


CALLS = {
    "cp.async": ("a100", lambda: functools.partial(pipelined_mma, fence=False), (64, 64, 192)),
    "tma": ("rtx5090", lambda: functools.partial(pipelined_mma, fence=True), (64, 64, 192)),
    "one block": ("b200", lambda: jax_matmul(False), (256, 128, 192)),
    "pair": ("b200", lambda: jax_matmul(True), (512, 256, 192)),
}
# JAX's matmul exits under its last store. In a pair, one warp frees the slot of the next tile's
# number for all four. These add the missing wait and the missing barrier.
WAIT = operand("cp.async.bulk.wait_group", 0)
BARRIER = edit(r"fence.proxy.async::generic.release", r"bar.sync 0; \g<0>")
MENDS = {"one block": [WAIT], "pair": [WAIT, BARRIER]}


@functools.cache
def launch_of(name):
    if name == "pair" and OLD_JAX:
        pytest.skip("JAX 0.11's collective matmul deadlocks on a second tile, as JAX 0.12 notes")
    card, make, (m, n, k) = CALLS[name]
    operands = normal(0, (m, k)), normal(1, (k, n))
    kernel, *rest = record(CARDS[card], make(), *operands, warn=["race"])
    for mend in MENDS.get(name, []):
        kernel = mend(kernel)
    return CARDS[card], operands, (kernel, *rest)


@pytest.mark.parametrize("name", CALLS)
def test_a_sound_matmul_is_right_under_every_schedule(name):
    card, (a, b), (kernel, inputs, right) = launch_of(name)
    assert_close(right[0], wide(a) @ wide(b))
    assert {outcome(card, seed, kernel, inputs, right) for seed in range(1, 6)} == {"missed"}


FAULTS = {
    "no wait for a cp.async": ("cp.async", drop("cp.async.wait_group"), "race"),
    "a wait for too few groups": ("cp.async", operand("cp.async.wait_group", 3), "race"),
    "copies never committed": ("cp.async", drop("cp.async.commit_group"), "race"),
    "no barrier after the wait": ("cp.async", drop(r"bar.sync"), "race"),
    "a misaligned cp.async": (
        "cp.async",
        edit(r"(cp.async.cg\S+\s+\[%\w+)\]", r"\1+8]", FIRST),
        "out of bounds",
    ),
    "ldmatrix not transposed": ("cp.async", edit(r"\.trans"), "wrong"),
    "no proxy fence before a refill": ("tma", drop("fence.proxy.async"), "fence"),
    "no wait for a TMA load": ("tma", skip_waits(""), "race"),
    "a stage refilled under its MMA": ("one block", skip_waits("wait(consumed_barrier"), "race"),
    "an MMA before its stage": ("pair", skip_waits("wait(ab_tma_barrier"), "race"),
    "TMEM read before its commit": ("pair", skip_waits("wait(mma_done_barrier"), "race"),
    "TMEM reused under its loads": ("one block", drop("tcgen05.wait::ld"), "race"),
    "no fence before a TMEM load": ("one block", drop("tcgen05.fence::after"), "fence"),
    "a commit to one block of two": ("pair", operand("tcgen05.commit", 1), "deadlock"),
    "no last commit": ("one block", drop("tcgen05.commit", LAST), "deadlock"),
    "TMEM never freed": ("pair", drop("tcgen05.dealloc"), "launch"),
    "too little TMEM": ("one block", operand("tcgen05.alloc", 64), "out of bounds"),
    "another warp's lanes": (
        "one block",
        edit(r"(tcgen05.ld[^;]*\[%\w+)\]", r"\1+2097152]", FIRST),
        "out of bounds",
    ),
    "an accumulator never cleared": ("pair", operand("tcgen05.mma", 1), "uninitialised"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    name, plant, expected = FAULTS[fault]
    card, _, (kernel, inputs, right) = launch_of(name)
    faulty = plant(kernel)
    for seed in (0, 1):
        assert re.fullmatch(expected, outcome(card, seed, faulty, inputs, right)), f"seed {seed}"


@pytest.mark.slow
@pytest.mark.weekly
def test_jaxs_blackwell_ragged_dot_overwrites_its_peers_accumulator():
    """Its `store_done_barrier` is a block's own, where its matmul's is the cluster's."""
    theirs = shipped("blackwell_ragged_dot_mgpu")
    axis = shipped("blackwell_matmul_mgpu").MatmulDimension.N
    config = theirs.TuningConfig(128, 64, 64, 2, True, 1, axis)
    a, b = normal(0, (512, 192)), normal(1, (4, 192, 128))
    sizes = jnp.array([70, 0, 385, 57])
    two_sms = [types.SimpleNamespace(core_count=2)]

    def kernel(*operands):
        with mock.patch.object(theirs.jax, "local_devices", lambda: two_sms):
            return theirs.ragged_dot_kernel(*operands, config)

    def mended(*operands):
        scoped = pl.run_scoped
        both = plgpu.ClusterBarrier(collective_axes=("x",), num_barriers=2, orders_tensor_core=True)

        def run_scoped(*args, **types):
            return scoped(*args, **types | dict.fromkeys({"store_done_barrier"} & {*types}, both))

        with mock.patch.object(pl, "run_scoped", run_scoped):
            return kernel(*operands)

    with pytest.raises(pb.Hazard, match="tensor memory of block 1"), pb.emulate("b200"):
        jax.block_until_ready(jax.jit(kernel)(a, b, sizes))
    # What is left then: a block exits before its peer's last arrival on that barrier.
    with pytest.warns(RuntimeWarning, match="exits"), pb.emulate("b200", warn=["race"]):
        got = jax.block_until_ready(jax.jit(mended)(a, b, sizes))
    assert_close(got, wide(lax.ragged_dot(a.astype("float32"), b.astype("float32"), sizes)))


@dataclasses.dataclass(frozen=True)
class OneMma:
    """A single `plgpu.tcgen05_mma` of (rows, 128) by (128, 256), with rows for each block."""

    dtype: str = "bfloat16"
    result: str = "float32"
    rows: int = 128
    a_in_tmem: bool = False
    blocks: int = 1

    def __call__(self, a, b):
        pair, width = self.blocks == 2, 256 // self.blocks
        axis, wider = "x" if pair else None, self.result.replace("16", "32")

        def body(a_ref, b_ref, out_ref, a_smem, b_smem, acc, a_tmem, loaded, done, both):
            rank = lax.axis_index("x")
            own = pl.ds(rank * self.rows, self.rows)
            plgpu.copy_gmem_to_smem(a_ref.at[own], a_smem, loaded)
            plgpu.copy_gmem_to_smem(b_ref.at[:, pl.ds(rank * width, width)], b_smem, loaded)
            plgpu.barrier_wait(loaded)
            if self.a_in_tmem:
                plgpu.async_store_tmem(a_tmem, plgpu.load(a_smem, layout=plgpu.Layout.TCGEN05))
                plgpu.commit_tmem()
            if pair:
                plgpu.barrier_arrive(both)
                plgpu.barrier_wait(both)
            left = a_tmem if self.a_in_tmem else a_smem
            plgpu.tcgen05_mma(acc, left, b_smem, done, accumulate=False, collective_axis=axis)
            plgpu.barrier_wait(done)
            out_ref[own] = plgpu.async_load_tmem(acc).astype(wider)

        scratch = [
            plgpu.SMEM((self.rows, 128), self.dtype, transforms=tiled(self.dtype, 128)),
            plgpu.SMEM((128, width), self.dtype, transforms=tiled(self.dtype, 128)),
            plgpu.TMEM((self.rows, 256), self.result, packed=False, collective=pair),
            plgpu.TMEM(a.shape, a.dtype, packed=True) if self.a_in_tmem else None,
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(orders_tensor_core=True),
            plgpu.ClusterBarrier(collective_axes=("x",)) if pair else None,
        ]
        return plgpu.kernel(
            body,
            out_type=spec((len(a), 256), wider),
            scratch_types=scratch,
            cluster=(self.blocks,),
            cluster_names=("x",),
            compiler_params=LANE,
        )(a, b)


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize(
    "mma",
    [
        OneMma(a_in_tmem=True),
        OneMma(rows=64),
        OneMma(rows=64, blocks=2),
        OneMma("float16", "float16"),
        OneMma("float8_e4m3fn"),
        OneMma("int8", "int32"),
    ],
    ids=str,
)
def test_each_form_of_tcgen05_mma(mma):
    a, b = normal(0, (mma.rows * mma.blocks, 128), mma.dtype), normal(1, (128, 256), mma.dtype)
    with pb.emulate("b200"):
        got = jax.jit(lambda a, b: mma(a, b))(a, b)
    assert_close(got, wide(a) @ wide(b), 2e-3 if mma.result == "float16" else 1e-6)
