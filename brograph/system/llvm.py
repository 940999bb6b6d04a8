"""llvmlite, made safe against a fork or an exit while another thread is inside it. Import it while `uninterrupted`."""

import llvmlite.binding as llvm

from brograph.system.forks import LOCKS

# Its one lock around all LLVM. Finalizers take it too, on any thread and outside `uninterrupted`.
LOCKS.append(llvm.ffi.lib._lock._lock)
