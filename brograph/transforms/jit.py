"""Compiles a function at its calls, once for each kind of arguments and each state of the Python that it reads."""

import functools
import pkgutil
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from brograph.compiler.options import code_options
from brograph.ir import dtypes
from brograph.ir.node import Array, Node
from brograph.system.interrupts import uninterrupted
from brograph.system.recent import Recent
from brograph.tensor import trees
from brograph.tensor.arrays import sharing_copies
from brograph.tensor.stack import transforms
from brograph.tensor.tensor import Tensor, asarray
from brograph.tensor.trees import Path, Tree
from brograph.transforms.arguments import Copies, Edit, apply_edits, map_arrays
from brograph.transforms.fingerprint import fingerprint, is_array
from brograph.transforms.gradients import require_function
from brograph.transforms.runnable import CACHE_ENTRIES, Runnable, borrow, dense_argument, prepare
from brograph.transforms.tracing import as_results, function_name, parameter_names, placeholder, trace

if TYPE_CHECKING:
    from brograph.transforms.guards.checks import Guards

Result = TypeVar("Result")

MANY_TRACES = 16
# How many traces for one kind of arguments are kept, each for another state of what the function reads.
_MAX_VARIANTS = 16
# What traces that are out of date may hold of constants and arrays that newer ones do not.
_MAX_STALE_BYTES = 2**26
# The attribute in which an object keeps the traces of its methods, so that they go when it does.
_METHODS = "_jitted_methods"


class _Variant(NamedTuple):
    guards: "Guards"
    runnable: Runnable
    # What the function does to the lists and dicts among its arguments.
    edits: list[Edit]

    def sizes(self) -> dict[int, int]:
        """The bytes of each constant and array that it keeps alive, by its id."""
        return {id(buffer): buffer.nbytes for buffer in self.runnable.traced.constants} | self.guards.array_sizes()


