"""A program pickles as an artifact, so the process that receives it has nothing to compile."""

import io
from typing import Any

from brograph.codegen.target import parse_target
from brograph.formats.bgx.container import Artifact
from brograph.programs.loading import restore
from brograph.programs.program import Program
from brograph.programs.saving import write_program
from brograph.runtime.eager import Interpreted
from brograph.system.mapping import aligned, reading
from brograph.tensor.state import read_together
from brograph.tensor.tensor import Tensor


def pickled(program: Program) -> tuple[Any, ...]:
    values = zip(program.state, program._initial, read_together(list(program.state.values())), strict=True)
    changed = {key: (initial, present) for key, initial, present in values if initial is not present}
    if program._artifact is not None:
        with reading(program._artifact.content):
            return _unpickled, (program._artifact.content[:], changed)
    is_eager = isinstance(program._runnable._loaded.executable, Interpreted)
    file = io.BytesIO()
    write_program(file, program, [] if is_eager else [parse_target(program._target)])
    return _unpickled, (file.getvalue(), changed)


def _unpickled(content: bytes, changed: dict[str, tuple[Tensor, Tensor]]) -> Program:
    """`changed` has the value that `reset` restores and the present one, for the states where those differ."""
    program = restore(Artifact(aligned(content), "a pickled program"), may_compile=True)
    initial = dict(zip(program.state, program._initial, strict=True))
    for key, (first, present) in changed.items():
        initial[key], program.state[key].value = first, present
    program._initial = list(initial.values())
    return program
