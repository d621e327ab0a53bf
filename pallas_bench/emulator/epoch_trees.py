"""Maps from a cluster's number to the epochs of its agents, which share their common parts.

When every block of a grid acquires and releases one counter, each learns of all the blocks before
it. Copying that knowledge would take quadratic time. So a map is a tree that never changes, a new
one reuses the branches of the old ones, and a merge skips the branches that both sides share.
"""

import dataclasses
import functools

import numpy as np

_BITS = 4  # Each level chooses a child by this many more bits of the number, from the lowest up.
_WIDTH = 1 << _BITS


@dataclasses.dataclass(eq=False, slots=True)
class _Leaf:
    cluster: int
    epochs: np.ndarray


@dataclasses.dataclass(eq=False, slots=True)
class _Branch:
    children: tuple["Tree", ...]


type Tree = _Leaf | _Branch | None


def leaf(cluster: int, epochs: np.ndarray) -> Tree:
    """Returns the tree that holds a copy of one cluster's epochs."""
    return _Leaf(cluster, epochs.copy()) if np.count_nonzero(epochs) else None


def find(tree: Tree, cluster: int) -> np.ndarray | None:
    """Returns a cluster's epochs, if the tree has any."""
    path = cluster
    while isinstance(tree, _Branch):
        tree, path = tree.children[path % _WIDTH], path >> _BITS
    return tree.epochs if tree and tree.cluster == cluster else None


def merge(a: Tree, b: Tree, shift: int = 0) -> Tree:
    """Returns the tree with the later of each epoch. `shift` counts the bits used above it."""
    if a is b or b is None:
        return a
    if a is None:
        return b
    # Of two equal trees the first is kept, so a fixed order makes their owners come to share one.
    return _merge_distinct(a, b, shift) if id(a) < id(b) else _merge_distinct(b, a, shift)


@functools.lru_cache(maxsize=1024)  # Trees that grow apart are merged again and again.
def _merge_distinct(a: _Leaf | _Branch, b: _Leaf | _Branch, shift: int) -> Tree:
    if isinstance(a, _Leaf) and isinstance(b, _Leaf) and a.cluster == b.cluster:
        epochs = np.maximum(a.epochs, b.epochs)
        same = (old for old in (a, b) if old.epochs.tobytes() == epochs.tobytes())
        return next(same, None) or _Leaf(a.cluster, epochs)
    pairs = zip(_children(a, shift), _children(b, shift), strict=True)
    children = tuple([merge(x, y, shift + _BITS) for x, y in pairs])
    for old in (a, b):
        if isinstance(old, _Branch) and old.children == children:
            return old
    return _Branch(children)


def _children(tree: _Leaf | _Branch, shift: int) -> tuple[Tree, ...]:
    """Returns a branch's children, or those of a branch that would hold only this leaf."""
    if isinstance(tree, _Branch):
        return tree.children
    position = (tree.cluster >> shift) % _WIDTH
    return (None,) * position + (tree,) + (None,) * (_WIDTH - 1 - position)
