"""TMA descriptors for code that issues its own copies, on JAX's unstable parts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.core import Ref
from pallas_kernels.sm80.compat import Register

_SCALAR = plgpu.Layout.WG_SPLAT(())


class TensorMap(NamedTuple):
    """A descriptor's address, in halves, since a kernel's scalars have only 32 bits."""

    low: Any
    high: Any

    @property
    def address(self) -> Register:
        """Inside `per_thread`. The compiler sees through the split."""
        return joined(self.low, self.high)


def joined(low: Register, high: Register) -> Register:
    i64 = ir.IntegerType.get_signless(64)
    return Register(arith.extui(i64, low.value)) | Register(arith.extui(i64, high.value)) << 32


def tensor_map(array: Ref, box: tuple[int, ...], swizzle: int | None) -> TensorMap:
    """Has Mosaic's host code describe boxes of a kernel's argument, with zeros past its edges."""
    half = plgpu.ShapeDtypeStruct((), jnp.int32, _SCALAR)
    read_only = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()

    @plgpu.inline_mgpu(arg_types=(read_only,), return_type=[half, half])
    def describe(context: Any, ref: Any) -> list[Any]:
        pointer = context._get_tma_desc(ref, (), None, box, swizzle, None)
        address = Register(llvm.ptrtoint(ir.IntegerType.get_signless(64), pointer))
        i32, layout = ir.IntegerType.get_signless(32), _SCALAR.to_mgpu()
        halves = (arith.trunci(i32, x.value) for x in (address, address >> 32))
        return [mosaic.FragmentedArray.splat(x, (), layout, is_signed=True) for x in halves]

    return TensorMap(*describe(array))
