"""A block's copies and matmuls, in PTX. Its four warps each take 16 of every 64 rows.

A head lies in shared memory as (blocks, rows, 64), each block swizzled on its own.
"""

import functools
import itertools
import math
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention.registers import ROWS, STRIP
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.thread import instructions, tiles
from pallas_kernels.thread.registers import (
    Accumulator,
    Fragments,
    GlobalArray,
    Register,
    constant,
    per_thread,
    thread,
)

THREADS = 128
WIDTH = 64
DEPTH = 16  # Of one `mma`.


def buffer(dtype: str, head_size: int, rows: int, *stages: int) -> Any:
    return plgpu.SMEM((*stages, math.ceil(head_size / WIDTH), rows, WIDTH), dtype)


def copy(gmem: Ref, target: Ref, first_row: jax.Array, rows: jax.Array) -> None:
    """Starts to copy a tile of a (positions, head size) matrix. From `rows` on, it is zeros."""
    tile, columns = _tile(target), gmem.shape[1]

    def body(source: GlobalArray, target: Register, first_row: Register, rows: Any) -> None:
        for block, column in enumerate(range(0, columns, WIDTH)):
            edge = columns if column + WIDTH > columns else None
            matrix = tiles.Matrix(address=source, stride=source.row_stride, rows=rows, columns=edge)
            start, corner = target + block * tile.bytes, (first_row, constant(column))
            for issue in tile.copies(THREADS, start, matrix, corner, True):
                issue()

    per_thread(body, gmem, target, first_row, rows, writes=[target])


def commit() -> None:
    per_thread(instructions.commit_copies)


def wait(pending: int) -> None:
    """Until all but the last `pending` groups of copies have landed, and every warp has come."""
    per_thread(functools.partial(instructions.await_copies, pending))


def scores(a: Ref, b: Ref, depth: int) -> jax.Array:
    """`a @ b.T`, over their first `depth` columns."""
    a_tile, b_tile, dtype = _tile(a), _tile(b), a.dtype.name

    def body(a: Register, b: Register) -> list[Fragments]:
        left = tiles.FragmentReader(a_tile, True, thread() // WARP * DEPTH, True)
        right = tiles.FragmentReader(b_tile, True, constant(0), False)
        zero, tops = [constant(0.0, "f32")] * 4, range(0, a_tile.rows, ROWS)
        sums = [[zero] * (b_tile.rows // STRIP) for _ in tops]
        for block, k in (divmod(k, WIDTH) for k in range(0, depth, DEPTH)):
            rows = [left.load(a + block * a_tile.bytes, top, k) for top in tops]
            for column in range(0, b_tile.rows, DEPTH):
                columns = right.load(b + block * b_tile.bytes, column, k)
                _multiply(dtype, sums, rows, columns, column)
        return [sums]

    return per_thread(body, a, b, results=[Accumulator(a_tile.rows, b_tile.rows)])[0]


def accumulate(acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    """`acc + a @ b`. One matmul's result, once rounded, is laid out as the next one's `a`."""
    tile, width = _tile(b), acc.shape[1]

    def body(sums: Fragments, a: Fragments, b: Register) -> list[Fragments]:
        right = tiles.FragmentReader(tile, False, constant(0), False)
        for k, column in itertools.product(range(0, tile.rows, DEPTH), range(0, width, DEPTH)):
            rows = [strips[k // STRIP] + strips[k // STRIP + 1] for strips in a]
            columns = right.load(b + column // WIDTH * tile.bytes, column % WIDTH, k)
            _multiply(tile.dtype, sums, rows, columns, column)
        return [sums]

    return per_thread(body, acc, a.astype(b.dtype), b, results=[Accumulator(len(acc), width)])[0]


def _multiply(
    dtype: str, sums: Fragments, rows: list[list[Register]], columns: list[Register], column: int
) -> None:
    for (strips, a), half in itertools.product(zip(sums, rows, strict=True), range(2)):
        at = column // STRIP + half
        strips[at] = instructions.mma(dtype, a, columns[2 * half : 2 * half + 2], strips[at])


def store(gmem: Ref, value: jax.Array, first_row: jax.Array) -> None:
    """Rounds and writes what fits of a tile into a (positions, head size) matrix."""
    (rows, columns), itemsize = gmem.shape, ITEMSIZE[gmem.dtype.name]
    whole, words = rows % len(value) == 0, itemsize // 2

    def body(target: GlobalArray, value: Fragments, first_row: Register) -> None:
        own = first_row + thread() // WARP * DEPTH + thread() % WARP // 4
        for (index, strips), half in itertools.product(enumerate(value), range(2)):
            row = own + (index * ROWS + half * STRIP)
            place = row.wide() * target.row_stride + (thread() % 4 * 2).wide()
            for strip, held in enumerate(strips[: columns // STRIP]):
                pair = [x.bits() if words > 1 else x for x in held[half * words :][:words]]
                address, offset = target + place * itemsize, strip * STRIP * itemsize
                instructions.store_words("global", address, offset, pair, whole or row < rows)

    per_thread(body, gmem, value.astype(gmem.dtype), first_row, writes=[gmem])


def _tile(ref: Ref) -> tiles.Tile:
    return tiles.Tile(rows=ref.shape[1], columns=WIDTH, dtype=ref.dtype.name)
