"""How an op is split over devices: which axes may be, and which the operands ask for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

# A name for each of an array's leading axes, like the letters of an `einsum`. We call such a name a
# factor. Axes with the same factor are split alike. An axis with None or no entry stays whole.
type Axes = tuple[str | None, ...]
type Split = Mapping[str, tuple[str, ...]]  # The mesh axes that each factor is split over.


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one call of an op may be split. Each op's `api.py` makes it from the arguments.

    Attributes:
      operands: The axes of each argument. If it has several arrays, they share the axes, or a list
        gives each its own.
      result: The axes of the results. They share the axes, or a list gives each its own. A factor
        that no result has is contracted.
      combined: Runs in the op's place where a contracted factor is split. It takes those mesh axes
        and then the op's arguments by name, and combines the devices' parts. It may give float32.
      whole: Factors that this call cannot split after all.
    """

    operands: Mapping[str, Axes | list[Axes]]
    result: Axes | list[Axes]
    combined: Callable[..., jax.Array] | None = None
    whole: frozenset[str] = frozenset()

    def result_factors(self, shapes: Sequence[Sequence[int]]) -> list[Axes]:
        each = self.result if isinstance(self.result, list) else [self.result] * len(shapes)
        return [self.factors(axes, shape) for axes, shape in zip(each, shapes, strict=True)]

    def contracts(self, factor: str) -> bool:
        each = self.result if isinstance(self.result, list) else [self.result]
        return not any(factor in axes for axes in each)

    def factors(self, axes: Axes, shape: Sequence[int]) -> Axes:
        return factors_of(tuple(None if name in self.whole else name for name in axes), shape)


def numbered(count: int, name: str = "batch") -> Axes:
    """Names `count` axes. They are numbered from the right, to line up as in broadcasting."""
    return tuple(f"{name}{index}" for index in reversed(range(count)))


def factors_of(axes: Axes, shape: Sequence[int]) -> Axes:
    """Gives every axis of an array an entry. An axis that is broadcast or empty stays whole."""
    padded = (*axes, *[None] * len(shape))
    return tuple(name if size > 1 else None for name, size in zip(padded, shape, strict=False))


@dataclasses.dataclass(frozen=True, eq=False)
class Splittable:
    """A function of arrays that each device can run on its own part. So are its derivatives.

    Attributes:
      local: Takes `(over, *parts)`, and returns one device's parts of the results. `over` has the
        mesh axes that contracted factors are split over.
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
        """Returns the most parts that each factor allows. Key heads limit query heads, say."""
        sizes: dict[str, int] = {}
        for axes, x in zip((*self.operands, *self.results), (*operands, *self.types), strict=True):
            for name, size in zip(axes, x.shape, strict=True):
                if name:
                    sizes[name] = math.gcd(sizes.get(name, 0), size)
        return sizes

    def split(self, operands: Sequence[Any], specs: Sequence[jax.P]) -> Split:
        """Splits each factor as the operands' specs ask, and then as the results' specs do.

        In a conflict, a factor of the result wins over a contracted one. So weights that are
        sharded over the same mesh axis as the batch are gathered.
        """
        arrays = enumerate(zip((*self.operands, *self.results), specs, strict=False))
        requested_axes = [
            ((index >= self.leading, name in self.contracted), name, over)
            for index, (axes, spec) in arrays
            for name, over in zip(axes, spec, strict=False)
            if name and over
        ]
        sizes, split = self.sizes(operands), dict[str, tuple[str, ...]]()
        for _, name, over in sorted(requested_axes, key=lambda request: request[0]):
            taken = {axis for axes in split.values() for axis in axes}
            free = tuple(x for x in ((over,) if isinstance(over, str) else over) if x not in taken)
            if free and sizes[name] % math.prod(self.mesh.shape[x] for x in free) == 0:
                split.setdefault(name, free)
        return split

    def typed_split(self, operands: Sequence[Any]) -> Split:
        """Returns the split over the Explicit mesh axes, which the operands' types show."""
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

    def before_gradient(self, differentiated: Sequence[int]) -> "Splittable":
        """Computes the results with the kernels that `pulled_back` starts with.

        XLA then sees the same calls twice, and runs them once.
        """

        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            return jax.vjp(*self._function_of(differentiated, over, parts))[0]

        return dataclasses.replace(self, local=local)

    def pushed_forward(self, differentiated: Sequence[int]) -> "Splittable":
        """Maps the operands, and the `differentiated` ones' tangents, to the results' tangents."""

        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            fn, *primals = self._function_of(differentiated, over, parts[: len(self.operands)])
            return jax.jvp(fn, primals, list(parts[len(self.operands) :]))[1]

        tangents = [self.operands[index] for index in differentiated]
        return dataclasses.replace(self, local=local, operands=[*self.operands, *tangents])

    def pulled_back(self, differentiated: Sequence[int], types: Sequence[Any]) -> "Splittable":
        """Maps the operands and the results' cotangents to the `differentiated` ones' gradients."""

        def local(over: tuple[str, ...], *parts: jax.Array) -> Any:
            _, pull_back = jax.vjp(
                *self._function_of(differentiated, over, parts[: len(self.operands)])
            )
            return pull_back(list(parts[len(self.operands) :]))

        return dataclasses.replace(
            self,
            local=local,
            operands=[*self.operands, *self.results],
            results=[self.operands[index] for index in differentiated],
            types=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types],
        )

    def _function_of(
        self, differentiated: Sequence[int], over: tuple[str, ...], parts: Sequence[Any]
    ) -> list[Any]:
        """Returns a function of the `differentiated` parts alone, followed by those parts."""

        def fn(*values: jax.Array) -> list[jax.Array]:
            new = dict(zip(differentiated, values, strict=True))
            return list(self.local(over, *(new.get(i, x) for i, x in enumerate(parts))))

        return [fn, *(parts[index] for index in differentiated)]


def specs(arrays: Sequence[Axes], split: Split) -> list[jax.P]:
    return [jax.P(*(split.get(name or "") for name in axes)) for axes in arrays]


def as_varying(x: jax.Array, axes: Axes, split: Split) -> jax.Array:
    """Marks a device's part as varying over the mesh axes that split it, as `shard_map` would."""
    over = tuple(axis for name in axes for axis in split.get(name or "", ()))
    return lax.pcast(x, over, to="varying") if over else x
