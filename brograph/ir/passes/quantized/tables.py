"""Long elementwise work from codes to codes, such as a quantised activation, becomes a table of its 256 results."""

from typing import NamedTuple

from brograph.ir import build
from brograph.ir.dtypes import DType, int64, uint8
from brograph.ir.node import Kind, Node, stretch
from brograph.ir.passes.quantized.codes import BYTES, source_of, with_other_sign
from brograph.ir.primitives import leaves, views
from brograph.ir.primitives.bytes import CODES
from brograph.ir.primitives.elementwise import copy

# What looking up takes, in the units of a primitive's `cost`.
_LOOKUP_COST = 40
_POINTWISE_COMPOSITES = ("relu", "clip_below", "clip_above")


class Function(NamedTuple):
    """A value that depends on nothing but scalars and the same element of the unsigned `codes`."""

    codes: Node
    # The value for each code.
    table: Node
    cost: int

    @classmethod
    def identity(cls, unsigned: Node, dtype: DType) -> "Function":
        every = build.convert(leaves.iota(length=CODES), uint8)
        return cls(unsigned, every if dtype == uint8 else with_other_sign(every), 0)

    def looked_up(self) -> Node | None:
        """The value, if it is codes that are quicker to look up than to compute."""
        if self.table.dtype not in BYTES or self.cost < _LOOKUP_COST:
            return None
        unsigned = self.table if self.table.dtype == uint8 else with_other_sign(self.table)
        # The copy keeps the work on the table out of the kernels that read it.
        column = build.reshape(copy(unsigned), (CODES, *[1] * (self.codes.ndim - 1)))
        table = stretch(column, (CODES, *self.codes.shape[1:]))
        found = views.gather(table, build.convert(self.codes, int64), axis=0)
        return found if self.table.dtype == uint8 else with_other_sign(found)


def function_of(node: Node, functions: dict[Node, Function]) -> Function | None:
    """`node` as a function, given those of its operands that are."""
    known = [functions[each] for each in node.operands if each in functions]
    is_pointwise = (node.kind is Kind.ELEMENTWISE and node.name != "check") or node.name in _POINTWISE_COMPOSITES
    if not is_pointwise or len({each.codes for each in known}) != 1:
        return None
    operands = []
    for operand in node.operands:
        source = source_of(operand)
        if operand in functions:
            operands.append(functions[operand].table)
        elif source.name == "full":
            operands.append(source.primitive.make((), source.attributes._replace(shape=(CODES,))))
        elif source.size == 1:
            operands.append(stretch(build.reshape(source, ()), (CODES,)))
        else:
            return None
    table = node.primitive.make(tuple(operands), node.attributes, node.source)
    return Function(known[0].codes, table, min(node.primitive.cost + sum(each.cost for each in known), _LOOKUP_COST))
