"""A group of parameters with its settings. Each setting is a state, so a compiled step follows it with no new trace."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from brograph.ir import build
from brograph.ir.node import Node
from brograph.ops.layers.optim import as_betas, as_non_negative
from brograph.ops.support.arguments import as_float, as_sequence
from brograph.ops.support.operands import float_node, parameter
from brograph.tensor import trees
from brograph.tensor.stack import active_trace, transforms
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor

_FLAGS = ("maximize", "nesterov")


class ParameterGroup(Mapping[str, Any]):
    """Has its dict of parameters under `"params"`, and each setting under its name, which may also be assigned.

    A setting reads as a Python value, or while a function is traced as a tensor.
    """

    def __init__(self, optimiser: str, params: dict[str, State], settings: Mapping[str, Any]) -> None:
        self._optimiser, self._params = optimiser, params
        self._states = {
            name: State(np.zeros((2,) if name == "betas" else (), bool if name in _FLAGS else np.float64), name=name)
            for name in settings
        }
        # Only then are there velocities to update.
        self._had_momentum = False
        for name, value in settings.items():
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return dict(self._params)
        value = self._states[name].value
        if active_trace() is None:
            return tuple(value.tolist()) if value.ndim else value.item()
        return tuple(value) if value.ndim else value

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._states:
            raise KeyError(f"{self._optimiser}: {name} cannot be set: it has {', '.join(self._states)}")
        state = self._states[name]
        is_computed = any(hasattr(each, "__dlpack__") and not np.isscalar(each) for each in trees.leaves(value))
        is_computed &= not (name == "betas" and isinstance(value, np.ndarray))
        state.value = (
            self._as_tensor(name, value, state) if is_computed else np.asarray(self._checked(name, value), state.dtype)
        )
        if name == "momentum" and (is_computed or value):
            self._had_momentum = True

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._states])

    def __len__(self) -> int:
        return 1 + len(self._states)

    def __repr__(self) -> str:
        return f"<ParameterGroup of {len(self._params)}, {', '.join(f'{name}={self[name]}' for name in self._states)}>"

    __eq__, __hash__ = object.__eq__, object.__hash__

    def _checked(self, name: str, value: Any) -> Any:
        if name in _FLAGS:
            return bool(value)
        if name == "betas":
            return as_betas(self._optimiser, value)
        return (as_float if name == "dampening" else as_non_negative)(self._optimiser, name, value)

    def _as_tensor(self, name: str, value: Any, state: State) -> Tensor:
        op, given = self._optimiser, as_sequence(value) if name == "betas" else [value]
        if name == "betas" and len(given) != 2:
            raise ValueError(f"{op}: betas must be a pair, but got {value}")
        if name not in _FLAGS:
            for each in given:
                float_node(op, name, each)
        nodes = [build.reshape(parameter(op, name, each, state.dtype), (1,)) for each in given]
        return Tensor(build.reshape(build.concat(nodes, 0), state.shape))

    def _nodes(self) -> dict[str, Node]:
        """The settings for a step. Floats are `float64`."""
        nodes = {name: state.value._node for name, state in self._states.items()}
        for transform in transforms():
            for node in nodes.values():
                transform.note_changing(node)
        return nodes
