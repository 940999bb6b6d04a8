"""An artifact as a C header, an object file and a file of weights, for programs that have no Python."""

import contextlib
from pathlib import Path

from brograph.codegen.llvm import linked_object
from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.compiler.planner import make_plan
from brograph.export.entry import entry_source
from brograph.export.header import header_text
from brograph.export.interface import FUNCTIONS, Interface
from brograph.export.weights import write_weights
from brograph.formats.bgx.container import Artifact
from brograph.system.files import replacing
from brograph.system.mapping import reading


def exported_paths(folder: Path, prefix: str) -> list[Path]:
    return [folder / f"{prefix}.{suffix}" for suffix in ("h", "o", "weights")]


def export(artifact: Artifact, folder: Path, prefix: str, target: Target) -> list[Path]:
    """Writes the three files, named after `prefix`, which must be a C identifier. None is replaced until all are made.

    The artifact's graph is compiled afresh, because its objects could not be joined without a linker.
    """
    artifact.verify()
    planned = make_plan(artifact.graph(), target)
    target = target.using(planned.plan.extras)
    interface = Interface.of(artifact.manifest, planned.plan, prefix)
    paths = exported_paths(folder, prefix)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        header, code, weights = (stack.enter_context(replacing(path)) for path in paths)
        with open(weights, "w+b") as file, reading(artifact.content):
            weight_file = write_weights(file, artifact, planned.plan)
        sources = [
            # First, because linking drops what the others leave unused of the system's functions.
            render("runner", target=target),
            entry_source(interface, planned.plan, weight_file, target),
            *(unit.source(target) for unit in planned.units.values()),
        ]
        code.write_bytes(linked_object(sources, {f"api.{name}": f"{prefix}_{name}" for name in FUNCTIONS}, target))
        header.write_text(header_text(interface, planned.plan, target), "ascii")
    return paths
