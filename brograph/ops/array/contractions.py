"""Sums of products over labelled axes. Operands are taken in pairs, and a pair of floats is a `matmul` of views."""

import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, estimate, product
from brograph.ir.node import Node
from brograph.ir.primitives.complex import by_parts
from brograph.ir.primitives.complex_functions import conjugate
from brograph.ir.requirements import require_equal
from brograph.ops.array.products import matmul
from brograph.ops.support.arguments import as_axes, as_axis, as_int, as_sequence
from brograph.ops.support.broadcasting import common_length, common_shape, restate
from brograph.ops.support.complex_arithmetic import bilinear
from brograph.ops.support.operands import TensorLike, as_node, common_dtype, rounded
from brograph.ops.support.positions import select
from brograph.ops.support.subscripts import Label, Labels, label_text, parse
from brograph.tensor.tensor import Tensor


class _Factor(NamedTuple):
    node: Node
    labels: Labels


class _Contraction:
    """The steps of one contraction, in which each label has one length, and `dtype` is the one to compute in."""

    def __init__(self, lengths: Mapping[Label, Length], dtype: DType) -> None:
        self.lengths, self.dtype = lengths, dtype

    def run(self, given: Sequence[_Factor], output: Labels) -> Node:
        factors = [self._distinct(factor) for factor in given]
        factors = [self._summed(factor, _needed(factors, [at], output)) for at, factor in enumerate(factors)]
        while len(factors) > 1:
            pair = self._cheapest_pair(factors, output)
            joined = self._joined(factors[pair[0]], factors[pair[1]], _needed(factors, pair, output), output)
            factors = [joined, *(factor for at, factor in enumerate(factors) if at not in pair)]
        return build.reshape(self._grouped(factors[0], [output]), self._shape(output))

    def _shape(self, labels: Iterable[Label]) -> tuple[Length, ...]:
        return tuple(self.lengths[label] for label in labels)

    def _size(self, labels: Iterable[Label]) -> Length:
        return product(self._shape(labels))

    def _distinct(self, factor: _Factor) -> _Factor:
        """Drops axes of length 1, which is how they broadcast, and takes the diagonal where a label repeats."""
        kept = [pair for pair in zip(factor.labels, factor.node.shape, strict=True) if pair[1] != 1]
        labels = tuple(label for label, _ in kept)
        x = restate(build.reshape(factor.node, [length for _, length in kept]), self._shape(labels))
        for label in dict.fromkeys(labels):
            axes = [axis for axis, each in enumerate(labels) if each == label]
            if len(axes) > 1:
                others = [axis for axis in range(x.ndim) if axis not in axes]
                length, labels = self.lengths[label], (label, *(labels[axis] for axis in others))
                merged = (product([length] * len(axes)), *self._shape(labels[1:]))
                stride = sum(product([length] * power) for power in range(len(axes)))
                table = build.reshape(build.permute(x, axes + others), merged)
                x = select(table, build.positions((length,), 0) * stride, 0)
        return _Factor(x, labels)

    def _summed(self, factor: _Factor, needed: Collection[Label]) -> _Factor:
        axes = [axis for axis, label in enumerate(factor.labels) if label not in needed]
        if not axes:
            return factor
        labels = tuple(label for label in factor.labels if label in needed)
        total = by_parts(lambda part: build.reduce(part, "add", axes), build.convert(factor.node, self.dtype))
        return _Factor(build.reshape(total, self._shape(labels)), labels)

    def _cheapest_pair(self, factors: Sequence[_Factor], output: Labels) -> tuple[int, int]:
        """Outer products last, and otherwise the fewest multiplications and then the smallest result."""

        def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
            first, second = (set(factors[at].labels) for at in pair)
            kept = (first | second) & _needed(factors, pair, output)
            is_outer = first.isdisjoint(second) and bool(first and second)
            return is_outer, estimate(self._size(first | second)), estimate(self._size(kept))

        return min(itertools.combinations(range(len(factors)), 2), key=cost)

    def _grouped(self, factor: _Factor, groups: Sequence[Sequence[Label]]) -> Node:
        """An axis for each group of labels, made of those that the factor has."""
        present = [[label for label in group if label in factor.labels] for group in groups]
        ordered = build.permute(factor.node, [factor.labels.index(label) for group in present for label in group])
        return build.reshape(ordered, [self._size(group) for group in present])

    def _joined(self, left: _Factor, right: _Factor, needed: Collection[Label], output: Labels) -> _Factor:
        if output and output[-1] in left.labels and output[-1] not in right.labels:
            # The product then has the last axis of the result as its own.
            left, right = right, left
        smaller, larger = sorted((left, right), key=lambda factor: estimate(factor.node.size))
        # The larger keeps its order, so that it is the likelier to be read without a copy.
        shared = [label for label in larger.labels if label in smaller.labels]
        batch, inner = (
            [label for label in shared if label in needed],
            [label for label in shared if label not in needed],
        )
        rows, columns = ([label for label in each.labels if label not in shared] for each in (left, right))
        if self.dtype not in dtypes.INEXACT or not inner or not (rows or columns):
            labels = (*larger.labels, *(label for label in smaller.labels if label not in shared))
            first, second = (self._grouped(each, [[label] for label in labels]) for each in (left, right))
            terms = bilinear(operator.mul, build.convert(first, self.dtype), build.convert(second, self.dtype))
            return self._summed(_Factor(terms, labels), needed)
        leading = [[label] for label in batch]
        first, second = self._grouped(left, [*leading, rows, inner]), self._grouped(right, [*leading, inner, columns])
        # A 16-bit right side is left for the kernel to widen.
        second = second if second.dtype in dtypes.FLOATS else build.convert(second, self.dtype)
        labels = (*batch, *rows, *columns)
        result = matmul(Tensor(build.convert(first, self.dtype)), Tensor(second))._node
        return _Factor(build.reshape(result, self._shape(labels)), labels)


