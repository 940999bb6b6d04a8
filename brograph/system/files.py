"""Writing a file so that a reader, or a crash, sees either all of the old one or all of the new."""

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from brograph.system.errors import cause_of

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_WORKSHOP = re.compile(r"\.brograph-[0-9a-f]{16}\.tmp")
_PAUSES = (0.001, 0.01, 0.03, 0.1, 0.3)
# The suffixes by which brograph, or another program, chooses how to read a file.
_FORMATS = {
    ".bgx": "an artifact",
    ".gguf": "a GGUF file",
    ".h5": "an HDF5 file",
    ".json": "JSON",
    ".npy": "a NumPy array",
    ".npz": "an archive of NumPy arrays",
    ".onnx": "an ONNX model",
    ".onnx_data": "an ONNX model's data",
    ".py": "Python source",
    ".safetensors": "a safetensors file",
    **dict.fromkeys([".pickle", ".pkl"], "a pickle"),
    **dict.fromkeys([".pt", ".pt2", ".pth"], "a PyTorch file"),
}


def misnamed(path: str | os.PathLike[str], suffix: str, *others: str) -> str | None:
    """What is wrong, if `path` has the suffix of another format than the one that the suffixes stand for."""
    given = Path(path).suffix.lower()
    if given in (suffix, *others) or given not in _FORMATS:
        return None
    return f"{os.fspath(path)}: the name says {_FORMATS[given]}, which is not what is written: end it in {suffix}"


def leaves_folder(name: str) -> bool:
    """Whether a name that a file gives for another would lead out of their folder, on any system."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty draft to write, which takes the place of `path` if the block ends without an error.

    An existing file is never written into, so it survives any failure, and whoever has mapped it keeps its contents.
    Otherwise the result is that of `open(path, "wb")`: a symlink is followed, a file that may not be written is
    refused, the permissions are the old file's or else follow the umask, and an `OSError` names `path`.
    """
    target = Path(os.path.realpath(path))
    try:
        old = _writable_status(target)
        with _workshop(target.parent) as folder:
            draft = folder / "draft"
            draft.touch(0o666)
            wanted = old or draft.stat()
            yield draft
            _finish(draft, wanted)
            _put_in_place(draft, target)
    except OSError as error:
        named = Path(target if error.filename is None else os.fsdecode(error.filename))
        if error.errno is None or not (named == target or any(map(_WORKSHOP.fullmatch, named.parts))):
            raise
        raise OSError(error.errno, cause_of(error), os.fspath(path)) from None


def _put_in_place(draft: Path, target: Path) -> None:
    # Windows also refuses while another writer, or a scanner of viruses, is at the file for a moment.
    for pause in _PAUSES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        with contextlib.suppress(PermissionError, FileNotFoundError):
            return _move_aside_for(draft, target)
        time.sleep(pause)
    try:
        os.replace(draft, target)
    except PermissionError:
        if sys.platform != "win32":
            raise
        raise OSError(errno.EACCES, "Another program has it open: close that, or save under another name") from None


def _move_aside_for(draft: Path, target: Path) -> None:
    """Windows neither replaces nor deletes a mapped file, but lets one that we have mapped be moved."""
    old = draft.with_name("old")
    try:
        target.replace(old)
        draft.replace(target)
    except BaseException:
        if draft.exists() and old.exists():
            with contextlib.suppress(FileExistsError):
                old.rename(target)
        raise


@contextlib.contextmanager
def _workshop(parent: Path) -> Iterator[Path]:
    """A private folder, which also takes a library's own temporary files. The next writer removes it if we are killed.

    Its lock, which the system lets go of with the process, tells an abandoned one from one in use.
    """
    _clear_abandoned(parent)
    refusals = 0
    while True:
        folder = parent / f".brograph-{os.urandom(8).hex()}.tmp"
        # On Windows a file keeps the rights of the folder that it was made in, so those must be its parent's.
        folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
        try:
            with contextlib.ExitStack() as stack:
                try:
                    lock = stack.enter_context(open(folder / "lock", "ab"))
                except FileNotFoundError:
                    continue
                except PermissionError:  # How Windows says that it is being deleted.
                    if sys.platform != "win32" or (refusals := refusals + 1) > len(_PAUSES):
                        raise
                    continue
                # Where there are no locks, nothing is ever cleared.
                with contextlib.suppress(OSError):
                    _lock(lock, wait=True)
                # Until it was locked, another writer could take it for abandoned.
                if os.fstat(lock.fileno()).st_nlink:
                    yield folder
                    return
        finally:
            _remove_own(folder)


def _clear_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in (parent / name for name in os.listdir(parent) if _WORKSHOP.fullmatch(name)):
            if not folder.is_symlink():
                with contextlib.suppress(OSError):
                    with open(folder / "lock", "ab") as lock:
                        _lock(lock, wait=False)
                        _remove(folder)
                    if sys.platform == "win32":
                        # It could not go while we had it open, and still cannot if its owner has it open by now.
                        (folder / "lock").unlink()
                        folder.rmdir()


def _remove_own(workshop: Path) -> None:
    _remove(workshop)
    # Windows keeps a lock that another writer has open for a moment, to see whether it is abandoned.
    for pause in _PAUSES if sys.platform == "win32" else ():
        # An old file that is still mapped has to wait for a later writer.
        if not os.path.exists(workshop) or os.path.exists(workshop / "old"):
            return
        time.sleep(pause)
        _remove(workshop)


def _remove(workshop: Path) -> None:
    """Unless its writer ended between two moves, and so left both the old file and the new in it."""
    if not all(os.path.exists(workshop / name) for name in ("old", "draft")):
        shutil.rmtree(workshop, ignore_errors=True)


def _lock(file: IO[bytes], wait: bool) -> None:
    if sys.platform == "win32":
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _writable_status(target: Path) -> os.stat_result | None:
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    # On Windows `access` says only what the mode does, and would fail while another writer has moved the file aside.
    if not (status.st_mode & stat.S_IWRITE if sys.platform == "win32" else os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _finish(draft: Path, wanted: os.stat_result) -> None:
    # Opened anew, because the writer may have put a file of its own under the draft's name.
    descriptor = os.open(draft, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        if sys.platform != "win32":
            # Only root may give a file away, and some file systems have neither owners nor modes.
            with contextlib.suppress(OSError):
                os.fchown(descriptor, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)
            with contextlib.suppress(PermissionError):
                os.fchmod(descriptor, stat.S_IMODE(wanted.st_mode))
        # Some file systems report a full disk only now.
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
