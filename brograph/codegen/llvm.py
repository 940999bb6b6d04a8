"""The call into LLVM: IR text in, object code or assembly out."""

import functools
from typing import Any

from brograph._llvm import llvm
from brograph.codegen.target import Target
from brograph.ir.errors import CompilerError
from brograph.ir.interrupts import uninterrupted


@uninterrupted()
def object_code(source: str, target: Target) -> bytes:
    """A position-independent object, which both the JIT linker and a C linker accept."""
    return _machine(target).emit_object(_prepared(source, target))


@uninterrupted()
def assembly(source: str, target: Target) -> str:
    return _machine(target).emit_assembly(_prepared(source, target))


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in sorted(target.features))
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


def _prepared(source: str, target: Target) -> Any:
    machine = _machine(target)
    try:
        # A context of its own, because a context never frees the constants and types that it has seen.
        module = llvm.parse_assembly(source, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise CompilerError(f"brograph generated invalid LLVM IR: {error}") from None
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    # The templates vectorise, unroll and hoist by themselves, so LLVM's full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module
