"""llvmlite, made safe against a fork or an exit while another thread is inside it. Import it while `uninterrupted`."""

import llvmlite.binding as llvm

from brograph.system.interrupts import awaited_locks

# Its one lock around all LLVM. Finalizers take it too, on any thread and outside `uninterrupted`.
awaited_locks.append(llvm.ffi.lib._lock._lock)
