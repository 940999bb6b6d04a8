"""Maps the files that hold weights, and notices when one is written into.

A mapping shows whatever its file holds now, and reading past the end of one that was cut ends the process. So whoever
reads a mapped array calls `require_unchanged` first, and none is ever handed to the user. Windows refuses such a write.
"""

import contextlib
import mmap
import os
import stat
import sys
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeAlias

import numpy as np

from brograph.system.errors import FormatError

if sys.platform == "win32":
    from brograph.system import windows
else:
    import resource

Content: TypeAlias = mmap.mmap | bytes

# A smaller file is read, since sharing it would save less than checking it costs.
_MIN_MAPPED_BYTES = 2**16
# The clock that stamps files moves at least this often, unless the file system keeps only whole or even seconds.
_TICK_NS, _COARSE_TICK_NS = 11 * 10**6, 2 * 10**9
_SAMPLES, _SAMPLE_BYTES = 16, 2**16
# Little enough to stay in the cache.
_CHUNK_BYTES = 2**18
_WINDOWS_DESCRIPTORS = 8192
_LFS_POINTER = b"version https://git-lfs"


class MappedFile(mmap.mmap):
    """A read-only mapping. It takes over a descriptor, so renaming, replacing or deleting the file changes nothing."""

    def __new__(cls, path: str, descriptor: int, status: os.stat_result) -> "MappedFile":
        return super().__new__(cls, descriptor, status.st_size, access=mmap.ACCESS_READ)

    def __init__(self, path: str, descriptor: int, status: os.stat_result) -> None:
        self.path, self._descriptor = path, descriptor
        self._size, self._written_ns, self._changed_ns = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        self._sampled = self._sample()
        weakref.finalize(self, os.close, descriptor).atexit = False

    def require_unchanged(self) -> None:
        status = os.fstat(self._descriptor)
        if status.st_mtime_ns == self._written_ns and status.st_size == self._size:
            if status.st_ctime_ns == self._changed_ns:
                return
            # Either `chmod`, `mv` and their like, or a writer that has put the old time back, as `cp -p` may.
            _wait_out_tick(status)
            if self._sample() == self._sampled:
                self._changed_ns = status.st_ctime_ns
                return
        self._size = -1  # For good, whatever is done to the file next.
        raise FormatError(
            f"{self.path}: was written into after it was loaded, so the weights that were mapped from it are gone: "
            "load it again. To replace a file that is in use, write a new one and rename it, as mv does"
        )

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """Reads a run of the file without making its pages resident. Each chunk overwrites the last."""
        memory = memoryview(bytearray(min(stop - start, _CHUNK_BYTES)))
        for offset in range(start, stop, _CHUNK_BYTES):
            yield self._read_into(memory[: stop - offset], offset)

    def _read_into(self, memory: memoryview, offset: int) -> memoryview:
        if sys.platform == "win32":
            part = memoryview(self)[offset : offset + len(memory)]
            memory[: len(part)] = part
            evict_if_mapped(np.asarray(part))
            return memory[: len(part)]
        return memory[: os.preadv(self._descriptor, [memory], offset)]

    def _sample(self) -> int:
        checksum, memory = 0, memoryview(bytearray(_SAMPLE_BYTES))
        for start in range(0, len(self), max(-(-len(self) // _SAMPLES), _SAMPLE_BYTES)):
            checksum = zlib.crc32(self._read_into(memory, start), checksum)
        return checksum


def map_file(path: str | os.PathLike[str]) -> Content:
    """A file's bytes, aligned to a page, for `np.frombuffer`. A Git LFS pointer raises `FormatError`.

    They are a `MappedFile` where that is safe and worth it, and otherwise a copy.
    """
    with open(os.fspath(path), "rb") as file:
        status = os.fstat(file.fileno())
        if _should_map(file, status) and (descriptor := _descriptor_to_map(file)) is not None:
            try:
                _wait_out_tick(status)
                return MappedFile(file.name, descriptor, status)
            except (OSError, ValueError):
                os.close(descriptor)
                raise
        content = file.read()
    refuse_lfs_pointer(path, content)
    return aligned(content)


def aligned(content: bytes) -> Content:
    """A copy that, unlike `bytes`, starts on a page."""
    if not content:
        return content
    memory = mmap.mmap(-1, len(content), access=mmap.ACCESS_COPY)
    memory.write(content)
    return memory


def refuse_lfs_pointer(path: str | os.PathLike[str], content: bytes | None = None) -> None:
    """Raises `FormatError` for the stub that Git leaves in a large file's place. `content` saves opening the file."""
    if content is None and os.path.isfile(path):
        with open(path, "rb") as file:
            content = file.read(len(_LFS_POINTER))
    if content and content.startswith(_LFS_POINTER):
        raise FormatError(f"{os.fspath(path)}: is a Git LFS pointer, not the file itself: run 'git lfs pull'")


def file_of(data: Any) -> MappedFile | None:
    """The file that an array, or what `map_file` gave, lies in."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    return data if isinstance(data, MappedFile) else None


def files_of(data: Iterable[Any]) -> list[MappedFile]:
    return [file for file in dict.fromkeys(map(file_of, data)) if file is not None]


@contextlib.contextmanager
def reading(*data: Any) -> Iterator[None]:
    """For a block that reads arrays which may be mapped. Raises if a file has changed before it, or by its end."""
    files = files_of(data)
    for file in files:
        file.require_unchanged()
    yield
    for file in files:
        file.require_unchanged()


def evict_if_mapped(array: np.ndarray[Any, Any]) -> None:
    """Returns the pages of a mapped array to the system, which reads them again if they are needed."""
    file = file_of(array)
    if file is None or not array.nbytes:
        return
    if sys.platform == "win32":
        windows.release_pages(array.ctypes.data, array.nbytes)
    else:
        start = array.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
        file.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)


def _should_map(file: IO[bytes], status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or status.st_size < _MIN_MAPPED_BYTES:
        return False
    if status.st_ctime_ns % 10**9 == 0 and abs(time.time_ns() - status.st_ctime_ns) < _COARSE_TICK_NS:
        return False
    # Descriptors are given lowest first, so this leaves half of them to the rest of the process.
    os.close(lowest_free := os.dup(file.fileno()))
    if sys.platform == "win32":
        return lowest_free < _WINDOWS_DESCRIPTORS // 2
    else:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return limit == resource.RLIM_INFINITY or lowest_free < limit // 2


def _descriptor_to_map(file: IO[bytes]) -> int | None:
    if sys.platform == "win32":
        return windows.reopened_for_mapping(file.fileno())
    return os.dup(file.fileno())


def _wait_out_tick(status: os.stat_result) -> None:
    """A write in the same tick as the last would leave the file's times as they are."""
    age = time.time_ns() - status.st_ctime_ns
    if 0 <= age < _TICK_NS:
        time.sleep((_TICK_NS - age) / 1e9)
