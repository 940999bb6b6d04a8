"""Reverse-mode differentiation. The rules are with the primitives; this file applies them, from the outputs back.

A gradient is an ordinary graph that reads the nodes of the forward one, so it can be differentiated again.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from types import MappingProxyType

from brograph.ir import cotangents, dtypes
from brograph.ir.node import PRIMITIVES, Backward, Gradients, Node, blaming, full
from brograph.ir.primitives import rules
from brograph.system.errors import CompilerError


def variable(x: Node) -> Node:
    """A new node with the value of `x`, whose uses can be told from the other uses of `x`."""
    return PRIMITIVES["reshape"](x, shape=x.shape)


def definition_of(node: Node) -> Node:
    """A copy, which stays as it is when `node` is realized."""
    return Node(node.primitive, node.operands, node.attributes, node.shape, node.dtype, node.source)


def differentiable_ancestors(
    outputs: Sequence[Node], boundary: Container[Node], realized: Mapping[Node, Node] = MappingProxyType({})
) -> dict[Node, Node]:
    """Every node that a cotangent of `outputs` could reach, after its operands, with its definition.

    The walk does not go past the `boundary`. `realized` has the former definitions of nodes that are now constants.
    """
    found: dict[Node, Node] = {}
    entered: set[Node] = set()
    stack = list(outputs)
    while stack:
        node = stack[-1]
        definition = realized.get(node, node)
        if node not in entered:
            entered.add(node)
            if node not in boundary and _passes_gradient(definition):
                stack.extend([operand for operand in definition.operands if operand not in entered])
            continue
        stack.pop()
        found.setdefault(node, definition)
    return found


def varying_steps(
    outputs: Sequence[Node], variables: Sequence[Node], fixed: Collection[Node], realized: Mapping[Node, Node]
) -> list[tuple[Node, Node]]:
    """The nodes that lead from `variables` to `outputs`, in order, each with a copy of its definition."""
    varying, boundary, steps = set(variables), {*variables, *fixed}, []
    for node, definition in differentiable_ancestors(outputs, boundary, realized).items():
        if node not in boundary and _passes_gradient(definition) and not varying.isdisjoint(definition.operands):
            varying.add(node)
            steps.append((node, definition_of(definition)))
    return steps


class Pullback:
    """Maps cotangents of `outputs` to those of `variables`, of which none may depend on another.

    It notes at once how the outputs were computed, so realizing a node afterwards does not change it. The `fixed`
    nodes are known not to depend on the variables.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        variables: Sequence[Node],
        fixed: Collection[Node] = (),
        realized: Mapping[Node, Node] = MappingProxyType({}),
    ) -> None:
        self._outputs, self._variables = outputs, variables
        self._steps = varying_steps(outputs, variables, fixed, realized)
        self._varying = {*variables, *(node for node, _ in self._steps)}

    def __call__(self, given: Gradients) -> list[Node | None]:
        """None stands for zeros, among the cotangents given and among those returned."""
        # The terms of each cotangent, by node and by the position of the result.
        terms: defaultdict[tuple[Node, int], list[Node]] = defaultdict(list)

        def total(node: Node, position: int = 0) -> Node | None:
            return cotangents.add_up(terms.pop((node, position))) if (node, position) in terms else None

        for output, cotangent in zip(self._outputs, given, strict=True):
            if cotangent is not None:
                terms[output, 0].append(cotangent)
        for node, definition in reversed(self._steps):
            if definition.name == "result":
                if (node, 0) in terms:
                    terms[definition.operands[0], definition.attributes.position] += terms.pop((node, 0))
                continue
            with blaming(node.source):
                several = getattr(definition.attributes, "results", None)
                incoming = tuple(total(node, position) for position in range(len(several) if several else 1))
                if not any(incoming):
                    continue
                wanted = tuple([operand in self._varying for operand in definition.operands])
                step = Backward(incoming, node, definition.operands, definition.attributes, wanted)
                found = apply_rule(definition, step)
            for operand, is_wanted, gradient in zip(step.operands, wanted, found, strict=True):
                if is_wanted and gradient is not None:
                    if (gradient.shape, gradient.dtype) != (operand.shape, operand.dtype):
                        raise CompilerError(f"the gradient rule of {definition} gave {gradient} for {operand}")
                    terms[operand, 0].append(gradient)
        return [total(node) for node in self._variables]


def gradients(outputs: Sequence[Node], variables: Sequence[Node], given: Gradients) -> list[Node]:
    """The cotangents of `variables`, with zeros for those that the outputs do not depend on."""
    return or_zeros(Pullback(outputs, variables)(given), variables)


def or_zeros(found: Gradients, likes: Sequence[Node]) -> list[Node]:
    return [each or full(0, like.shape, like.dtype) for each, like in zip(found, likes, strict=True)]


def through(decompose: Callable[..., Node], step: Backward) -> Gradients:
    """The gradient rule that follows from computing the same value as `decompose(attributes, *operands)`."""
    operands = [variable(x) if wanted else x for x, wanted in zip(step.operands, step.wanted, strict=True)]
    variables = [x for x, wanted in zip(operands, step.wanted, strict=True) if wanted]
    pullback = Pullback([decompose(step.attributes, *operands)], variables, fixed=step.operands)
    found = iter(pullback(step.cotangents))
    return [next(found) if wanted else None for wanted in step.wanted]


def _passes_gradient(node: Node) -> bool:
    holds_floats = node.dtype in dtypes.INEXACT or hasattr(node.attributes, "results")
    return holds_floats and node.primitive.gradient is not rules.no_gradient


def apply_rule(node: Node, step: Backward) -> Gradients:
    if node.primitive.gradient is not None:
        return node.primitive.gradient(step)
    if node.primitive.decompose is not None:
        return through(node.primitive.decompose, step)
    raise TypeError(f"cannot differentiate {node.name}: it has no gradient rule")
