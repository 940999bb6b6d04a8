"""Turns the nodes for one example into nodes for a batch. The rules are with the primitives; this file applies them.

The batch is always the first axis. What depends on no example is left as it is, so it keeps its place in any gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from brograph.ir import scopes
from brograph.ir.graph import defined_by, made_since
from brograph.ir.lengths import Length
from brograph.ir.node import PRIMITIVES, Backward, Batch, Gradients, Node, blaming, next_serial, repeated
from brograph.system.errors import CompilerError


class Value(NamedTuple):
    node: Node
    # Otherwise it is the same for every example, and lacks their axis.
    is_batched: bool

    def batched(self, size: Length) -> Node:
        return self.node if self.is_batched else repeated(self.node, size)


def mapped(compute: Callable[[list[Node]], Sequence[Node]], operands: Sequence[Value], size: Length) -> list[Value]:
    """What `compute`, which is given the operands of one example, builds for `size` of them."""
    start, scope = next_serial(), scopes.current()
    known_definers = len(scope.definers) if scope else 0
    given = [
        PRIMITIVES["input"](name="example", shape=node.shape[1:], dtype=node.dtype) if is_batched else node
        for node, is_batched in operands
    ]
    outputs = compute(given)
    # For each node that depends on an example: its new form, or a list of those of its results.
    new: dict[Node, Any] = {one: each.node for one, each in zip(given, operands, strict=True) if each.is_batched}
    for node in made_since(start, [*outputs, *(scope.definers[known_definers:] if scope else ())]):
        if any(operand in new for operand in node.operands):
            with blaming(node.source):
                new[node] = _batched(node, tuple(new.get(operand, operand) for operand in node.operands), size)
    return [Value(found := new.get(node, node), found.ndim > node.ndim) for node in outputs]


def _batched(node: Node, operands: tuple[Any, ...], size: Length) -> Any:
    if node.name == "result":
        several, position = operands[0], node.attributes.position
        return several[position] if isinstance(several, list) else node.with_operands(operands)
    step = Batch(node, operands, size)
    if defined_by(node):
        raise ValueError(
            "vmap: a length depends on the data of an example, as that of a mask's result does, so the results could "
            "not be stacked: use where, or index with a tensor in the place of a slice"
        )
    if not any(step.is_batched):
        return node.with_operands(operands)
    if node.primitive.batch is None:
        raise TypeError(f"vmap: cannot map over {node.name}")
    result = node.primitive.batch(step)
    if isinstance(result, Node) and (result.shape not in (node.shape, step.shape) or result.dtype != node.dtype):
        raise CompilerError(f"the batching rule of {node} gave {result}")
    return result


def values_of(step: Batch) -> list[Value]:
    return list(map(Value, step.operands, step.is_batched))


def through(decompose: Callable[..., Node], step: Batch) -> Node:
    """The batching rule that follows from computing the same value as `decompose(attributes, *operands)`."""
    return mapped(lambda operands: [decompose(step.attributes, *operands)], values_of(step), step.size)[0].node


def gradient_rule(rule: Callable[[Backward], Gradients], batch: Batch) -> Callable[[Backward], Gradients]:
    """A user's `rule` for one example, as that of a node with the same operands whose results are all batched."""
    # It must not keep the operands themselves alive.
    primitive, attributes, is_batched = batch.node.primitive, batch.attributes, batch.is_batched

    def batched_rule(step: Backward) -> Gradients:
        size, count = step.attributes.results[0][0][0], len(step.operands)
        found: list[int] = []

        def one(nodes: list[Node]) -> list[Node]:
            operands, given = tuple(nodes[:count]), iter(nodes[count:])
            cotangents = [each and next(given) for each in step.cotangents]
            gradients = rule(
                Backward(cotangents, primitive.make(operands, attributes), operands, attributes, step.wanted)
            )
            found.extend(position for position, each in enumerate(gradients) if each and step.wanted[position])
            return [each for position, each in enumerate(gradients) if each and position in found]

        values = [*map(Value, step.operands, is_batched), *(Value(each, True) for each in step.cotangents if each)]
        gradients: list[Node | None] = [None] * count
        for value, position in zip(mapped(one, values, size), found, strict=True):
            whole = value.batched(size)
            gradients[position] = whole if is_batched[position] else _summed(whole)
        return gradients

    return batched_rule


def _summed(x: Node) -> Node:
    """Over the first axis, as the gradient of repeating is, in any dtype."""
    one = PRIMITIVES["input"](name="example", shape=(1, *x.shape[1:]), dtype=x.dtype)
    rule = PRIMITIVES["broadcast"].gradient
    assert rule is not None
    (total,) = rule(Backward([x], x, (one,), None, (True,)))
    assert total is not None
    return PRIMITIVES["reshape"](total, shape=x.shape[1:])
