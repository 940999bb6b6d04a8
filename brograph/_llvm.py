"""llvmlite, made safe against a fork or an exit while another thread is inside it. It has one lock around all LLVM."""

import atexit
import os

import llvmlite.binding as llvm

_lock = llvm.ffi.lib._lock._lock
# A child could otherwise find it held for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# Kept from then on, or LLVM's globals would be destroyed under a daemon thread. The exiting thread may still enter.
atexit.register(_lock.acquire)
