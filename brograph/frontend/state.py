"""The only mutable thing, and the rules that let a compiled call write it in place."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from brograph.frontend.arrays import aligned_copy
from brograph.frontend.lazy import keep_when_computed
from brograph.frontend.tape import note_assigned, stand_in_for
from brograph.frontend.tensor import Tensor, asarray, realize, scalar_dtype
from brograph.frontend.tracing import active_trace
from brograph.ir.buffer import aligned_empty
from brograph.ir.dtypes import DType
from brograph.ir.node import Array, Node, type_text
from brograph.runtime.executable import Interrupted, PartialUpdate


class State:
    """A variable that holds a tensor: a parameter, an optimiser's moment, a cache or a counter.

    Read and assign `value`. Under `jit` and `compile`, the states that a function touches are found by tracing and are
    updated in place. A tensor or a NumPy view that was read earlier keeps its old value.
    """

    __slots__ = ("__weakref__", "_absence", "_dtype", "_lock", "_shape", "_shared", "_tensor", "name")

    # None while a call writes it and after such a call has failed, and then `_absence` says which.
    _tensor: Tensor | None
    # Whether anything else may hold `_tensor`. If not, it is a bare array, which the next call may overwrite.
    _shared: bool

    def __init__(self, tensor: Any, *, name: str | None = None) -> None:
        if active_trace() is not None:
            raise RuntimeError("State: cannot be made while a function is traced: make it outside the function")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"State: the name must be a string, but got {name!r}")
        tensor = asarray(tensor)
        self.name = name
        self._shape, self._dtype = tensor._value.shape, tensor.dtype
        self._lock = threading.RLock()
        self._absence = ""
        self._assign(tensor)
        _living.add(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def value(self) -> Tensor:
        if variable := stand_in_for(self):
            return Tensor(variable)
        trace = active_trace()
        if trace is not None:
            return Tensor(trace.read(self))
        with self._lock:
            return self._share()

    @value.setter
    def value(self, value: Any) -> None:
        tensor = asarray(value, dtype=scalar_dtype(value, self.dtype))
        if tensor.dtype != self.dtype or tensor._value.shape != self.shape:
            error = TypeError if tensor.dtype != self.dtype else ValueError
            given = type_text(tensor.shape, tensor.dtype)
            raise error(f"{self!r}: an assignment must keep the shape and dtype, but got {given}")
        note_assigned(self)
        trace = active_trace()
        if trace is not None:
            trace.write(self, tensor._node)
            return
        with self._lock:
            self._assign(tensor)

    def _assign(self, tensor: Tensor) -> None:
        if isinstance(tensor._value, Node):
            keep_when_computed(tensor._value, tensor)
        self._tensor, self._shared = tensor, True

    def _current(self) -> Tensor:
        if self._tensor is None:
            raise RuntimeError(f"{self!r} has no value, because {self._absence}")
        return self._tensor

    def _share(self) -> Tensor:
        self._shared = True
        return self._current()

    def _writable(self, keep_contents: bool) -> Array:
        if self._tensor is not None and not self._shared:
            assert not isinstance(self._tensor._value, Node)
            return self._tensor._value
        if keep_contents:
            return aligned_copy(self._current().numpy(), self.dtype)
        return aligned_empty(self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"{self!r} is not a tensor: use its .value")

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"State({type_text(self.shape, self.dtype)}{name})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.value, self.name)


_living: weakref.WeakSet[State] = weakref.WeakSet()


def _free_after_fork() -> None:
    """A child has only the thread that forked, so a lock that another held would never be released."""
    for state in _living:
        if state._lock.acquire(blocking=False):
            state._lock.release()
            continue
        state._lock = threading.RLock()
        if state._tensor is None:
            state._absence = "another thread was writing it when this process was forked: assign it a value"


os.register_at_fork(after_in_child=_free_after_fork)


def _restored(tensor: Tensor, name: str | None) -> State:
    return State(tensor, name=name)


class _Locked:
    """Holds the states' locks, taken always in one order so that two calls cannot each wait for the other."""

    def __init__(self, states: Iterable[State]) -> None:
        self._states = sorted(states, key=id)
        self._held: list[State] = []

    def __enter__(self) -> None:
        try:
            for state in self._states:
                state._lock.acquire()
                self._held.append(state)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for state in self._held:
            state._lock.release()


def read_together(states: Sequence[State]) -> list[Tensor]:
    """The values at one moment between calls, even while tracing. No call will overwrite them."""
    with _Locked(states):
        return [state._share() for state in states]


def assign_together(states: Sequence[State], tensors: Sequence[Tensor]) -> None:
    with _Locked(states):
        for state, tensor in zip(states, tensors, strict=True):
            state.value = tensor


def update_in_place(
    states: Sequence[State], keep_contents: Sequence[bool], run: Callable[[list[Array]], list[Array]]
) -> list[Array]:
    """Lets `run` overwrite an array for each state, and makes those the new values. Returns what `run` does."""
    with _Locked(states):
        pairs = list(zip(states, keep_contents, strict=True))
        if assigned := [state._current() for state, keep in pairs if keep and state._shared]:
            realize(assigned)
        before = [(state._tensor, state._absence) for state in states]
        arrays = [state._writable(keep) for state, keep in pairs]
        results = None
        try:
            _empty(states, "the call that is running writes it")
            results = run(arrays)
            _fill(zip(states, arrays, strict=True))
            return results
        except PartialUpdate as partial:
            failure = partial.__cause__ or partial
            _empty(states, f"a call failed while writing it ({failure!r}): assign it a value")
        except Interrupted as interruption:
            failure = interruption.__cause__ or interruption
            _fill(zip(states, arrays, strict=True))
        except BaseException:
            if results is not None:  # A signal came while the states were being filled.
                _fill(zip(states, arrays, strict=True))
                raise
            for state, previous in zip(states, before, strict=True):
                state._tensor, state._absence = previous
            raise
    raise failure


def _fill(pairs: Iterable[tuple[State, Array]]) -> None:
    for state, array in pairs:
        state._tensor, state._shared = Tensor(array), False


def _empty(states: Sequence[State], reason: str) -> None:
    for state in states:
        state._tensor, state._absence = None, reason
