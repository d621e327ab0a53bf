"""The library's one kernel launch, under `vmap`, `shard_map` and any setting of JAX's types."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _jax, hardware, ptxas
from pallas_kernels._jax import lowering
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import divide

GRID, CLUSTER, WARPGROUP = "grid", "cluster", "warpgroup"  # For `lax.axis_index`.
INTERPRET = plgpu.InterpretGPUParams(detect_races=True)
# Read once, since `jit` would keep kernels that were traced under an earlier value.
_PDL = os.environ.get("PALLAS_KERNELS_PDL") or "on"
if _PDL not in ("on", "off"):
    raise ValueError(f"PALLAS_KERNELS_PDL must be on or off, not {_PDL!r}")


def launch(
    body: Callable[..., None],
    *operands: Any,
    card: Card,
    name: str,
    out_type: Any,
    clusters: int,
    cluster: int = 1,
    warpgroups: int | None = None,
    scratch: Sequence[Any] = (),
    prefetch: Callable[..., None] | None = None,
    starts_next_kernel: bool = True,
    **compiler_params: Any,
) -> Any:
    """Runs `body(*operands, *outputs, *scratch)` in `clusters` clusters of `cluster` blocks each.

    The body gets a ref for each array. An operand, an output or a scratch entry may be a pytree,
    such as a `NamedTuple`, so that the body can take its refs by name.

    With programmatic dependent launch (PDL), blocks start while the kernel before still runs, and
    wait for it to end. Before that wait they call `prefetch`, on the same refs. It may only fill
    L2, which stays coherent even if the kernel before is still writing those bytes. The next
    kernel may start right after that wait, or with `starts_next_kernel=False` once every block has
    called `start_next_kernel` or has ended.
    `PALLAS_KERNELS_PDL=off` in the environment makes every launch an ordinary one.
    """

    def dependent(*refs: Any) -> None:
        if prefetch:
            prefetch(*refs)
        plgpu.griddepcontrol_wait()
        if starts_next_kernel:  # After the wait, so at most two kernels overlap.
            start_next_kernel(card)
        body(*refs)

    def kernel(axes: MappedAxes) -> Callable[..., Any]:
        chosen = dependent if _launches_early(card) else body
        outputs = len(out_type) if isinstance(out_type, list | tuple) else 1
        return plgpu.kernel(
            axes.on_own_item(chosen, len(operands), outputs),
            out_type=axes.out_type(out_type),
            scratch_types=list(scratch),
            grid=(*axes.grid.values(), clusters),
            grid_names=(*axes.grid, GRID),
            cluster=(cluster,) if cluster > 1 else (),
            cluster_names=(CLUSTER,) if cluster > 1 else (),
            num_threads=warpgroups,
            thread_name=WARPGROUP if warpgroups else None,
            kernel_name=name,
            interpret=INTERPRET if interpreted else None,
            compiler_params=lowering.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, **compiler_params
            ),
        )

    interpreted = card.arch == hardware.INTERPRETER_ARCH
    if not interpreted:
        ptxas.require_supported()
    # Pallas types its results as the same on every device, whatever they were computed from.
    return varying_alike(_run(kernel, MappedAxes(), interpreted, *operands), like=operands)


def start_next_kernel(card: Card) -> None:
    """Says that this block lets the next kernel start. One of its threads is enough to say so."""
    if _launches_early(card):
        plgpu.griddepcontrol_launch_dependents()


def _launches_early(card: Card) -> bool:
    return card.arch.dependent_launch and _PDL == "on"


def _run(
    kernel: Callable[[MappedAxes], Any], axes: MappedAxes, interpreted: bool, *operands: Any
) -> Any:
    @jax.custom_batching.custom_vmap
    def run(*operands: Any) -> Any:
        # Pallas refuses a ref whose type varies over devices. JAX 0.11 also passes an array's
        # varying type on to the kernel's ref for it.
        leaves, old = jax.tree.leaves(operands), jax.__version_info__ < (0, 12)
        varying_refs = any((old or _is_ref(x)) and _varies_over(x) for x in leaves)
        if interpreted or varying_refs or jax.enable_x64.value or _jax.promotion_is_strict():
            return _isolated(kernel(axes), interpreted, operands)
        return kernel(axes)(*operands)

    @run.def_vmap
    def _(size: int, mapped: Any, *operands: Any) -> tuple[Any, Any]:
        if size:
            outer, merged = axes.under_vmap(size, mapped, operands)
            results = _run(kernel, outer, interpreted, *merged)
            results = jax.tree.map(lambda x, one: x.reshape(size, *one.shape), results, types)
        else:  # A card refuses an empty grid.
            results = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), types)
        return results, jax.tree.map(lambda _: True, results)

    results = run(*operands)
    types = jax.tree.map(jax.typeof, results)
    return results


def _isolated(kernel: Callable[..., Any], interpreted: bool, operands: Any) -> Any:
    """Runs a kernel as a program of its own. A ref is passed in by value, and then written back."""
    from pallas_kernels._jax import meshes  # On first use: see `_jax/__init__.py`.

    leaves, tree = jax.tree.flatten(operands)
    places = [i for i, x in enumerate(leaves) if _is_ref(x)]

    def on_values(*values: jax.Array) -> Any:
        given: list[Any] = [jax.new_ref(x) if i in places else x for i, x in enumerate(values)]
        return kernel(*jax.tree.unflatten(tree, given)), [jax.freeze(given[i]) for i in places]

    values = [x[...] if i in places else x for i, x in enumerate(leaves)]
    results, written = meshes.isolated(on_values, *values, interpreted=interpreted)
    for place, value in zip(places, written, strict=True):
        leaves[place][...] = varying_alike(value, like=leaves[place])
    return results


def _is_ref(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def _varies_over(x: Any) -> frozenset[Any]:
    aval = jax.typeof(x)
    return getattr(aval, "inner_aval", aval).mat.varying  # A ref has its array's.


def varying_alike[T](arrays: T, like: Any = ()) -> T:
    """Marks each array as varying over every `shard_map` axis on which they or `like` vary.

    An op calls this on its arguments before its gradient rule. The transpose of the cast is the
    `psum` that the gradient of a replicated argument needs.
    """

    def cast(x: jax.Array) -> jax.Array:
        missing = sorted(every - _varies_over(x), key=str)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    every = frozenset[Any]().union(*map(_varies_over, jax.tree.leaves((arrays, like))))
    return jax.tree.map(cast, arrays)


MOST_BLOCKS_Y_Z = 65_535
_Y, _Z = "item_y", "item_z"


@dataclasses.dataclass(frozen=True)
class MappedAxes:
    """The `vmap`s around a launch, the innermost first. An item is one index into each of them.

    Pallas gives each `vmap` a grid axis of its own, which a card refuses beyond 65,535. Here all
    the mapped axes of an array are merged into its first, and the items are counted across y and z.

    Attributes:
      mapped: For each `vmap`, whether it maps each of the operands' leaves.
    """

    sizes: tuple[int, ...] = ()
    mapped: tuple[tuple[bool, ...], ...] = ()

    @property
    def items(self) -> int:
        return math.prod(self.sizes)

    @property
    def grid(self) -> dict[str, int]:
        """The sizes of the grid's z and y axes, by name. An axis that is not needed is left out."""
        if not self.sizes:
            return {}
        z = math.ceil(self.items / MOST_BLOCKS_Y_Z)
        return {_Z: z, _Y: math.ceil(self.items / z)} if z > 1 else {_Y: self.items}

    def under_vmap(self, size: int, mapped: Any, operands: Any) -> tuple[MappedAxes, Any]:
        """Adds an outer `vmap`, and merges its axis with any that an operand has already."""
        leaves, tree = jax.tree.flatten(operands)
        now = tuple(jax.tree.leaves(mapped))
        for index, x in enumerate(leaves):
            if now[index] and any(level[index] for level in self.mapped):
                leaves[index] = x.reshape(size * x.shape[1], *x.shape[2:])
        outer = MappedAxes((*self.sizes, size), (*self.mapped, now))
        return outer, jax.tree.unflatten(tree, leaves)

    def out_type(self, of_one_item: Any) -> Any:
        if not self.sizes:
            return of_one_item
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.items, *x.shape), x.dtype), of_one_item
        )

    def on_own_item(
        self, body: Callable[..., None], operands: int, outputs: int
    ) -> Callable[..., None]:
        """Makes a kernel's body see only its block's item of the operands and the outputs."""
        if not self.sizes:
            return body

        def run(item: jax.Array, refs: Sequence[Any]) -> None:
            leaves, tree = jax.tree.flatten(refs[:operands])
            ins = [self._part(ref, index, item) for index, ref in enumerate(leaves)]
            outs = jax.tree.map(lambda ref: ref.at[item], refs[operands : operands + outputs])
            body(*jax.tree.unflatten(tree, ins), *outs, *refs[operands + outputs :])

        def mapped_body(*refs: Any) -> None:
            item, grid = lax.axis_index(_Y), self.grid
            if _Z in grid:
                item += lax.axis_index(_Z) * grid[_Y]
            if math.prod(grid.values()) == self.items:
                run(item, refs)
            else:
                pl.when(item < self.items)(lambda: run(item, refs))

        return mapped_body

    def _part(self, ref: Any, leaf: int, item: jax.Array) -> Any:
        """Returns an item's slice of an operand, which only some of the `vmap`s may map."""
        levels = [level[leaf] for level in self.mapped]
        if not any(levels):
            return ref
        if all(levels):
            return ref.at[item]
        place, stride = jnp.int32(0), 1
        for size, is_mapped in zip(self.sizes, levels, strict=True):
            item, index = divide(item, size)
            if is_mapped:
                place, stride = place + index * stride, stride * size
        return ref.at[place]
