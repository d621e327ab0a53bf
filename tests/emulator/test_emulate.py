"""`pb.emulate` on users' own kernels."""

import contextlib
import functools
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.emulator.context import emulating
from pallas_bench.emulator.sampling import Sampling
from pallas_kernels.hardware import H100
from support import assert_close, environment, normal, spec, wide

pytestmark = pytest.mark.compiles
ROW = spec((128,), "float32")
X = jnp.arange(512, dtype="float32")


def blocks(body, out_type, count=4, **options):
    return plgpu.kernel(body, out_type=out_type, grid=(count,), grid_names=("block",), **options)


def own_part(block=None):
    return pl.ds(128 * (lax.axis_index("block") if block is None else block), 128)


def double(x, count=4, **options):
    def body(x_gmem, out_gmem):
        out_gmem[own_part()] = 2 * x_gmem[own_part()]

    return blocks(body, spec(x.shape, x.dtype), count, **options)(x)


def test_jit_vmap_grad_and_loops():
    w = normal(0, (64, 64)) / 8

    def loss(matmul, x):
        return lax.fori_loop(0, 2, lambda _, x: matmul(x, w), x).astype("float32").sum()

    xs = normal(1, (2, 8, 64))
    with pb.emulate("H100"):
        got = jax.jit(jax.vmap(jax.grad(functools.partial(loss, pk.matmul))))(xs)
        np.testing.assert_array_equal(jax.vmap(double)(jnp.stack([X, -X])), [2 * X, -2 * X])
    assert_close(got, wide(jax.grad(functools.partial(loss, jnp.matmul))(xs)), 2**-6)


def test_a_jitted_function_is_emulated_only_inside_the_context():
    """It asks for the interpreter, which does not notice the output that it leaves unwritten."""
    fn = jax.jit(functools.partial(double, count=3, interpret=plgpu.InterpretGPUParams()))
    assert fn(X)[1] == 2
    with pytest.raises(pb.Hazard, match=r"128 values .* never written; .* \(384,\)"), pb.emulate():
        fn(X)
    assert fn(X)[1] == 2
    with pytest.warns(RuntimeWarning, match="never written"), pb.emulate(warn="unwritten"):
        assert np.isnan(fn(X)[384:]).all()


def test_a_hazard_names_its_kind_and_both_lines():
    def body(x_gmem, out_gmem):
        out_gmem[...] = x_gmem[own_part()]

    line = inspect.getsourcelines(body)[1] + 1
    with pytest.raises(pb.Hazard) as caught, pb.emulate():
        blocks(body, ROW, kernel_name="clash")(X)
    hazard = caught.value
    assert (hazard.kind, hazard.kernel, hazard.site) == ("race", "clash", f"{__file__}:{line}")
    assert str(hazard).count(hazard.site) == 2


def test_a_hazard_in_a_gradient_rule_names_the_kernels_line():
    def body(x_gmem, out_gmem):
        out_gmem[own_part()] = x_gmem[own_part()]

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, grad: (blocks(body, ROW)(grad),))
    with pytest.raises(pb.Hazard, match="out of bounds") as caught, pb.emulate():
        jax.jit(jax.grad(lambda x: identity(x).sum()))(X[:128])
    assert caught.value.site == f"{__file__}:{inspect.getsourcelines(body)[1] + 1}"


def test_blocks_may_store_equal_values_but_not_read_what_another_writes():
    def equal(x_gmem, out_gmem):
        out_gmem[...] = x_gmem[own_part(0)]

    def neighbour(x_gmem, out_gmem):
        out_gmem[own_part()] = out_gmem[own_part(3 - lax.axis_index("block"))]

    with pb.emulate():
        np.testing.assert_array_equal(blocks(equal, ROW)(X), X[:128])
    for seed in range(2):
        with pytest.raises(pb.Hazard, match="race"), pb.emulate(seed=seed):
            blocks(neighbour, spec((512,), "float32"))(X)


@pytest.mark.parametrize("way", ["atomic", "tma"])
def test_blocks_add_into_one_output(way):
    def run(total):
        def body(x_gmem, smem):
            if way == "atomic":
                plgpu.atomic_add(total, x_gmem[own_part()])
                return
            smem[...] = x_gmem[own_part()]
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, total, reduction_op="add")
            plgpu.wait_smem_to_gmem(0)

        blocks(body, [], scratch_types=[plgpu.SMEM((128,), "float32")])(X)

    with pb.emulate():
        got = pl.run_state(run)(jnp.ones(128))
    np.testing.assert_array_equal(got, 1 + X.reshape(4, 128).sum(axis=0))


