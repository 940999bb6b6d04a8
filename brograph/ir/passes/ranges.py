"""Tells when an index cannot be out of range, because it was clipped or masked, so that it need not be checked."""

import numpy as np

from brograph.ir import dtypes
from brograph.ir.node import Node

# How many operations back to look.
_DEPTH = 6


def always_holds(condition: Node) -> bool:
    if condition.name in ("reshape", "broadcast"):
        return always_holds(condition.operands[0])
    if condition.name == "bitwise_and":
        return all(each.name != "bitwise_and" and always_holds(each) for each in condition.operands)
    if condition.name not in ("less", "less_equal") or condition.operands[0].dtype not in dtypes.INTEGERS:
        return False
    (_, highest), (lowest, _) = (_range(each, _DEPTH) for each in condition.operands)
    return highest < lowest if condition.name == "less" else highest <= lowest


def _range(node: Node, depth: int) -> tuple[int, int]:
    """The least and the most that an element of integers can be."""
    if node.name == "full" and isinstance(node.attributes.value, int):
        return node.attributes.value, node.attributes.value
    limits = np.iinfo(node.dtype)
    keeps_values = node.name in ("reshape", "broadcast", "convert", "minimum", "maximum")
    if depth and (keeps_values or node.name == "bitwise_and") and node.operands[0].dtype in dtypes.INTEGERS:
        lows, highs = zip(*(_range(each, depth - 1) for each in node.operands), strict=True)
        if keeps_values:
            pick = max if node.name == "maximum" else min
            if limits.min <= pick(lows) and pick(highs) <= limits.max:
                return pick(lows), pick(highs)
        elif masks := [high for low, high in zip(lows, highs, strict=True) if low >= 0]:
            return 0, min(masks)
    return limits.min, limits.max
