"""Finds attention, GELU and padded convolutions that arrive in pieces, as exporters write them, by their structure.

The rewrites touch only the results of a product, whose last bits are not promised anyway.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from brograph.ir import build, dtypes, requirements
from brograph.ir.graph import Graph
from brograph.ir.lengths import total
from brograph.ir.node import Kind, Node, full
from brograph.ir.primitives.attention import HIDING_BIAS, attention
from brograph.ir.primitives.elementwise import gelu

# How far the matching looks through scalings, masks and biases.
_MAX_STEPS = 8
_PRODUCTS = ("matmul", "convolution", "rounded_matmul", "quantized_matmul")


def find_patterns(graph: Graph) -> Graph:
    if not any(node.name in _PRODUCTS for node in graph.nodes):
        return graph
    matcher = _Matcher(graph)

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        if node.name == "matmul" and (found := matcher.attention(node)) is not None:
            return found.rebuilt(node, new)
        if node.name in ("multiply", "divide") and (x := matcher.gelu_operand(node)) is not None:
            return gelu(new[x])
        node = node.with_operands(tuple([new[operand] for operand in node.operands]))
        return _with_own_padding(node) if node.name == "convolution" else node

    return graph.rebuilt(rule)


def _with_own_padding(convolution: Node) -> Node:
    """Makes zeros that were joined to the image part of the convolution's padding, which may need no copy."""
    image, weight = convolution.operands
    axes = image.attributes.axes if image.name == "permute" else tuple(range(image.ndim))
    inner = image.operands[0] if image.name == "permute" else image
    pads = list(convolution.attributes.pads)
    while inner.name == "concat" and (axis := inner.attributes.axis) in axes[1:-1]:
        kept = [position for position, piece in enumerate(inner.operands) if _constant(piece) != 0]
        if len(kept) != 1:
            break
        lengths, spatial = [piece.shape[axis] for piece in inner.operands], axes.index(axis) - 1
        before, after = pads[spatial]
        pads[spatial] = before + total(lengths[: kept[0]]), after + total(lengths[kept[0] + 1 :])
        inner = inner.operands[kept[0]]
    if tuple(pads) == convolution.attributes.pads:
        return convolution
    padded = convolution.attributes._replace(pads=tuple(pads))
    # What it requires of the padded lengths is the same, and was recorded while tracing.
    with requirements.collecting():
        return convolution.primitive.make((build.permute(inner, axes), weight), padded, convolution.source)


class _Bias(NamedTuple):
    node: Node
    factor: float


class _Mask(NamedTuple):
    """Replaces the scores by `fill`, except where `condition` is `stays`."""

    condition: Node
    stays: bool
    fill: float


@dataclass
class _Scores:
    """`product * scale`, and the biases and masks that follow, the last of them first."""

    scale: float = 1.0
    steps: list[_Bias | _Mask] = field(default_factory=list)
    product: Node | None = None
    drops_nan: bool = False
    blind_is_nan: bool = False

    def rebuilt(self, weighted: Node, new: Mapping[Node, Node]) -> Node:
        assert self.product is not None
        shape, dtype = self.product.shape, self.product.dtype
        (left_factor, queries), (right_factor, keys) = (_unscaled(new[each]) for each in self.product.operands)
        bias = zeros = full(0, shape, dtype)
        for step in reversed(self.steps):
            given = build.reshape(new[step[0]], shape)
            if isinstance(step, _Mask):
                bias = build.where(given, bias, step.fill) if step.stays else build.where(given, step.fill, bias)
            else:
                term = given if step.factor == 1 else given * step.factor
                bias = term if bias is zeros else bias + term
        values = new[weighted.operands[1]]
        values = build.reshape(values, (*shape[:-2], *values.shape[-2:]))
        first, stop = (full(end, shape[:-1], dtypes.int64) for end in (0, shape[-1]))
        scale = full(self.scale * left_factor * right_factor, (), dtype)
        operands = queries, build.transpose(keys), values, bias, first, stop, scale, scale
        hides = any(isinstance(step, _Mask) for step in self.steps)
        nan_rules = {"drops_nan": self.drops_nan, "blind_is_nan": self.blind_is_nan}
        result = attention(*operands, capped=False, bias_hides=hides, **nan_rules)
        return build.reshape(result, weighted.shape)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.users, self.results = graph.users, set(graph.results)
        self.after_product = _following(graph, ("matmul",), ("reshape",))
        self.after_any_product = _following(graph, _PRODUCTS, ("reshape", "permute"))

    def attention(self, weighted: Node) -> _Scores | None:
        """The scores behind `softmax(scores) @ values`, if nothing else needs them or their weights."""
        weights, parts = weighted.operands[0], [weighted]
        while _keeps_matrices(weights) or _is_nan_guard(weights):
            parts += [weights, *weights.operands[:-2]]
            weights = weights.operands[-1]
        if guard := _blind_guard(weights):
            parts += guard
            weights = weights.operands[-1]
        if weights.name != "softmax" or weights.attributes.axis != weights.ndim - 1:
            return None
        parts.append(weights)
        node: Node | None = weights.operands[0]
        scores = _Scores(drops_nan=any(map(_is_nan_guard, parts)), blind_is_nan=bool(guard))
        for _ in range(_MAX_STEPS):
            if node is None or node not in self.after_product:
                return None
            parts.append(node)
            if node.name == "matmul":
                scores.product = node
                inside = set(parts)
                is_private = all(each not in self.results and inside.issuperset(self.users[each]) for each in parts[1:])
                return scores if is_private and node.operands[0].shape[-1] != 0 else None
            node = self._peeled(node, scores)
        return None

    def _peeled(self, node: Node, scores: _Scores) -> Node | None:
        """Notes one step between a product and its softmax, and gives what comes before it."""
        if _keeps_matrices(node):
            return node.operands[0]
        factor, unscaled = _scaling(node)
        if unscaled is not node and factor > 0:
            scores.scale *= factor
            return unscaled
        if node.name == "add":
            inner, bias = node.operands if node.operands[0] in self.after_product else node.operands[::-1]
            scores.steps.append(_Bias(bias, scores.scale))
            return inner
        if node.name == "where":
            condition, *branches = node.operands
            stays = branches[0] in self.after_product
            fill = _constant(branches[stays])
            if fill is not None and fill * scores.scale <= HIDING_BIAS:
                scores.steps.append(_Mask(condition, stays, fill * scores.scale))
                return branches[not stays]
        return None

    def gelu_operand(self, node: Node) -> Node | None:
        """The `x` of `x * (1 + erf(x / sqrt(2))) / 2`, in any order."""
        if node not in self.after_any_product:
            return None
        factor, inner = _scaling(node)
        if inner.name != "multiply":
            return None
        (first_factor, first), (second_factor, second) = map(_scaling, inner.operands)
        if factor * first_factor * second_factor != 0.5:
            return None
        for x, gate in ((first, second), (second, first)):
            for one, curve in (gate.operands, gate.operands[::-1]) if gate.name == "add" else ():
                if _constant(one) == 1 and curve.name == "erf":
                    slope, argument = _scaling(curve.operands[0])
                    if argument is x and math.isclose(
                        slope, math.sqrt(0.5), rel_tol=1e-7 if x.dtype.itemsize == 4 else 1e-15
                    ):
                        return x
        return None


