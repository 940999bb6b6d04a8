"""What the primitives' rules share. Ops give users better messages before a check can fail."""

from collections.abc import Callable, Collection

from brograph.ir.dtypes import DType
from brograph.ir.node import PRIMITIVES, Backward, Batch, Gradients, Node, with_leading_axis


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


def along_axis(step: Batch) -> Node:
    """The batching rule of a primitive with an `axis`, whose operands have one rank."""
    return with_leading_axis(step, axis=step.attributes.axis + 1)


def along_axes(step: Batch) -> Node:
    return with_leading_axis(step, axes=tuple(axis + 1 for axis in step.attributes.axes))


def as_more_rows(*shared: int) -> Callable[[Batch], Node]:
    """The batching rule of a primitive that treats the first axis of its operands as a batch, but for the `shared`."""

    def rule(step: Batch) -> Node:
        if any(step.is_batched[position] for position in shared):
            raise TypeError(f"vmap: cannot map over the weights of {step.node.name}")
        operands = tuple(
            step.operands[position] if position in shared else _merged(x)
            for position, x in enumerate(step.all_batched())
        )
        return PRIMITIVES["reshape"](step.node.primitive.make(operands, step.attributes), shape=step.shape)

    return rule


def _merged(x: Node) -> Node:
    return PRIMITIVES["reshape"](x, shape=(x.shape[0] * x.shape[1], *x.shape[2:]))
