"""Forward-mode differentiation.

A gradient rule is linear in its cotangent, so its own gradient with respect to that is the tangent rule. Only the
primitives that hold a body have one of their own.
"""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

from brograph.ir import autodiff, dtypes
from brograph.ir.graph import made_since
from brograph.ir.node import Backward, Forward, Gradients, Node, blaming, full


class Pushforward:
    """Maps tangents of `variables` to those of `outputs`. The arguments are as for `autodiff.Pullback`."""

    def __init__(
        self,
        outputs: Sequence[Node],
        variables: Sequence[Node],
        fixed: Collection[Node] = (),
        realized: Mapping[Node, Node] = MappingProxyType({}),
    ) -> None:
        self._outputs, self._variables = outputs, variables
        self._steps: list[tuple[Node, Node]] = []
        needed = set(outputs)
        for node, definition in reversed(autodiff.varying_steps(outputs, variables, fixed, realized)):
            if node in needed:
                # What only gives the value need not be differentiable.
                needed.update(definition.operands[:1] if definition.name == "straight_through" else definition.operands)
                self._steps.append((node, definition))
        self._steps.reverse()

    def __call__(self, given: Gradients) -> list[Node | None]:
        """None stands for zeros, among the tangents given and among those returned."""
        # For each node, a tangent for each of its results.
        found: dict[Node, Gradients] = {node: [each] for node, each in zip(self._variables, given, strict=True)}
        for node, definition in self._steps:
            if definition.name == "result":
                if several := found.get(definition.operands[0]):
                    found[node] = [several[definition.attributes.position]]
                continue
            tangents = [found[operand][0] if operand in found else None for operand in definition.operands]
            if any(tangents):
                step, rule = Forward(tangents, definition.operands, definition.attributes), definition.primitive.tangent
                with blaming(node.source):
                    found[node] = rule(step) if rule else _transposed_gradient(node, definition, tangents)
        return [found[node][0] if node in found else None for node in self._outputs]


def _transposed_gradient(node: Node, definition: Node, tangents: Gradients) -> Gradients:
    operands, attributes = definition.operands, definition.attributes
    types = getattr(attributes, "results", [(node.shape, node.dtype)])
    probes = [autodiff.variable(full(0, shape, dtype)) if dtype in dtypes.INEXACT else None for shape, dtype in types]
    if not (variables := [each for each in probes if each]):
        return probes
    wanted = tuple(each is not None for each in tangents)
    cotangents = autodiff.apply_rule(definition, Backward(probes, node, operands, attributes, wanted))
    pairs = [
        (cotangent, tangent) for cotangent, tangent in zip(cotangents, tangents, strict=True) if cotangent and tangent
    ]
    pull = autodiff.Pullback([cotangent for cotangent, _ in pairs], variables, fixed=[node, *operands])
    found = pull([tangent for _, tangent in pairs])
    if definition.name in ("custom", "custom_gradient") and _reads(found, variables):
        raise TypeError(
            f"jvp: the gradient rule of {attributes[0]} is not linear in its cotangent, so it has no tangent"
        )
    remaining = iter(found)
    return [probe and next(remaining) for probe in probes]


def _reads(values: Gradients, variables: Sequence[Node]) -> bool:
    """Whether the values themselves depend on one of `variables`, which a node with a rule and no value does not."""
    reading = set(variables)
    for node in made_since(variables[0].serial, filter(None, values)):
        operands = node.operands[1:] if node.name == "straight_through" else node.operands
        if not hasattr(node.attributes, "body") and not reading.isdisjoint(operands):
            reading.add(node)
    return not reading.isdisjoint(values)
