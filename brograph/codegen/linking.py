"""Joins modules of LLVM IR into one object."""

from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from brograph.codegen.llvm import object_code
from brograph.codegen.target import Target
from brograph.ir.errors import CompilerError
from brograph.ir.interrupts import uninterrupted


@uninterrupted()
def linked_object(sources: Sequence[str], exported: Mapping[str, str], target: Target) -> bytes:
    """An object whose only visible functions are the keys of `exported`, under the names that it gives them."""
    context = llvm.create_context()
    try:
        module, *others = (llvm.parse_assembly(source, context) for source in sources)
        for other in others:
            module.link_in(other)
    except RuntimeError as error:
        raise CompilerError(f"brograph generated invalid LLVM IR: {error}") from None
    for function in module.functions:
        if not function.is_declaration and function.name not in exported:
            # No C name has a dot, so the exported ones are free.
            function.linkage, function.name = "internal", f"{function.name}.local"
    for name, public in exported.items():
        module.get_function(name).name = public
    return object_code(str(module), target)
