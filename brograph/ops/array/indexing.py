"""`x[...]`, by NumPy's rules: one slice for the basic part of the key, then one gather for its index tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.lengths import Length, Shape, Sym, ceil_div, maximum, minimum, product
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import views
from brograph.ir.requirements import require_equal
from brograph.ops.support.arguments import as_int, as_length, as_scalar, count_node
from brograph.ops.support.broadcasting import align, common_shape
from brograph.ops.support.operands import as_node
from brograph.ops.support.positions import Run, checked_positions, resolve_slice, select, single_position
from brograph.tensor.tensor import Tensor
from brograph.transforms.measures import positive_part, true_indices, true_positions

_OP = "indexing"


@dataclass(frozen=True, eq=False)
class _Mask:
    values: Node


def _entry(item: Any) -> Any:
    """One item of a key as `None`, `...`, a slice, a length, an integer node or a mask."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    scalar = as_scalar(item)
    if type(scalar) in (int, Sym):
        return scalar
    problem = f"{_OP}: an index must be an int, a slice, None, ... or an integer or bool tensor, but got"
    if isinstance(item, list | tuple) and not item:
        item = np.zeros(0, np.int64)
    try:
        node = as_node(_OP, item)
    except TypeError:
        raise TypeError(f"{problem} {item!r}") from None
    if node.dtype == dtypes.bool_:
        return _Mask(node)
    if node.dtype not in dtypes.INTEGERS:
        raise TypeError(f"{problem} {node.dtype}")
    return node


def _axes_used(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.values.ndim if isinstance(entry, _Mask) else 1


def _spelled_out(entries: list[Any], shape: Shape) -> list[Any]:
    """The entries with as many whole slices as it takes to use every axis, in place of `...` or at the end."""
    spare = len(shape) - sum(map(_axes_used, entries))
    if spare < 0:
        raise IndexError(f"{_OP}: {len(shape) - spare} indices are too many for shape {shape}")
    ellipses = [number for number, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"{_OP}: a key may have one '...', but got {len(ellipses)}")
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * spare, *entries[at + 1 :]]


class Selection(NamedTuple):
    """What a key picks of a tensor."""

    window: views.Window
    # The window's elements, without the axes that ints removed and with those that None added.
    part: Node
    # The positions along each axis of `part` that has an index tensor, and the axis at which their shape goes.
    indexed: dict[int, Node]
    destination: int

    def as_table(self) -> tuple[Node, Node, list[int]]:
        """`part` with the indexed axes as one at `destination`, the positions in that, and the order of its axes."""
        x, indexed = self.part, self.indexed
        shape = common_shape(_OP, [positions.shape for positions in indexed.values()], "the indices' shapes")
        (_, flat), *others = ((axis, align(positions, shape)) for axis, positions in indexed.items())
        for axis, positions in others:
            flat = flat * x.shape[axis] + positions
        rest = [axis for axis in range(x.ndim) if axis not in indexed]
        before, after = rest[: self.destination], rest[self.destination :]
        merged = [x.shape[axis] for axis in before]
        merged += [product(x.shape[axis] for axis in indexed), *(x.shape[axis] for axis in after)]
        order = [*before, *indexed, *after]
        return build.reshape(build.permute(x, order), merged), flat, order

    def read(self) -> Node:
        return select(*self.as_table()[:2], self.destination) if self.indexed else self.part


def _measured_run(part: slice, length: Length) -> Run:
    """For a slice with a tensor as a bound, which is clamped as Python does whatever its value."""
    step = 1 if part.step is None else as_int(_OP, "a slice's step", part.step)
    if step == 0:
        raise ValueError(f"{_OP}: a slice's step must not be 0")
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def position(bound: Any, default: Length) -> Node:
        if bound is None:
            return full(default, (), dtypes.int64)
        if isinstance(bound, Tensor):
            index = build.convert(count_node(_OP, "a slice's bound", bound), dtypes.int64)
        else:
            index = full(minimum(maximum(as_length(_OP, "a slice's bound", bound), -(2**62)), 2**62), (), dtypes.int64)
        from_start = build.where(index < 0, index + length, index)
        return elementwise("minimum", elementwise("maximum", from_start, lowest), highest)

    start = position(part.start, lowest if step > 0 else highest)
    stop = position(part.stop, highest if step > 0 else lowest)
    count = ceil_div(positive_part(stop - start if step > 0 else start - stop), abs(step))
    return Run(positive_part(start) if step > 0 else positive_part(start + 1) - 1, step, count)


def getitem(tensor: Tensor, key: Any) -> Tensor:
    return Tensor(selection(tensor._node, key).read())


def selection(x: Node, key: Any) -> Selection:
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    runs: list[Run] = []  # One for each axis of x.
    shape: list[Length] = []  # That of the part.
    indexed: dict[int, Node] = {}  # By axis of `shape`.

    def index_next_axis(positions: Node) -> None:
        indexed[len(shape)] = positions
        shape.append(x.shape[len(runs)])
        runs.append(Run(0, 1, shape[-1]))

    for entry in _spelled_out(entries, x.shape):
        axis = len(runs)
        if entry is None:
            shape.append(1)
        elif isinstance(entry, slice):
            is_measured = isinstance(entry.start, Tensor) or isinstance(entry.stop, Tensor)
            runs.append(_measured_run(entry, x.shape[axis]) if is_measured else resolve_slice(_OP, entry, x, axis))
            shape.append(runs[-1].length)
        elif isinstance(entry, Node):
            index_next_axis(checked_positions(_OP, entry, x.shape[axis]))
        elif not isinstance(entry, _Mask):
            runs.append(Run(single_position(_OP, entry, x.shape[axis]), 1, 1))
        elif entry.values.ndim == 0:
            # It masks a new axis of length 1.
            indexed[len(shape)] = true_positions(entry.values)
            shape.append(1)
        else:
            covered = x.shape[axis : axis + entry.values.ndim]
            problem = f"{_OP}: a mask must have the shape {covered} of its axes, but got {entry.values.shape}"
            try:
                for pair in zip(covered, entry.values.shape, strict=True):
                    require_equal(*pair, problem)
            except ValueError:
                raise IndexError(problem) from None
            for positions in true_indices(entry.values):
                index_next_axis(positions)
    window = views.Window(*zip(*runs, strict=True)) if runs else views.Window((), (), ())
    is_whole = all(run == (0, 1, length) for run, length in zip(runs, x.shape, strict=True))
    part = build.reshape(x if is_whole else views.slice_.make((x,), window), shape)
    if not indexed:
        return Selection(window, part, indexed, 0)
    # The new axes go where the indices were if those, ints included, stand side by side in the key, and else first.
    advanced = [number for number, entry in enumerate(entries) if isinstance(entry, Node | _Mask | int | Sym)]
    side_by_side = advanced[-1] - advanced[0] + 1 == len(advanced)
    return Selection(window, part, indexed, min(indexed) if side_by_side else 0)
