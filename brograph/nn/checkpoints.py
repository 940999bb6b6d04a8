"""Saves and restores all that the next training step depends on, as one safetensors file."""

import os

from brograph.formats.weights import load_weights, write_safetensors
from brograph.nn.module import Module
from brograph.ops.layers import dropout
from brograph.optim.base import Optimiser
from brograph.system.files import misnamed
from brograph.tensor.restore import restore
from brograph.tensor.state import State, read_together

_OPTIMISER = "optimiser."


def _named_states(caller: str, model: Module, optimiser: Optimiser | None) -> dict[str, State]:
    if not isinstance(model, Module) or not isinstance(optimiser, Optimiser | None):
        given = f"{type(model).__name__} and {type(optimiser).__name__}"
        raise TypeError(f"{caller}: takes a path, a Module and an optimiser or None, but got {given} after the path")
    states = {f"model.{name}": state for name, state in model._states().items()}
    if optimiser is not None:
        states |= {_OPTIMISER + name: state for name, state in optimiser._states().items()}
    return states | {"random.key": dropout.key, "random.counter": dropout.counter}


def save_checkpoint(path: str | os.PathLike[str], model: Module, optimiser: Optimiser | None = None) -> None:
    """Writes the model, the optimiser and the random state. If that fails, a file already at `path` stays whole."""
    states = _named_states("save_checkpoint", model, optimiser)
    # PyTorch's users name any checkpoint so, and to refuse that at the end of a run would lose it.
    if cause := misnamed(path, ".safetensors", ".pt", ".pth"):
        raise ValueError(f"save_checkpoint: {cause}")
    write_safetensors(path, dict(zip(states, read_together(list(states.values())), strict=True)))


def load_checkpoint(path: str | os.PathLike[str], model: Module, optimiser: Optimiser | None = None) -> None:
    """Restores what `save_checkpoint` wrote. A key or a shape that does not fit is refused, and nothing changes."""
    states = _named_states("load_checkpoint", model, optimiser)
    # As arrays they are copied, so the file is free to be overwritten.
    saved = {
        name: tensor.numpy()
        for name, tensor in load_weights(path).items()
        if optimiser is not None or not name.startswith(_OPTIMISER)
    }
    restore(f"load_checkpoint: {os.fspath(path)}", states, saved)