def _following(graph: Graph, products: tuple[str, ...], views: tuple[str, ...]) -> set[Node]:
    """The products, and what elementwise work and these views make of them."""
    found: set[Node] = set()
    for node in graph.nodes:
        follows = node.kind is Kind.ELEMENTWISE or node.name in views
        if node.name in products or (follows and not found.isdisjoint(node.operands)):
            found.add(node)
    return found


def _is_nan_guard(node: Node) -> bool:
    """`where(isnan(weights), 0, weights)`: how exporters give zeros to a query that sees no key."""
    if node.name != "where":
        return False
    condition, zero, weights = node.operands
    return condition.name == "not_equal" and condition.operands == (weights, weights) and _constant(zero) == 0


def _blind_guard(node: Node) -> list[Node]:
    """The nodes that `where(all(x == -inf, axis=-1), nan, softmax(x))` adds to a softmax. That is ONNX's `Softmax`."""
    if node.name != "where" or node.operands[2].name != "softmax" or not math.isnan(_constant(node.operands[1]) or 0):
        return []
    parts = [node, node.operands[0]]
    while parts[-1].name == "broadcast":
        parts.append(parts[-1].operands[0])
    every, last = parts[-1], node.ndim - 1
    if every.name != "reduce" or tuple(every.attributes) != ("minimum", (last,)):
        return []
    (hidden,), (scores,) = every.operands, node.operands[2].operands
    is_guard = hidden.name == "equal" and hidden.operands[0] is scores and _constant(hidden.operands[1]) == -math.inf
    return [*parts, hidden] if is_guard else []


def _keeps_matrices(node: Node) -> bool:
    return node.name == "reshape" and node.shape[-2:] == node.operands[0].shape[-2:]


def _constant(node: Node) -> float | None:
    """The value of a float that is the same everywhere, and known now."""
    while node.name in ("broadcast", "reshape"):
        node = node.operands[0]
    return float(node.attributes.value) if node.name == "full" and node.dtype in dtypes.WIDE_FLOATS else None


def _scaling(node: Node) -> tuple[float, Node]:
    """`node` as an ordinary constant times another node, which is itself if there is no such constant."""
    if node.name in ("multiply", "divide"):
        first, second = node.operands
        for x, other in [(first, second), *([(second, first)] if node.name == "multiply" else [])]:
            value = _constant(other)
            if value is not None and 1e-6 <= abs(value) <= 1e6:
                return (value if node.name == "multiply" else 1 / value), x
    return 1.0, node


def _unscaled(node: Node) -> tuple[float, Node]:
    """As `_scaling`, also behind views that only rearrange."""
    views = []
    while node.name in ("reshape", "permute"):
        views.append(node)
        node = node.operands[0]
    factor, node = _scaling(node)
    for view in reversed(views):
        node = view.with_operands((node,))
    return factor, node
