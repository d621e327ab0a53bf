"""How a block of a grouped matmul finds its group, from the sizes of the groups.

This happens inside the kernel, so that no earlier launch has to add up the sizes. Every warp does
the same search in thread code, with one size in each lane, so no barrier is needed.

Groups stop at the last row, whatever the sizes say. If any size is negative, every group counts as
empty, and the kernels store NaN where they would otherwise store zeros.

The first group starts at row 0, unless the table of sizes has one more entry than there are groups.
That entry is then the first group's first row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import WARP, Arch
from pallas_kernels.indexing import divide
from pallas_kernels.thread import registers
from pallas_kernels.thread.registers import Register, Scalar, Table, Vector, per_thread, select

MAX_INT32 = 2**31 - 1


class Group(NamedTuple):
    """The group with the index `number`, which has the rows from `start` up to `stop`."""

    number: jax.Array
    start: jax.Array
    stop: jax.Array

    def row_tiles(self, tile_m: int) -> jax.Array:
        """Returns the number of tiles along m. The first starts at `start`, aligned or not."""
        return divide(self.stop - self.start + (tile_m - 1), tile_m)[0]

    def corner(
        self, item: jax.Array, tile_m: int, tiles_n: int, panel: int
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the first row of the group's `item`th tile, and that tile's index along n.

        Tiles go down a panel of rows first, so that blocks that run together share their weights.
        """
        panels_before, in_panel = divide(item, panel * tiles_n)
        height = lax.min(self.row_tiles(tile_m) - panels_before * panel, jnp.int32(panel))
        n = lax.div(in_panel, height)
        return self.start + (panels_before * panel + in_panel - n * height) * tile_m, n


