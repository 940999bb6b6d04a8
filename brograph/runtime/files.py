"""Writing a file so that a reader, or a crash, sees either all of the old one or all of the new."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty draft to write, which takes the place of `path` if the block ends without an error.

    An existing file is never written into, so it survives any failure, and whoever has mapped it keeps its contents.
    Otherwise the result is that of `open(path, "wb")`: a symlink is followed, a file that may not be written is
    refused, the permissions are the old file's or else follow the umask, and an `OSError` names `path`.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / f".brograph-{os.urandom(8).hex()}.tmp"
    try:
        old = _writable_status(target)
        # Private, if the old file was, from the first byte on.
        draft.touch(0o666 if old is None else 0o600, exist_ok=False)
        try:
            wanted = old or draft.stat()
            yield draft
            _finish(draft, wanted)
            os.replace(draft, target)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise
    except OSError as error:
        if error.errno is None or (error.filename is not None and Path(error.filename) not in (draft, target)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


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
