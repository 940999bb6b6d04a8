"""The process's handle on the native thread pool, whose protocol is in `codegen/runner/runner_pool.ll.j2`."""

import ctypes
import os

# A worker's record is touched only when its thread starts, so room for many costs nothing.
MAX_THREADS = max(1024, os.cpu_count() or 1)


class Pool:
    """Workers that start when a run first needs them and last as long as the process.

    The pool is never freed, since workers may be watching it while the interpreter shuts down. Without memory for one,
    `address` is 0, which the runner takes to mean the calling thread alone.
    """

    __slots__ = ("_create", "address")

    def __init__(self, create_address: int) -> None:
        self._create = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int64)(create_address)
        self._renew()
        # A child has none of the workers, and may have inherited the old pool in the middle of a step.
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.address: int = self._create(MAX_THREADS)
