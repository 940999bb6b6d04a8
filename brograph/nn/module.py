"""The base of every layer and model: it finds the states and the modules among its attributes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from brograph.ir import dtypes
from brograph.tensor import trees
from brograph.tensor.attributes import restore_attributes
from brograph.tensor.restore import Unmatched, restore
from brograph.tensor.state import State, values_of
from brograph.tensor.tensor import Tensor
from brograph.transforms.gradients import require_function, value_and_state_grads
from brograph.transforms.modes import Trainable
from brograph.transforms.scope import summary, unfollowed


class Module(Trainable):
    """Subclass it, assign modules and states to attributes, and define `forward`.

    Lists, tuples and dicts of them count too. A float state is a parameter, unless `register_buffer` made it.
    """

    _buffers: frozenset[State] = frozenset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = getattr(self, "forward", None)
        if forward is None:
            raise NotImplementedError(f"{type(self).__name__}: cannot be called, because it defines no forward")
        return forward(*args, **kwargs)

    @unfollowed
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__}: setting {name} would do nothing: call freeze() or unfreeze()")
        if isinstance(vars(self).get(name), State) and not isinstance(value, State | None):
            raise TypeError(
                f"{type(self).__name__}: {name} is a State, which a {type(value).__name__} cannot replace: "
                f"assign to {name}.value"
            )
        self._enrol()
        super().__setattr__(name, value)

    def __setstate__(self, state: Any) -> None:
        self._enrol()
        restore_attributes(self, state)

    def register_buffer(self, name: str, tensor: Any) -> None:
        """Adds a state that is in `state_dict` but is not a parameter, such as a running mean."""
        state = State(tensor)
        setattr(self, name, state)
        self._buffers |= {state}

    def parameters(self) -> dict[str, State]:
        """The parameters that are not frozen. One that is shared appears once, under its first name."""
        left_out = {state for module in self._modules() for state in module._frozen | module._buffers}
        first_names: dict[State, str] = {}
        for name, state in self._states().items():
            if state.dtype in dtypes.FLOATS and state not in left_out:
                first_names.setdefault(state, name)
        return {name: state for state, name in first_names.items()}

    def freeze(self) -> Self:
        """Leaves the parameters that this module has now out of `parameters()`, so that they cost no gradient."""
        for module in self._modules():
            module._frozen = module._own_states()
        return self

    def unfreeze(self) -> Self:
        for module in self._modules():
            vars(module).pop("_frozen", None)
        return self

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and in every module below. A function that is already jitted follows the change."""
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be a bool, but got {mode!r}")
        for module in self._modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def state_dict(self) -> dict[str, Tensor]:
        """The present value of every parameter and buffer. Later training does not change them."""
        return values_of(self._states())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Takes tensors, NumPy arrays or PyTorch's tensors. If one is refused, nothing changes.

        Without `strict`, missing and unexpected keys are returned, not refused.
        """
        return restore("load_state_dict", self._states(), state_dict, strict)

    def _walk(self) -> Iterator[tuple[str, "Module"]]:
        """Each module with the prefix of its keys, once for each way to reach it that has no cycle."""
        pending: list[tuple[str, Module, tuple[int, ...]]] = [("", self, (id(self),))]
        while pending:
            prefix, module, above = pending.pop()
            yield prefix, module
            pending += [
                (f"{prefix}{name}.", member, (*above, id(member)))
                for name, member in reversed(_members(module))
                if isinstance(member, Module) and id(member) not in above
            ]

    def _own_states(self) -> frozenset[State]:
        return frozenset(member for _, member in _members(self) if isinstance(member, State))

    def _modules(self) -> list["Module"]:
        return [module for _, module in self._walk()]

    def _states(self) -> dict[str, State]:
        return {
            prefix + name: member
            for prefix, module in self._walk()
            for name, member in _members(module)
            if isinstance(member, State)
        }


@summary
def _members(module: Module) -> tuple[tuple[str, Module | State], ...]:
    return tuple(_members_in(vars(module), ()))


@unfollowed
def _members_in(branch: trees.Tree, path: trees.Path) -> Iterator[tuple[str, Module | State]]:
    """Makes no call for any other leaf, since a module may hold a vocabulary or a data set."""
    for key, child in trees.children(branch):
        if isinstance(child, trees.CONTAINERS):
            yield from _members_in(child, (*path, key))
        elif isinstance(child, (Module, State)):
            yield trees.path_text((*path, key)), child


# Pickles of release 0.1.0 look for it in this file.
class Sequential(Module):
    """Applies layers in turn. A layer is a module or a function such as `bg.relu`, and its key is its position.

    Given one dict, it takes the layers and their keys from that.
    """

    def __init__(self, *layers: Any) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        self._names = tuple(str(name) for name in named)
        for name, layer in zip(self._names, named.values(), strict=True):
            if not callable(layer):
                raise TypeError(f"Sequential: layer {name} must be a module or a function, but got {layer!r}")
            setattr(self, name, layer)

    @unfollowed
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # As in PyTorch, a module under a new name is one more layer. A subclass may have other uses for one.
        if type(self) is Sequential and isinstance(value, Module) and name not in self._names:
            self._names = (*self._names, name)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])


def value_and_grad(
    model: Module, fn: Callable[..., Any], has_aux: bool = False
) -> Callable[..., tuple[Any, dict[str, Tensor]]]:
    """A function that calls `fn`, and gives its scalar result and its gradient for each of `model.parameters()`.

    With `has_aux`, `fn` returns `(loss, aux)`, and the function `((loss, aux), gradients)`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"nn.value_and_grad: takes a Module and then a function, but got {type(model).__name__}")
    require_function("nn.value_and_grad", fn)

    @functools.wraps(fn, updated=())
    def with_gradients(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        parameters = model.parameters()
        value, gradients = value_and_state_grads(lambda: fn(*args, **kwargs), list(parameters.values()), has_aux)
        return value, dict(zip(parameters, gradients, strict=True))

    return with_gradients
