"""How much arithmetic and memory traffic a kernel stands for, going by shapes alone."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from brograph.compiler.listing import nodes_of
from brograph.ir import dtypes
from brograph.ir.lengths import evaluate
from brograph.ir.node import Kind, Node
from brograph.ir.schedule.groups import Group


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
        if node.primitive.flops:
            flops += evaluate(node.primitive.flops(node), symbols)
        elif _is_float_arithmetic(node):
            flops += count if is_pointwise else max(count, size(node.operands[-1]))
    moved += sum(min(needed[node], size(node)) * node.dtype.itemsize for node in group.reads)
    return Cost(flops, moved)


def _is_float_arithmetic(node: Node) -> bool:
    computes = node.kind not in (Kind.VIEW, Kind.GENERATED, Kind.EAGER) and node.primitive.cost > 0
    return computes and any(operand.dtype in dtypes.FLOATS for operand in node.operands)
