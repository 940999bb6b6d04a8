"""A program pickles as an artifact, so the process that receives it has nothing to compile."""

import io

from brograph.codegen.target import parse_target
from brograph.formats.bgx.container import Artifact
from brograph.programs.loading import restore
from brograph.programs.parts import Parts
from brograph.programs.saving import write_program
from brograph.runtime.eager import Interpreted
from brograph.system.mapping import aligned, reading
from brograph.tensor.state import read_together
from brograph.tensor.tensor import Tensor

# An artifact's bytes, and for the states where those differ, the value that `reset` restores and the present one.
Pickled = tuple[bytes, dict[str, tuple[Tensor, Tensor]]]


def pickled(program: Parts) -> Pickled:
    values = zip(program.states, program.initial, read_together(list(program.states.values())), strict=True)
    changed = {key: (initial, present) for key, initial, present in values if initial is not present}
    if program.artifact is not None:
        with reading(program.artifact.content):
            return program.artifact.content[:], changed
    is_eager = isinstance(program.runnable.executable, Interpreted)
    file = io.BytesIO()
    write_program(file, program, [] if is_eager else [parse_target(program.target)])
    return file.getvalue(), changed


def unpickled(state: Pickled) -> Parts:
    content, changed = state
    program = restore(Artifact(aligned(content), "a pickled program"), may_compile=True)
    initial = dict(zip(program.states, program.initial, strict=True))
    for key, (first, present) in changed.items():
        initial[key], program.states[key].value = first, present
    return program._replace(initial=list(initial.values()))
