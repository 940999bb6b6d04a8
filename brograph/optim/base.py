"""What the optimisers share: groups of parameters, the count of steps, and how a step is assigned."""

import abc
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import Node
from brograph.ops.support.operands import TensorLike
from brograph.optim.checks import checked_gradients, checked_parameters
from brograph.optim.groups import ParameterGroup
from brograph.tensor.attributes import restore_attributes
from brograph.tensor.restore import restore
from brograph.tensor.stack import active_trace
from brograph.tensor.state import State, assign_together, values_of
from brograph.tensor.tensor import Tensor, asarray, realize
from brograph.transforms.modes import note_trained
from brograph.transforms.scope import unfollowed

# A dict of parameters, or a list of groups: dicts that have one under "params", and any settings of their own.
Parameters: TypeAlias = Mapping[str, State] | Sequence[Mapping[str, Any]]


class _Setting(property):
    pass


def setting(name: str) -> Any:
    """An optimiser's attribute, which stands for that setting of all its groups."""

    def read(optimiser: "Optimiser") -> Any:
        first, *others = (group[name] for group in optimiser.param_groups)
        if others and (active_trace() is not None or any(each != first for each in others)):
            raise ValueError(f"{optimiser._name}: each group has its own {name}: read param_groups[i][{name!r}]")
        return first

    def assign(optimiser: "Optimiser", value: Any) -> None:
        for group in optimiser.param_groups:
            group[name] = value

    return _Setting(read, assign)


