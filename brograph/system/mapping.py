"""Maps the files that hold weights, and notices when one is written into.

A mapping shows whatever its file holds now, and reading past the end of one that was cut ends the process. So whoever
reads a mapped array calls `require_unchanged` first, and none is ever handed to the user.
"""

import contextlib
import mmap
import os
import resource
import stat
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeAlias

import numpy as np

from brograph.system.errors import FormatError

Content: TypeAlias = mmap.mmap | bytes

# A smaller file is read, since sharing it would save less than checking it costs.
_MIN_MAPPED_BYTES = 2**16
# The clock that stamps files moves at least this often, unless the file system keeps only whole or even seconds.
_TICK_NS, _COARSE_TICK_NS = 11 * 10**6, 2 * 10**9
_SAMPLES, _SAMPLE_BYTES = 16, 2**16
# Little enough to stay in the cache.
_CHUNK_BYTES = 2**18
_LFS_POINTER = b"version https://git-lfs"


class MappedFile(mmap.mmap):
    """A read-only mapping. It holds its file open, so renaming, replacing or deleting that changes nothing."""

    def __new__(cls, file: IO[bytes], status: os.stat_result) -> "MappedFile":
        return super().__new__(cls, file.fileno(), status.st_size, access=mmap.ACCESS_READ)

    def __init__(self, file: IO[bytes], status: os.stat_result) -> None:
        self.path, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._size, self._written_ns, self._changed_ns = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        self._sampled = self._sample()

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
            yield memory[: os.preadv(self._descriptor, [memory[: stop - offset]], offset)]

    def _sample(self) -> int:
        checksum = 0
        for start in range(0, len(self), max(-(-len(self) // _SAMPLES), _SAMPLE_BYTES)):
            checksum = zlib.crc32(os.pread(self._descriptor, _SAMPLE_BYTES, start), checksum)
        return checksum


def map_file(path: str | os.PathLike[str]) -> Content:
    """A file's bytes, aligned to a page, for `np.frombuffer`. A Git LFS pointer raises `FormatError`.

    They are a `MappedFile` where that is safe and worth it, and otherwise a copy.
    """
    with open(os.fspath(path), "rb") as file:
        status = os.fstat(file.fileno())
        if _should_map(file, status):
            _wait_out_tick(status)
            return MappedFile(file, status)
        content = file.read()
    refuse_lfs_pointer(path, content)
    return aligned(content)


def aligned(content: bytes) -> Content:
    """A copy that, unlike `bytes`, starts on a page."""
    if not content:
        return content
    memory = mmap.mmap(-1, len(content), flags=mmap.MAP_PRIVATE)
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
    if file is not None and array.nbytes:
        start = array.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
        file.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)


def _should_map(file: IO[bytes], status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or status.st_size < _MIN_MAPPED_BYTES:
        return False
    if status.st_ctime_ns % 10**9 == 0 and abs(time.time_ns() - status.st_ctime_ns) < _COARSE_TICK_NS:
        return False
    # Descriptors are given lowest first, so this leaves half of them to the rest of the process.
    os.close(lowest_free := os.dup(file.fileno()))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit == resource.RLIM_INFINITY or lowest_free < limit // 2


def _wait_out_tick(status: os.stat_result) -> None:
    """A write in the same tick as the last would leave the file's times as they are."""
    age = time.time_ns() - status.st_ctime_ns
    if 0 <= age < _TICK_NS:
        time.sleep((_TICK_NS - age) / 1e9)
