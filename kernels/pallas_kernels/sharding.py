"""Which axes of an op may be split over devices, and the split that its operands ask for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

# A factor's name for each of an array's leading axes, as in `einsum`. Axes with one name are split
# alike. A device needs the whole of an axis that has None, or no entry.
type Axes = tuple[str | None, ...]
type Split = Mapping[str, tuple[str, ...]]  # The mesh axes that each factor is split over.


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one call of an op may be split. Each op's `sharding.py` makes it from the arguments.

    Attributes:
      operands: By argument, the axes of each of its arrays, or a list with an entry for each.
      result: The axes of each result. A factor that is missing here is contracted.
      combined: Runs in the op's place where a contracted factor is split. It takes those mesh axes
        and then the op's arguments by name, and combines the devices' parts. It may give float32.
      whole: Factors that this call cannot split after all.
    """

    operands: Mapping[str, Axes | list[Axes]]
    result: Axes
    combined: Callable[..., jax.Array] | None = None
    whole: frozenset[str] = frozenset()

    def factors(self, axes: Axes, shape: Sequence[int]) -> Axes:
        return factors_of(tuple(None if name in self.whole else name for name in axes), shape)


def numbered(count: int, name: str = "batch") -> Axes:
    """Counted from the right, so that they line up as broadcasting does."""
    return tuple(f"{name}{index}" for index in reversed(range(count)))


def factors_of(axes: Axes, shape: Sequence[int]) -> Axes:
    """An entry for every axis. One that is broadcast, or empty, stays whole."""
    padded = (*axes, *[None] * len(shape))
    return tuple(name if size > 1 else None for name, size in zip(padded, shape, strict=False))


@dataclasses.dataclass(frozen=True, eq=False)
class Splittable:
    """A function of arrays that each device can run on its own part. So are its derivatives.

    Attributes:
      local: `(over, *parts)` to a list of parts, where `over` has the mesh axes that contracted
        factors are split over.
      leading: How many operands are the op's own, and not tangents or cotangents.
    """

    local: Callable[..., Sequence[jax.Array]]
    mesh: jax.sharding.AbstractMesh
    operands: Sequence[Axes]
    results: Sequence[Axes]
    types: Sequence[jax.ShapeDtypeStruct]  # Of the whole results.
    contracted: frozenset[str]
    leading: int

    def __repr__(self) -> str:
        return f"{list(self.operands)} -> {list(self.results)}"

    def sizes(self, operands: Sequence[Any]) -> dict[str, int]:
        """The most parts that each factor has. Query heads, say, are split as their keys' are."""
        sizes: dict[str, int] = {}
        for axes, x in zip((*self.operands, *self.results), (*operands, *self.types), strict=True):
            for name, size in zip(axes, x.shape, strict=True):
                if name:
                    sizes[name] = math.gcd(sizes.get(name, 0), size)
        return sizes

    def split(self, operands: Sequence[Any], specs: Sequence[jax.P]) -> Split:
        """Follows the operands' specs, and then any of the results', where they do not conflict.

        Rows come before a contraction, so weights sharded over the batch's axis are gathered.
        """
        arrays = enumerate(zip((*self.operands, *self.results), specs, strict=False))
        wishes = [
            ((index >= self.leading, name in self.contracted), name, over)
            for index, (axes, spec) in arrays
            for name, over in zip(axes, spec, strict=False)
            if name and over
        ]
        sizes, split = self.sizes(operands), dict[str, tuple[str, ...]]()
        for _, name, over in sorted(wishes, key=lambda wish: wish[0]):
            taken = {axis for axes in split.values() for axis in axes}
            free = tuple(x for x in ((over,) if isinstance(over, str) else over) if x not in taken)
            if free and sizes[name] % math.prod(self.mesh.shape[x] for x in free) == 0:
                split.setdefault(name, free)
        return split

    def typed_split(self, operands: Sequence[Any]) -> Split:
        """Over the Explicit axes, which the operands' types show."""
        return self.split(operands, [x.sharding.spec for x in operands])

    def on_parts(self, split: Split) -> Callable[..., list[jax.Array]]:
        over = tuple(axis for name in split if name in self.contracted for axis in split[name])
        return lambda *parts: list(self.local(over, *parts))

    def resharded(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        if not self.mesh.explicit_axes:
            return list(arrays)
        split = self.typed_split([*map(jax.typeof, arrays)])
        shardings = (jax.NamedSharding(self.mesh, x) for x in specs(self.operands, split))
        return [*map(jax.reshard, arrays, shardings)]

    def mapped(self, *arrays: jax.Array) -> list[jax.Array]:
        """Runs under `shard_map`, with a copy on each device along any Auto axis."""
        split = self.typed_split([*map(jax.typeof, arrays)])
        return jax.shard_map(
            self.on_parts(split),
            mesh=self.mesh,
            in_specs=tuple(specs(self.operands, split)),
            out_specs=specs(self.results, split),
            axis_names=set(self.mesh.axis_names) - set(self.mesh.manual_axes),
        )(*arrays)

    def batched(self, size: int, mapped: Sequence[bool]) -> "Splittable":
        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
            return jax.vmap(functools.partial(self.local, over), in_axes)(*parts)

        factor = factors_of((f"mapped{len(self.results[0])}",), [size])
        operands = zip(self.operands, mapped, strict=True)
        return dataclasses.replace(
            self,
            local=local,
            operands=[(*factor, *axes) if is_mapped else axes for axes, is_mapped in operands],
            results=[(*factor, *axes) for axes in self.results],
            types=[jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in self.types],
        )

    def before_gradient(self, moving: Sequence[int]) -> "Splittable":
        """The same results, by the kernels that `pulled_back` starts with. XLA runs them once."""

        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            return jax.vjp(*self._of(moving, over, parts))[0]

        return dataclasses.replace(self, local=local)

    def pushed_forward(self, moving: Sequence[int]) -> "Splittable":
        """From the operands and the tangents of the `moving` ones, to the results' tangents."""

        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            fn, *primals = self._of(moving, over, parts[: len(self.operands)])
            return jax.jvp(fn, primals, list(parts[len(self.operands) :]))[1]

        tangents = [self.operands[index] for index in moving]
        return dataclasses.replace(self, local=local, operands=[*self.operands, *tangents])

    def pulled_back(self, moving: Sequence[int], types: Sequence[Any]) -> "Splittable":
        """From the operands and the results' cotangents, to those of the `moving` operands."""

        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            _, pull_back = jax.vjp(*self._of(moving, over, parts[: len(self.operands)]))
            return pull_back(list(parts[len(self.operands) :]))

        return dataclasses.replace(
            self,
            local=local,
            operands=[*self.operands, *self.results],
            results=[self.operands[index] for index in moving],
            types=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types],
        )

    def _of(self, moving: Sequence[int], over: tuple[str, ...], parts: Sequence[Any]) -> list[Any]:
        """A function of the `moving` parts alone, and then those."""

        def fn(*moved: jax.Array) -> list[jax.Array]:
            new = dict(zip(moving, moved, strict=True))
            return list(self.local(over, *(new.get(i, x) for i, x in enumerate(parts))))

        return [fn, *(parts[index] for index in moving)]


def specs(arrays: Sequence[Axes], split: Split) -> list[jax.P]:
    return [jax.P(*(split.get(name or "") for name in axes)) for axes in arrays]


def as_varying(x: jax.Array, axes: Axes, split: Split) -> jax.Array:
    """Types a device's part as `shard_map` would."""
    over = tuple(axis for name in axes for axis in split.get(name or "", ()))
    return lax.pcast(x, over, to="varying") if over else x
