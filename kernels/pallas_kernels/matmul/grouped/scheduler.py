"""Finds a block's group from the sizes, inside the kernel, so that no launch has to sum them first.

Groups stop at the last row. If any size is negative, all groups count as empty, and the kernels
store NaN where they would store zeros. A warp reads 32 sizes at once.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import WARP, Arch
from pallas_kernels.indexing import divide
from pallas_kernels.thread import registers
from pallas_kernels.thread.registers import Register, Scalar, Table, per_thread


class Group(NamedTuple):
    number: jax.Array
    start: jax.Array  # Its rows, which lie within the array whatever the sizes say.
    stop: jax.Array

    def row_tiles(self, tile_m: int) -> jax.Array:
        """They start at its first row, wherever that is."""
        return divide(self.stop - self.start + (tile_m - 1), tile_m)[0]

    def corner(self, item: jax.Array, tile_m: int, tiles_n: int, panel: int) -> Any:
        """The first row of its `item`th tile, and that tile's place along n.

        Tiles go down a panel of rows first, so that blocks that run together share their weights.
        """
        panels, rest = divide(item, panel * tiles_n)
        height = lax.min(self.row_tiles(tile_m) - panels * panel, jnp.int32(panel))
        n = lax.div(rest, height)
        return self.start + (panels * panel + rest - n * height) * tile_m, n


def most_row_tiles(rows: int, groups: int, tile_m: int) -> int:
    return min(rows, (rows + groups * (tile_m - 1)) // tile_m)


def any_negative(arch: Arch, sizes: Ref) -> jax.Array:
    groups, zero = sizes.shape[0], jnp.int32(0)
    if not arch.inline_ptx:
        return lax.fori_loop(0, groups, lambda number, bits: bits | sizes[number], zero) < 0
    (bits,) = per_thread(
        lambda table, _: [_bits_of_all(table, groups)],
        sizes,
        zero,
        results=[Scalar()],
        tables=[sizes],
    )
    return bits < 0


def empty_value(invalid: jax.Array) -> jax.Array:
    """What a kernel stores for rows or weights that no group covers."""
    return lax.select(invalid, jnp.float32(jnp.nan), jnp.float32(0))


def next_with_rows(sizes: Ref, number: jax.Array) -> jax.Array:
    """Skips empty groups from this one on, but neither the last nor more than 31."""

    def search(table: Table, first: Register) -> list[Register]:
        own = _least(first + registers.thread() % WARP, sizes.shape[0] - 1)
        last = _least(first + (WARP - 1), sizes.shape[0] - 1)
        return [_across_warp("min", registers.select(table[own] > 0, own, last))]

    return per_thread(search, sizes, jnp.int32(number), results=[Scalar()], tables=[sizes])[0]


def locate(
    sizes: Ref, rows: int, index: Any, tile_m: int | None
) -> tuple[Group, jax.Array, jax.Array]:
    """The group that has the `index`th row tile, or without `tile_m`, the `index`th group.

    Also gives the index of that group's first, and whether any size is negative. The rows after
    the last group count as one group more. Past that, the group is empty.
    """
    groups = sizes.shape[0]

    def search(table: Table, index: Register) -> list[Register]:
        bits = _bits_of_all(table, groups)

        def scan(nth: Register, state: Any) -> Any:
            rows_before, tiles_before, found = state
            number = nth * WARP + registers.thread() % WARP
            size = table[_least(number, groups - 1)]
            size = registers.select(bits > -1, _least(size, rows), 0)
            size = registers.select(number < groups, size, rows)
            start, stop = _prefix_sums(size, rows_before, rows)
            count = (stop - start + (tile_m - 1)) // tile_m if tile_m else registers.constant(1)
            first, last = _prefix_sums(count, tiles_before, 2**31 - 1)
            own = (index - first).within(count)
            values = zip((number, start, stop, first), found, strict=True)
            return (
                _of_last_lane(stop),
                _of_last_lane(last),
                [registers.select(own, *x) for x in values],
            )

        zero = registers.constant(0)
        *_, found = registers.loop(math.ceil((groups + 1) / WARP), scan, (zero, zero, [zero] * 4))
        return [_across_warp("max", value) for value in found] + [bits]

    *group, first, bits = per_thread(
        search, sizes, jnp.int32(index), results=[Scalar()] * 5, tables=[sizes]
    )
    return Group(*group), first, bits < 0


def _bits_of_all(table: Table, groups: int) -> Register:
    """A number that has the sign bit set if any size has."""

    def include(nth: Register, bits: Register) -> Register:
        return bits | table[_least(nth * WARP + registers.thread() % WARP, groups - 1)]

    return _across_warp(
        "max", registers.loop(math.ceil(groups / WARP), include, registers.constant(0))
    )


def _prefix_sums(value: Register, before: Register, most: int) -> tuple[Register, Register]:
    """`before` plus the values of the earlier lanes, and plus this lane's too. Up to `most`."""
    for distance in (1, 2, 4, 8, 16):
        value = _least(value + _of_earlier_lane(value, distance), most)
    return _least(before + _of_earlier_lane(value, 1), most), _least(before + value, most)


def _least(value: Register, limit: int) -> Register:
    """Unsigned, so the sum of two sizes cannot overflow."""
    return registers.select(value.within(limit), value, limit)


def _of_earlier_lane(value: Register, distance: int) -> Register:
    text = f"shfl.sync.up.b32 $0, $1, {distance}, 0, 0xffffffff;"
    (moved,) = registers.ptx(text, value, results=["b32"])
    return registers.select(registers.thread() % WARP > distance - 1, moved, 0)


def _of_last_lane(value: Register) -> Register:
    return registers.ptx("shfl.sync.idx.b32 $0, $1, 31, 31, 0xffffffff;", value, results=["b32"])[0]


def _across_warp(operation: str, value: Register) -> Register:
    return registers.ptx(f"redux.sync.{operation}.u32 $0, $1, 0xffffffff;", value, results=["b32"])[
        0
    ]
