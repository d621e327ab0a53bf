"""Runs an op that is called outside `jit` as one cached program.

An op's checks, its search and its gradient rules take milliseconds of Python, which is longer than
most kernels run. `jit` skips them all on a later call of the same kind. Its cache tells calls apart
by the arrays' shapes, types and shardings, and by JAX's settings, which include the target. The
other arguments, and the version of the tuned configs, are added to its key here.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels import hardware, tuning

_INT32 = range(-(2**31), 2**31)
_PLAIN_TYPES = (int, float, str, type, np.dtype, np.number, np.bool_)


class _Key(NamedTuple):
    """All of a call but its operands. The types tell 1 from True and from 1.0."""

    tree: Any
    types: tuple[type, ...]
    options: tuple[Hashable, ...]
    tuned_configs: Hashable


class _Places(NamedTuple):
    """Indices into the leaves of a call's arguments.

    Attributes:
      operands: The leaves that the program takes as its inputs.
      options: The others, which it is traced for.
      integers: The operands that are Python's integers.
      has_function: Whether one of the options is a function.
    """

    operands: Sequence[int]
    options: Sequence[int]
    integers: Sequence[int]
    has_function: bool


def cached(
    op: Callable[..., Any], array_names: Collection[str], maybe_traced: Collection[str] = ()
) -> Callable[..., Any]:
    """Returns a function that gives `op`'s results, and may only be called outside any trace.

    A call that no cached program can stand for goes straight to `op`. Of the arguments named in
    `maybe_traced`, only the JAX arrays are operands.
    """
    signature = inspect.signature(op)

    @functools.lru_cache(maxsize=256)
    def places_of(tree: Any, types: tuple[type, ...]) -> _Places | None:
        return _places(signature, array_names, maybe_traced, tree, types)

    def program(key: _Key, *operands: Any) -> Any:
        places = places_of(key.tree, key.types)
        assert places
        leaves = dict(zip((*places.operands, *places.options), operands + key.options, strict=True))
        args, kwargs = key.tree.unflatten(leaves[index] for index in range(len(leaves)))
        return op(*args, **kwargs)

    program.__name__ = op.__name__  # Profiles show this name.
    jitted = jax.jit(program, static_argnums=0)

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        types = tuple(map(type, leaves))
        if not (places := places_of(tree, types)) or not _can_be_cached(places, leaves):
            return op(*args, **kwargs)
        options = tuple([leaves[index] for index in places.options])
        key = _Key(tree, types, options, tuning.stored_version())
        return jitted(key, *[leaves[index] for index in places.operands])

    return call


def _places(
    signature: inspect.Signature,
    array_names: Collection[str],
    maybe_traced: Collection[str],
    tree: Any,
    types: Sequence[type],
) -> _Places | None:
    """Sorts the leaves into operands and options. Returns None if one of them can be neither."""
    args, kwargs = tree.unflatten(range(len(types)))
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError:  # The op itself will report this.
        return None
    operands: list[int] = []
    for name in filter(arguments.__contains__, array_names):
        own = jax.tree.leaves(arguments[name])
        # An op checks a host array or a long list by value, before JAX narrows it to 32 bits.
        # A number, or a pair of them, is an input, so that a new value needs no new program.
        numbers = (int, float) if len(own) <= 2 else ()
        if not all(_is_array(types[index]) or types[index] in numbers for index in own):
            return None
        operands += own
    for name in filter(arguments.__contains__, maybe_traced):
        operands += [index for index in jax.tree.leaves(arguments[name]) if _is_array(types[index])]
    options = [index for index in range(len(types)) if index not in operands]
    others = [types[index] for index in options if not _is_plain(types[index])]
    if not all(map(_is_function, others)):
        return None
    integers = [index for index in operands if types[index] is int]
    return _Places(operands, options, integers, has_function=bool(others))


def _can_be_cached(places: _Places, leaves: Sequence[Any]) -> bool:
    # A reference calls the function each time, so it sees a change in what that closes over.
    if places.has_function and hardware.on_xla():
        return False
    return all(leaves[index] in _INT32 for index in places.integers)


def _is_array(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def _is_plain(kind: type) -> bool:
    """Whether values of this type never change: numbers, strings, dtypes and the ops' configs."""
    is_config = kind.__module__.startswith("pallas_kernels.") and dataclasses.is_dataclass(kind)
    return is_config or issubclass(kind, _PLAIN_TYPES)


def _is_function(kind: type) -> bool:
    """Whether this is a type of function that is hashed by its identity, as nearly all are."""
    return "__call__" in dir(kind) and kind.__hash__ is object.__hash__
