"""A graph as text: what dumps show, what artifacts hold, and what passes are tested on.

    %x = input() : float32[rows, 8]
    %total = input(weight=True) : float32[1, 8]
    %0 = reduce(%x, combine="add", axes=(0,)) : float32[1, 8] @ "model.py":12
    %1 = add(%total, %0) : float32[1, 8]
    require rows <= 512, "too many rows"
    update %total with output 0
    return %1

A line defines a node from earlier ones. Its attributes are the fields of its primitive's record, less those that have
their default and those that the line gives anyway: `shape` and `dtype`, and an input's `name`. The type may be left out
where the operands decide it. `@` gives the source line, and `#` starts a comment. Inputs count in the order written.
`keep %2` names a check, or a node that defines a length, which runs though no output has it as an
operand, and `typical rows = 100` a length to tune for. `precision high` and `quantize q8_0` are the options
`matmul_precision` and `quantize`.

The line of a `loop`, `scan` or `cond` ends with `{`. Its body follows, a graph with names of its own, up to a line `}`.
A line `} {` parts the two branches of a `cond`.

A value is a number, a JSON string, a dtype, `True`, `False`, `None`, a tuple, or a length such as `min(2*seq - 1, 64)`.
A length whose name is not a plain word is written `dim("its name")`. Anything else, such as the function of a custom
op, prints as `<its type>` and cannot be read back.
"""

from brograph.ir.text.parser import parse_graph
from brograph.ir.text.printer import name_nodes, print_graph, print_node

__all__ = ["name_nodes", "parse_graph", "print_graph", "print_node"]
