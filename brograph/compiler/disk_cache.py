"""A folder of checksummed entries that any number of processes may share, with no locks.

An entry is `<key>.bgcache`: a SHA-256 of its key and data, and then the data. Its modification time is its last use.

The length of one more file, the tally, is the size of the entries in KiB. Each `put` appends to it, which is atomic, so
every process knows when the limit is passed without listing the folder. It may run ahead of the truth, as when an entry
is replaced; each eviction sets it right.
"""

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

DEFAULT_LIMIT_BYTES = 2**30

_KEY = re.compile(r"[0-9a-fA-F]{1,128}")
_OWN_FILE = re.compile(_KEY.pattern + r"\.bgcache(?P<draft>\.[0-9a-f]{16}\.tmp)?")
_TALLY = "tally.bgcache"
_TALLY_UNIT = 1024
_CHECKSUM_BYTES = 32
# Eviction leaves this share of the limit in use, so that the next one is many entries away.
_KEPT_SHARE = 0.8
# A draft of this age was left by a process that died.
_ABANDONED_NS = 3600 * 10**9


class _File(NamedTuple):
    used_ns: int
    path: str
    size: int
    is_draft: bool


class DiskCache:
    """Maps hex digests to bytes. Whatever goes wrong with the folder or an entry is only ever a miss."""

    def __init__(self, folder: Path, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = Path(folder)
        self.limit_bytes = limit_bytes

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with open(path, "rb", opener=_open_without_waiting) as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if data is None or checksum != _checksum(key, data):
            return None
        _mark_used(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        size = _CHECKSUM_BYTES + len(data)
        if _units(size) * _TALLY_UNIT > self.limit_bytes:
            return
        draft = f"{path}.{os.urandom(8).hex()}.tmp"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # No fsync: what a power cut leaves behind fails its checksum.
            with open(draft, "xb") as file:
                file.write(_checksum(key, data))
                file.write(data)
            _mark_used(draft)
            os.replace(draft, path)
        except OSError:
            _remove(draft)
            return
        self._account_for(size)

    def clear(self) -> None:
        """Removes the cache's own files, and leaves any others and the folder."""
        _remove(self.folder / _TALLY)
        for file in self._files():
            _remove(file.path)

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their bytes."""
        sizes = [file.size for file in self._files() if not file.is_draft]
        return len(sizes), sum(sizes)

    def _path(self, key: str) -> str:
        if not _KEY.fullmatch(key):
            raise ValueError(f"a cache key must be a hex digest, not {key!r}")
        return os.path.join(self.folder, f"{key}.bgcache")

    def _account_for(self, size: int) -> None:
        units = _units(size)
        try:
            with open(self.folder / _TALLY, "ab", buffering=0, opener=_open_without_waiting) as tally:
                tally.write(bytes(units))
                counted = tally.tell()
                # A new tally knows nothing of the entries that are already there.
                if counted <= units or counted * _TALLY_UNIT > self.limit_bytes:
                    remaining = self._evict()
                    added_meanwhile = max(0, os.fstat(tally.fileno()).st_size - counted)
                    tally.truncate(remaining + added_meanwhile)
        except OSError:
            self._evict()

    def _evict(self) -> int:
        """Removes abandoned drafts and, if the cache is nearly full, the least recently used entries.

        Returns the size of the rest in the tally's units.
        """
        entries = []
        for file in self._files():
            if not file.is_draft:
                entries.append(file)
            elif time.time_ns() - file.used_ns > _ABANDONED_NS:
                _remove(file.path)
        total = sum(_units(entry.size) for entry in entries)
        for entry in sorted(entries)[:-1]:
            if total * _TALLY_UNIT <= self.limit_bytes * _KEPT_SHARE:
                break
            _remove(entry.path)
            total -= _units(entry.size)
        return total

    def _files(self) -> list[_File]:
        files = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for item in listing:
                match = _OWN_FILE.fullmatch(item.name)
                with contextlib.suppress(OSError):  # Another process may have removed it.
                    if match and item.is_file(follow_symlinks=False):
                        status = item.stat(follow_symlinks=False)
                        files.append(_File(status.st_mtime_ns, item.path, status.st_size, bool(match["draft"])))
        return files


def _checksum(key: str, data: bytes) -> bytes:
    digest = hashlib.sha256(f"brograph cache entry {key}\n".encode())
    digest.update(data)
    return digest.digest()


def _units(size: int) -> int:
    return -(-size // _TALLY_UNIT)


def _open_without_waiting(path: str, flags: int) -> int:
    """Opens a file that should be ours, without hanging on a pipe or following a link to someone else's."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _mark_used(path: str) -> None:
    now = time.time_ns()  # The kernel's own stamps are too coarse to order a burst of uses.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
