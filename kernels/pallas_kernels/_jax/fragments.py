"""Code for one thread on Pallas's tiles in registers, on JAX's unstable parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.attention.registers import LAYOUT, ROWS, STRIP
from pallas_kernels.thread.registers import Register

# For each 64 rows and 8 columns, the thread's pair of values in a row and in the row 8 below: four
# registers of float32, or two of a 16-bit type.
type Fragments = list[list[list[Register]]]


class Pointer(NamedTuple):
    address: Register
    stride: int  # Of the rows, in values.


def per_thread(
    body: Callable[..., Any], *args: Any, result: tuple[int, int] | None = None, writes: Any = None
) -> Any:
    """Runs `body` in each thread. It may return the `Fragments` of a float32 `result`.

    A ref arrives as a `Pointer`, a scalar as a register, and a tile as its `Fragments`. Of the
    refs, it changes only the one that it `writes`.
    """

    def type_of(arg: Any) -> Any:
        if not isinstance(arg, jax.Array):
            read_only = arg is not writes and jax.__version_info__ >= (0, 12)
            return plgpu.RefType(write=False) if read_only else plgpu.RefType()
        return LAYOUT if arg.ndim else plgpu.Layout.WG_SPLAT(())

    returned = result and plgpu.ShapeDtypeStruct(result, jnp.dtype("float32"), LAYOUT)

    @plgpu.inline_mgpu(arg_types=tuple(map(type_of, args)), return_type=returned)
    def inline(_: object, *values: Any) -> Any:
        fragments = body(*map(_unwrapped, values))
        return result and _wrapped(fragments, result)

    return inline(*args)


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, mosaic.FragmentedArray):
        integer = ir.IntegerType.get_signless(32 if mosaic_utils.is_smem_ref(value) else 64)
        strides, _ = ir.MemRefType(value.type).get_strides_and_offset()
        return Pointer(
            Register(llvm.ptrtoint(integer, mosaic_utils.memref_ptr(value))), strides[-2]
        )
    if not value.shape:
        return Register(value.registers.item())

    def words(pair: Any) -> list[Register]:
        if value.mlir_dtype == ir.F32Type.get():
            return [Register(vector.extract(pair, [], [index])) for index in range(2)]
        return [Register(mosaic_utils.bitcast(pair, ir.IntegerType.get_signless(32)))]

    pairs = value.registers.reshape(value.shape[0] // ROWS, value.shape[1] // STRIP, 2)
    return [[words(upper) + words(lower) for upper, lower in strips] for strips in pairs]


def _wrapped(fragments: Fragments, shape: tuple[int, int]) -> Any:
    values = [register.value for strips in fragments for four in strips for register in four]
    layout, pair = LAYOUT.to_mgpu(), ir.VectorType.get((2,), ir.F32Type.get())
    held = np.empty(layout.registers_shape(shape), object)
    for index in range(held.size):
        held.flat[index] = vector.from_elements(pair, values[2 * index : 2 * index + 2])
    return mosaic.FragmentedArray(_registers=held, _layout=layout, _is_signed=None)
