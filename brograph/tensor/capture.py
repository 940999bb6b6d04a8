"""Copies what some tensors depend on into a `Graph` that holds no values."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from brograph.compiler.options import MATMUL_PRECISION, QUANTIZE
from brograph.ir import lengths
from brograph.ir.bodies import Body, bodies_of, mentioned
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph, defined_by, in_order
from brograph.ir.node import Kind, Node, type_text
from brograph.ir.primitives.elementwise import convert
from brograph.ir.primitives.leaves import Input, constant, input_
from brograph.system import forks

# Realizing turns a tensor's node into a constant, in place. Whoever does that, or walks such nodes, holds this lock.
nodes_lock = forks.NODES


class TracerError(TypeError):
    """A value depends on an argument, state or symbolic length of a trace that it is not part of."""


def capture(
    outputs: Sequence[Node],
    inputs: Sequence[Node] = (),
    weight_inputs: Sequence[Node] = (),
    is_weight: Callable[[Buffer], bool] = lambda _: True,
    definers: Sequence[Node] = (),
) -> tuple[Graph, list[Buffer]]:
    """The graph of `outputs`, and the buffers of its constants.

    Its inputs are `inputs`, `weight_inputs`, and then one for each buffer. It shares no node with any tensor, so
    realizing one later does not change it.
    """
    names: set[str] = set()
    symbols = {name for node in inputs for length in node.shape for name in lengths.symbols_of(length)}

    def new_input(name: str, like: Node, weight: bool) -> Node:
        attributes = Input(unique_name(name, names), like.shape, like.dtype, weight)
        return Node(input_, (), attributes, like.shape, like.dtype, like.source)

    copies = {node: new_input(node.attributes.name, node, False) for node in inputs}
    copies |= {node: new_input(node.attributes.name, node, True) for node in weight_inputs}
    declared = tuple(copies.values())
    captured: dict[Buffer, Node] = {}
    with nodes_lock:
        for node in in_order([*definers, *outputs]):
            if node.primitive is constant:
                buffer = node.attributes.buffer
                if buffer not in captured:
                    captured[buffer] = new_input(f"constant{len(captured)}", node, is_weight(buffer))
                copies[node] = captured[buffer]
            elif node.primitive is not input_:
                if node.attributes:
                    symbols.update(defined_by(node))
                    _require_known(node.attributes, symbols)
                operands = tuple([copies[operand] for operand in node.operands])
                copies[node] = Node(node.primitive, operands, node.attributes, node.shape, node.dtype, node.source)
            elif node not in copies:
                raise _foreign(f"the traced value {node.attributes.name!r} ({type_text(node.shape, node.dtype)})")
    results, kept = (tuple(copies[node] for node in nodes) for nodes in (outputs, definers))
    settings: dict[str, Any] = {"precision": MATMUL_PRECISION.get(), "quantize": QUANTIZE.get()}
    return Graph((*declared, *captured.values()), results, kept=kept, **settings), list(captured)


def product_weights(nodes: Sequence[Node]) -> set[Buffer]:
    """The user's buffers that are the right side of a product, and so worth packing. `nodes` are in order."""
    buffers = (node.attributes.buffer for node in _right_sides(nodes) if node.primitive is constant)
    return {buffer for buffer in buffers if buffer.reusable}


def _right_sides(nodes: Sequence[Node]) -> set[Node]:
    right_sides: set[Node] = set()
    products = ("matmul", "convolution") if QUANTIZE.get() else ("matmul",)
    for node in reversed(nodes):
        if node.name in products:
            right_sides.add(node.operands[1])
        elif node in right_sides and (node.kind is Kind.VIEW or node.primitive is convert):
            right_sides.update(node.operands)
        elif hasattr(node.attributes, "results"):
            graphs = [body.graph for body in bodies_of(node)]
            inside = set().union(*(_right_sides(graph.nodes) for graph in graphs))
            pairs = zip([each for graph in graphs for each in graph.inputs][::-1], node.operands[::-1], strict=False)
            right_sides.update(operand for each, operand in pairs if each in inside)
    return right_sides


def unique_name(name: str, taken: set[str]) -> str:
    """`name`, with a number after it if it is taken. The result is added to `taken`."""
    result, number = name, 0
    while result in taken:
        number += 1
        result = f"{name}_{number}"
    taken.add(result)
    return result


def _require_known(values: Iterable[Any], symbols: set[str]) -> None:
    for value in values:
        if isinstance(value, tuple):
            _require_known(value, symbols)
        elif isinstance(value, Body):
            _require_known(map(lengths.symbol, mentioned(value)), symbols)
        elif isinstance(value, lengths.Sym) and not lengths.symbols_of(value) <= symbols:
            raise _foreign(f"the symbolic length {value}")


def _foreign(what: str) -> TracerError:
    return TracerError(
        f"this tensor depends on {what}, which has no value here. While jit, compile, vmap or a loop or branch traces "
        "a function, its tensors cannot be read or realized, and they cannot be used after it: "
        "return the tensor, or assign it to a State"
    )
