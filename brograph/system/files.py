"""Writing a file so that a reader, or a crash, sees either all of the old one or all of the new."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

_WORKSHOP = re.compile(r"\.brograph-[0-9a-f]{16}\.tmp")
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
            os.replace(draft, target)
    except OSError as error:
        named = Path(target if error.filename is None else os.fsdecode(error.filename))
        if error.errno is None or not (named == target or any(map(_WORKSHOP.fullmatch, named.parts))):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def _workshop(parent: Path) -> Iterator[Path]:
    """A private folder, which also takes a library's own temporary files. The next writer removes it if we are killed.

    Its lock, which the system lets go of with the process, tells an abandoned one from one in use.
    """
    _clear_abandoned(parent)
    while True:
        folder = parent / f".brograph-{os.urandom(8).hex()}.tmp"
        folder.mkdir(0o700)
        try:
            with contextlib.ExitStack() as stack:
                try:
                    lock = stack.enter_context(open(folder / "lock", "ab"))
                except FileNotFoundError:
                    continue
                # Where there are no locks, nothing is ever cleared.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                # Until it was locked, another writer could take it for abandoned.
                if os.fstat(lock.fileno()).st_nlink:
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _clear_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in (parent / name for name in os.listdir(parent) if _WORKSHOP.fullmatch(name)):
            if not folder.is_symlink():
                with contextlib.suppress(OSError), open(folder / "lock", "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


def _writable_status(target: Path) -> os.stat_result | None:
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _finish(draft: Path, wanted: os.stat_result) -> None:
    # Opened anew, because the writer may have put a file of its own under the draft's name.
    descriptor = os.open(draft, os.O_RDONLY)
    try:
        # Only root may give a file away, and some file systems have neither owners nor modes.
        with contextlib.suppress(OSError):
            os.fchown(descriptor, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, stat.S_IMODE(wanted.st_mode))
        # Some file systems report a full disk only now.
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
