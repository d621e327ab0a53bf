"""Scalars that a warp's lanes work out together, on JAX's unstable parts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.thread.registers import Register

_SCALAR = plgpu.Layout.WG_SPLAT(())

type Read = Callable[[Register], Register]  # One int32 of a vector, by its index.


def per_warp(
    body: Callable[[Read, Register], Sequence[Register]], vector: Ref, scalar: Any, results: int
) -> list[jax.Array]:
    """Runs `body(read, scalar)` in each thread. All threads must return the same int32 values."""
    read_only = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()
    types = [plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), _SCALAR)] * results

    @plgpu.inline_mgpu(arg_types=(read_only, _SCALAR), return_type=types)
    def inline(_: object, array: Any, given: Any) -> list[Any]:
        def read(index: Register) -> Register:
            place = arith.index_castui(ir.IndexType.get(), index.value)
            return Register(memref.load(array, [place]))

        return [
            mosaic.FragmentedArray.splat(x.value, (), _SCALAR.to_mgpu(), is_signed=True)
            for x in body(read, Register(given.registers.item()))
        ]

    return inline(vector, jnp.int32(scalar))
