"""Your own kernel under pallas_bench.

python -m pallas_bench.main --cases=examples/custom_kernel.py
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb


@dataclasses.dataclass(frozen=True)
class Config:
    block: int


def axpy(x: jax.Array, y: jax.Array, config: Config) -> jax.Array:
    def body(x_gmem: Any, y_gmem: Any, out_gmem: Any) -> None:
        part = pl.ds(jax.lax.axis_index("block") * config.block, config.block)
        out_gmem[part] = 2 * x_gmem[part] + y_gmem[part]

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    grid = (x.size // config.block,)
    return plgpu.kernel(body, out_type=out, grid=grid, grid_names=("block",))(x, y)


def case(size: int, stand_in: pb.Case | None = None) -> pb.Case:
    x = jax.ShapeDtypeStruct((size,), jnp.float32)
    impls = [
        pb.Impl("xla", lambda x, y: 2 * x + y),
        pb.Impl("pallas", axpy, configs=[Config(2048), Config(1024), Config(4096)]),
    ]
    return pb.Case(f"axpy_{size}", [x, x], impls, bytes=12 * size, stand_in=stand_in)


CASES = [case(2**22, stand_in=case(2**14))]
