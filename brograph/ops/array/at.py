"""`x.at[key]`, whose methods give a tensor in which the elements `x[key]` are changed."""

from collections.abc import Callable
from typing import Any

from brograph.ir import build, dtypes
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import updates, views
from brograph.ir.primitives.complex import by_parts
from brograph.ops.array import elementwise as ops
from brograph.ops.array.indexing import Selection, getitem, selection
from brograph.ops.support.broadcasting import aligned_to
from brograph.ops.support.operands import TensorLike, as_node, as_operand, common_dtype, scalar_node
from brograph.tensor.tensor import Tensor


class Indexer:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, key: Any) -> "Elements":
        return Elements(self._tensor, key)


class Elements:
    """The values broadcast to the shape of `x[key]`, and the result has the dtype of `x`.

    An element that the key names several times takes the last value in `set`, and all of them in the other methods.
    """

    def __init__(self, tensor: Tensor, key: Any) -> None:
        self._tensor, self._key = tensor, key

    def get(self) -> Tensor:
        return getitem(self._tensor, self._key)

    def set(self, values: TensorLike) -> Tensor:
        return self._combined("set", "set", values)

    def add(self, values: TensorLike) -> Tensor:
        return self._combined("add", "add", values)

    def subtract(self, values: TensorLike) -> Tensor:
        return self._combined("subtract", "add", ops.negative(Tensor(self._converted("subtract", values))))

    def multiply(self, values: TensorLike) -> Tensor:
        return self._combined("multiply", "multiply", values)

    def divide(self, values: TensorLike) -> Tensor:
        return self._by_product(ops.divide, values)

    def power(self, values: TensorLike) -> Tensor:
        return self._by_product(ops.pow, values)

    def min(self, values: TensorLike) -> Tensor:
        return self._combined("min", "minimum", values)

    def max(self, values: TensorLike) -> Tensor:
        return self._combined("max", "maximum", values)

    def _by_product(self, op: Callable[[Tensor, Tensor], Tensor], values: TensorLike) -> Tensor:
        ones = Tensor(build.full_like(self._tensor._node, 1))
        return self.set(op(self.get(), Elements(Elements(ones, self._key).multiply(values), self._key).get()))

    def _converted(self, method: str, values: TensorLike) -> Node:
        x, operand = self._tensor._node, as_operand("at", values)
        if dtypes.kind_rank(given := common_dtype("at", [operand])) > dtypes.kind_rank(x.dtype):
            raise TypeError(f"at[].{method}: {given} values would lose something in a {x.dtype} tensor: use astype")
        if isinstance(operand, Node):
            return build.convert(operand, x.dtype)
        return scalar_node(f"at[].{method}", operand, (), x.dtype)

    def _combined(self, method: str, combine: str, values: TensorLike) -> Tensor:
        op, x, new = f"at[].{method}", self._tensor._node, self._converted(method, values)
        if x.dtype == dtypes.bool_ and combine in ("add", "multiply"):
            raise TypeError(f"{op}: needs a tensor of numbers, but got bool")
        if x.dtype == dtypes.complex64 and combine in ("minimum", "maximum"):
            raise TypeError(f"{op}: complex numbers have no order")
        if not new.shape and (mask := self._leading_mask()) is not None:
            # It needs no count of the elements, and so works under `vmap` too.
            return Tensor(build.where(mask, _merged(combine, x, build.broadcast(new, x.shape)), x))
        chosen = selection(x, self._key)
        old = chosen.read()
        extra = max(new.ndim - old.ndim, 0)
        if all(length == 1 for length in new.shape[:extra]):
            new = build.reshape(new, new.shape[extra:])
        new = build.broadcast(aligned_to(op, "values", new, old.shape), old.shape)
        part = _scattered(op, chosen, combine, new) if chosen.indexed else _merged(combine, old, new)
        return Tensor(_written_back(x, chosen.window, part))

    def _leading_mask(self) -> Node | None:
        x, key = self._tensor._node, self._key
        if getattr(key, "dtype", None) != dtypes.bool_ or (mask := as_node("at", key)).shape != x.shape[: mask.ndim]:
            return None
        return build.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))


def _merged(combine: str, old: Node, new: Node) -> Node:
    if combine == "set":
        return new
    if old.dtype == dtypes.complex64:
        merged: Tensor = getattr(ops, combine)(Tensor(old), Tensor(new))
        return merged._node
    return build.convert(elementwise(combine, build.widen(old), build.widen(new)), old.dtype)


def _scattered(op: str, chosen: Selection, combine: str, values: Node) -> Node:
    """The sliced part of the tensor, with `values` at the indexed positions."""
    table, positions, order = chosen.as_table()
    axis = chosen.destination
    shape = views.replace_axis(table.shape, axis, positions.size)
    places = build.broadcast(
        build.reshape(positions, views.replace_axis((1,) * table.ndim, axis, positions.size)), shape
    )

    def scattered(old: Node, new: Node) -> Node:
        return updates.scatter(old, places, build.reshape(new, shape), axis=axis, combine=combine)

    if combine == "set":
        result = scattered(table, values)
    elif table.dtype == dtypes.complex64 and combine != "add":
        raise TypeError(f"{op}: a complex tensor takes slices and ints here, but no index tensor")
    else:
        result = build.convert(by_parts(scattered, build.widen(table), build.widen(values)), table.dtype)
    apart = build.reshape(result, [chosen.part.shape[each] for each in order])
    return build.permute(apart, map(order.index, range(len(order))))


def _written_back(x: Node, window: views.Window, part: Node) -> Node:
    part = build.reshape(part, window.shape)
    if 0 in window.shape:
        return x
    if min(window.steps, default=1) < 0:
        part, window = views.ascending(part, window)
    return part if window == ((0,) * x.ndim, (1,) * x.ndim, x.shape) else updates.update_slice.make((x, part), window)
