"""How far an output may be from the reference. The row under test has no say in this."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pallas_bench.case import BASELINE, Case, Impl

# A kernel that does not round to tf32 has both operands truncated to 10 bits, as Triton's and
# Pallas's own dots do. The others are their types' epsilons.
BY_PRECISION = {"tf32": 2**-9, "f16": 2**-10, "bf16": 2**-7}


def of_type(dtype: jax.typing.DTypeLike) -> float:
    """Returns the default tolerance for an output of this type.

    It allows two roundings of a narrow float, or a sum of many terms in a wide one. Integers and
    booleans must be exact.
    """
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    info = jnp.finfo(dtype)
    return max(float(info.eps), 2**-40 if info.bits == 64 else 2**-16)


def of_outputs(case: Case, expected: Any) -> list[float]:
    """Returns a tolerance for each array of `expected`."""
    if isinstance(case.tolerance, tuple):
        pairs = zip(case.tolerance, expected, strict=True)
        return [tolerance for tolerance, part in pairs for _ in jax.tree.leaves(part)]
    arrays = jax.tree.leaves(expected)
    if case.tolerance is not None:
        return [case.tolerance] * len(arrays)
    own = next((found for found in _defaults(case, arrays) if len(found) == len(arrays)), [])
    least = BY_PRECISION.get(case.precision or "", 0)
    return [tolerance and max(tolerance, least) for tolerance in own]


def _defaults(case: Case, expected: list[Any]) -> Iterator[list[float]]:
    """Yields lists of tolerances to try, the preferred one first.

    The first follows from the baseline's output types. The last follows from the narrowest type
    among the inputs and the reference's outputs.
    """

    def of_result(fn: Callable[..., Any]) -> list[float]:
        return [of_type(x.dtype) for x in jax.tree.leaves(jax.eval_shape(fn, *case.inputs))]

    def baseline(impl: Impl, *inputs: Any) -> Any:
        config = {"config": impl.configs[0]} if impl.configs else {}
        output = impl.fn(*(impl.prepare(*inputs) if impl.prepare else inputs), **config)
        return impl.finish(output, *inputs) if impl.finish else output

    # A host function is never traced, unless it serves as the reference too.
    for impl in (impl for impl in case.impls if impl.name == BASELINE):
        if impl.kind != "host" or not (case.reference or case.expected):
            with contextlib.suppress(Exception):  # Its `finish` may need real arrays.
                yield of_result(functools.partial(baseline, impl))
    own = [of_type(x.dtype) for x in expected]
    if case.reference:
        with contextlib.suppress(Exception):  # It may not be traceable at the inputs' own types.
            own = of_result(case.reference)
    inputs = max((of_type(x.dtype) for x in jax.tree.leaves(case.inputs)), default=0)
    yield [tolerance and max(tolerance, inputs) for tolerance in own]
