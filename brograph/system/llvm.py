"""llvmlite, made safe against a fork or an exit while another thread is inside it. Import it while `uninterrupted`."""

import ctypes
from typing import Any

import llvmlite.binding as llvm

from brograph.system.forks import LOCKS

# Its one lock around all LLVM. Finalizers take it too, on any thread and outside `uninterrupted`.
LOCKS.append(llvm.ffi.lib._lock._lock)


def object_unlocked(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)` without that lock. No other thread may use the machine or the context."""
    lib = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        buffer = lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    finally:
        lib.LLVMPY_DisposeMemoryBuffer(buffer)
