"""Faults that only the compiled code had, at the H100's default configs, run in the emulator."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
import random_calls
import random_convs
import random_rows
from pallas_bench.emulator.context import emulating
from pallas_bench.emulator.sampling import Sampling
from pallas_kernels import op
from pallas_kernels.conv.api import problem_of, run_pass
from pallas_kernels.conv.problem import OPERANDS
from pallas_kernels.hardware import H100
from support import assert_close, normal, spec, wide

pytestmark = pytest.mark.compiles


def emulated(fn, *args):
    with pb.emulate("h100"):
        return jax.jit(fn)(*args)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "weights"),
    [
        ((2, 72, 16), (2, 16, 16), "bfloat16"),
        ((32, 4096), (4096, 16), "bfloat16"),
        ((1, 4096), (4096, 128), "int8"),
        ((100, 4096), (4096, 64), "packed"),
    ],
)
def test_a_narrow_output_is_not_overwritten_by_an_overhang(a_shape, b_shape, weights):
    a, b = normal(0, a_shape), normal(1, b_shape, weights.replace("packed", "int8"))
    right = pk.quantize(b) if weights == "packed" else b
    assert_close(emulated(pk.matmul, a, right), wide(a) @ wide(b))


def test_a_narrow_kernel_gradient_is_not_overwritten_by_an_overhang():
    problem = problem_of(spec((1, 32, 32, 16), "float32"), spec((3, 3, 16, 16), "float32"))
    (grad, x, kernel), answers = (each.values() for each in random_convs.arrays(problem))
    got = emulated(lambda kernel: jax.vjp(lambda k: pk.conv2d(x, k), kernel)[1](grad)[0], kernel)
    assert_close(got, list(answers)[2], 2**-9)


@pytest.mark.parametrize(
    ("image", "kernel", "computes", "fields"),
    [
        # A tile overhangs a 1x1 window, into a tap whose shift was misaligned.
        ((17, 4, 3, 24), (1, 1, 24, 128), "kernel_grad", {"tiling": "pixels", "tile_m": 128}),
        # A tile is as wide as all an image's pixels together, and was stored over them.
        ((150, 2, 1, 7), (3, 3, 7, 8), "input_grad", {"tiling": "images", "tile_n": 16}),
        ((70, 1, 2, 8), (3, 3, 8, 4), "forward", {"tiling": "images", "tile_n": 8}),
    ],
)
def test_convolutions_that_random_calls_found(image, kernel, computes, fields):
    problem = problem_of(spec(image, "float32"), spec(kernel, "float32"))
    given, answers = random_convs.arrays(problem)
    call = op.Call(dataclasses.replace(problem, computes=computes), H100, pk.ConvConfig(**fields))
    got = emulated(functools.partial(run_pass, call), *map(given.get, OPERANDS[computes]))
    assert_close(got, answers[computes], 2**-9)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("column_sum", (512, 256)),  # These four raced between warps.
        ("column_max", (512, 64)),
        ("layer_norm", (64, 1024)),
        ("rms_norm", (512, 768)),
        ("layer_norm", (130, 77)),  # This read past the end of `scale`.
    ],
)
def test_rows_have_no_hazard(name, shape):
    ours, _, others = random_rows.OPERATIONS[name]
    args = [normal(0, shape), *(normal(1, shape[1:]) for _ in others)]
    random_rows.check(name, random_rows.with_gradients(ours), args, run=emulated)


def test_the_mean_that_is_subtracted_is_the_one_that_is_stored():
    x, ones = jnp.full((4, 768), 1000.0), jnp.ones(768)
    grad = emulated(jax.grad(lambda scale: pk.layer_norm(x, scale, ones).sum()), ones)
    np.testing.assert_allclose(grad, 0, atol=1e-6)


@pytest.mark.parametrize(("width", "dtype"), [(57600, "float32"), (114176, "bfloat16")])
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_row_that_just_fills_shared_memory_can_be_launched(name, width, dtype):
    ours, _, others = random_rows.OPERATIONS[name]
    args = [jnp.zeros((256, width), dtype), *(jnp.ones(width, dtype) for _ in others)]
    with emulating(sampling := Sampling(H100, budget=1)):
        jax.jit(ours)(*args)
    assert max(grid.launch.dynamic_smem for grid in sampling.grids) < H100.arch.smem_bytes


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_an_activation_is_as_exact_in_the_kernel_as_outside_it(activation):
    far = jnp.array([-3e3, 3e3], "bfloat16")
    x, eye = 3 * normal(0, (64, 128)).at[0, :2].set(far), jnp.eye(128, dtype="bfloat16")
    fn = functools.partial(pk.matmul, b=eye, out_dtype="float32", activation=activation)
    with jax.enable_x64():
        want = np.asarray(getattr(jax.nn, activation)(wide(x)))
    for split_k, cluster_k in ((1, False), (2, False), (2, True)):
        config = pk.MatmulConfig(split_k=split_k, cluster_k=cluster_k)
        got = emulated(functools.partial(fn, config=config), x)
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=1e-7)
    assert jnp.isfinite(emulated(jax.grad(lambda x: fn(x).sum()), x)).all()


@pytest.mark.parametrize("axis", "mnk")
def test_a_size_past_int32_is_refused(axis):
    m, n, k = (2**31 + 8 if name == axis else 16 for name in "mnk")
    with pk.target("h100"), pytest.raises(ValueError, match=f"{axis} may be at most 2,147,418,112"):
        jax.eval_shape(pk.matmul, spec((m, k)), spec((k, n)))


def _random_call(family, seed):
    """Marks the later seeds, and the calls that run many kernels, as slow."""
    slow = seed > 2 or (family == "fusions" and seed == 1) or (family == "ragged" and seed > 0)
    if family in ("checkpoints", "attention_options"):  # Quicker tests run the same kernels.
        marks = [pytest.mark.slow] if seed == 0 else [pytest.mark.slow, pytest.mark.weekly]
        return pytest.param(family, seed, marks=marks)
    return pytest.param(family, seed, marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize(
    ("family", "seed"),
    [_random_call(family, seed) for family in random_calls.FAMILIES for seed in range(6)],
)
def test_random_calls(family, seed):
    assert random_calls.check(family, seed) >= 1
