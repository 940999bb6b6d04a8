"""The positions of the largest or smallest elements of each row, in order."""

from dataclasses import dataclass

from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import SCRATCH_HEADER, Kernel, Launch, Pointer, Unit
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.groups import Group
from brograph.ir.lengths import Length, ceil_div, maximum, product

_TASK_ELEMENTS = 2048
# A key and a position.
_ENTRY_BYTES = 16


@dataclass(frozen=True)
class Top:
    dtype: DType
    largest: bool

    def callees(self) -> tuple[Unit, ...]:
        return ()

    def source(self, kernel: Kernel, target: Target) -> str:
        kind = "float" if self.dtype in dtypes.FLOATS else "signed" if self.dtype in dtypes.SIGNED else "unsigned"
        values = {"element": Type(self.dtype), "kind": kind, "header": SCRATCH_HEADER}
        return render("top", kernel=kernel, spec=self, word=kernel.word, **values)


def lower(group: Group, target: Target) -> Launch:
    (node,), (source,) = group.roots, group.reads
    *leading, length = node.operands[0].shape
    rows, count = product(leading), node.attributes.k
    per_task = maximum(_TASK_ELEMENTS // maximum(length, 1), 1)
    arguments: dict[str, Pointer | Length] = {"source": Pointer(source), "positions": Pointer(node)}
    arguments |= {"rows": rows, "rows_per_task": per_task, "length": length, "count": count}
    spec = Top(source.dtype, node.attributes.largest)
    return Launch(spec, arguments, set(), ceil_div(rows, per_task), SCRATCH_HEADER + count * _ENTRY_BYTES)
