"""Hopper kernels' inline code, for what Pallas cannot say."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.core import Ref
from pallas_kernels.hardware.arch import Arch

CHUNK = 16  # The most bytes that one thread moves at once.
_SCALAR = plgpu.Layout.WG_SPLAT(())


def shift_right(arch: Arch, words: jax.Array, bits: int) -> jax.Array:
    """Shifts uint16 words in the `wgmma` layout, left if `bits` < 0. What comes in is undefined.

    That takes one instruction for the two words of a register, where a clean shift takes three.
    """
    if not (bits and arch.inline_ptx):
        return words << -bits if bits < 0 else words >> bits
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def shifted(_: object, array: Any) -> Any:
        i32, registers = ir.IntegerType.get_signless(32), array.registers.copy()
        shift = arith.shli if bits < 0 else arith.shrui
        for index, pair in enumerate(array.registers.flat):
            both = shift(mosaic_utils.bitcast(pair, i32), mosaic.c(abs(bits), i32))
            registers.flat[index] = mosaic_utils.bitcast(both, pair.type)
        return mosaic.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=False)

    return shifted(words)


def store_rows(tile: Ref, transforms: Any, out: Ref, corner: tuple[Any, Any], stop: Any) -> None:
    """Copies a tile of 128-byte swizzled lines into `out`, but for the rows from `stop` on.

    Unlike TMA, this starts at any row and stops at any. The rows of `out` must be whole chunks.
    """
    (rows, columns), itemsize = tile.shape, tile.dtype.itemsize
    chunk, line = CHUNK // itemsize, 128 // itemsize
    rows_at_once = mosaic_utils.WARPGROUP_SIZE // 8  # Eight threads take a line.

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), plgpu.RefType(), *[_SCALAR] * 3))
    def store(_: object, tiles: Any, target: Any, *scalars: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        values = ir.VectorType.get((chunk,), ir.MemRefType(target.type).element_type)
        top, left, end = (scalar.registers.item() for scalar in scalars)

        def c(value: int) -> Any:
            return mosaic.c(value, i32)

        def indices(*places: Any) -> list[Any]:
            return [arith.index_castui(ir.IndexType.get(), place) for place in places]

        def below(place: Any, limit: Any) -> Any:
            return arith.cmpi(arith.CmpIPredicate.slt, place, limit)

        thread = arith.remui(mosaic.thread_idx(), c(mosaic_utils.WARPGROUP_SIZE))
        own_row, own_chunk = arith.divui(thread, c(8)), arith.remui(thread, c(8))
        turn = arith.remui(own_row, c(8))
        swizzled = arith.muli(arith.xori(own_chunk, turn), c(chunk))
        for first_row in range(0, rows, rows_at_once):
            row = arith.addi(own_row, c(first_row))
            inside = below(arith.addi(top, row), end)
            if first_row + rows_at_once > rows:
                inside = arith.andi(inside, below(row, c(rows)))
            for nth in range(columns // line):
                offset = arith.addi(arith.muli(own_chunk, c(chunk)), c(nth * line))
                column = arith.addi(left, offset)
                with mosaic.when(arith.andi(inside, below(column, c(out.shape[1])))):
                    at = indices(arith.divui(row, c(8)), c(nth), turn, swizzled)
                    value = vector.load(values, tiles, at, alignment=CHUNK)
                    vector.store(
                        value, target, indices(arith.addi(top, row), column), alignment=CHUNK
                    )

    store(tile, out, *map(jnp.int32, (*corner, stop)))
