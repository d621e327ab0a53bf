"""A convolution's bias, activation and residual."""

import functools

import jax
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_kernels.conv import problem
from support import assert_close, compile_clean, interpret, normal, spec, wide


def fused(conv2d, x, kernel, bias, residual, **config):
    return conv2d(x, kernel, bias=bias, activation="silu", residual=residual, **config)


def arrays(batch, outputs):
    shapes = (batch, 2, 3, 16), (3, 3, 16, outputs), (outputs,), (batch, 2, 3, outputs)
    return [normal(seed, shape) / (8 if seed == 1 else 1) for seed, shape in enumerate(shapes)]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("batch", "outputs", "tiling"), [(72, 64, "images"), (5, 20, "images"), (1, 64, "pixels")]
)
def test_compiled(batch, outputs, tiling):
    args = arrays(batch, outputs)
    with pb.emulate():
        got = fused(pk.conv2d, *args, config=pk.ConvConfig(tiling=tiling, split_k=1))
        assert_close(got, wide(fused(problem.reference, *(x.astype("float32") for x in args))))


@pytest.mark.slow
def test_gradients_under_vmap():
    x, kernel, bias, residual = arrays(2, 16)

    def results(conv2d, *args):
        fn = jax.vmap(functools.partial(fused, conv2d), (0, None, None, 0))
        out, pull_back = jax.vjp(fn, *args)
        return out, *pull_back(args[3])

    args = x[:, None], kernel, bias, residual[:, None]
    got = interpret(jax.jit(functools.partial(results, pk.conv2d)), *args)
    want = results(problem.reference, *(x.astype("float32") for x in args))
    for ours, expected in zip(got, want, strict=True):
        assert_close(ours, wide(expected), 2**-6)


@pytest.mark.compiles
def test_they_cost_no_pass():
    images = spec((512, 15, 15, 64))
    fn = functools.partial(fused, pk.conv2d)
    program = compile_clean(fn, images, spec((3, 3, 64, 64)), spec((64,)), images)
    assert launches.count(program.hlo) == (1, 0, 0)
