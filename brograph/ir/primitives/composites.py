"""Operations that stay whole until the decomposition pass, so that they can have rules of their own."""

from collections.abc import Callable, Sequence
from typing import Any

from brograph.ir.node import Kind, NoAttributes, Node, Primitive


def composite(
    name: str,
    decompose: Callable[..., Node],
    samples: Callable[[Any], Sequence[Node]],
    attributes: type[Any] = NoAttributes,
) -> Primitive:
    """A composite whose result has the type of its first operand."""
    return Primitive(
        name, Kind.COMPOSITE, lambda _, x, *others: (x.shape, x.dtype), None, attributes, samples, decompose
    )


stop_gradient = composite("stop_gradient", lambda _, x: x, lambda draw: [stop_gradient(draw((5,)))])