def _needed(factors: Sequence[_Factor], besides: Collection[int], output: Labels) -> set[Label]:
    """The labels of the result and of the other factors."""
    return set(output).union(*(factor.labels for at, factor in enumerate(factors) if at not in besides))


def _contract(op: str, nodes: Sequence[Node], labelled: Sequence[Labels], output: Labels) -> Tensor:
    dtype = common_dtype(op, nodes)
    if dtype == dtypes.bool_:
        raise TypeError(f"{op}: needs integer or float operands, but got bool")
    shapes = " and ".join(str(node.shape) for node in nodes)
    lengths: dict[Label, Length] = {}
    for node, labels in zip(nodes, labelled, strict=True):
        for label, length in zip(labels, node.shape, strict=True):
            message = f"{op}: the axes of subscript {label_text(label)} must be equally long, but got shapes {shapes}"
            require_equal(node.shape[labels.index(label)], length, message)
            known = lengths.get(label, 1)
            lengths[label] = length if known == 1 else known if length == 1 else common_length(known, length, message)
    factors = [_Factor(*pair) for pair in zip(nodes, labelled, strict=True)]
    return rounded(_Contraction(lengths, dtypes.computed_in(dtype)).run(factors, output), dtype)


def einsum(*arguments: Any) -> Tensor:
    """NumPy's `einsum`: `einsum("ij,jk->ik", a, b)` or `einsum(a, [0, 1], b, [1, 2], [0, 2])`.

    Of more than two operands, the pair that is cheapest to multiply always goes next.
    """
    return _contract("einsum", *parse(arguments))


def tensordot(x1: TensorLike, x2: TensorLike, /, *, axes: int | Sequence[Any] = 2) -> Tensor:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists of axes."""
    op = "tensordot"
    left, right = as_node(op, x1), as_node(op, x2)
    shapes = f"shapes {left.shape} and {right.shape}"
    if not isinstance(axes, tuple | list):
        count = as_int(op, "axes", axes)
        if not 0 <= count <= min(left.ndim, right.ndim):
            raise ValueError(f"{op}: axes must be from 0 to the lesser rank, but got {count} for {shapes}")
        axes = range(left.ndim - count, left.ndim), range(count)
    if len(axes) != 2 or len(as_sequence(axes[0])) != len(as_sequence(axes[1])):
        raise ValueError(f"{op}: axes must be an int or two lists of one length, but got {axes}")
    summed, partners = (as_axes(op, as_sequence(each), x.ndim) for each, x in zip(axes, (left, right), strict=True))
    labels = list(range(left.ndim, left.ndim + right.ndim))
    for axis, partner in zip(summed, partners, strict=True):
        message = f"{op}: axis {axis} of x1 and axis {partner} of x2 must be equally long, but got {shapes}"
        require_equal(left.shape[axis], right.shape[partner], message)
        labels[partner] = axis
    output = tuple(label for label in (*range(left.ndim), *labels) if label not in summed)
    return _contract(op, [left, right], [tuple(range(left.ndim)), tuple(labels)], output)


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis` of each tensor, with `x1` conjugated. The other axes broadcast."""
    op = "vecdot"
    nodes = [as_node(op, x1), as_node(op, x2)]
    left, right = (build.move_axis(node, as_axis(op, axis, node.ndim), -1) for node in nodes)
    message = f"{op}: axis {axis} must be equally long in both, but got shapes {nodes[0].shape} and {nodes[1].shape}"
    require_equal(left.shape[-1], right.shape[-1], message)
    rank = len(common_shape(op, [left.shape[:-1], right.shape[:-1]], "the other axes"))
    labelled: list[Labels] = [tuple(range(1 - x.ndim, 1)) for x in (left, right)]
    left = conjugate(left) if left.dtype == dtypes.complex64 else left
    return _contract(op, [left, right], labelled, tuple(range(-rank, 0)))
