"""Joins modules of LLVM IR into one object."""

from collections.abc import Mapping, Sequence

from brograph.codegen.llvm import object_code, parsed
from brograph.codegen.target import Target
from brograph.system.interrupts import uninterrupted


@uninterrupted()
def linked_object(sources: Sequence[str], exported: Mapping[str, str], target: Target) -> bytes:
    """An object whose only visible functions are the keys of `exported`, under the names that it gives them."""
    with parsed(*sources) as module:
        for function in module.functions:
            if not function.is_declaration and function.name not in exported:
                # No C name has a dot, so the exported ones are free.
                function.linkage, function.name = "internal", f"{function.name}.local"
        for name, public in exported.items():
            module.get_function(name).name = public
        return object_code(str(module), target)
