"""The only mutable thing, and the rules that let a compiled call write it in place."""

import itertools
import math
import operator
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from brograph.ir import dtypes
from brograph.ir.buffer import aligned_empty, untouched_zeros
from brograph.ir.dtypes import DType
from brograph.ir.node import Array, Node, type_text
from brograph.ir.primitives.leaves import Full, constant
from brograph.runtime.executable import Outcome, Progress, followed
from brograph.system.forks import repair_in_child
from brograph.system.interrupts import handlers_delayed
from brograph.tensor.arrays import aligned_copy
from brograph.tensor.lazy import keep_when_computed
from brograph.tensor.stack import active_trace, transforms
from brograph.tensor.tape import note_assigned
from brograph.tensor.tensor import Tensor, asarray, realize, scalar_dtype

Result = TypeVar("Result")
_Run: TypeAlias = Callable[[list[Array]], list[Array]]

_PATIENCE_SECONDS = 1.0
_LEAST_BLANK_BYTES = 2**20
_lock_of = operator.attrgetter("_lock")
_is_shared = operator.attrgetter("_shared")
_release = operator.methodcaller("release")


class State:
    """A variable that holds a tensor: a parameter, an optimiser's moment, a cache or a counter.

    Read and assign `value`. Under `jit` and `compile`, the states that a function touches are found by tracing and are
    updated in place. A tensor or a NumPy view that was read earlier keeps its old value. A large one that starts as
    `zeros` takes memory only where it is written.
    """

    __slots__ = ("__weakref__", "_absence", "_dtype", "_lock", "_shape", "_shared", "_tensor", "_update", "name")

    # Whether it only counts upwards, so that of the values that several examples give it the largest will do.
    _is_count = False
    # None after a call has failed while writing it, and then `_absence` says why.
    _tensor: Tensor | None
    # Whether anything else may hold `_tensor`. If not, it is a bare array, which the next call may overwrite.
    _shared: bool
    # The call that is writing it.
    _update: "_Update | None"

    def __init__(self, tensor: Any, *, name: str | None = None) -> None:
        if active_trace() is not None:
            raise RuntimeError("State: cannot be made while a function is traced: make it outside the function")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"State: the name must be a string, but got {name!r}")
        tensor = asarray(tensor)
        self.name = name
        self._shape, self._dtype = tensor._value.shape, tensor.dtype
        self._lock = threading.RLock()
        self._tensor, self._shared, self._update, self._absence = tensor, True, None, ""
        _keep(tensor)
        _living.add(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def value(self) -> Tensor:
        for transform in transforms():
            if node := transform.read(self):
                return Tensor(node)
        with self._lock:
            return self._share()

    @value.setter
    def value(self, value: Any) -> None:
        tensor = self._accept(value)
        trace = active_trace()
        if trace is not None:
            trace.write(self, tensor._node)
            return
        _keep(tensor)
        with self._lock:
            _complete_updates([self])
            self._tensor, self._shared = tensor, True

    @property
    def requires_grad(self) -> NoReturn:
        raise AttributeError(f"{self!r} has no requires_grad: call freeze() or unfreeze() on the module that holds it")

    @requires_grad.setter
    def requires_grad(self, _: bool) -> None:
        self.requires_grad  # noqa: B018

    def _accept(self, value: Any) -> Tensor:
        """A value that is about to be assigned, as a tensor."""
        tensor = asarray(value, dtype=scalar_dtype(value, self.dtype))
        if tensor.dtype != self.dtype or tensor._value.shape != self.shape:
            error = TypeError if tensor.dtype != self.dtype else ValueError
            given = type_text(tensor.shape, tensor.dtype)
            raise error(f"{self!r}: an assignment must keep the shape and dtype, but got {given}")
        note_assigned(self)
        return tensor

    def _current(self) -> Tensor:
        if self._tensor is None:
            raise RuntimeError(f"{self!r} has no value, because {self._absence}")
        return self._tensor

    def _share(self) -> Tensor:
        if (update := self._update) is not None and not update.end_if_begun() and not self._shared:
            return self._copy()  # The call is yet to overwrite it.
        tensor, self._shared = self._tensor, True
        return self._current() if tensor is None else tensor

    def _copy(self) -> Tensor:
        return Tensor(aligned_copy(self._current().numpy(), self.dtype))

    def _writable(self, keep_contents: bool) -> Array:
        if self._tensor is not None and not self._shared:
            return self._tensor._value  # type: ignore[return-value]
        if not keep_contents:
            return aligned_empty(self.shape, self.dtype)
        if self._is_blank():
            return untouched_zeros(self.shape, self.dtype)
        return aligned_copy(self._current().numpy(), self.dtype)

    def _is_blank(self) -> bool:
        """Whether it holds many zeros that have not been computed."""
        node = self._current()._value
        if not isinstance(node, Node) or math.prod(self.shape) * self.dtype.itemsize < _LEAST_BLANK_BYTES:
            return False
        # Another thread may be settling the node, so its attributes are read once.
        value: Any = filled.value if isinstance(filled := node.attributes, Full) else 1
        return dtypes.bits_of(value, self.dtype) == 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"{self!r} is not a tensor: use its .value")

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"State({type_text(self.shape, self.dtype)}{name})"

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.value,), (None, {"name": self.name})


