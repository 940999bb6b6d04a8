"""What the optimisers share: the learning rate, the count of steps, and the checks on gradients."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import Node
from brograph.ir.primitives.elementwise import copy
from brograph.ops.layers.optim import as_non_negative, learning_rate
from brograph.ops.support.arguments import as_scalar
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.attributes import restore_attributes
from brograph.tensor.restore import restore
from brograph.tensor.stack import active_trace
from brograph.tensor.state import State, assign_together, values_of
from brograph.tensor.tensor import Tensor, asarray, realize
from brograph.transforms.modes import note_trained
from brograph.transforms.scope import unfollowed


class Optimiser(abc.ABC):
    # The attributes that a step reads. To assign any other would do nothing.
    _options: tuple[str, ...] = ("lr", "weight_decay", "maximize")

    __setstate__ = restore_attributes

    def __init__(self, params: Mapping[str, State], lr: TensorLike, weight_decay: float, maximize: bool) -> None:
        self._name = type(self).__name__
        self._parameters = _checked_parameters(self._name, params)
        self.weight_decay, self.maximize = as_non_negative(self._name, "weight_decay", weight_decay), bool(maximize)
        self._lr = State(np.zeros((), np.float64), name="lr")
        self.lr = lr
        # A count for each parameter, since one that a step leaves out falls behind. They share a state, so one small
        # kernel computes every bias correction. The order is that of the names, which a checkpoint keeps.
        self._positions = {name: position for position, name in enumerate(sorted(params))}
        self._steps = State(np.zeros(len(params), np.int64), name="steps")

    @unfollowed
    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass of the user's may have any attributes of its own.
        is_ours = type(self).__module__.startswith("brograph.")
        if is_ours and name not in self._options and not name.startswith("_"):
            raise AttributeError(f"{type(self).__name__}: {name} cannot be set: it has {', '.join(self._options)}")
        super().__setattr__(name, value)

    @property
    def lr(self) -> Any:
        """The learning rate: a float, or while tracing a 0-d tensor. A jitted step follows it with no new trace."""
        return self._lr.value.item() if active_trace() is None else self._lr.value

    @lr.setter
    def lr(self, value: TensorLike) -> None:
        if as_scalar(value) is None:
            self._lr.value = Tensor(learning_rate(self._name, value, dtypes.float64))
        else:
            self._lr.value = as_non_negative(self._name, "lr", value)

    @property
    def steps(self) -> Any:
        """How many times the parameter that has been updated most has been: an int, or while tracing a 0-d tensor."""
        return int(self._steps.value.numpy().max()) if active_trace() is None else self._steps.value.max()

    def step(self, grads: Mapping[str, TensorLike]) -> None:
        """Updates each parameter that `grads` names. The others stay as they are, and so do their moments."""
        # `jit` sees these reads. To follow the rest, for each parameter, would take longer than tracing it.
        for name in self._options:
            vars(self).get(name)
        self._step(self._checked_gradients(dict(grads) if isinstance(grads, Mapping) else grads))

    @unfollowed
    def _step(self, gradients: dict[str, Node]) -> None:
        note_trained([self._parameters[name] for name in gradients])
        lr = self._lr.value._node
        steps = (self._steps.value + np.array([name in gradients for name in self._positions], np.int64))._node
        # A state that a program only reads is one of its weights, and to change one of those is slow. So the rate
        # is written back, which takes no kernel.
        updates = {self._lr: copy(lr), self._steps: steps, **dict(self._updates(gradients, lr, steps))}
        values = [Tensor(build.convert(node, state.dtype)) for state, node in updates.items()]
        assign_together(list(updates), realize(values) if active_trace() is None else values)

    def state_dict(self) -> dict[str, Tensor]:
        """The learning rate, the counts of steps and the moments."""
        return values_of(self._states())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restore(f"{self._name}.load_state_dict", self._states(), state_dict)

    @abc.abstractmethod
    def _updates(self, gradients: dict[str, Node], lr: Node, steps: Node) -> Iterator[tuple[State, Node]]:
        """States with their new values. `steps` already counts this one."""

    @abc.abstractmethod
    def _moments(self) -> dict[str, dict[str, State]]:
        """Each kind of moment under PyTorch's name for it, with a state for each parameter."""

    def _states(self) -> dict[str, State]:
        moments = {f"{name}.{kind}": each[name] for kind, each in self._moments().items() for name in each}
        return {"lr": self._lr, "steps": self._steps, **moments}

    def _zeros(self) -> dict[str, State]:
        """A moment for each parameter, in at least `float32`. It takes no memory until it is written."""
        return {
            name: State(asarray(np.zeros(state.shape, dtypes.computed_in(state.dtype)), copy=False))
            for name, state in self._parameters.items()
        }

    @unfollowed
    def _own(self, name: str, for_all: Node) -> Node:
        """One parameter's element of a vector that is laid out like the counts of steps."""
        return build.reshape(build.narrow(for_all, 0, self._positions[name], 1), ())

    @unfollowed
    def _checked_gradients(self, grads: Mapping[str, TensorLike]) -> dict[str, Node]:
        op = f"{self._name}.step"
        if not isinstance(grads, Mapping):
            raise TypeError(f"{op}: takes a dict of gradients by parameter name, but got {type(grads).__name__}")
        if not grads:
            raise ValueError(f"{op}: got no gradients")
        gradients = {}
        for name, grad in grads.items():
            if name not in self._parameters:
                raise ValueError(f"{op}: got a gradient for {name!r}, which is not among this optimiser's parameters")
            state, what = self._parameters[name], f"the gradient of {name!r}"
            node = shaped_as(op, what, float_node(op, what, grad), state.shape)
            node = build.convert(node, dtypes.computed_in(state.dtype))
            gradients[name] = -node if self.maximize else node
        return gradients


def _checked_parameters(optimiser: str, params: Mapping[str, State]) -> dict[str, State]:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"{optimiser}: params must be a dict such as model.parameters(), but got {type(params).__name__}"
        )
    if not params:
        raise ValueError(f"{optimiser}: params is empty: is the whole model frozen?")
    first_names: dict[State, str] = {}
    for name, state in params.items():
        if not isinstance(state, State) or state.dtype not in dtypes.FLOATS:
            given = repr(state) if isinstance(state, State) else type(state).__name__
            raise TypeError(f"{optimiser}: the parameter {name!r} must be a float State, but got {given}")
        if first_names.setdefault(state, name) != name:
            raise ValueError(f"{optimiser}: {first_names[state]!r} and {name!r} are one parameter, so give it once")
    return dict(params)
