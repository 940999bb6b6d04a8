"""The positions of the largest or smallest elements of each row, in order."""

from dataclasses import dataclass

from brograph.codegen.lower import lowers
from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import SCRATCH_HEADER, Kernel, KernelSpec, Launch, Pointer
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, ceil_div, maximum, minimum, product
from brograph.ir.schedule.groups import Group

_TASK_ELEMENTS = 2048
# A key and a position.
_ENTRY_BYTES = 16
# A whole row is sorted if it is at most this many times as long as what is wanted of it...
_SORTED_SHARE = 8
# ...and has this many elements for each byte of a key, since each byte costs a pass over 256 counters.
_SORTED_PER_BYTE = 12
_COUNTER_BYTES = 256 * 8


@dataclass(frozen=True)
class Top(KernelSpec):
    dtype: DType
    largest: bool

    def source(self, kernel: Kernel, target: Target) -> str:
        kind = "float" if self.dtype in dtypes.FLOATS else "signed" if self.dtype in dtypes.SIGNED else "unsigned"
        return render(
            "top",
            kernel=kernel,
            spec=self,
            word=kernel.word,
            element=Type(self.dtype),
            vector=Type(self.dtype, 16).stored,
            kind=kind,
            header=SCRATCH_HEADER,
            counter_bytes=self.dtype.itemsize * _COUNTER_BYTES,
            shortest_sorted=self.dtype.itemsize * _SORTED_PER_BYTE,
        )


@lowers("top_positions")
def lower(group: Group, target: Target) -> Launch:
    (node,), (source,) = group.roots, group.reads
    *leading, length = node.operands[0].shape
    rows, count = product(leading), node.attributes.k
    per_task = maximum(_TASK_ELEMENTS // maximum(length, 1), 1)
    arguments: dict[str, Pointer | Length] = {"source": Pointer(source), "positions": Pointer(node)}
    arguments |= {"rows": rows, "rows_per_task": per_task, "length": length, "count": count}
    arguments["longest_sorted"] = longest = minimum(length, count * _SORTED_SHARE)
    scratch = SCRATCH_HEADER + source.dtype.itemsize * _COUNTER_BYTES + 2 * longest * _ENTRY_BYTES
    return Launch(Top(source.dtype, node.attributes.largest), arguments, set(), ceil_div(rows, per_task), scratch)
