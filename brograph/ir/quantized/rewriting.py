"""The graph's side of the option `quantize`: products that read encoded weights in the place of floats."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from brograph.ir import build, dtypes
from brograph.ir.bodies import Body, bodies_of
from brograph.ir.dtypes import DType, float32, int8, uint8
from brograph.ir.graph import Graph, in_order
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Shape, estimate
from brograph.ir.node import Node, elementwise
from brograph.ir.passes.fold import Folded, can_run_early, extracted
from brograph.ir.primitives.leaves import input_
from brograph.ir.primitives.quantized import decoded_rows, product_with_rounding
from brograph.ir.quantized.encoders import ROW_LIMITS
from brograph.ir.quantized.storage import CHUNK, SCHEMES, packed_shape

# Not a packed matrix, but `int8` codes in the shape of a convolution's weight, with a scale for each output.
FILTERS = "filters"
# For a depth that is not whole blocks of 256.
_SHORTER_BLOCKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q4_1", "q5_k": "q5_1", "q6_k": "q8_0"}
# Smaller weights take little time and memory, and are often where an error does most harm.
_LEAST_OUTPUTS = 16
_LEAST_CHANNELS = 16
_LEAST_TABLE = 2**18
# Each matrix of a stack becomes a product of its own.
_MOST_STACKED = 16


class Encoding(NamedTuple):
    """Two further weights, the codes and the scales of what `source` computes. Blocks have one scale beside theirs."""

    source: Folded
    format: str


class Rewritten(NamedTuple):
    """The graph's weights are the original ones with the numbers `kept`, and then those of the encodings."""

    graph: Graph
    kept: list[int]
    encodings: list[Encoding]


def with_encoded_weights(graph: Graph) -> Rewritten:
    weights = {node: number for number, node in enumerate(each for each in graph.inputs if each.attributes.weight)}
    encoder = _Encoder(graph.quantize, weights)
    rewritten = encoder.rewritten(graph, {node: node for node in weights}, lambda node: node)
    unused = set(weights).difference(in_order(rewritten.results)) if encoder.encodings else set()
    inputs = (*(node for node in graph.inputs if node not in unused), *encoder.inputs)
    kept = [number for node, number in weights.items() if node not in unused]
    return Rewritten(replace(rewritten, inputs=inputs), kept, encoder.encodings)


class _Encoder:
    def __init__(self, format: str, weights: Mapping[Node, int]) -> None:
        self._format, self._weights = format, weights
        self._known: dict[Hashable, list[Node]] = {}
        self.encodings: list[Encoding] = []
        self.inputs: list[Node] = []

    def rewritten(self, graph: Graph, given: Mapping[Node, Node], local: Callable[[Node], Node]) -> Graph:
        """`given` has, for each input that is made from weights alone, the outermost graph's node of that value.

        `local` gives this graph an input for one of the outermost graph's.
        """
        fixed = {node: value for node, value in given.items() if node.dtype in dtypes.FLOATS}
        for node in graph.nodes:
            if node.name != "input" and can_run_early(node) and all(each in fixed for each in node.operands):
                fixed[node] = node.with_operands(tuple([fixed[each] for each in node.operands]))

        def is_weight(node: Node) -> bool:
            return node in fixed and any(each in self._weights for each in in_order([fixed[node]]))

        def encoded(value: Node, format: str) -> list[Node]:
            return list(map(local, self._encoded(value, format)))

        def times_transpose(x: Node, matrix: Node) -> Node:
            format = self._format_for(matrix)
            return _product(build.widen(x), matrix, format, *encoded(matrix, format))

        def rule(old: Node, new: Mapping[Node, Node]) -> Node:
            node = old.with_operands(tuple([new[each] for each in old.operands]))
            if bodies_of(old):
                return self._with_bodies(node, [fixed.get(each) for each in old.operands], local)
            if old in fixed or dtypes.computed_in(node.dtype) != float32:
                return node
            if old.name == "matmul" and old.ndim == 2:
                left, right = old.operands
                if is_weight(right) and _is_large(matrix := _transposed(fixed[right])):
                    return times_transpose(node.operands[0], matrix)
                if is_weight(left) and _is_large(fixed[left]):
                    return build.transpose(times_transpose(_transposed(node.operands[1]), fixed[left]))
            elif old.name == "matmul" and is_weight(old.operands[1]) and _is_stack(fixed[old.operands[1]]):
                pairs = zip(_entries(node.operands[0]), _entries(fixed[old.operands[1]]), strict=True)
                results = [times_transpose(x, build.transpose(matrix)) for x, matrix in pairs]
                return build.concat([build.reshape(each, (1, *each.shape)) for each in results], 0)
            elif old.name == "convolution" and is_weight(old.operands[1]) and _is_wide(old):
                return _convolution(node, *encoded(fixed[old.operands[1]], FILTERS))
            elif _looks_up_rows(old) and is_weight(old.operands[0]):
                format = self._format_for(table := fixed[old.operands[0]])
                return _rows(node, format, *encoded(table, format))
            return node

        return graph.rebuilt(rule)

    def _format_for(self, matrix: Node) -> str:
        return _SHORTER_BLOCKS.get(self._format, self._format) if matrix.shape[1] % 256 else self._format

    def _encoded(self, value: Node, format: str) -> list[Node]:
        source = extracted(value, self._weights)
        key = source.graph.structure, source.sources, format
        if key not in self._known:
            name = f"encoded{len(self.encodings)}"
            pairs = zip(("codes", "scales"), _types(value, format), strict=True)
            self._known[key] = [
                input_(name=f"{name}_{part}", shape=shape, dtype=dtype, weight=True) for part, (shape, dtype) in pairs
            ]
            self.inputs += self._known[key]
            self.encodings.append(Encoding(source, format))
        return self._known[key]

    def _with_bodies(self, node: Node, values: list[Node | None], local: Callable[[Node], Node]) -> Node:
        """A loop or a branch whose bodies capture the encoded weights, and no longer the floats."""
        bodies = {name: each for name, each in node.attributes._asdict().items() if isinstance(each, Body)}
        own = {"cond": 0, "loop": len(node.attributes.results)}.get(node.name)
        own = node.attributes.carries + node.attributes.scanned if own is None else own
        start = len(node.operands) - sum(len(body.graph.inputs) - own for body in bodies.values())
        operands, remaining = list(node.operands[:start]), zip(node.operands[start:], values[start:], strict=True)
        for name, body in bodies.items():
            captured = dict(zip(body.graph.inputs[own:], remaining, strict=False))
            added: dict[Node, Node] = {}

            def capture(outer: Node, added: dict[Node, Node] = added) -> Node:
                return added.setdefault(outer, outer.primitive.make((), outer.attributes._replace(weight=False)))

            given = {inner: value for inner, (_, value) in captured.items() if value is not None}
            graph = self.rewritten(body.graph, given, capture)
            used = set(in_order(graph.results))
            pairs = [(inner, operand) for inner, (operand, _) in captured.items() if inner in used or not added]
            pairs += [(inner, local(outer)) for outer, inner in added.items()]
            bodies[name] = Body(replace(graph, inputs=(*graph.inputs[:own], *(inner for inner, _ in pairs))))
            operands += [operand for _, operand in pairs]
        return node.primitive.make(tuple(operands), node.attributes._replace(**bodies), node.source)