def most_row_tiles(rows: int, groups: int, tile_m: int) -> int:
    """Returns the most tiles along m that any sizes of the groups can need."""
    return min(rows, (rows + groups * (tile_m - 1)) // tile_m)


def first_row(sizes: Ref, groups: int, rows: int) -> jax.Array:
    """Returns the row at which the first group starts."""
    zero = jnp.int32(0)
    return (
        lax.min(lax.max(sizes[groups], zero), jnp.int32(rows)) if sizes.shape[0] > groups else zero
    )


def empty_value(invalid: jax.Array) -> jax.Array:
    """Returns what a kernel stores where no group writes. `invalid` says if a size is negative."""
    return lax.select(invalid, jnp.float32(jnp.nan), jnp.float32(0))


# For the `mma.sync` kernels, whose blocks take one tile each.


def locate(
    sizes: Ref, groups: int, rows: int, index: jax.Array, tile_m: int | None
) -> tuple[Group, jax.Array, jax.Array]:
    """Finds the group that has the `index`th tile along m, or without `tile_m`, that group.

    The rows after the last group count as one more group, and those before the first as another.
    An index past those finds an empty group.

    Returns:
      The group, the index of its first tile along m, and whether any size is negative.
    """
    entries = sizes.shape[0]

    def search(table: Table, index: Register) -> list[Register]:
        signs, zero = _signs_of_all(table, entries), registers.constant(0)
        offset = _at_most(table[registers.constant(groups)], rows) if entries > groups else zero

        def scan_32_groups(step: Register, before: _Scan) -> _Scan:
            number = step * WARP + registers.thread() % WARP
            size = table[_at_most(number, groups - 1)]
            size = select(signs > -1, _at_most(size, rows), 0)
            size = select(number < groups, size, rows)
            start, stop = _prefix_sums(size, before.rows, limit=rows)
            if entries > groups:
                leading = (number - entries).within(1)
                start, stop = select(leading, zero, start), select(leading, offset, stop)
            tiles = (stop - start + (tile_m - 1)) // tile_m if tile_m else registers.constant(1)
            first_tile, end_tile = _prefix_sums(tiles, before.tiles, limit=MAX_INT32)
            has_index = (index - first_tile).within(tiles)
            candidate = number, start, stop, first_tile
            return _Scan(
                rows=_from_last_lane(stop),
                tiles=_from_last_lane(end_tile),
                found=[select(has_index, *x) for x in zip(candidate, before.found, strict=True)],
            )

        steps = math.ceil((entries + 1) / WARP)
        scan = registers.loop(steps, scan_32_groups, _Scan(offset, zero, [zero] * 4))
        # At most one lane has found the group, and the others still hold zeros.
        return [*(_reduce_warp("max", value) for value in scan.found), signs]

    number, start, stop, first_tile, signs = per_thread(
        search, sizes, jnp.int32(index), results=[Scalar()] * 5, tables=[sizes]
    )
    return Group(number, start, stop), first_tile, signs < 0


class _Scan(NamedTuple):
    """What `locate` knows after some of the groups."""

    rows: Register  # The rows of those groups.
    tiles: Register  # Their tiles along m.
    found: list[Register]  # The wanted group's number, start, stop and first tile, in one lane.


# For the `tcgen05` kernels, whose persistent blocks walk through the groups 32 at a time.


class Item(NamedTuple):
    """One of a group's units of work, which are numbered on from one group to the next.

    Attributes:
      turn: How many items its cluster has had before.
      in_group: Its number within the group.
      invalid: Whether any size is negative.
    """

    turn: jax.Array
    group: Group
    in_group: jax.Array
    invalid: jax.Array


class _Walk[Carry](NamedTuple):
    """What lies before the next 32 groups."""

    rows: jax.Array
    items: jax.Array
    turns: jax.Array
    carry: Carry


def for_each_item[Carry](
    sizes: Ref,
    groups: int,
    rows: int,
    items_in: Callable[[Register], Register],
    cluster: jax.Array,
    clusters: int,
    visit: Callable[[Item, Carry], Carry],
    carry: Carry,
) -> tuple[jax.Array, jax.Array]:
    """Runs `carry = visit(item, carry)` on the items `cluster`, `cluster + clusters`, and so on.

    `items_in` is thread code that takes a group's size, and returns its number of items.

    Returns:
      The row at which the last group stops, and whether any size is negative.
    """
    signs = _signs(sizes)

    def scan(
        table: Table, step: Register, signs: Register, rows_before: Register, before: Register
    ) -> list[Register | list[Register]]:
        number = step * WARP + registers.thread() % WARP
        size = _at_most(table[_at_most(number, groups - 1)], rows)
        size = select((signs > -1) & (number < groups), size, 0)
        start, stop = _prefix_sums(size, rows_before, limit=rows)
        items = select(number < groups, items_in(stop - start), 0)
        first_item, end_item = _prefix_sums(items, before, limit=MAX_INT32)
        # Pallas only hands each lane's values back to `find`, and takes them for floats.
        in_lane = [x.as_float() for x in (items, number, start, stop, first_item)]
        return [in_lane, _from_last_lane(stop), _from_last_lane(end_item)]

    def find(in_lane: list[Register], item: Register) -> list[Register]:
        items, *candidate = (x.bits() for x in in_lane)
        has_item = (item - candidate[-1]).within(items)
        return [_reduce_warp("max", select(has_item, value, 0)) for value in candidate]

    def visit_32_groups(step: jax.Array, before: _Walk[Carry]) -> _Walk[Carry]:
        arguments = sizes, step, signs, before.rows, before.items
        in_lanes, covered_rows, items = per_thread(
            scan, *arguments, results=[Vector(5), Scalar(), Scalar()], tables=[sizes]
        )

        def take_turn(turn: jax.Array, carry: Carry) -> Carry:
            item = cluster + turn * clusters
            *group, first_item = per_thread(find, in_lanes, item, results=[Scalar()] * 4)
            return visit(Item(turn, Group(*group), item - first_item, signs < 0), carry)

        turns, _ = divide(items - cluster + (clusters - 1), clusters)
        carry = lax.fori_loop(before.turns, turns, take_turn, before.carry)
        return _Walk(covered_rows, items, turns, carry)

    zero, steps = jnp.int32(0), jnp.int32(math.ceil(groups / WARP))
    start = _Walk(first_row(sizes, groups, rows), zero, zero, carry)
    end = lax.fori_loop(zero, steps, visit_32_groups, start)
    return end.rows, signs < 0


# For the `wgmma` kernels, whose persistent blocks walk through the groups in order.


def any_negative(arch: Arch, sizes: Ref) -> jax.Array:
    """Returns whether any size is negative."""
    entries, zero = sizes.shape[0], jnp.int32(0)
    if not arch.inline_ptx:  # JAX's interpreter cannot run thread code.
        return lax.fori_loop(0, entries, lambda number, bits: bits | sizes[number], zero) < 0
    return _signs(sizes) < 0


def next_with_rows(sizes: Ref, groups: int, number: jax.Array) -> jax.Array:
    """Returns the first group from `number` on that is not empty.

    The search covers only 32 groups. If they are all empty, it returns the last of them.
    """
    last_group = groups - 1

    def search(table: Table, first: Register) -> list[Register]:
        candidate = _at_most(first + registers.thread() % WARP, last_group)
        last_candidate = _at_most(first + (WARP - 1), last_group)
        return [_reduce_warp("min", select(table[candidate] > 0, candidate, last_candidate))]

    return per_thread(search, sizes, jnp.int32(number), results=[Scalar()], tables=[sizes])[0]


# Operations across a warp's lanes.


def _signs(sizes: Ref) -> jax.Array:
    """Returns a number that is negative if any size is."""
    entries = sizes.shape[0]
    return per_thread(
        lambda table: [_signs_of_all(table, entries)], sizes, results=[Scalar()], tables=[sizes]
    )[0]


def _signs_of_all(sizes: Table, entries: int) -> Register:
    """Returns, in every lane, a number that is negative if any size is."""

    def include(step: Register, bits: Register) -> Register:
        return bits | sizes[_at_most(step * WARP + registers.thread() % WARP, entries - 1)]

    bits = registers.loop(math.ceil(entries / WARP), include, registers.constant(0))
    return _reduce_warp("max", bits)  # Compared as unsigned, a negative number is the greatest.


def _prefix_sums(value: Register, before: Register, limit: int) -> tuple[Register, Register]:
    """Returns `before` plus the exclusive and the inclusive sum over the lanes, up to `limit`."""
    for distance in (1, 2, 4, 8, 16):
        value = _at_most(value + _from_earlier_lane(value, distance), limit)
    return _at_most(before + _from_earlier_lane(value, 1), limit), _at_most(before + value, limit)


def _at_most(value: Register, limit: int) -> Register:
    """Clamps a value. The comparison is unsigned, so it is right for any sum of two sizes."""
    return select(value.within(limit), value, limit)


def _from_earlier_lane(value: Register, distance: int) -> Register:
    """Returns the value of the lane that lies `distance` before this one, or 0 if none does."""
    text = f"shfl.sync.up.b32 $0, $1, {distance}, 0, 0xffffffff;"
    (moved,) = registers.ptx(text, value, results=["b32"])
    return select(registers.thread() % WARP > distance - 1, moved, 0)


def _from_last_lane(value: Register) -> Register:
    return registers.ptx("shfl.sync.idx.b32 $0, $1, 31, 31, 0xffffffff;", value, results=["b32"])[0]


def _reduce_warp(operation: Literal["min", "max"], value: Register) -> Register:
    text = f"redux.sync.{operation}.u32 $0, $1, 0xffffffff;"
    return registers.ptx(text, value, results=["b32"])[0]
