"""What the simulator predicts for Hopper's default configs, and what lets decoding overlap."""

import functools

import jax
import pytest

import pallas_kernels as pk
from pallas_bench.predict.program import predict
from pallas_kernels.hardware import H100, STATIC_SMEM_BYTES
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import OLD_JAX, compile_clean, spec

pytestmark = pytest.mark.compiles
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)


def weights(kind, k, n):
    if kind in ("bfloat16", "int8"):
        return spec((k, n), kind)
    dtype = "int4" if kind == "int4" else "int8"
    return jax.eval_shape(functools.partial(pk.quantize, dtype=dtype), spec((k, n)))


def predicted_seconds(*args, **options):
    program = compile_clean(functools.partial(pk.matmul, **options), *args)
    prediction = predict(program, H100, warm=False).prediction
    assert prediction["by"] == "simulator"
    return prediction["time_ms"] / 1e3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "packed"])
@pytest.mark.parametrize(("n", "most"), [(12160, 1.15), (5760, 1.35)])
def test_few_rows_take_little_more_than_their_bytes(kind, n, most):
    """A launch's fixed cost is a larger part of the shorter kernel."""
    problem = Problem(64, n, 6144, "bfloat16", "float32", kind)
    seconds = predicted_seconds(spec((64, 6144)), weights(kind, 6144, n), out_dtype="float32")
    most *= 1.02 if OLD_JAX else 1  # JAX 0.11 lowers this kernel to 3.5% more instructions.
    assert seconds <= most * problem.bytes / (H100.sustained_gbps * 1e9)


@pytest.mark.slow
def test_one_row_past_a_wave_costs_little():
    b = spec((8192, 3072))
    whole, past = (predicted_seconds(spec((m, 8192)), b) for m in (2048, 2049))
    assert past <= 1.05 * whole


@pytest.mark.parametrize(("m", "n"), [(2049, 3072), (1025, 16384), (3073, 8192), (3328, 1536)])
def test_the_default_tile_fills_the_last_wave(m, n):
    assert MATMUL.plan(Problem(m, n, 8192, "bfloat16", "bfloat16"), H100).slot_use >= 0.93


def test_a_short_k_still_loads_ahead():
    assert MATMUL.plan(Problem(8192, 8192, 64, "bfloat16", "bfloat16"), H100).stages > 1


@pytest.mark.parametrize("kind", ["bfloat16", SLOW("packed"), SLOW("int4")])
def test_two_blocks_of_a_decoding_layers_matmuls_share_an_sm(kind):
    def layer(x, scale, qkv, out, up, down):
        mixed = pk.norm_matmul(x, pk.RMSNorm(scale), qkv)[:, :4096]
        x = pk.matmul(mixed, out, residual=x)
        return pk.matmul(pk.gated_matmul(x, up, norm=pk.RMSNorm(scale)), down, residual=x)

    shapes = (4096, 12288), (4096, 4096), (4096, 22016), (11008, 4096)
    matrices = [weights(kind, *shape) for shape in shapes]
    program = compile_clean(layer, spec((1, 4096)), spec((4096,)), *matrices)
    assert len(program.kernels) == len(shapes)
    for code in program.kernels:
        smem_bytes = code.geometry.smem_bytes + STATIC_SMEM_BYTES
        limits = H100.arch.block_limits(384, code.registers, smem_bytes)
        assert min(limits.values()) >= 2, (code.registers, smem_bytes)
        has_prologue = "fence.acq_rel.gpu" in code.ptx
        if jax.__version_info__ >= (0, 12) and not has_prologue:
            assert not code.count("MEMBAR.ALL.GPU")
