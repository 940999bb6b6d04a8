"""What `checkpoint` is made of: a gradient rule that computes its values again, and no sooner than it needs them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from brograph.ir import autodiff, batching, build, control_tangents, dtypes, lengths
from brograph.ir.bodies import Body, enclose, replay, types_of
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Backward, Batch, Gradients, Kind, Node, Primitive, blaming, full
from brograph.ir.primitives.custom import placeholder_type, results_of
from brograph.ir.primitives.rules import expect


class Recomputed(NamedTuple):
    body: Body
    results: tuple[tuple[Shape, DType], ...]


def _waiting(_: Any, x: Node, *awaited: Node) -> Node:
    """A choice between `x` and `x`, which passes leave alone and LLVM drops, by an element of each that is awaited."""
    heads = (build.narrow(build.reshape(each, (each.size,)), 0, 0, lengths.minimum(each.size, 1)) for each in awaited)
    flags = (build.reduce(build.convert(head, dtypes.bool_), "maximum", [0]) for head in heads)
    return build.where(build.reshape(functools.reduce(operator.or_, flags), ()), x, x)


def _after_type(_: Any, x: Node, *awaited: Node) -> tuple[Shape, DType]:
    expect(bool(awaited), "after", "needs something to wait for", x)
    return x.shape, x.dtype


# Its first operand, as a value that is not merged with that one and is not there before the others.
after: Primitive = Primitive(
    "after",
    Kind.COMPOSITE,
    _after_type,
    None,
    samples=lambda draw: [after(draw((3, 19)), draw((5,)), draw((0, 2), "int8"))],
    decompose=_waiting,
    gradient=lambda step: [step.cotangent, *[None] * (len(step.operands) - 1)],
    batch=lambda step: after(*step.operands),
)


def _replayed_after(body: Body, operands: Sequence[Node], awaited: Sequence[Node]) -> list[Node]:
    """A copy in which all that computes from the operands waits. Views do not, so a weight is read where it lies."""
    new = dict(zip(body.graph.inputs, operands, strict=True))
    # The nodes that depend on an operand, and whether they wait.
    waits = dict.fromkeys(new, False)
    for node in body.graph.nodes[len(new) :]:
        given = [new[operand] for operand in node.operands]
        if reached := [position for position, operand in enumerate(node.operands) if operand in waits]:
            waits[node] = any(waits[node.operands[position]] for position in reached)
            if not waits[node] and node.kind is not Kind.VIEW:
                with blaming(node.source):
                    given[reached[0]], waits[node] = after(given[reached[0]], *awaited), True
        new[node] = autodiff.definition_of(node).with_operands(tuple(given))
    return [new[node] for node in body.graph.outputs]


def _gradient(step: Backward) -> Gradients:
    operands = [autodiff.variable(x) if wanted else x for x, wanted in zip(step.operands, step.wanted, strict=True)]
    variables = [x for x, wanted in zip(operands, step.wanted, strict=True) if wanted]
    awaited = list(filter(None, step.cotangents))
    outputs = _replayed_after(step.attributes.body, operands, awaited)
    found = iter(autodiff.Pullback(outputs, variables, fixed=[*step.operands, *awaited])(step.cotangents))
    return [next(found) if wanted else None for wanted in step.wanted]


def _batch(step: Batch) -> list[Node]:
    def for_all(operands: list[Node]) -> list[Node]:
        values = list(map(batching.Value, operands, step.is_batched))
        one = functools.partial(replay, step.attributes.body.graph)
        return [each.node for each in batching.mapped(one, values, step.size)]

    body, captured = enclose(for_all, types_of(step.operands))
    return results_of(recomputed(*step.operands, *captured, body=body, results=types_of(body.graph.outputs)))


def _type(attributes: Recomputed, *operands: Node) -> tuple[Shape, DType]:
    graph = attributes.body.graph
    fits = (types_of(graph.inputs), types_of(graph.outputs)) == (types_of(operands), attributes.results)
    expect(fits, "recomputed", "the body must take the operands, and give the results", *operands)
    return placeholder_type()


# Like `custom_gradient`, it has results with a gradient rule but no values.
recomputed: Primitive = Primitive(
    "recomputed",
    Kind.COMPOSITE,
    _type,
    None,
    Recomputed,
    decompose=lambda _, *operands: full(False, (), dtypes.bool_),
    gradient=_gradient,
    tangent=lambda step: control_tangents.pushed(step.attributes.body.graph, step.operands, step.tangents)[1],
    batch=_batch,
)