class Count(State):
    """A place in a stream, which a batch of examples may leave at the furthest that any of them reached."""

    __slots__ = ()
    _is_count = True


class _Update(Progress):
    """A call that writes states in place.

    It holds their locks, so nobody else can find it under way but a signal's handler or a custom op on its own thread.
    Those see the states as they were before it, or else complete it. They may come between any two calls here.
    """

    # What the call writes, from when it has chosen that.
    arrays: list[Array] | None = None
    # Whether a handler has taken the states over. Then the call must not count on being alone with their arrays.
    is_overtaken = False

    def __init__(self, states: Sequence[State], keep_contents: Sequence[bool], run: _Run, is_repeat: bool) -> None:
        self.states, self.keep_contents, self.run, self.is_repeat = states, keep_contents, run, is_repeat

    def perform(self) -> list[Array]:
        _complete_updates(self.states)
        if any(map(_is_shared, self.states)):
            kept = itertools.compress(self.states, self.keep_contents)
            realize([state._current() for state in kept if not state._is_blank()])
        key = 0
        try:
            for state in self.states:
                state._update = self
            arrays = list(map(State._writable, self.states, self.keep_contents))
            self.arrays = None if self.is_overtaken else arrays
            if self.arrays is not None:
                followed[key := id(arrays[-1])] = self
                results = self.run(arrays)
                self.end(Outcome.WRITTEN)
                return results
            self.end(Outcome.UNTOUCHED)
        except BaseException as error:
            outcome = Outcome.DAMAGED
            try:
                outcome = self.wind_up()
            finally:
                self.end(outcome, _failed(error))
            raise
        finally:
            self.finish = None  # It holds every array of the call, in a cycle.
            followed.pop(key, None)
        return update_in_place(self.states, self.keep_contents, self.run)

    def end(self, outcome: Outcome, absence: str = "") -> None:
        """Gives the outcome to the states that do not have it yet."""
        self.outcome = outcome
        if outcome is Outcome.WRITTEN:
            for state, array in zip(self.states, self.arrays or (), strict=True):
                tensor = state._tensor
                if tensor is None or tensor._value is not array:
                    tensor = Tensor(array)
                if state._update is self:
                    state._tensor, state._shared, state._update = tensor, self.is_overtaken, None
            return
        for state in self.states:
            if state._update is self:
                if outcome is Outcome.DAMAGED:
                    state._tensor, state._absence = None, absence
                state._update = None

    def end_if_begun(self) -> bool:
        """Whether the call has begun to write, in which case it is now over."""
        outcome = self.wind_up()
        if outcome is not Outcome.UNTOUCHED:
            self.is_overtaken = True
            self.end(outcome, _failed(None))
        return outcome is not Outcome.UNTOUCHED

    def complete(self) -> None:
        """Makes way for an assignment or another call, which the rest of this one must not undo."""
        if self.end_if_begun():
            return
        if self.is_repeat:
            raise RuntimeError("a custom_op cannot assign a state that its own call writes: return the value instead")
        is_under_way = self.arrays is not None and self.outcome is None
        with handlers_delayed(but=signal.default_int_handler):
            self.is_overtaken = True
            for state in self.states:
                if state._update is self:
                    # The interrupted call keeps the arrays that it has, and nobody will read what it writes there.
                    if is_under_way and not state._shared:
                        state._tensor = state._copy()
                    state._update = None
            if is_under_way:
                _locked(self.states, _Update(self.states, self.keep_contents, self.run, True).perform)


