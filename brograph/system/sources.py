"""Finds the package's own files, such as those that a cache's key must cover."""

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def source_files(*patterns: str) -> list[Path]:
    """A pattern that matches nothing raises. Otherwise moving a file would silently take it out of every key."""
    found = []
    for pattern in patterns:
        if not (paths := sorted(PACKAGE.glob(pattern))):
            raise FileNotFoundError(f"brograph has no file {pattern}: install it again")
        found += paths
    return found


def source_digest(salt: str, *patterns: str) -> str:
    digest = hashlib.sha256(salt.encode())
    for path in source_files(*patterns):
        digest.update(f"{path.relative_to(PACKAGE).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()
