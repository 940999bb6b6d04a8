"""How much arithmetic and memory traffic a kernel stands for, going by shapes alone."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from brograph.compiler.listing import nodes_of
from brograph.ir import dtypes
from brograph.ir.lengths import Length, evaluate, product
from brograph.ir.node import Kind, Node
from brograph.ir.schedule.groups import PRODUCTS, Group


def _attention_flops(node: Node, by_keys: int, by_values: int) -> Length:
    """As if every query saw every key, in so many products as deep as the keys and so many as deep as the values."""
    queries, keys, values, *_ = node.operands
    depth = by_keys * keys.shape[-1] + by_values * values.shape[-1]
    return 2 * product(queries.shape[:-1]) * keys.shape[-2] * depth


def _fourier_flops(node: Node) -> Length:
    """The customary `5 n log2(n)` for each complex transform, whatever its factors are."""
    points = node.attributes.points
    return round(5 * points * math.log2(points)) * (node.size // node.attributes.gives[0])


# Any other primitive counts as one operation for each element of its result or its last operand, whichever has more.
_FLOPS: dict[str, Callable[[Node], Length]] = {
    **dict.fromkeys(PRODUCTS, lambda node: 2 * node.size * node.operands[0].shape[-1]),
    "attention": lambda node: _attention_flops(node, 1, 1),
    "attention_gradient": lambda node: _attention_flops(node, 3, 2),
    "fourier": _fourier_flops,
    "convert": lambda _: 0,
    "update_slice": lambda _: 0,
}


class Cost(NamedTuple):
    # An `exp` counts as one operation, like an addition.
    flops: int
    # Each element that is read or written counts once, whatever the caches do.
    bytes: int


def cost_of(group: Group, symbols: Mapping[str, int]) -> Cost:
    def size(node: Node) -> int:
        return evaluate(node.size, symbols)

    # How many elements of each node are needed: a gather or a slice does not read all of its operand.
    needed = Counter({node: size(node.operands[-1] if node.kind is Kind.UPDATE else node) for node in group.writes})
    moved = sum(count * node.dtype.itemsize for node, count in needed.items())
    flops = 0
    for node in reversed(nodes_of(group)):
        count = min(needed[node], size(node))
        is_pointwise = node.kind in (Kind.ELEMENTWISE, Kind.VIEW) or node.name == "decoded_rows"
        for operand in node.operands[1:] if node.kind is Kind.UPDATE else node.operands:
            needed[operand] += count if is_pointwise else size(operand)
        if node.name in _FLOPS:
            flops += evaluate(_FLOPS[node.name](node), symbols)
        elif _is_float_arithmetic(node):
            flops += count if is_pointwise else max(count, size(node.operands[-1]))
    moved += sum(min(needed[node], size(node)) * node.dtype.itemsize for node in group.reads)
    return Cost(flops, moved)


def _is_float_arithmetic(node: Node) -> bool:
    computes = node.kind not in (Kind.VIEW, Kind.GENERATED, Kind.EAGER) and node.primitive.cost > 0
    return computes and any(operand.dtype in dtypes.FLOATS for operand in node.operands)
