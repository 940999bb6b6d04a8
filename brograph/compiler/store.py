"""Keeps what was compiled, in memory and on disk: object code by its symbol, plans by their graph, and templates."""

import functools
import hashlib
import pickle
from pathlib import Path

from brograph.codegen.target import Target
from brograph.compiler.disk_cache import DiskCache
from brograph.ir.graph import Graph
from brograph.runtime.plan import Plan
from brograph.system.interrupts import uninterrupted
from brograph.system.recent import Recent
from brograph.system.sources import source_digest

_COMPILER_SOURCES = ("ir/**/*.py", "codegen/**/*.py", "codegen/**/*.j2", "runtime/*.py", "compiler/*.py")
# Similar graphs share one file of their latest plans, so that a loop over an index does not fill the folder. The file
# is written again for each new plan, so it has a limit in plans and, beyond a few, in bytes.
_MOST_PLANS = 128
_FEW_PLANS = 8
_FAMILY_BYTES = 2**20
_SMALL_GRAPH = 256


class Store:
    """For one cache folder and one target. Get one from `store_for`."""

    def __init__(self, folder: Path, target: Target) -> None:
        self.target = target
        self._disk = DiskCache(folder)
        self._objects: Recent[bytes] = Recent(2048)

    def object_code(self, symbol: str) -> bytes | None:
        code = self._objects.use(symbol)
        if code is None and (code := self._disk.get(self._key("object", symbol))) is not None:
            self._objects.put(symbol, code)
        return code

    def keep_object_code(self, symbol: str, code: bytes) -> None:
        self._objects.put(symbol, code)
        self._disk.put(self._key("object", symbol), code)

    def template(self, name: str) -> bytes | None:
        return self._disk.get(self._key("template", name))

    def keep_template(self, name: str, code: bytes) -> None:
        self._disk.put(self._key("template", name), code)

    def plan(self, graph: Graph, specialise: bool) -> Plan | None:
        data = self._plans(self._family(graph)).get(self._member(graph, specialise))
        return None if data is None else pickle.loads(data)

    def keep_plan(self, graph: Graph, specialise: bool, plan: Plan) -> None:
        """If two processes add to one family at once, one's plan is lost, which is only a miss."""
        family = self._family(graph)
        plans = self._plans(family) | {self._member(graph, specialise): pickle.dumps(plan)}
        size = sum(map(len, plans.values()))
        while len(plans) > (_FEW_PLANS if size > _FAMILY_BYTES else _MOST_PLANS):
            size -= len(plans.pop(next(iter(plans))))
        self._disk.put(family, pickle.dumps(plans))

    def _plans(self, family: str) -> dict[str, bytes]:
        # The folder holds machine code as well, so a pickle in it needs no more trust than the rest.
        data = self._disk.get(family)
        return {} if data is None else pickle.loads(data)

    def _family(self, graph: Graph) -> str:
        """Shared by graphs that differ only in scalars and positions, and by small ones that differ in lengths."""
        is_small = len(graph.nodes) <= _SMALL_GRAPH
        shapes = None if is_small else [node.shape for node in graph.inputs]
        return self._key("plans", repr(([node.name for node in graph.nodes], shapes)))

    def _member(self, graph: Graph, specialise: bool) -> str:
        return self._key("plan", repr((graph.structure, specialise)))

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

    return source_digest(llvmlite.__version__, *_COMPILER_SOURCES)
