"""Compiles a function at its calls, once for each kind of arguments."""

import functools
import pkgutil
import warnings
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar

from brograph.frontend import trees
from brograph.frontend.fingerprint import fingerprint, is_array
from brograph.frontend.options import EAGER, INT8_ACTIVATIONS, TARGET
from brograph.frontend.quantized import QuantizedTensor
from brograph.frontend.runnable import Runnable, borrow, dense_argument, prepare, remember
from brograph.frontend.settings import SettingsUsed, noting_settings
from brograph.frontend.tape import open_tapes
from brograph.frontend.tensor import Tensor, asarray
from brograph.frontend.tracing import active_trace, as_results, function_name, parameter_names, placeholder, trace
from brograph.frontend.trees import Path, Tree
from brograph.ir import dtypes
from brograph.ir.node import Array, Node

Result = TypeVar("Result")

MANY_TRACES = 16
# How many traces for one kind of arguments are kept, each for other values of the settings.
_MAX_VARIANTS = 16


class _Traces:
    """The traces of one function, or of one object's method."""

    def __init__(self) -> None:
        self._cache: OrderedDict[Hashable, Runnable] = OrderedDict()
        # The traces that read or assign a `Setting`, apart, so that no other call pays for checking them.
        self._variants: OrderedDict[Hashable, deque[tuple[SettingsUsed, Runnable]]] = OrderedDict()
        self._count = 0
        self._last_arguments: dict[str, Hashable] = {}
        self._changes: Counter[str] = Counter()
        self._warned = False

    def call(self, function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if active_trace() is not None or open_tapes():
            args, kwargs = _map_arrays(lambda _, array: asarray(array), (args, kwargs))
            return as_results(function(*args, **kwargs))
        settings = EAGER.get(), TARGET.get(), INT8_ACTIVATIONS.get()
        arrays, types = borrow(args)
        runnable = None if kwargs else self._cache.get((None, types, settings))
        if runnable is None:
            structure, arrays, types = _flatten(function, args, kwargs)
            key = structure, types, settings
            runnable = self._cache.get(key) or self._variant(key)
            if runnable is None:
                with noting_settings() as used:
                    runnable = self._trace(function, args, kwargs, arrays)
                self._keep(key, used, runnable)
        return runnable.run(arrays, ())

    def _variant(self, key: Hashable) -> Runnable | None:
        # Copied, since another thread may add to them.
        for used, runnable in tuple(self._variants.get(key, ())):
            if used.still_hold():
                used.assign_again()
                return runnable
        return None

    def _keep(self, key: Hashable, used: SettingsUsed, runnable: Runnable) -> None:
        if used.found or used.left:
            variants = self._variants.get(key) or remember(self._variants, key, deque(maxlen=_MAX_VARIANTS))
            variants.appendleft((used, runnable))
        else:
            remember(self._cache, key, runnable)

    def _trace(
        self, function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any], arrays: list[Array]
    ) -> Runnable:
        remaining = iter(arrays)
        nodes: list[Node] = []

        def stand_in(path: Path, _: Any) -> Tensor:
            array = next(remaining)
            nodes.append(placeholder(trees.path_text(path), array.shape, dtypes.as_dtype(array.dtype)))
            return Tensor(nodes[-1])

        named = [(name, _map_arrays(stand_in, value, (name,))) for name, value in _named(function, args, kwargs)]
        positional, keywords = [value for _, value in named[: len(args)]], dict(named[len(args) :])
        self._note_changes(function, dict(named))
        traced, _ = trace(lambda: function(*positional, **keywords), nodes)
        return Runnable.build(traced, specialise=False)

    def _note_changes(self, function: Callable[..., Tree], named: dict[str, Tree]) -> None:
        if self._warned:
            return
        seen: dict[str, Hashable] = {}

        def note(path: Path, leaf: Any) -> None:
            seen[trees.path_text(path)] = (leaf.shape, leaf.dtype) if is_array(leaf) else fingerprint(leaf, [])

        trees.map_with_paths(note, named)
        last, self._last_arguments = self._last_arguments, seen
        self._changes.update(name for name in seen | last if self._count and seen.get(name) != last.get(name))
        self._count += 1
        if self._count >= MANY_TRACES and self._changes:
            self._warned = True
            [(name, _)] = self._changes.most_common(1)
            warnings.warn(
                f"jit: {function_name(function)} has been traced {self._count} times, mostly because its argument "
                f"{name!r} changes. Pass a changing number as an array or keep it in a State; for a changing length, "
                "use compile with a symbolic one.",
                RuntimeWarning,
                stacklevel=5,
            )


def _named(function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Tree]]:
    return [*zip(parameter_names(function, len(args)), args, strict=True), *kwargs.items()]


def _map_arrays(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    def mapped(at: Path, leaf: Any) -> Any:
        if isinstance(leaf, QuantizedTensor):
            return QuantizedTensor(leaf.format, leaf.shape, *_map_arrays(function, leaf._parts(), at))
        return function(at, leaf) if is_array(leaf) else leaf

    return trees.map_with_paths(mapped, tree, path)


def _flatten(
    function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Hashable, list[Array], Hashable]:
    """A key of all but the arrays (None if they are all there is), the arrays, and a key of their types."""
    leaves: list[Any] = []
    try:
        structure = fingerprint((args, kwargs), leaves)
        dense = [dense_argument(leaf, "jit") for leaf in leaves]
    except TypeError:
        # Names are slow to find, so they are looked up only now.
        trees.map_with_paths(_check_argument, dict(_named(function, args, kwargs)))
        raise
    return None if not kwargs and all(map(is_array, args)) else structure, *prepare(dense)


def _check_argument(path: Path, leaf: Any) -> None:
    label = f"jit: argument {trees.path_text(path)!r}"
    if is_array(leaf):
        dense_argument(leaf, label)
        return
    try:
        fingerprint(leaf, None)
    except TypeError as error:
        raise TypeError(f"{label} must be a tensor, an array, a tree of them or a hashable value: {error}") from None


class _Jitted:
    def __init__(self, function: Callable[..., Tree]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces = _Traces()
        # Each object has its own traces of a method, which go when it does.
        by_object: dict[int, _Traces] = {}

        @functools.wraps(function, updated=())
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Tree:
            traces = by_object.get(id(instance))
            if traces is None:
                weakref.finalize(instance, by_object.pop, id(instance), None)
                traces = by_object[id(instance)] = _Traces()
            return traces.call(MethodType(function, instance), args, kwargs)

        self._method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        return self._traces.call(self._function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Tree]:
        if instance is None:
            return self
        # One that cannot be watched for its end, such as a named tuple, is an argument like any other.
        return MethodType(self._method if type(instance).__weakrefoffset__ else self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is found by its name. Traces are never copied: they hold the original's states."""
        name = getattr(self, "__qualname__", "")
        try:
            is_global = pkgutil.resolve_name(f"{self.__module__}:{name}") is self
        except (AttributeError, ImportError, ValueError):
            is_global = False
        return name if is_global else (_Jitted, (self._function,))


def jit(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn`, traced once for each set of shapes, dtypes and other arguments, and from then on run as one native call.

    Arguments and results are trees. Tensors that `fn` captures are constants, as are the attributes of the object
    whose method it is: what must change between calls belongs in an argument or a `State`. A module's training mode,
    what is frozen and an optimiser's options are followed: each combination of them has its own trace.
    """
    if not callable(fn):
        raise TypeError(f"jit: needs a function, but got {type(fn).__name__}")
    return _Jitted(fn)
