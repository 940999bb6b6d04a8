"""Applies a function to each example of a batch, or to each leaf of a tree."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from brograph.ir import batching, build, dtypes
from brograph.ir.batching import Value
from brograph.ir.lengths import Length
from brograph.ir.node import Node, full
from brograph.ir.primitives.leaves import iota
from brograph.ir.requirements import require_at_most, require_equal
from brograph.system.interrupts import handlers_outside
from brograph.tensor import trees
from brograph.tensor.dim import Dim
from brograph.tensor.stack import Transform, inside, transforms
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor
from brograph.tensor.trees import Path, Tree
from brograph.transforms.gradients import as_tensors, described, located, require_function
from brograph.transforms.tracing import function_name, parameter_names


class _Map(Transform):
    """Holds what a mapped function assigns to states, until it is known to be the same for each example."""

    def __init__(self, number: Node, size: Length) -> None:
        self.number, self.size = number, size
        self.assigned: dict[State, Node] = {}

    def read(self, state: State) -> Node | None:
        return self.assigned.get(state)

    def write(self, state: State, value: Node) -> None:
        self.assigned[state] = value


def own_part(start: Tensor, length: Length) -> tuple[Tensor, Tensor]:
    """Where the running example's `length` numbers of a stream begin, and where all examples' end, after `start`."""
    first, count = start._node, length
    for each in transforms():
        if isinstance(each, _Map):
            first, count = first + each.number * count, count * each.size
    return Tensor(first), Tensor(start._node + full(count, (), dtypes.int64))


def vmap(
    fn: Callable[..., Any], in_axes: Tree = 0, out_axes: Tree = 0, *, axis_size: int | Dim | None = None
) -> Callable[..., Any]:
    """The function that stacks what `fn` gives for each example of a batch, computed for all of them at once.

    `in_axes` is the axis of the examples, or `None` for what they share. It is one value, or a tuple with one for each
    positional argument, or trees of them that end where the argument may go on. Arguments by name are mapped along axis
    0. `out_axes` says the same of the results. `axis_size` is the number of examples, if no argument is mapped.
    """
    require_function("vmap", fn)

    @functools.wraps(fn, updated=())
    def over_batch(*args: Any, **kwargs: Any) -> Tree:
        named = dict(zip(parameter_names(fn, len(args)), args, strict=True))
        batches: list[Node] = []
        labels: list[str] = []

        def taken(path: Path, leaf: Any, axis: int | None) -> Any:
            if axis is None:
                return leaf
            labels.append(f"argument {trees.path_text(path)!r}")
            node = as_tensors(f"vmap: {labels[-1]}", leaf)._node
            batches.append(build.move_axis(node, _within(labels[-1], axis, node.ndim), 0))
            return _Slot(len(batches) - 1)

        each_axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        if len(each_axes) != len(args):
            raise ValueError(f"vmap: in_axes has {len(each_axes)} entries, but the call has {len(args)} arguments")
        pairs = zip(named.items(), each_axes, strict=True)
        slots = [_by_axes("in_axes", taken, value, axes, (name,)) for (name, value), axes in pairs]
        slots.append(_by_axes("in_axes", taken, kwargs, 0, ()))
        size = _common_size(batches, labels, axis_size)
        results: Tree = None
        states: list[State] = []

        def one(nodes: list[Node]) -> list[Node]:
            nonlocal results

            def filled(_: Path, leaf: Any) -> Any:
                return Tensor(nodes[leaf.position]) if isinstance(leaf, _Slot) else leaf

            triples = zip(slots, (*args, kwargs), (*each_axes, 0), strict=True)
            *given, by_name = (
                own if axes is None else trees.map_with_paths(filled, tree) for tree, own, axes in triples
            )
            with handlers_outside(), inside(context := _Map(nodes[-1], size), *transforms()):
                results = as_tensors(f"vmap: the result of {function_name(fn)}", fn(*given, **by_name))
            states.extend(context.assigned)
            return [*context.assigned.values(), *(tensor._node for tensor in trees.leaves(results))]

        batches = [*(build.reshape(each, (size, *each.shape[1:])) for each in batches), iota(length=size)]
        values = batching.mapped(one, [Value(each, True) for each in batches], size)
        remaining = iter(values[len(states) :])
        stacked = _by_axes(
            "out_axes", lambda path, _, axis: _stacked(path, remaining, axis, size), results, out_axes, ()
        )
        new_values = [_for_all(state, value) for state, value in zip(states, values, strict=False)]
        for state, value in zip(states, new_values, strict=True):
            state.value = value
        return stacked

    return over_batch


class _Slot:
    """Stands for a leaf of the arguments that has a batch."""

    def __init__(self, position: int) -> None:
        self.position = position


def _by_axes(name: str, function: Callable[[Path, Any, int | None], Any], tree: Tree, axes: Tree, path: Path) -> Tree:
    """`function(path, leaf, axis)` for each leaf, where a leaf of `axes` holds for all of `tree` below it."""
    if not isinstance(axes, trees.BRANCHES):
        if axes is not None and (isinstance(axes, bool) or not hasattr(axes, "__index__")):
            raise TypeError(f"vmap: {name} must hold ints and None, but got {axes!r}")
        return trees.map_with_paths(lambda at, leaf: function(at, leaf, axes and operator.index(axes)), tree, path)
    if isinstance(axes, Mapping) and isinstance(tree, Mapping) and axes.keys() == tree.keys():
        axes = [axes[key] for key in tree]
    elif isinstance(axes, Mapping) or not isinstance(tree, tuple | list) or len(axes) != len(tree):
        raise ValueError(f"vmap: {located(name, path)} is {described(axes)}, which does not fit {described(tree)}")
    parts = zip(trees.children(tree), axes, strict=True)
    done = iter([_by_axes(name, function, child, own, (*path, key)) for (key, child), own in parts])
    return trees.map_children(lambda _: next(done), tree)


def _within(label: str, axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"vmap: axis {axis} is out of range for {label}, which has {ndim} axes")
    return axis % ndim


def _common_size(batches: list[Node], labels: list[str], axis_size: int | Dim | None) -> Length:
    sizes = {label: batch.shape[0] for label, batch in zip(labels, batches, strict=True)}
    if axis_size is not None:
        sizes["axis_size"] = axis_size._length if isinstance(axis_size, Dim) else operator.index(axis_size)
        require_at_most(0, sizes["axis_size"], f"vmap: axis_size must not be negative, but it is {axis_size}")
    if not sizes:
        raise ValueError("vmap: needs an argument to map over, or axis_size")
    (first, size), *others = sizes.items()
    for label, other in others:
        require_equal(size, other, f"vmap: {first} has {size} examples, but {label} has {other}")
    return size


def _stacked(path: Path, values: Iterator[Value], axis: int | None, size: Length) -> Tensor:
    value, label = next(values), located("the result", path)
    if axis is not None:
        batch = value.batched(size)
        return Tensor(build.move_axis(batch, 0, _within(label, axis, batch.ndim)))
    if value.is_batched:
        raise ValueError(f"vmap: out_axes is None for {label}, but that depends on the example")
    return Tensor(value.node)


def _for_all(state: State, value: Value) -> Tensor:
    if not value.is_batched:
        return Tensor(value.node)
    if not state._is_count:
        raise ValueError(
            f"vmap: the function assigns {state!r} a value that depends on the example: return that value instead, or "
            "for a batch norm call eval() or use GroupNorm"
        )
    candidates = build.concat([build.reshape(state.value._node, (1,)), value.node], 0)
    return Tensor(build.reshape(build.reduce(candidates, "maximum", [0]), ()))


def tree_map(fn: Callable[..., Any], tree: Tree, *others: Tree, is_leaf: Callable[[Any], bool] | None = None) -> Tree:
    """A tree like `tree`, with `fn(leaf, *parts)` for each leaf, where `parts` are what `others` have in its place.

    Mappings are matched by their keys. `is_leaf` may say that a branch, or `None`, counts as a leaf.
    """
    require_function("tree_map", fn)

    def mapped(path: Path, own: Tree, parts: tuple[Tree, ...]) -> Tree:
        if (is_leaf is not None and is_leaf(own)) or not (own is None or isinstance(own, trees.BRANCHES)):
            return fn(own, *parts)
        for part in parts:
            if not _has_branches_of(own, part):
                problem = f"has {trees.described(own)} where another has {trees.described(part)}"
                raise ValueError(f"tree_map: {located('the first tree', path)} {problem}")
        if own is None:
            return None
        keys = own if isinstance(own, Mapping) else range(len(own))
        done = iter([mapped((*path, key), own[key], tuple(part[key] for part in parts)) for key in keys])
        return trees.map_children(lambda _: next(done), own)

    return mapped((), tree, others)


def _has_branches_of(own: Tree, other: Tree) -> bool:
    if isinstance(own, Mapping):
        return isinstance(other, Mapping) and own.keys() == other.keys()
    return other is None if own is None else isinstance(other, tuple | list) and len(other) == len(own)
