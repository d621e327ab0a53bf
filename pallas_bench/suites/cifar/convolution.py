"""A `Case` for one pass of a convolution, with our kernel and XLA's, which is cuDNN on a GPU."""

import dataclasses
import functools

import jax

import pallas_kernels as pk
from pallas_bench.case import Case, Impl
from pallas_bench.suites.dtypes import PRECISION
from pallas_bench.suites.matmul.case import matmul_tolerance
from pallas_kernels import hardware
from pallas_kernels.conv import wgmma
from pallas_kernels.conv.api import run_pass
from pallas_kernels.conv.problem import OPERANDS, ConvConfig, Layout, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.conv.winograd import winograd
from pallas_kernels.op import Call
from pallas_models.cifar.convolutions import xla_direct
from pallas_models.cifar.network import Convolution
from pallas_models.ops import XLA

STAND_IN_SPLIT = 2
# The four ways in which the network can convolve.
CONVOLUTIONS: dict[str, Convolution] = {
    "xla": xla_direct,
    "xla_winograd": winograd,
    "pallas": pk.conv2d,
    "pallas_winograd": functools.partial(winograd, matmul=pk.matmul),
}
WINOGRAD_TOLERANCE = 2**-6


def conv_case(problem: Problem) -> Case:
    name = f"conv_{problem.computes}_{PRECISION[problem.dtype]}_{_shape(problem)}"
    small = _stand_in(problem)
    note = f"a stand-in cuts its sum into {STAND_IN_SPLIT} parts at most"
    ours = Impl("pallas", functools.partial(_with_pallas, problem), tunable=CONV.tunable(problem))
    interpreted = Impl("pallas", functools.partial(_with_fewer_parts, small), note=note)
    return dataclasses.replace(
        _case(name, problem, ours),
        stand_in=_case(name, small, interpreted),
        slowest_call=0.02,  # A CPU then times only the stand-in.
    )


def _case(name: str, problem: Problem, ours: Impl) -> Case:
    shapes = [problem.shapes[operand] for operand in OPERANDS[problem.computes]]
    winograds = [
        Impl(way, CONVOLUTIONS[way], platform="gpu", tolerance=WINOGRAD_TOLERANCE)
        for way in ("xla_winograd", "pallas_winograd")
        if problem.computes == "forward"
    ]
    inputs: list[jax.ShapeDtypeStruct | None] = [
        jax.ShapeDtypeStruct(shape, problem.dtype) for shape in shapes
    ]
    if problem.bias or problem.residual:
        out = problem.shapes["forward"]
        inputs.append(jax.ShapeDtypeStruct(out[-1:], problem.dtype) if problem.bias else None)
        inputs.append(jax.ShapeDtypeStruct(out, problem.residual) if problem.residual else None)
    return Case(
        name,
        inputs,
        [Impl("xla", functools.partial(_with_xla, problem)), ours, *winograds],
        flops=problem.flops,
        bytes=problem.bytes,
        tolerance=matmul_tolerance(wgmma.as_matmul(Layout(problem, "images"))),
        precision=PRECISION[problem.dtype],
        shape=_shape(problem),
    )


def _shape(problem: Problem) -> str:
    return "x".join(map(str, (*problem.shapes["input_grad"], problem.out_channels)))


def _with_xla(
    problem: Problem,
    images: jax.Array,
    other: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Computes the pass as JAX derives it from `lax.conv_general_dilated`."""
    wanted = jax.ShapeDtypeStruct(problem.shapes[problem.computes], images.dtype)
    if problem.computes == "input_grad":
        return jax.linear_transpose(lambda x: XLA.conv2d(x, other), wanted)(images)[0]
    if problem.computes == "kernel_grad":
        return jax.linear_transpose(lambda kernel: XLA.conv2d(images, kernel), wanted)(other)[0]
    return XLA.conv2d(images, other, bias=bias, activation=problem.activation, residual=residual)


def _with_pallas(problem: Problem, *operands: jax.Array, config: ConvConfig) -> jax.Array:
    return run_pass(Call(problem, hardware.current_card(), config), *operands)


def _with_fewer_parts(problem: Problem, *operands: jax.Array, config: ConvConfig) -> jax.Array:
    """Limits `split_k`, since emulating enough parts for 132 SMs would take minutes."""
    fewer = dataclasses.replace(config, split_k=min(config.split_k or 1, STAND_IN_SPLIT))
    return _with_pallas(problem, *operands, config=fewer)


def _stand_in(problem: Problem) -> Problem:
    """Shrinks a problem so that the stages wrap around and some taps fall outside the image."""
    if problem.computes == "kernel_grad":
        return dataclasses.replace(problem, batch=8, height=3, width=3, in_channels=24)
    ins, outs = min(problem.in_channels, 64), min(problem.out_channels, 64)
    return dataclasses.replace(
        problem, batch=8, height=1, width=2, in_channels=ins, out_channels=outs
    )