def _types(value: Node, format: str) -> tuple[tuple[Shape, DType], ...]:
    if format == FILTERS:
        return (value.shape, int8), (value.shape[-1:], float32)
    rows, depth = map(estimate, value.shape)
    return (packed_shape(SCHEMES[format], rows, depth), uint8), ((rows,) if format in ROW_LIMITS else (), float32)


def _transposed(matrix: Node) -> Node:
    """So that a table and the product that is tied to it find the same matrix."""
    return matrix.operands[0] if matrix.name == "permute" else build.transpose(matrix)


def _is_large(matrix: Node) -> bool:
    rows, depth = map(estimate, matrix.shape)
    return rows >= _LEAST_OUTPUTS and depth >= CHUNK


def _is_stack(right: Node) -> bool:
    """Of a few different matrices, such as those of a recurrent layer's two directions."""
    if right.ndim != 3 or right.name == "broadcast" or not 1 <= estimate(right.shape[0]) <= _MOST_STACKED:
        return False
    return _is_large(build.transpose(_entries(right)[0]))


def _entries(stack: Node) -> list[Node]:
    return [build.reshape(build.narrow(stack, 0, n, 1), stack.shape[1:]) for n in range(estimate(stack.shape[0]))]


def _is_wide(convolution: Node) -> bool:
    channels, outputs = map(estimate, convolution.operands[1].shape[-2:])
    return channels >= _LEAST_CHANNELS and outputs >= _LEAST_OUTPUTS * convolution.attributes.groups


def _looks_up_rows(node: Node) -> bool:
    if node.name != "gather" or node.ndim != 2 or node.attributes.axis != 0:
        return False
    table, positions = node.operands
    is_by_rows = positions.name == "broadcast" and positions.operands[0].shape == (node.shape[0], 1)
    return is_by_rows and estimate(table.size) >= _LEAST_TABLE and _is_large(table)


def _product(x: Node, matrix: Node, format: str, packed: Node, scales: Node) -> Node:
    result = product_with_rounding(x, packed, format=format, rows=matrix.shape[0])
    return result * build.broadcast(scales, result.shape)


def _rows(gather: Node, format: str, packed: Node, scales: Node) -> Node:
    table, positions = gather.operands
    line = build.reshape(without_reshapes(positions.operands[0]), gather.shape[:1])
    values = build.narrow(decoded_rows(packed, line, format=format, rows=table.shape[0]), 1, 0, table.shape[1])
    if scales.ndim:
        scales = build.reshape(gather.primitive.make((scales, line), gather.attributes), (line.size, 1))
    return build.convert(values * build.broadcast(scales, values.shape), gather.dtype)


def _convolution(node: Node, codes: Node, scales: Node) -> Node:
    """Rounds each image under one scale, in the form that the pass `quantized` makes an integer convolution of."""
    x, zero = node.operands[0], 0 if _is_nonnegative(node.operands[0]) else 128
    peak: Any = build.reduce(x if zero == 0 else elementwise("abs", x), "maximum", range(1, x.ndim))
    peak = elementwise("maximum", peak, 0)
    # The second term makes an infinity NaN.
    step = peak / (255 - zero) + peak * 0
    levels = elementwise("round", x * build.where(step > 1e-37, 1 / step, 0)) + zero
    image = build.convert(build.convert(levels, uint8), float32) - zero
    sums = node.with_operands((image, build.convert(codes, float32)))
    return sums * build.broadcast(scales, sums.shape) * step


def _is_nonnegative(node: Node) -> bool:
    while node.name in ("reshape", "permute", "slice", "pooling"):
        node = node.operands[0]
    return node.name == "relu"