@pytest.mark.parametrize(("awaited", "hazard"), [(4, None), (2, "race"), (5, "deadlock")])
def test_blocks_meet_at_a_semaphore(awaited, hazard):
    def body(x_gmem, parts_gmem, out_gmem):
        semaphore = pl.get_global(plgpu.SemaphoreType.REGULAR)
        parts_gmem[own_part()] = 2 * x_gmem[own_part()]
        pl.semaphore_signal(semaphore)
        pl.semaphore_wait(semaphore, awaited, decrement=False)
        out_gmem[own_part()] = sum(parts_gmem[own_part(block)] for block in range(4))

    kernel = blocks(body, [spec((512,), "float32")] * 2)
    if hazard:
        with pytest.raises(pb.Hazard, match=f"^{hazard}"), pb.emulate():
            kernel(X)
    else:
        with pb.emulate():
            np.testing.assert_array_equal(kernel(X)[1], np.tile(2 * X.reshape(4, -1).sum(0), 4))


@pytest.mark.parametrize(
    ("dtype", "sums"), [("int8", "int32"), ("float8_e4m3fn", "float32"), ("float16", "float16")]
)
def test_wgmma_in_other_types(dtype, sums):
    depth = 128 // jnp.dtype(dtype).itemsize
    a, b = (jnp.round(2 * normal(seed, (64, depth), "float32")) for seed in range(2))
    layout = plgpu.TilingTransform((8, depth)), plgpu.SwizzleTransform(128)

    def body(a_gmem, b_gmem, out_gmem, a_smem, b_smem, barrier):
        plgpu.copy_gmem_to_smem(a_gmem, a_smem, barrier)
        plgpu.copy_gmem_to_smem(b_gmem, b_smem, barrier)
        plgpu.barrier_wait(barrier)

        def multiply(acc):
            plgpu.wgmma(acc, a_smem, b_smem.transpose((1, 0)))
            return acc[...].astype("float32")

        out_gmem[...] = pl.run_scoped(multiply, plgpu.ACC((64, 64), sums))

    stage = plgpu.SMEM((64, depth), dtype, transforms=layout)
    scratch = [stage, stage, plgpu.Barrier(num_arrivals=2)]
    with pb.emulate():
        kernel = plgpu.kernel(body, out_type=spec((64, 64), "float32"), scratch_types=scratch)
        np.testing.assert_array_equal(kernel(a.astype(dtype), b.astype(dtype)), a @ b.T)


@pytest.mark.parametrize(("dtype", "sums"), [("bfloat16", "float32"), ("int8", "int32")])
def test_mma_from_registers(dtype, sums):
    a, b = (jnp.round(4 * normal(seed, (64, 64), "float32")) for seed in range(2))
    layouts = plgpu.Layout

    def body(a_gmem, b_gmem, out_gmem):
        left = plgpu.load(a_gmem, layout=layouts.MMA_LHS(dtype), optimized=False)
        right = plgpu.load(b_gmem.transpose((1, 0)), layout=layouts.MMA_RHS(dtype), optimized=False)
        ones = plgpu.layout_cast(jnp.ones((64, 64), sums), layouts.MMA_ACC(dtype))
        out_gmem[...] = plgpu.mma(ones, left, right)

    lane = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    kernel = plgpu.kernel(body, out_type=spec((64, 64), sums), compiler_params=lane)
    with pb.emulate():
        np.testing.assert_array_equal(kernel(a.astype(dtype), b.astype(dtype)), a @ b.T + 1)


@pytest.mark.parametrize("waits", [True, False])
def test_blocks_of_a_cluster_store_to_each_other(waits):
    x = normal(0, (2, 64, 32), "float32")

    def body(x_gmem, out_gmem, smem, barrier):
        me = lax.axis_index("peer")
        tile = plgpu.load(x_gmem.at[me], layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.async_store_smem(tile, smem, barrier, cluster_idx=1 - me, cluster_dim="peer")
        if waits:
            plgpu.barrier_wait(barrier)
        out_gmem[me] = plgpu.load(smem, layout=plgpu.Layout.WGMMA)

    layout = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)
    kernel = plgpu.kernel(
        body,
        out_type=spec(x.shape, x.dtype),
        scratch_types=[plgpu.SMEM((64, 32), "float32", transforms=layout), plgpu.Barrier()],
        cluster=(2,),
        cluster_names=("peer",),
    )
    with (
        contextlib.nullcontext() if waits else pytest.raises(pb.Hazard, match="race"),
        pb.emulate(),
    ):
        np.testing.assert_array_equal(kernel(x), x[::-1])


