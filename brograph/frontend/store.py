"""Keeps what was compiled, in memory and on disk: object code by its symbol, and plans by their graph."""

import functools
import hashlib
import pickle
from collections.abc import Hashable
from pathlib import Path

from brograph.codegen.target import Target
from brograph.ir.interrupts import uninterrupted
from brograph.ir.recent import Recent
from brograph.runtime.cache import DiskCache
from brograph.runtime.plan import Plan

_PACKAGE = Path(__file__).parent.parent
_COMPILER_FOLDERS = ("ir", "codegen", "runtime", "frontend")


class Store:
    """For one cache folder and one target. Get one from `store_for`."""

    def __init__(self, folder: Path, target: Target) -> None:
        self.target = target
        self._disk = DiskCache(folder)
        self._objects: Recent[bytes] = Recent(2048)

    def object_code(self, symbol: str) -> bytes | None:
        code = self._objects.get(symbol)
        if code is None and (code := self._disk.get(self._key("object", symbol))) is not None:
            self._objects.put(symbol, code)
        return code

    def keep_object_code(self, symbol: str, code: bytes) -> None:
        self._objects.put(symbol, code)
        self._disk.put(self._key("object", symbol), code)

    def plan(self, description: Hashable) -> Plan | None:
        # The folder holds machine code as well, so a pickle in it needs no more trust than the rest.
        data = self._disk.get(self._key("plan", repr(description)))
        return None if data is None else pickle.loads(data)

    def keep_plan(self, description: Hashable, plan: Plan) -> None:
        self._disk.put(self._key("plan", repr(description)), pickle.dumps(plan))

    def _key(self, kind: str, name: str) -> str:
        return hashlib.sha256(f"{compiler_digest()} {self.target.key} {kind} {name}".encode()).hexdigest()


@functools.lru_cache(maxsize=8)
def store_for(folder: Path, target: Target) -> Store:
    return Store(folder, target)


@functools.cache
@uninterrupted()
def compiler_digest() -> str:
    """Changes with anything that generated code depends on, apart from the target."""
    import llvmlite

    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder in _COMPILER_FOLDERS:
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.suffix in (".py", ".j2"):
                digest.update(f"{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes())
    return digest.hexdigest()
