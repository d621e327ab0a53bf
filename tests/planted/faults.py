"""Cases with one planted fault each, between two sound rows."""

import functools
import os
import signal
import time

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
import pallas_kernels as pk

X = jax.ShapeDtypeStruct((64, 128), jnp.float32)


def double(x):
    return 2 * x


def doubling_kernel(x, fence):
    def body(x_gmem, out_gmem, out_smem):
        out_smem[...] = 2 * x_gmem[...]
        if fence:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem)
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(body, out_type=X, scratch_types=[plgpu.SMEM(X.shape, X.dtype)])(x)


def raises(x):
    raise MemoryError("planted")


def refuses(x):
    raise pb.Unsupported("not this shape")


def dies_while_timed(x, calls=[]):  # noqa: B006
    calls.append(None)
    return double(x) if len(calls) < 3 else os.kill(os.getpid(), signal.SIGSEGV)


def case(name, fault, kind=None):
    impls = [pb.Impl("xla", double), pb.Impl("faulty", fault, kind=kind), pb.Impl("after", double)]
    return pb.Case(name, [X], impls, flops=X.size, bytes=8 * X.size)


SQUARE = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
SPILLING = pk.MatmulConfig(tile_m=128, tile_n=256, pingpong=True, stages=2, split_k=1)
CASES = [
    case("sound", functools.partial(doubling_kernel, fence=True), "pallas"),
    case("no fence", functools.partial(doubling_kernel, fence=False), "pallas"),
    case("no kernel", double, "pallas"),
    case("zeros", jnp.zeros_like),
    case("one tile", lambda x: double(x).at[8:16, 32:64].multiply(1.00007)),
    case("raises", raises),
    case("refuses", refuses),
    case("dies", dies_while_timed, "host"),
    case("hangs", lambda x: time.sleep(3600), "host"),
    pb.Case(
        "spills",
        [SQUARE, SQUARE],
        [
            pb.Impl("xla", jnp.matmul),
            pb.Impl("pallas", functools.partial(pk.matmul, config=SPILLING)),
        ],
    ),
]
