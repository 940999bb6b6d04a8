"""Links object code into the process, through LLVM's ORC."""

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from brograph.system.interrupts import uninterrupted

# An LLJIT remembers every library that it has linked, even once the code is gone. So each serves this many and is then
# left to be freed with the last of them.
_LIBRARIES_PER_JIT = 32

_numbers = itertools.count()


class LinkError(RuntimeError):
    """An object is damaged, or a symbol is missing or defined twice."""


class Library:
    """Code in memory. Its addresses are valid only for as long as this object lives."""

    def __init__(self, jit: Any, tracker: Any) -> None:
        self._tracker = tracker
        # The finalizer holds both, so that a garbage cycle cannot free the JIT before the code that is in it.
        weakref.finalize(self, _unload, jit, tracker).atexit = False  # Daemon threads may still be running the code.

    def __getitem__(self, symbol: str) -> int:
        return self._tracker[symbol]

    def keep_forever(self) -> None:
        """Leaves the code loaded even while the interpreter shuts down."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


@uninterrupted()
def load(objects: Sequence[bytes], symbols: Sequence[str]) -> Library:
    """Links `objects`, which may refer to each other, to libc and to libm, and looks up `symbols`."""
    from brograph.system.llvm import llvm  # It is slow to import, and eager mode does without.

    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    for name in symbols:
        builder.export_symbol(name)
    number = next(_numbers)
    jit = _jit(llvm, number // _LIBRARIES_PER_JIT)
    try:
        _offer_system_functions(builder, objects)
        return Library(jit, builder.link(jit, f"library{number}"))
    except (RuntimeError, ValueError) as error:
        raise LinkError(f"cannot link compiled code: {error}") from None


def _offer_system_functions(builder: Any, objects: Sequence[bytes]) -> None:
    if sys.platform == "win32":
        from brograph.runtime.coff import undefined_symbols
        from brograph.system.windows import function_address

        for name in undefined_symbols(objects):
            if address := function_address(name):
                builder.import_symbol(name, address)
    else:
        builder.add_current_process()


def _unload(jit: Any, tracker: Any) -> None:
    tracker.close()


@functools.lru_cache(maxsize=1)
def _jit(llvm: ModuleType, generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # llvmlite has only the older linker, RuntimeDyld, on Windows.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
