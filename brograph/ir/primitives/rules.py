"""What the primitives' type rules and gradient rules share. Ops give users better messages before a check can fail."""

from collections.abc import Callable, Collection

from brograph.ir.dtypes import DType
from brograph.ir.node import Backward, Gradients, Node


def expect(condition: bool, name: str, rule: str, *nodes: Node) -> None:
    if not condition:
        raise ValueError(f"{name}: {rule}, but got {', '.join(map(repr, nodes))}")


def expect_dtype(name: str, allowed: Collection[DType], first: Node, *others: Node) -> None:
    """The nodes share one dtype, which is among `allowed`."""
    if first.dtype not in allowed:
        raise TypeError(f"{name}: does not take {first.dtype}")
    for other in others:
        if other.dtype != first.dtype:
            raise TypeError(f"{name}: operands must share a dtype, but got {first.dtype} and {other.dtype}")


def no_gradient(step: Backward) -> Gradients:
    """The rule of a result that counts as a constant."""
    return [None] * len(step.operands)


def each_operand(*rules: Callable[[Backward], Node] | None) -> Callable[[Backward], Gradients]:
    """A gradient rule from one for each operand, of which only the wanted ones run. None gives that operand nothing."""
    return lambda step: [
        rule(step) if wanted and rule is not None else None for rule, wanted in zip(rules, step.wanted, strict=True)
    ]


def partials(*rules: Callable[..., Node] | None) -> Callable[[Backward], Gradients]:
    """As `each_operand`, for rules that need no attributes and take `(cotangent, result, *operands)`."""

    def unpacking(rule: Callable[..., Node]) -> Callable[[Backward], Node]:
        return lambda step: rule(step.cotangent, step.result, *step.operands)

    return each_operand(*(None if rule is None else unpacking(rule) for rule in rules))