def _failed(error: BaseException | None) -> str:
    return f"a call failed while writing it{'' if error is None else f' ({error!r})'}: assign it a value"


def _complete_updates(states: Iterable[State]) -> None:
    for state in states:
        if (update := state._update) is not None:
            update.complete()


_living: weakref.WeakSet[State] = weakref.WeakSet()


def _free_after_fork() -> None:
    """A child has only the thread that forked, so a lock that another held would never be released."""
    for state in _living:
        if state._lock.acquire(blocking=False):
            state._lock.release()
            continue
        state._lock = threading.RLock()
        if (update := state._update) is not None:
            outcome = update.outcome or (Outcome.DAMAGED if update.finish else Outcome.UNTOUCHED)
            update.end(outcome, "another thread was writing it when this process was forked: assign it a value")


repair_in_child("states", _free_after_fork)


def _locked(states: Iterable[State], action: Callable[[], Result]) -> Result:
    """Calls `action` with the states' locks, taken always in one order so that two calls cannot wait for each other.

    A handler takes its locks after those of the call that it interrupts, so whoever waits long goes on waiting with
    empty hands, and then tries again.
    """
    locks = sorted(map(_lock_of, states), key=id)
    patience = _PATIENCE_SECONDS
    while True:
        # Taken and released within one call into C each, where no handler can raise and leave one held.
        held: list[Any] = []
        releasing = map(_release, held)
        try:
            held.extend(itertools.takewhile(operator.methodcaller("acquire", True, patience), locks))
            if len(held) == len(locks):
                return action()
        finally:
            any(releasing)
        with locks[len(held)]:
            patience *= 2


def read_together(states: Sequence[State]) -> list[Tensor]:
    """The values at one moment between calls, even while tracing or in a handler. No call will overwrite them."""
    return _locked(states, lambda: [state._share() for state in states])


def values_of(states: Mapping[str, State]) -> dict[str, Tensor]:
    """Each state's `value`, with no call of another thread between two of them."""
    return _locked(set(states.values()), lambda: {name: state.value for name, state in states.items()})


def assign_together(states: Sequence[State], tensors: Sequence[Tensor]) -> None:
    """Nobody sees only some of them assigned: no thread, no handler, no child and no caller after Ctrl-C."""
    if active_trace() is not None:
        for state, tensor in zip(states, tensors, strict=True):
            state.value = tensor
        return
    values = [state._accept(tensor) for state, tensor in zip(states, tensors, strict=True)]
    changes: list[tuple[State, str, Any]]
    changes = [(state, "_tensor", value) for state, value in zip(states, values, strict=True)]
    changes += [(state, "_shared", True) for state in states]

    def assign() -> list[Tensor | None]:
        _complete_updates(states)
        # Kept alive, since freeing one may run Python code, and all the changes must be one call into C.
        old = [state._tensor for state in states]
        any(itertools.starmap(setattr, changes))
        return old

    for value in values:
        _keep(value)
    _locked(states, assign)


def update_in_place(states: Sequence[State], keep_contents: Sequence[bool], run: _Run) -> list[Array]:
    """Lets `run` overwrite an array for each state, and makes those the new values. Returns what `run` does.

    `run` passes the arrays last to a `Bound`.
    """
    return _locked(states, _Update(states, keep_contents, run, False).perform)


def _keep(tensor: Tensor) -> None:
    if isinstance(tensor._value, Node) and tensor._value.primitive is not constant:
        keep_when_computed(tensor._value, tensor)
