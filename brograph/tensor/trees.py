"""Trees: tuples, lists and mappings of trees, `None`, or a leaf, which is anything else."""

import copy
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

CONTAINERS = (tuple, list, dict)
BRANCHES = (*CONTAINERS, Mapping)


def children(branch: Tree) -> Iterable[tuple[Any, Tree]]:
    """Each child with its key: a mapping's key, a named tuple's field, or a position."""
    if isinstance(branch, Mapping):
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
    return _like(tree, [filled(child, take) for child in (tree if isinstance(tree, tuple | list) else tree.values())])


def matched(like: Tree, given: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree, Tree]]:
    """Each leaf or `None` of `like`, with its path and what `given` has there. Tuples and lists match each other.

    A branch that `given` does not match comes whole, for the caller to refuse.
    """
    if isinstance(like, Mapping) and isinstance(given, Mapping) and given.keys() == like.keys():
        given = [given[key] for key in like]
    elif not (isinstance(like, tuple | list) and isinstance(given, tuple | list) and len(given) == len(like)):
        yield path, like, given
        return
    for (key, child), part in zip(children(like), given, strict=True):
        yield from matched(child, part, (*path, key))


def described(tree: Tree) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    if isinstance(tree, tuple | list):
        return f"a {type(tree).__name__} of {len(tree)}"
    return "None" if tree is None else f"a {type(tree).__name__}"


def _like(branch: Tree, items: list[Tree]) -> Tree:
    if isinstance(branch, dict):
        return (OrderedDict if isinstance(branch, OrderedDict) else dict)(zip(branch, items, strict=True))
    if isinstance(branch, list):
        return items
    if isinstance(branch, tuple):
        return getattr(branch, "_make", tuple)(items)
    contents = dict(zip(branch, items, strict=True))
    if isinstance(branch, UserDict):
        # A tokenizer's batch is one, whose attributes are of use.
        like = copy.copy(branch)
        like.data = contents
        return like
    # Nothing says how to make another mapping of the same class.
    return MappingProxyType(contents) if isinstance(branch, MappingProxyType) else contents


def path_text(path: Path) -> str:
    return ".".join(map(str, path))