class Optimiser(abc.ABC):
    lr, weight_decay, maximize = setting("lr"), setting("weight_decay"), setting("maximize")
    # The schedules of its rates, in the order in which they apply, and the rates that they start from.
    _schedules: tuple[Any, ...] = ()
    _first_rates: tuple[float, ...] = ()

    def __init__(self, params: Parameters, **defaults: Any) -> None:
        self._name = type(self).__name__
        is_grouped = isinstance(params, list | tuple) and all(isinstance(each, Mapping) for each in params)
        given: Any = params if is_grouped and params else [{"params": params}]
        self._groups = tuple(self._group(each, defaults) for each in given)
        self._parameters: dict[str, State] = {}
        for group in self._groups:
            if twice := self._parameters.keys() & group["params"]:
                raise ValueError(f"{self._name}: {min(twice)!r} is in two groups")
            self._parameters |= group["params"]
        checked_parameters(self._name, self._parameters)
        # A count for each parameter, since one that a step leaves out falls behind. They share a state, so one small
        # kernel computes every bias correction. The order is that of the names, which a checkpoint keeps.
        self._positions = {name: position for position, name in enumerate(sorted(self._parameters))}
        self._steps = State(np.zeros(len(self._parameters), np.int64), name="steps")

    def _group(self, given: Mapping[str, Any], defaults: dict[str, Any]) -> ParameterGroup:
        if "params" not in given or given.keys() - {"params", *defaults}:
            allowed = f"'params', and any of {', '.join(defaults)}"
            raise ValueError(f"{self._name}: a group must have the key {allowed}, but got {list(given)}")
        settings = {name: given.get(name, value) for name, value in defaults.items()}
        return ParameterGroup(self._name, checked_parameters(self._name, given["params"]), settings)

    @classmethod
    def _settings(cls) -> list[str]:
        return [name for each in cls.__mro__[::-1] for name, member in vars(each).items() if type(member) is _Setting]

    @unfollowed
    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass of the user's may have any attributes of its own.
        is_ours = type(self).__module__.startswith("brograph.")
        if is_ours and not name.startswith("_") and type(getattr(type(self), name, None)) is not _Setting:
            raise AttributeError(f"{type(self).__name__}: {name} cannot be set: it has {', '.join(self._settings())}")
        super().__setattr__(name, value)

    def __setstate__(self, state: Any) -> None:
        restore_attributes(self, state)
        if "_groups" not in (held := vars(self)):
            # Release 0.1.0 had one group, whose settings were attributes but for the rate.
            rate = held.pop("_lr")
            group = ParameterGroup(self._name, self._parameters, {name: held.pop(name, 0) for name in self._settings()})
            group._states["lr"], self._groups = rate, (group,)

    @property
    def param_groups(self) -> tuple[ParameterGroup, ...]:
        """Mappings in which each group's settings can be read and assigned."""
        return self._groups

    @property
    def steps(self) -> Any:
        """How many times the parameter that has been updated most has been: an int, or while tracing a 0-d tensor."""
        return int(self._steps.value.numpy().max()) if active_trace() is None else self._steps.value.max()

    def step(self, grads: Mapping[str, TensorLike]) -> None:
        """Updates each parameter that `grads` names. The others stay as they are, and so do their moments."""
        # `jit` sees these reads. To follow the rest, for each parameter, would take longer than tracing it.
        for group in self._groups:
            vars(group).get("_had_momentum")
        self._step(dict(grads) if isinstance(grads, Mapping) else grads)

    @unfollowed
    def _step(self, grads: Mapping[str, TensorLike]) -> None:
        gradients = checked_gradients(f"{self._name}.step", self._parameters, grads)
        note_trained([self._parameters[name] for name in gradients])
        steps = (self._steps.value + np.array([name in gradients for name in self._positions], np.int64))._node
        updates = {self._steps: steps}
        for group in self._groups:
            settings, own = group._nodes(), group["params"]
            by_dtype: defaultdict[dtypes.DType, dict[str, Node]] = defaultdict(dict)
            for name in filter(own.__contains__, gradients):
                by_dtype[gradients[name].dtype][name] = gradients[name]
            for dtype, alike in by_dtype.items():
                sign = 1 - build.convert(settings["maximize"], dtype) * 2
                updates.update(
                    self._updates(group, {name: grad * sign for name, grad in alike.items()}, settings, steps)
                )
        assign(updates)

    def state_dict(self) -> dict[str, Tensor]:
        """The learning rates, the counts of steps, those of any schedules, and the moments."""
        return values_of(self._states())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restore(f"{self._name}.load_state_dict", self._states(), state_dict)

    @abc.abstractmethod
    def _updates(
        self, group: ParameterGroup, gradients: dict[str, Node], settings: dict[str, Node], steps: Node
    ) -> Iterator[tuple[State, Node]]:
        """States with their new values, for some of a group's gradients of one dtype. `steps` counts this one."""

    @abc.abstractmethod
    def _moments(self) -> dict[str, dict[str, State]]:
        """Each kind of moment under PyTorch's name for it, with a state for each parameter."""

    def _states(self) -> dict[str, State]:
        rates = {f"lr.{number}" if number else "lr": group._states["lr"] for number, group in enumerate(self._groups)}
        schedules = {f"schedule.{number}": each._count for number, each in enumerate(self._schedules)}
        moments = {f"{name}.{kind}": each[name] for kind, each in self._moments().items() for name in each}
        return {**rates, "steps": self._steps, **schedules, **moments}

    def _zeros(self) -> dict[str, State]:
        return zeros_for(self._parameters)

    @unfollowed
    def _own(self, name: str, for_all: Node) -> Node:
        """One parameter's element of a vector that is laid out like the counts of steps."""
        return build.reshape(build.narrow(for_all, 0, self._positions[name], 1), ())


def zeros_for(params: Mapping[str, State]) -> dict[str, State]:
    """A state for each parameter, in at least `float32`. It takes no memory until it is written."""
    return {
        name: State(asarray(np.zeros(state.shape, dtypes.computed_in(state.dtype)), copy=False))
        for name, state in params.items()
    }


@unfollowed
def assign(updates: Mapping[State, Node]) -> None:
    """All at once. Outside a trace they are computed now, so that no graph grows from step to step."""
    values = [Tensor(build.convert(node, state.dtype)) for state, node in updates.items()]
    assign_together(list(updates), realize(values) if active_trace() is None else values)
