"""Checks shared by the primitives' type rules. Ops give users better messages before these can fail."""

from collections.abc import Collection

from brograph.ir.dtypes import DType
from brograph.ir.node import Node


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
