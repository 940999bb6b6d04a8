"""What a program is made of, as a plain record. Saving takes one, and loading gives one."""

from collections.abc import Sequence
from typing import NamedTuple

from brograph.formats.bgx.container import Artifact
from brograph.programs.signature import Signature
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor
from brograph.transforms.modes import Premises
from brograph.transforms.runnable import Runnable

# An artifact's bytes, and for the states where those differ, the value that `reset` restores and the present one.
Pickled = tuple[bytes, dict[str, tuple[Tensor, Tensor]]]


class Parts(NamedTuple):
    signature: Signature
    runnable: Runnable
    states: dict[str, State]
    # What `reset` gives each of the states.
    initial: Sequence[Tensor]
    target: str
    # The artifact whose code the program runs, if there is one.
    artifact: Artifact | None = None
    premises: Premises | None = None
