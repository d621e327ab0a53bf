"""Dispatch rates, and common float32 operations beside PyTorch. All use the wall clock."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from pallas_bench.case import Case, Impl, tree_bytes
from pallas_bench.options import Options
from pallas_bench.suites.matmul.case import matmul_case
from pallas_bench.suites.peers import pytorch
from pallas_bench.suites.reduction.operations import pallas_impl, sum_tolerance
from pallas_kernels.matmul.problem import Problem as MatmulProblem
from pallas_kernels.reduction import ops
from pallas_kernels.reduction.geometry import THREADS, Problem

SIZE = 4096
STAND_IN_ROWS = 5
SLOWEST_CALL = 5.0  # Seconds. It is long enough for a CPU to run the largest GEMM.


class Operation(NamedTuple):
    """A function of `inputs` matrices. `in_torch` takes the `torch` module before them."""

    inputs: int
    in_jax: Callable[..., jax.Array]
    in_torch: Callable[..., Any]
    is_sum: bool = False  # A sum of random values may be near zero, so its check needs a scale.


def _chain(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.tanh(x * y + 1) * x


ELEMENTWISE = {
    "negate": Operation(1, jnp.negative, lambda torch, x: -x),
    "exp": Operation(1, jnp.exp, lambda torch, x: x.exp()),
    "relu": Operation(1, lambda x: jnp.maximum(x, 0), lambda torch, x: x.relu()),
    "add": Operation(2, jnp.add, lambda torch, x, y: x + y),
    "multiply": Operation(2, jnp.multiply, lambda torch, x, y: x * y),
    "fused_chain": Operation(2, _chain, lambda torch, x, y: (x * y + 1).tanh() * x),
}
# We have no kernel for these, so they only compare XLA with PyTorch.
NO_KERNEL = {
    "multiply_sum": Operation(
        2, lambda x, y: (x * y).sum(), lambda torch, x, y: (x * y).sum(), is_sum=True
    ),
    "concatenate": Operation(
        2, lambda *xs: jnp.concatenate(xs, 1), lambda torch, *xs: torch.cat(xs, 1)
    ),
    "permute": Operation(1, jnp.transpose, lambda torch, x: x.T.contiguous()),
}
# The clock of each kind of dispatch case, by the end of its name.
DISPATCH_CLOCKS: dict[str, Literal["wall", "wall_sync"]] = {
    "wait_each": "wall_sync",
    "wait_once": "wall",
}


def cases(options: Options) -> Iterator[Case]:
    for name in ("negate", "add"):
        for suffix, clock in DISPATCH_CLOCKS.items():
            in_place = _with_stand_in(functools.partial(_in_place, name), 1024, 1024)
            yield _dispatch(f"{name}_in_place_1024x1024_{suffix}", in_place, clock)
    yield _dispatch("negate_one_element", _elementwise("negate", 1, 1))
    for name, axis in (("row_sum", -1), ("sum", None)):
        case = _with_stand_in(functools.partial(_reduction, name, "sum", axis), 1024, 1024)
        yield _dispatch(f"{name}_1024x1024", case)

    for name in ELEMENTWISE:
        yield _with_stand_in(functools.partial(_elementwise, name), SIZE, SIZE)
    for what in (("sum", "sum", None), ("partial_sum", "sum", -1), ("max", "max", None)):
        yield _with_stand_in(functools.partial(_reduction, *what), SIZE, SIZE)
    yield from (_case(name, op, SIZE, SIZE) for name, op in NO_KERNEL.items())
    for size in (256, 512, 1024, 2048, 4096):
        yield _matmul(f"gemm_{size}", options, m=size, n=size, k=size)
    yield _matmul(f"matvec_{SIZE}", options, m=1, n=SIZE, k=SIZE, transpose_b=True)
    yield from map(_convolution, (1, 3, 5))


def _with_stand_in(build: Callable[[int, int], Case], rows: int, width: int) -> Case:
    return dataclasses.replace(build(rows, width), stand_in=build(STAND_IN_ROWS, width))


def _dispatch(name: str, case: Case, clock: Literal["wall", "wall_sync"] = "wall_sync") -> Case:
    """Turns a case into one that measures how fast JAX dispatches it, and drops its PyTorch row."""
    impls = [impl for impl in case.impls if impl.name != "torch"]
    small = case.stand_in and _dispatch(name, case.stand_in, clock)
    return dataclasses.replace(
        case, name=f"dispatch_{name}", impls=impls, clock=clock, stand_in=small
    )


def _case(name: str, op: Operation, rows: int, width: int, *ours: Impl) -> Case:
    inputs = [jax.ShapeDtypeStruct((rows, width), "float32")] * op.inputs
    return Case(
        f"{name}_{rows}x{width}",
        inputs,
        [Impl("xla", op.in_jax), *ours, pytorch.impl(op.in_torch)],
        bytes=tree_bytes([inputs, jax.eval_shape(op.in_jax, *inputs)]),
        tolerance=sum_tolerance("float32"),
        scale=math.sqrt(width) if op.is_sum else 0,
        clock="wall_sync",
        slowest_call=SLOWEST_CALL,
    )


def _elementwise(name: str, rows: int, width: int) -> Case:
    op = ELEMENTWISE[name]
    fn = op.in_jax
    size = max(rows * width, THREADS)
    problem = Problem(
        op=ops.elementwise(fn), rows=1, width=size, dtype="float32", matrices=op.inputs
    )
    ours = pallas_impl(functools.partial(pk.elementwise, fn), problem)
    return _case(name, op, rows, width, ours)


def _in_place(name: str, rows: int, width: int) -> Case:
    """Returns an elementwise case whose result overwrites its first input."""
    case = _elementwise(name, rows, width)
    xla, ours, _ = case.impls
    impls = [
        dataclasses.replace(xla, fn=lambda *xs: (xla.fn(*xs),), carry=1),
        dataclasses.replace(
            ours, fn=lambda *xs, **kw: (ours.fn(*xs, in_place=True, **kw),), carry=1
        ),
    ]
    return dataclasses.replace(case, impls=impls)


def _reduction(name: str, kind: str, axis: int | None, rows: int, width: int) -> Case:
    shape = (1, rows * width) if axis is None else (rows, width)
    problem = Problem(ops.ALONG_ROWS[kind], *shape, "float32")
    xla, ours = (functools.partial(getattr(module, kind), axis=axis) for module in (jnp, pk))

    def with_torch(torch: ModuleType, x: Any) -> Any:
        return getattr(x, kind)(*(() if axis is None else (axis,)))

    op = Operation(1, xla, with_torch, is_sum=kind == "sum")
    return _case(name, op, rows, width, pallas_impl(ours, problem))


def _matmul(name: str, options: Options, **sizes: Any) -> Case:
    def build(problem: MatmulProblem) -> Case:
        case = matmul_case(name, problem, options)
        impls = [impl for impl in case.impls if impl.name in ("xla", "pallas")]
        impls.append(pytorch.impl(lambda torch, a, b: a @ (b.T if problem.transpose_b else b)))
        return dataclasses.replace(case, impls=impls, clock="wall_sync", slowest_call=SLOWEST_CALL)

    problem = MatmulProblem(dtype="float32", out_dtype="float32", **sizes)
    small = dataclasses.replace(
        problem, m=min(problem.m, 128), n=256, k=min(problem.k, 1024 if problem.m == 1 else 512)
    )
    return dataclasses.replace(build(problem), stand_in=build(small))


def _convolution(size: int, batch: int = 32, channels: int = 64, side: int = 32) -> Case:
    x = jax.ShapeDtypeStruct((batch, channels, side, side), "float32")
    kernel = jax.ShapeDtypeStruct((channels, channels, size, size), "float32")
    return Case(
        f"conv_{size}x{size}_{'x'.join(map(str, x.shape))}",
        [x, kernel],
        [
            Impl("xla", lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME")),
            pytorch.impl(lambda torch, x, w: torch.nn.functional.conv2d(x, w, padding=size // 2)),
        ],
        flops=2 * x.size * channels * size * size,
        bytes=tree_bytes([x, x, kernel]),
        tolerance=2**-8,  # tf32, which both libraries use on a GPU.
        precision="tf32",
        clock="wall_sync",
        slowest_call=SLOWEST_CALL,
    )
