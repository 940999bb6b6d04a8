"""The calls into Windows that Python's own modules lack. Only that system can import this."""

import ctypes
import msvcrt
import os
import struct
import sys
from ctypes import wintypes

assert sys.platform == "win32"

_GENERIC_READ, _SHARE_READ, _SHARE_DELETE = 0x80000000, 1, 4
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_THIS_PROCESS = wintypes.HANDLE(-1)
_RELATION_PROCESSOR_CORE = 0
# Where `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX` has a core's mask of CPUs.
_CORE_MASK_OFFSET = 32

# Not `ctypes.windll`'s, whose functions and their types are shared with every other library.
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.ReOpenFile.restype = wintypes.HANDLE
_kernel32.ReOpenFile.argtypes = wintypes.HANDLE, wintypes.DWORD, wintypes.DWORD, wintypes.DWORD
_kernel32.VirtualUnlock.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBRARIES = ctypes.CDLL("ucrtbase"), _kernel32, ctypes.WinDLL("ntdll")


def function_address(name: str) -> int | None:
    """That of a function of the C library or the system. Older DLLs in the process have others of the same names."""
    found = next(filter(None, (getattr(library, name, None) for library in _LIBRARIES)), None)
    return found and ctypes.cast(found, ctypes.c_void_p).value


def reopened_for_mapping(descriptor: int) -> int | None:
    """A descriptor under which the file can be renamed but not written, or None if a writer has it open already."""
    handle = _kernel32.ReOpenFile(msvcrt.get_osfhandle(descriptor), _GENERIC_READ, _SHARE_READ | _SHARE_DELETE, 0)
    return None if handle == _INVALID_HANDLE else msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def release_pages(address: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    _kernel32.VirtualUnlock(address, size)


def usable_cores() -> int | None:
    """The cores that have a CPU in the process's affinity mask."""
    size = wintypes.DWORD()
    _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    if not _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
        return None
    own, system = ctypes.c_size_t(), ctypes.c_size_t()
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(own), ctypes.byref(system))
    cores, offset = [], 0
    while offset < size.value:
        cores.append(struct.unpack_from("QH", records, offset + _CORE_MASK_OFFSET))
        offset += struct.unpack_from("II", records, offset)[1]
    if own.value == system.value:
        return len(cores)
    # A mask is of one group of up to 64 CPUs, and the groups are alike.
    return sum(bool(mask & own.value) for mask, group in cores if group == 0)
