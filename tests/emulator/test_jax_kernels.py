"""The Hopper kernels that JAX ships, which are known to give right values on cards.

Three of them break a rule of the PTX ISA. For each, a test adds the missing instruction and shows
that the report goes, so that it is about just that.
"""

import contextlib
import functools
import importlib
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from support import assert_close, normal, wide

pytestmark = pytest.mark.compiles
SIZES = jnp.array([70, 0, 129, 57])
BLOCKS = {"block_m": 64, "block_n": 64, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 2}


def shipped(name):
    return importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu")


def check(kernel, reference, *args, hazards=(), seed=0):
    """The values are right, and exactly these kinds of hazard are reported."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        with pb.emulate("h100", seed, warn=hazards):
            got = jax.jit(kernel)(*args)
    reports = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert {report.split()[0] for report in reports} == set(hazards)
    want = reference(*(x if x.dtype == jnp.int32 else x.astype("float32") for x in args))
    for one, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(one, wide(expected), 2 * float(jnp.finfo(one.dtype).eps))


@contextlib.contextmanager
def after_each(name, addition):
    """Adds an instruction after each call of `plgpu.<name>`."""
    original = getattr(plgpu, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plgpu, name, lambda *args, **kw: (original(*args, **kw), addition())[0])
        yield


@pytest.mark.parametrize("cluster", [None, "M", "N"])
def test_dense_matmul(cluster):
    theirs = shipped("hopper_matmul")
    axis = cluster and theirs.MatmulDimension[cluster]
    config = theirs.TuningConfig(64, 64, 64, 3, cluster_dimension=axis)
    operands = normal(0, (256, 512)), normal(1, (512, 256))
    check(
        lambda a, b: theirs.matmul(a, b, None, config), jnp.matmul, *operands, seed=len(str(axis))
    )


@pytest.mark.parametrize(("cluster", "hazards"), [(None, ["fence"]), ("N", ["fence", "race"])])
def test_mixed_matmul_lacks_a_fence_after_reading_its_int8_stage(cluster, hazards):
    """In a cluster one warp frees the stage, so the barrier in `commit_smem` is missed too."""
    theirs = shipped("hopper_mixed_type_matmul")
    axes = theirs.MatmulDimension
    config = theirs.TuningConfig(
        64, 64, 64, 3, wg_dimension=axes.M, cluster_dimension=cluster and axes[cluster]
    )
    operands = normal(0, (256, 512), "int8"), normal(1, (512, 256))

    def kernel():
        return lambda a, b: theirs.mixed_matmul_kernel(a, b, out_dtype="bfloat16", config=config)

    check(kernel(), jnp.matmul, *operands, hazards=hazards)
    with after_each("wgmma_wait", plgpu.commit_smem):
        check(kernel(), jnp.matmul, *operands)


@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_dot_refills_a_stage_without_waiting_for_its_wgmma(transposed):
    if transposed:
        module = shipped("transposed_ragged_dot")
        theirs, reference = module.transposed_ragged_dot, module.ref_transposed_ragged_dot
    else:
        theirs, reference = shipped("ragged_dot").ragged_dot, jax.lax.ragged_dot
    right = normal(1, (256, 128) if transposed else (4, 256, 128), "float16")
    operands = normal(0, (256, 256), "float16"), right, SIZES

    def kernel():
        return lambda a, b, sizes: theirs(a, b, group_sizes=sizes, **BLOCKS)

    check(kernel(), reference, *operands, hazards=["race"])
    with after_each("wgmma", lambda: plgpu.wgmma_wait(1)):
        check(kernel(), reference, *operands)


def qkv(count):
    return [normal(seed, (1, 256, 2, 64), "float16") / 2 for seed in range(count)]


def plain_attention(causal):
    """JAX's kernel does not scale its scores."""
    return functools.partial(jax.nn.dot_product_attention, scale=1.0, is_causal=causal)


@pytest.mark.parametrize(
    ("name", "causal"),
    [("attention", False), ("attention", True), ("attention_with_pipeline_emitter", False)],
)
def test_attention(name, causal):
    theirs = shipped("attention")
    config = theirs.TuningConfig(64, 64, 2, causal=causal)
    check(lambda *xs: getattr(theirs, name)(*xs, config), plain_attention(causal), *qkv(3))


@pytest.mark.slow
def test_attention_backward_lacks_a_fence_after_reading_its_statistics():
    theirs = shipped("attention")
    blocks = dict.fromkeys(["block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], 64)
    config = theirs.TuningConfig(64, 64, 2, compute_wgs_bwd=2, **blocks)

    def gradients(attend):
        return lambda q, k, v, grad: jax.vjp(attend, q, k, v)[1](grad)

    def kernel():
        return gradients(lambda *xs: theirs.attention(*xs, config))

    check(kernel(), gradients(plain_attention(False)), *qkv(4), hazards=["fence"])
    with after_each("load", plgpu.commit_smem):
        check(kernel(), gradients(plain_attention(False)), *qkv(4))
