"""Finds the values of a kernel's small integer operands, without running the program.

A grouped matmul's loops depend on tables that XLA computes from the sizes of the groups. This walks
back from the kernel through the jaxpr, and evaluates on the CPU only what such a table needs.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from pallas_bench.codegen.requirements import KERNEL_PRIMITIVES

MAX_VALUES = 2**24  # A larger array is not computed, so whatever depends on it is unknown.

type Signature = tuple[tuple[int, ...], ...]  # The shapes of all of a launch's operands.
type _Lazy = Callable[[], Any]  # Returns an array, or None if it is unknown.


class Operands:
    """The operands of every kernel in a program. Nothing is computed until it is asked for.

    A launch is known by its signature. If several launches share one, the first stands for them
    all. A kernel in a loop gets the values of the first trip.

    Args:
      inputs: Returns the leaves of the program's arguments. Any that is not an array is unknown.
    """

    def __init__(self, jaxpr: ClosedJaxpr, inputs: Callable[[], Sequence[Any]]) -> None:
        self._jaxpr, self._inputs = jaxpr, functools.cache(inputs)

    def of(self, signature: Sequence[Sequence[int]], index: int) -> np.ndarray | None:
        """Returns one operand of the launch with this signature, or None if it is unknown."""
        operands = self._launches.get(tuple(map(tuple, signature)))
        with jax.default_device(jax.devices("cpu")[0]):
            value = operands[index]() if operands else None
        return None if value is None else np.asarray(value)

    def all_known(self) -> dict[Signature, dict[int, np.ndarray]]:
        """Computes every operand that can be known, by signature and then by position."""
        return {
            signature: {
                index: value
                for index in range(len(signature))
                if (value := self.of(signature, index)) is not None
            }
            for signature in self._launches
        }

    @functools.cached_property
    def _launches(self) -> dict[Signature, list[_Lazy]]:
        arguments = [functools.partial(self._input, i) for i in range(len(self._jaxpr.in_avals))]
        launches: dict[Signature, list[_Lazy]] = {}
        for signature, operands in _Scope(self._jaxpr, arguments).launches():
            launches.setdefault(signature, operands)
        return launches

    def _input(self, index: int) -> Any:
        value = self._inputs()[index]
        return value if isinstance(value, jax.Array | np.ndarray | np.generic) else None


class _Scope:
    """One jaxpr, with a lazy value for each of its variables."""

    def __init__(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[_Lazy]) -> None:
        self.jaxpr: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        self._lazy: dict[Var, _Lazy] = dict(zip(self.jaxpr.invars, arguments, strict=True))
        self._inner: dict[JaxprEqn, list[_Scope]] = {}
        for var, value in zip(self.jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False):
            self._lazy[var] = functools.partial(lambda value: value, value)
        for equation in self.jaxpr.eqns:
            results = functools.cache(functools.partial(self._evaluate, equation))
            for index, var in enumerate(equation.outvars):
                self._lazy[var] = functools.partial(_pick, results, index)

    def value(self, atom: Var | Literal) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        small = math.prod(getattr(atom.aval, "shape", ())) <= MAX_VALUES
        return self._lazy[atom]() if small and atom in self._lazy else None

    def launches(self) -> Iterator[tuple[Signature, list[_Lazy]]]:
        for equation in self.jaxpr.eqns:
            if equation.primitive.name in KERNEL_PRIMITIVES:
                shapes = tuple(getattr(atom.aval, "shape", ()) for atom in equation.invars)
                yield shapes, [functools.partial(self._integers, x) for x in equation.invars]
            else:
                for scope in self._scopes_in(equation):
                    yield from scope.launches()

    def _integers(self, atom: Var | Literal) -> Any:
        dtype = getattr(atom.aval, "dtype", None)
        return self.value(atom) if getattr(dtype, "kind", None) in ("b", "i", "u") else None

    def _scopes_in(self, equation: JaxprEqn) -> list["_Scope"]:
        """Enters the jaxprs that an equation calls. Each takes the last of its operands."""
        if equation not in self._inner:
            params = jax.tree.leaves(equation.params, is_leaf=_is_jaxpr)
            self._inner[equation] = [self._enter(equation, x) for x in params if _is_jaxpr(x)]
        return self._inner[equation]

    def _enter(self, equation: JaxprEqn, inner: Jaxpr | ClosedJaxpr) -> "_Scope":
        parameters = getattr(inner, "jaxpr", inner).invars
        operands = equation.invars[max(0, len(equation.invars) - len(parameters)) :]
        if len(operands) != len(parameters):
            return _Scope(inner, [lambda: None] * len(parameters))
        pairs = zip(operands, parameters, strict=True)
        return _Scope(inner, [functools.partial(self._passed, *pair) for pair in pairs])

    def _passed(self, operand: Var | Literal, parameter: Var) -> Any:
        value, shape = self.value(operand), getattr(parameter.aval, "shape", None)
        if value is None or np.shape(value) == shape:
            return value
        return value[0] if np.shape(value)[1:] == shape else None  # A scan's first slice.

    def _evaluate(self, equation: JaxprEqn) -> Sequence[_Lazy] | None:
        name, scopes = equation.primitive.name, self._scopes_in(equation)
        if name in KERNEL_PRIMITIVES:
            return None
        if name in ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"):
            return [functools.partial(scopes[0].value, x) for x in scopes[0].jaxpr.outvars]
        if any(any(scope.launches()) for scope in scopes):
            return None
        operands = []
        for atom in equation.invars:
            if (value := self.value(atom)) is None:
                return None
            operands.append(value)
        primitive = equation.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        return [functools.partial(lambda value: value, value) for value in results]


def _pick(results: Callable[[], Sequence[_Lazy] | None], index: int) -> Any:
    found = results()
    return found[index]() if found else None


def _is_jaxpr(x: object) -> bool:
    return isinstance(x, Jaxpr | ClosedJaxpr)
