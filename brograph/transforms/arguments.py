"""Gives a traced function copies of its arguments, and does to the caller's lists and dicts what it does to those."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from brograph.tensor import trees
from brograph.tensor.quantized import QuantizedTensor
from brograph.tensor.tensor import Tensor
from brograph.tensor.trees import Path, Tree
from brograph.transforms.fingerprint import is_array

_EDITABLE = (list, MutableMapping)


def map_arrays(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    def mapped(at: Path, leaf: Any) -> Any:
        if isinstance(leaf, QuantizedTensor):
            return QuantizedTensor(leaf.format, leaf.shape, *map_arrays(function, leaf._parts(), at))
        return function(at, leaf) if is_array(leaf) else leaf

    return trees.map_with_paths(mapped, tree, path)


def _parts(tree: Tree) -> Iterator[Any]:
    """The tree, and all its branches and leaves."""
    yield tree
    if isinstance(tree, trees.BRANCHES):
        for _, child in trees.children(tree):
            yield from _parts(child)


class _Part:
    """A leaf that stands for one of the caller's `_parts`, or with no number for the next new tensor."""

    def __init__(self, number: int | None) -> None:
        self.number = number


class Edit(NamedTuple):
    part: int
    # The new contents of that list or dict.
    contents: Tree


class Copies:
    """Watches a tree of copied arguments."""

    def __init__(self, tree: Tree) -> None:
        self._parts = list(_parts(tree))
        self._numbers = {id(part): number for number, part in enumerate(self._parts)}
        self._before = {n: _items(part) for n, part in enumerate(self._parts) if isinstance(part, _EDITABLE)}
        # Set by `edits`: the tensors that those take, and whatever else they hold that the function has made.
        self.new_tensors: list[Tensor] = []
        self.new_objects: list[Any] = []

    def edits(self) -> list[Edit]:
        def has_changed(part: Any, before: list[Any]) -> bool:
            return list(map(id, _items(part))) != list(map(id, before))

        changed = [number for number, before in self._before.items() if has_changed(self._parts[number], before)]
        return [Edit(number, trees.map_children(self._described, self._parts[number])) for number in changed]

    def _described(self, value: Any) -> Tree:
        if id(value) in self._numbers:
            return _Part(self._numbers[id(value)])
        if isinstance(value, trees.BRANCHES):
            return trees.map_children(self._described, value)
        (self.new_tensors if isinstance(value, Tensor) else self.new_objects).append(value)
        return _Part(None) if isinstance(value, Tensor) else value


def _items(container: list[Any] | MutableMapping[Any, Any]) -> list[Any]:
    return list(container) if isinstance(container, list) else [*container, *container.values()]


def apply_edits(edits: Sequence[Edit], arguments: Tree, new_tensors: Sequence[Tensor]) -> None:
    parts, remaining = list(_parts(arguments)), iter(new_tensors)

    def filled(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, _Part):
            return leaf
        return next(remaining) if leaf.number is None else parts[leaf.number]

    for number, contents in edits:
        container, contents = parts[number], trees.map_with_paths(filled, contents)
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