class _Traces:
    """The traces of one function, or of one object's method."""

    def __init__(self) -> None:
        # For each kind of arguments, with the one that was used last first.
        self._kept: Recent[list[_Variant]] = Recent(CACHE_ENTRIES)
        self._count = 0
        self._last_arguments: dict[str, Hashable] = {}
        self._causes: Counter[str] = Counter()
        self._warned = False

    def call(self, function: Callable[..., Tree], owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if transforms():
            return _inlined(function, args, kwargs)
        options = code_options()
        arrays, types = borrow(args)
        variants = None if kwargs else self._kept.get((None, types, options))
        if variants is None:
            structure, arrays, types = _flatten(function, args, kwargs)
            key = structure, types, options
            if (variants := self._kept.get(key)) is None:
                variants = self._kept.put(key, [])
        for variant in variants:
            if variant.guards.hold(owner):
                if variant is not variants[0]:
                    variants[:] = [variant, *(each for each in variants if each is not variant)]
                if variant.guards.assignments:
                    variant.guards.assign_again(owner)
                break
        else:
            variant = self._trace(function, owner, args, kwargs, arrays, variants)
        if not variant.edits:
            return variant.runnable.run(arrays, ())
        results, new_tensors = variant.runnable.run(arrays, ())
        apply_edits(variant.edits, [*args, *kwargs.values()], new_tensors)
        return results

    def _trace(
        self,
        function: Callable[..., Tree],
        owner: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arrays: list[Array],
        variants: list[_Variant],
    ) -> _Variant:
        with uninterrupted():
            from brograph.transforms.guards.checks import Guards, is_lasting
            from brograph.transforms.guards.following import following

        earlier, remaining = variants.copy(), iter(arrays)
        nodes: list[Node] = []

        def stand_in(path: Path, _: Any) -> Tensor:
            array = next(remaining)
            nodes.append(placeholder(trees.path_text(path), array.shape, dtypes.as_dtype(array.dtype)))
            return Tensor(nodes[-1])

        named = [(name, map_arrays(stand_in, value, (name,))) for name, value in _named(function, args, kwargs)]
        values = [value for _, value in named]
        change = earlier[0].guards.first_change(owner) if earlier else None
        causes = [f"{change} changes"] if change else self._changed_arguments(dict(named))
        copies, edits = Copies(values), []
        guards: Any = None

        def call() -> Tree:
            nonlocal guards
            keywords = dict(named[len(args) :])
            with sharing_copies(), following(function, *trees.leaves(values)) as reads:
                returned = function(*values[: len(args)], **keywords)
            edits.extend(copies.edits())
            if not all(is_lasting(each, reads) for each in copies.new_objects):
                reads.unrepeatable = "it puts a new object into one of its arguments"
            guards = Guards(reads, owner)
            return (as_results(returned), copies.new_tensors) if edits else returned

        traced, _ = trace(call, nodes)
        variant = _Variant(guards, Runnable.build(traced, specialise=False), edits)
        # Threads that missed at the same time have made the same trace. It counts once, and one of them is kept.
        if set(map(id, variants)) <= set(map(id, earlier)):
            self._warn_if_many(function, [guards.unrepeatable] if guards.unrepeatable else causes)
        if not guards.unrepeatable:
            variants[:] = [variant, *earlier[: _MAX_VARIANTS - 1]]
            self._drop_costly(variant, owner)
        return variant

    def _drop_costly(self, newest: _Variant, owner: Any) -> None:
        """Or else every value that a captured weight has had would stay in memory."""
        held = newest.sizes()
        size = 0
        for variants in reversed(list(self._kept.values())):
            for variant in list(variants):
                more = {key: count for key, count in variant.sizes().items() if key not in held}
                added = sum(more.values())
                if added and size + added > _MAX_STALE_BYTES and not variant.guards.hold(owner):
                    variants[:] = [each for each in variants if each is not variant]
                else:
                    held, size = held | more, size + added

    def _changed_arguments(self, named: dict[str, Tree]) -> list[str]:
        seen: dict[str, Hashable] = {}

        def note(path: Path, leaf: Any) -> None:
            seen[trees.path_text(path)] = (leaf.shape, leaf.dtype) if is_array(leaf) else fingerprint(leaf, [])

        if not self._warned:
            trees.map_with_paths(note, named)
        last, self._last_arguments = self._last_arguments, seen
        changed = [name for name in seen | last if self._count and seen.get(name) != last.get(name)]
        return [f"its argument {name!r} changes" for name in changed]

    def _warn_if_many(self, function: Callable[..., Tree], causes: list[str]) -> None:
        self._count += 1
        if self._warned:
            return
        self._causes.update(causes)
        if self._count >= MANY_TRACES and self._causes:
            self._warned = True
            [(cause, _)] = self._causes.most_common(1)
            warnings.warn(
                f"jit: {function_name(function)} has been traced {self._count} times, mostly because {cause}. Pass "
                "what changes as an array or keep it in a State; for a changing length, use compile with a symbolic "
                "one.",
                RuntimeWarning,
                stacklevel=5,
            )


def _inlined(function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    given = [*args, *kwargs.values()]
    values = map_arrays(lambda _, array: asarray(array), given)
    copies = Copies(values)
    results = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    apply_edits(copies.edits(), given, copies.new_tensors)
    return as_results(results)


def _named(function: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Tree]]:
    return [*zip(parameter_names(function, len(args)), args, strict=True), *kwargs.items()]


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


class _Methods:
    """The traces of one object's methods. A copy of the object has none, since they hold the original's states."""

    def __init__(self, owner: Any) -> None:
        self.owner = weakref.ref(owner)
        self.traces: defaultdict[_Jitted, _Traces] = defaultdict(_Traces)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Jitted:
    def __init__(self, function: Callable[..., Tree]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces = _Traces()

        @functools.wraps(function, updated=())
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Tree:
            if transforms():
                return _inlined(MethodType(function, instance), args, kwargs)
            methods = instance.__dict__.get(_METHODS)
            if methods is None or methods.owner() is not instance:
                methods = instance.__dict__[_METHODS] = _Methods(instance)
            return methods.traces[self].call(MethodType(function, instance), instance, args, kwargs)

        self._method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        return self._traces.call(self._function, None, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Tree]:
        if instance is None:
            return self
        # One that cannot keep traces, such as a named tuple or a class, is an argument like any other.
        can_keep = type(instance).__weakrefoffset__ and type(getattr(instance, "__dict__", None)) is dict
        return MethodType(self._method if can_keep else self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is found by its name. Traces are never copied: they hold the original's states."""
        name = getattr(self, "__qualname__", "")
        try:
            is_global = pkgutil.resolve_name(f"{self.__module__}:{name}") is self
        except (AttributeError, ImportError, ValueError):
            is_global = False
        return name if is_global else (jit, (self._function,))


def jit(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn`, traced once for each set of shapes, dtypes and other arguments, and from then on run as one native call.

    Arguments and results are trees. A call gives what `fn` would give now: it is traced again when a global, a variable
    of a closure, an attribute, a container, a NumPy array or a random generator that it read has changed. That is slow,
    so what changes at every call belongs in an argument or a `State`.
    """
    require_function("jit", fn)
    return _Jitted(fn)
