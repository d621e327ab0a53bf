"""Makes Mosaic lower our kernels in less time, to the same MLIR. It leaves other kernels alone.

Mosaic's lowering is Python, and JAX's compilation cache does not keep its result. For every load,
store, copy and `wgmma`, it works out the same few layouts again. While one of our kernels is being
lowered, the functions that do so remember their results. If a version of JAX lacks one of those
functions, only the saving is lost.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic.gpu import FragmentedArray, TiledLayout
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

type Function = Callable[..., Any]

_MOST_RESULTS = 4096  # For each function.


class CompilerParams(plgpu.CompilerParams):
    """Pallas's own parameters, in a type that marks a kernel as one of ours."""


def _remembering_views(function: Function) -> Function:
    """Caches a function that moves a ref's indices ahead of its tiling and its swizzle.

    Pallas traces a small program for each such move. Most of them compute nothing, and only put
    the indices in new places, so those places can be used again for other indices. A move that has
    to compute with an index is never cached, since it emits code.
    """
    results: dict[object, tuple[Any, list[Any]]] = {}

    def remembering(context: object, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = _flatten((args, kwargs))
        indices = {id(x): x for x in leaves if _is_index(x)}
        places = {identity: _Place(n) for n, identity in enumerate(indices)}
        # Of a ref's type, only its array matters here. That of a `RefUnion` cannot be hashed.
        described = (places.get(id(x), getattr(x, "inner_aval", x)) for x in leaves)
        key = tree, *((type(x), x) for x in described)
        if known := results.get(key):
            result_tree, parts = known
            values = list(indices.values())
            return result_tree.unflatten(values[x] if isinstance(x, _Place) else x for x in parts)
        result = function(context, *args, **kwargs)
        parts, result_tree = _flatten(result)
        parts = [places.get(id(x), x) for x in parts]
        if not any(map(_is_index, parts)) and len(results) < _MOST_RESULTS:
            results[key] = result_tree, parts
        return result

    return remembering


class _Place(int):
    """Stands for the index that has this place among those in a call's arguments."""


def _flatten(tree: object) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, FragmentedArray))


def _is_index(leaf: object) -> bool:
    """Whether this is a value in the kernel, or a constant array. The other leaves are types."""
    return isinstance(leaf, ir.Value | FragmentedArray) or not isinstance(leaf, Hashable)


# For each function: its module or class, its name, its usual form, and one that remembers.
_REPLACEMENTS = [
    (owner, name, usual, remembering(usual))
    for owner, name, remembering in (
        (lowering, "_bubble_up_transforms_for_lowering", _remembering_views),
        (lowering, "_bubble_up_transform", _remembering_views),
        (TiledLayout, "canonicalize", functools.lru_cache(_MOST_RESULTS)),
    )
    if (usual := getattr(owner, name, None))
]


@contextlib.contextmanager
def _remembering() -> Iterator[None]:
    for owner, name, _, replacement in _REPLACEMENTS:
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        for owner, name, usual, _ in _REPLACEMENTS:
            setattr(owner, name, usual)


def _noticing_our_kernels(lower: Function) -> Function:
    @functools.wraps(lower)
    def noticing(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, CompilerParams) for x in args):
            return lower(*args, **kwargs)
        with _remembering():
            return lower(*args, **kwargs)

    return noticing


if hasattr(lowering, "lower_jaxpr_to_module"):
    lowering.lower_jaxpr_to_module = _noticing_our_kernels(lowering.lower_jaxpr_to_module)
