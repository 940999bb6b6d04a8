"""The call into LLVM: IR text in, object code or assembly out."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from brograph.codegen.target import Target
from brograph.system.errors import CompilerError
from brograph.system.interrupts import uninterrupted
from brograph.system.llvm import llvm


@uninterrupted()
def object_code(source: str, target: Target) -> bytes:
    """A position-independent object, which both the JIT linker and a C linker accept."""
    with parsed(source) as module:
        return _machine(target).emit_object(_optimised(module, target))


@uninterrupted()
def assembly(source: str, target: Target) -> str:
    with parsed(source) as module:
        return _machine(target).emit_assembly(_optimised(module, target))


@uninterrupted()
def linked_object(sources: Sequence[str], exported: Mapping[str, str], target: Target) -> bytes:
    """One object of all the sources. Only the keys of `exported` are visible, under the names that it gives them."""
    with parsed(*sources) as module:
        for function in module.functions:
            if not function.is_declaration and function.name not in exported:
                # No C name has a dot, so the exported ones are free.
                function.linkage, function.name = "internal", f"{function.name}.local"
        for name, public in exported.items():
            module.get_function(name).name = public
        return object_code(str(module), target)


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in sorted(target.features))
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def parsed(*sources: str) -> Iterator[Any]:
    """One verified module of all the sources, which lasts as long as the block.

    A context frees its modules. If a traceback left both to the garbage collector, that would finalize the context
    first, and then free the modules again.
    """
    with contextlib.ExitStack() as alive:
        # A context of its own, because a context never frees the constants and types that it has seen.
        context = alive.enter_context(llvm.create_context())
        try:
            module, *others = (alive.enter_context(llvm.parse_assembly(source, context)) for source in sources)
            for other in others:
                module.link_in(other)
            module.verify()
        except RuntimeError as error:
            raise CompilerError(f"brograph generated invalid LLVM IR: {error}") from None
        yield module


def _optimised(module: Any, target: Target) -> Any:
    machine = _machine(target)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    # The templates vectorise, unroll and hoist by themselves, so LLVM's full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module