FUNCTIONS = {
    "float32": [
        *(jnp.exp, jnp.sin, jnp.cos, jnp.tanh, jnp.round, jax.nn.sigmoid, jnp.abs),
        lambda x: jnp.log(x * x + 1) + jnp.sqrt(jnp.abs(x)) + lax.rsqrt(x * x + 1) + 1 / x,
        lambda x: x.astype("int32") + x.astype("float8_e4m3fn").astype("float32"),
    ],
    "bfloat16": [lambda x: jnp.where(x > 1, x * x, jnp.maximum(-x, 0.5))],
    "int32": [
        lambda x: lax.div(x, 7) + lax.rem(x, (x & 7) + 1) + (x >> 2) + (x << 3) + jnp.minimum(x, 3),
        lambda x: x.astype("int8").astype("float32") + (x.astype("uint32") >> 9).astype("float32"),
    ],
    "int8": [lambda x: x.astype("bfloat16")],
    "int4": [lambda x: x.astype("bfloat16"), lambda x: x],
}


@pytest.mark.parametrize("dtype", FUNCTIONS)
def test_compiled_arithmetic_agrees_with_xlas(dtype):
    x = (normal(0, (1024,), "float32") * (300 if dtype == "int32" else 3)).astype(dtype)
    wanted = [fn(x) for fn in FUNCTIONS[dtype]]

    def body(x_gmem, *out_gmems):
        for out_gmem, fn in zip(out_gmems, FUNCTIONS[dtype], strict=True):
            out_gmem[...] = fn(x_gmem[...])

    with pb.emulate():
        results = plgpu.kernel(body, out_type=[spec(x.shape, w.dtype) for w in wanted])(x)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(wide(got), wide(want), rtol=2e-6, atol=2e-6)


def test_debug_print(capsys):
    def body(x_gmem, out_gmem):
        block = lax.axis_index("block")
        pl.debug_print("block {} has {}", block + 1, x_gmem[block + 5])
        out_gmem[own_part()] = x_gmem[own_part()]

    with pb.emulate():
        blocks(body, spec((256,), "float32"), count=2)(X)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["block 1 has 5.000000", "block 2 has 6.000000"]


def test_a_sample_has_the_ends_and_knows_which_results_it_settles():
    x = jnp.arange(128 * 64, dtype="float32")

    @jax.jit
    def fn():
        parts = double(x, count=64).reshape(64, 128)
        return parts.T, jnp.where(parts > 0, parts, 0), parts.sum()

    with emulating(sampling := Sampling(H100, budget=1)):
        (transposed, _, _), (settled, through_relu, total) = sampling.call(fn)
    assert settled.all(axis=0).sum() == settled.any(axis=0).sum() == 3
    assert settled[:, [0, -1]].all() and not total
    np.testing.assert_array_equal(through_relu.T, settled)
    np.testing.assert_array_equal(transposed[settled], (2 * x).reshape(64, 128).T[settled])


def test_a_sample_gives_up_on_blocks_that_wait_for_each_other():
    def body(x_gmem, out_gmem):
        semaphore = pl.get_global(plgpu.SemaphoreType.REGULAR)
        out_gmem[own_part()] = x_gmem[own_part()]
        pl.semaphore_signal(semaphore)
        pl.semaphore_wait(semaphore, 4, decrement=False)
        out_gmem[own_part()] = 2 * x_gmem[own_part()]

    with emulating(sampling := Sampling(H100, budget=1)):
        _, (settled,) = sampling.call(lambda: blocks(body, spec(X.shape, X.dtype))(X))
    assert sampling.grids[0].clusters_run == 2 and not settled.any()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"card": "interpreter"}, ValueError, "choose from h100"),
        ({"card": "t4"}, ValueError, "no card 't4'"),
        ({"seed": "1"}, TypeError, "seed must be an integer"),
        ({"warn": ["deadlock"]}, ValueError, "race, fence, unwritten"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words), pb.emulate(**arguments):
        pass


def test_it_works_after_jax_has_started_with_no_platform_set():
    script = (
        "import jax.numpy as jnp, pallas_bench as pb, pallas_kernels as pk\n"
        "x = jnp.ones(256)\n"
        "with pb.emulate('h100'): assert pk.sum(x) == 256"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=environment(JAX_PLATFORMS=""))
