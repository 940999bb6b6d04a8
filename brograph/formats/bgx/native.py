"""The native code in an artifact, and whether this process can use it."""

import functools
from dataclasses import replace

from brograph.codegen.target import Target
from brograph.compiler import driver
from brograph.formats.bgx.container import Artifact, Writer
from brograph.formats.bgx.manifest import Native, Section
from brograph.formats.bgx.records import Codec
from brograph.ir.graph import Graph
from brograph.runtime.compiled import Code
from brograph.runtime.loader import LinkError
from brograph.runtime.plan import Plan
from brograph.system.sources import source_digest

# What gives a plan its meaning. Kernels are not among these: they are in the file, and call only each other.
_RUNTIME_SOURCES = ("formats/bgx/records.py", "runtime/*.py", "codegen/**/runner*.ll.j2")


@functools.cache
def plan_codec() -> Codec[Plan]:
    return Codec(Plan)


@functools.cache
def abi() -> str:
    """Changes by itself when a plan's records, or the code that reads and runs them, change."""
    return source_digest(plan_codec().schema, *_RUNTIME_SOURCES)[:16]


def write_code(writer: Writer, graph: Graph, target: Target) -> tuple[Native, Plan]:
    plan, objects, runner = driver.ahead_of_time(graph, target)
    sections = writer.add(plan_codec().write(plan)), tuple(map(writer.add, objects)), writer.add(runner)
    features = tuple(sorted(target.using(plan.extras).features))
    return Native(target.spelling, target.triple, features, abi(), *sections), plan


def misfit(native: Native, wanted: Target) -> str | None:
    """Why the code cannot be used by a process that compiles for `wanted`, or None if it can."""
    if native.system != wanted.triple:
        return f"it is for {native.system}"
    if native.abi != abi():
        return "it was made by another release"
    if lacking := sorted(set(native.features) - wanted.features):
        return f"it needs {', '.join(lacking)}"
    return None if replace(wanted, features=frozenset(native.features)).runs_here() else "this CPU cannot run it"


def best_fit(artifact: Artifact, wanted: Target) -> Native | None:
    fitting = (native for native in artifact.manifest.native if misfit(native, wanted) is None)
    return max(fitting, key=lambda native: len(native.features), default=None)


def link_plan(artifact: Artifact, native: Native, plan: Section, objects: tuple[Section, ...]) -> Code:
    try:
        codes = [artifact.read(each) for each in objects]
        return driver.link(plan_codec().read(artifact.read(plan)), codes, artifact.read(native.runner))
    except (ValueError, LinkError) as error:
        raise artifact.error(f"cannot load the code for {native.target}: {error}") from None
