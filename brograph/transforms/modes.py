"""A module's training mode and what it has frozen. A compiled program cannot follow them, so it checks them."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor
from brograph.transforms.scope import depend_on, unfollowed


class Trainable:
    """The part of `nn.Module` that programs know of."""

    _frozen: frozenset[State] = frozenset()

    @unfollowed
    def _enrol(self) -> None:
        """To be called before it can hold a state."""
        _living[id(self)] = self
        vars(self).setdefault("training", True)

    @unfollowed
    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        # Or else a renamed attribute could leave the values as they were, which is all that `jit` first looks at.
        vars(self)["_deletions"] = vars(self).get("_deletions", 0) + 1

    @property
    def training(self) -> bool:
        mode = vars(self).get("training", True)
        _note_mode(self, is_needed=mode)
        return mode

    @training.setter
    def training(self, mode: bool) -> None:
        _note_mode(self, is_needed=False)
        vars(self)["training"] = mode

    def _own_states(self) -> frozenset[State]:
        raise NotImplementedError


_living: weakref.WeakValueDictionary[int, Trainable] = weakref.WeakValueDictionary()


class Premises(NamedTuple):
    """What must stay so for a program to do what its function would."""

    # The modules that it computes as in training, such as by dropping.
    dropping: tuple[Trainable, ...] = ()
    # Those whose parameters it trains, and that were in training mode.
    learning: tuple[Trainable, ...] = ()
    # Each module with the parameters of it that are trained.
    thawed: tuple[tuple[Trainable, frozenset[State]], ...] = ()
    # The states that were quantised into it, each with the value that it had then.
    encoded: tuple[tuple[State, Tensor], ...] = ()

    @unfollowed
    def require(self) -> None:
        if problem := depend_on(_problem, self):
            raise RuntimeError(f"program: {problem}")
        for _, states in self.thawed:
            note_trained(states)


@unfollowed
def _problem(premises: Premises) -> str | None:
    for module in premises.dropping + premises.learning:
        if not module.training:
            return (
                f"it was compiled for training, but its {type(module).__name__} is now in evaluation mode: call "
                "train() on the model, or compile another program after eval()"
            )
    for module, states in premises.thawed:
        if not states.isdisjoint(module._frozen):
            return (
                f"it was compiled for training, but the {type(module).__name__} that it updates is now frozen: call "
                "unfreeze(), or compile it again"
            )
    for state, value in premises.encoded:
        if state._tensor is not value:
            return f"it holds the state {state.name!r} quantised, which has been assigned since: compile it again"
    return None


class Noted:
    """What a function has done with modes and parameters while it was traced."""

    def __init__(self) -> None:
        # Each module whose mode it touched, and whether it needs that to be training on entry.
        self.modes: dict[int, tuple[Trainable, bool]] = {}
        self.trained: set[State] = set()

    def premises(self, written: Iterable[State]) -> Premises | None:
        dropping = tuple(module for module, is_needed in self.modes.values() if is_needed)
        trained = self.trained.intersection(written)
        modules = [module for ref in (_living.valuerefs() if trained else ()) if (module := ref()) is not None]
        owned = [(module, (module._own_states() & trained) - module._frozen) for module in modules]
        thawed = tuple((module, states) for module, states in owned if states)
        learning = tuple(module for module, _ in thawed if id(module) not in self.modes and module.training)
        return Premises(dropping, learning, thawed) if dropping or thawed else None


_noted: ContextVar[Noted | None] = ContextVar("modes", default=None)


@contextlib.contextmanager
def noting_modes() -> Iterator[Noted]:
    token = _noted.set(noted := Noted())
    try:
        yield noted
    finally:
        _noted.reset(token)


@unfollowed
def _note_mode(module: Trainable, is_needed: bool) -> None:
    if (noted := _noted.get()) is not None:
        noted.modes.setdefault(id(module), (module, is_needed))


@unfollowed
def note_trained(states: Iterable[State]) -> None:
    """Says that these are parameters, if the function that is being compiled goes on to write them."""
    if (noted := _noted.get()) is not None:
        noted.trained.update(states)
