"""The call into LLVM: IR text in, object code or assembly out."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from brograph.codegen.target import Target
from brograph.system.errors import CompilerError
from brograph.system.interrupts import uninterrupted
from brograph.system.llvm import llvm, object_unlocked

# About the longest that a signal's handler, a fork or another thread's compile waits for a batch of modules.
_BATCH_SECONDS = 0.5
# Python cannot write modules for more than these.
_MOST_THREADS = 4


@uninterrupted()
def object_code(source: str, target: Target) -> bytes:
    """An object for any address, which both the JIT linker and a C linker accept."""
    with parsed(source) as module:
        return _machine(target).emit_object(_optimised(module, target))


def object_codes(sources: Iterator[tuple[str, Target]], threads: int) -> Iterator[bytes]:
    """The `object_code` of each. LLVM's back end runs on up to `threads` threads while this one takes the next."""
    if threads == 1:
        yield from (object_code(*each) for each in sources)
    else:
        while batch := _batch_of_objects(sources, min(threads, _MOST_THREADS)):
            yield from batch


@uninterrupted()
def _batch_of_objects(sources: Iterator[tuple[str, Target]], threads: int) -> list[bytes]:
    """Its threads end with it, so that no fork or exit meets one inside LLVM."""
    end, codes = time.monotonic() + _BATCH_SECONDS, list[bytes | Exception]()
    idle: queue.SimpleQueue[int] = queue.SimpleQueue()
    for slot in range(1, threads + 1):
        idle.put(slot)

    def emit(number: int, module: Any, machine: Any, slot: int) -> None:
        try:
            codes[number] = object_unlocked(machine, module)
        except Exception as error:
            codes[number] = error
        finally:
            idle.put(slot)

    with contextlib.ExitStack() as alive:
        for number, (source, target) in enumerate(sources):
            module, slot = _optimised(alive.enter_context(parsed(source)), target), idle.get()
            codes.append(b"")
            work = functools.partial(emit, number, module, _machine(target, slot), slot)
            thread = threading.Thread(target=work, name="brograph compiler")
            try:
                thread.start()
            except RuntimeError:  # The system may refuse a thread.
                work()
            else:
                alive.callback(thread.join)
            if time.monotonic() > end:
                break
    for each in codes:
        if isinstance(each, Exception):
            raise each
    return cast(list[bytes], codes)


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
def _machine(target: Target, slot: int = 0) -> Any:
    """Threads cannot share one, so each `slot` has its own."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # Without this hint LLVM splits a tile's `vpdpwssd` in two, to shorten chains that are independent anyway.
    hints = ["fast-dpwssd"] if target.arch == "x86_64" else []
    features = ",".join(f"+{name}" for name in [*sorted(target.features), *hints])
    # LLVM's linker for Windows places each section by itself, and does not notice if a 32-bit distance overflows.
    reloc, model = ("static", "large") if target.system == "windows" else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc=reloc, codemodel=model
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
