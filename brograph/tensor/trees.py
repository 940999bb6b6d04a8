"""Trees: tuples, lists and dicts of trees, `None`, or a leaf, which is anything else."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

BRANCHES = (tuple, list, dict)


def children(branch: Tree) -> Iterable[tuple[Any, Tree]]:
    """Each child with its key: a dict's key, a named tuple's field, or a position."""
    if isinstance(branch, dict):
        return branch.items()
    return zip(branch._fields, branch, strict=True) if hasattr(branch, "_fields") else enumerate(branch)


def map_with_paths(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    """A tree of the same structure, with `function(path, leaf)` for each leaf."""
    if tree is None:
        return None
    if not isinstance(tree, BRANCHES):
        return function(path, tree)
    return _like(tree, [map_with_paths(function, child, (*path, key)) for key, child in children(tree)])


def map_children(function: Callable[[Tree], Tree], branch: Tree) -> Tree:
    return _like(branch, [function(child) for _, child in children(branch)])


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_with_paths(lambda _, leaf: found.append(leaf), tree)
    return found


def filled(tree: Tree, take: Callable[[], Any]) -> Tree:
    """A tree of the same structure, whose leaves come from calling `take`."""
    if not isinstance(tree, BRANCHES):
        return None if tree is None else take()
    return _like(tree, [filled(child, take) for child in (tree.values() if isinstance(tree, dict) else tree)])


def _like(branch: Tree, items: list[Tree]) -> Tree:
    if isinstance(branch, dict):
        return (OrderedDict if isinstance(branch, OrderedDict) else dict)(zip(branch, items, strict=True))
    if isinstance(branch, list):
        return items
    return branch._make(items) if hasattr(branch, "_fields") else tuple(items)


def path_text(path: Path) -> str:
    return ".".join(map(str, path))
