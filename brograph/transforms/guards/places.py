"""The kinds of place that hold Python state. A place is a kind, the object that holds it, and a key."""

import array
import enum
import pickle
import random
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import chain
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from brograph.tensor import dlpack
from brograph.tensor.arrays import digest
from brograph.transforms.fingerprint import is_array


class Marker(enum.Enum):
    ABSENT = "the value of a place that is empty"


ABSENT = Marker.ABSENT
CONTAINERS = (list, dict, set, deque)
_ATOMS = frozenset({type(None), bool, int, str, bytes, range, type(...), Marker})


def is_atom(value: Any) -> bool:
    """Whether `value` can never change, and holds nothing that can."""
    return type(value) in _ATOMS or type(value) in (float, complex) or is_a(value, (np.number, np.bool_, np.dtype))


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, which would run the code of a proxy."""
    return issubclass(type(value), kinds)


def same(first: Any, second: Any) -> bool:
    """Whether no function could tell the two apart, other than by `is`."""
    if first is second:
        return True
    kind = type(first)
    if kind is not type(second):
        return False
    if kind in (float, complex):
        return struct.pack("dd", first.real, first.imag) == struct.pack("dd", second.real, second.imag)
    if kind in _ATOMS or kind is frozenset or issubclass(kind, np.dtype):
        return bool(first == second)
    if issubclass(kind, np.generic):
        return first.dtype == second.dtype and first.tobytes() == second.tobytes()
    if issubclass(kind, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return kind is MethodType and first.__func__ is second.__func__ and first.__self__ is second.__self__


class Kind(NamedTuple):
    read: Callable[[Any, Any], Any]
    describe: Callable[[Any, Any], str]
    # For a holder, key and value: Python text that is true only if the place has that value, and is quicker than
    # `read`. It may use {holder}, {key} and {value}, and {attribute} for the holder's of that name.
    quick: Callable[[Any, Any, Any], str | None] = lambda *_: None
    write: Callable[[Any, Any, Any], None] | None = None


class Place(NamedTuple):
    kind: Kind
    holder: Any
    key: Any = None

    def read(self) -> Any:
        return self.kind.read(self.holder, self.key)

    def __str__(self) -> str:
        return self.kind.describe(self.holder, self.key)


def _named(holder: Any) -> str:
    return holder.__name__ if is_a(holder, (type, ModuleType, FunctionType)) else f"some {type(holder).__name__}"


def _attribute_text(holder: Any, name: str) -> str:
    return f"the attribute {name!r} of {_named(holder)}"


def dict_of(holder: Any) -> Any:
    """Its `__dict__` or None, with no `__getattr__` run."""
    try:
        return type(holder).__getattribute__(holder, "__dict__")  # type: ignore[call-arg]
    except (AttributeError, ReferenceError):
        return None


def own_attributes(holder: Any) -> dict[str, Any]:
    found = dict_of(holder)
    return found if is_a(found, dict) else {}


def inherited(cls: type, name: str) -> Any:
    """What the class or one of its bases has under `name`, with no descriptor run."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _quick_own(holder: Any, name: str, value: Any) -> str | None:
    if dict_of(holder) is None:
        return None
    if value is ABSENT:
        return "{key} not in {holder}.__dict__"
    intercepted = is_a(inherited(type(holder), "__getattribute__"), FunctionType)
    if intercepted or is_descriptor(inherited(type(holder), name)):
        return "{holder}.__dict__[{key}] is {value}"
    return "{attribute} is {value}"


def _quick_inherited(cls: type, name: str, value: Any) -> str | None:
    is_itself = not is_descriptor(value) or is_a(value, (FunctionType, property, MemberDescriptorType))
    return "{attribute} is {value}" if is_itself and value is not ABSENT else None


def _item(container: Any, key: Any) -> Any:
    if is_a(container, dict):
        return dict.get(container, key, ABSENT)
    return container[key] if -len(container) <= key < len(container) else ABSENT


def _write_item(container: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        container.pop(key, None)
    else:
        container[key] = value


def _quick_item(container: Any, key: Any, value: Any) -> str | None:
    if value is ABSENT:
        return "{key} not in {holder}" if is_a(container, dict) else None
    # Looking into a `defaultdict` could add to it.
    return None if hasattr(type(container), "__missing__") else "{holder}[{key}] is {value}"


def _write_field(holder: Any, name: str, value: Any) -> None:
    if value is not ABSENT:
        object.__setattr__(holder, name, value)
    elif _field(holder, name) is not ABSENT:
        object.__delattr__(holder, name)


def _field(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # An empty slot, or an empty cell.
        return ABSENT


def has_contents(value: Any) -> bool:
    """Whether code that is not Python could read something of `value` that may change."""
    return is_a(value, (*CONTAINERS, *_BUFFERS, ContextVar, weakref.ref)) or is_array(value) or _is_generator(value)


_BUFFERS = (bytearray, memoryview, array.array, np.void)


def _is_generator(value: Any) -> bool:
    # By name, since NumPy's are slow to import and PyTorch's may not be there.
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(value).__mro__}
    generators = {"numpy.Generator", "numpy.BitGenerator", "numpy.RandomState", "numpy.SeedSequence", "torch.Generator"}
    return not names.isdisjoint(generators) or (is_a(value, random.Random) and not is_a(value, random.SystemRandom))


def _contents(value: Any, _: None) -> tuple[Any, ...]:
    if is_a(value, CONTAINERS):
        return tuple(_items(value))
    if is_a(value, ContextVar):
        return (value.get(ABSENT),)
    if is_a(value, weakref.ref):
        return (value(),)
    if is_a(value, (np.ndarray, *_BUFFERS)):
        found = np.asarray(value)
        return found.shape, found.dtype, *(found.flat if found.dtype.hasobject else [digest(found)])
    if is_array(value):
        try:
            return _contents(dlpack.from_producer(value.detach() if hasattr(value, "detach") else value), None)
        except TypeError:  # No op could read it either.
            return ()
    if is_a(value, random.Random):
        return (hash(value.getstate()),)
    return (bytes(value.get_state().numpy()) if hasattr(value, "manual_seed") else pickle.dumps(value),)


def _items(container: Any) -> Iterable[Any]:
    # A subclass's own methods are Python, and are followed as they run.
    base = next(base for base in type(container).__mro__ if not is_a(vars(base).get("__iter__", _items), FunctionType))
    keys = base.__iter__(container)  # type: ignore[attr-defined]
    return chain(keys, dict.values(container)) if is_a(container, dict) else keys


def _quick_contents(holder: Any, _: None, value: tuple[Any, ...]) -> str | None:
    if type(holder) is dict:
        return "2 * len({holder}) == len({value}) and all(map(is_, [*{holder}, *{holder}.values()], {value}))"
    return "len({holder}) == len({value}) and all(map(is_, {holder}, {value}))" if type(holder) in CONTAINERS else None


def _write_contents(container: Any, _: None, items: tuple[Any, ...]) -> None:
    if is_a(container, dict):
        pairs = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        container.clear()
        container.update(pairs)
    elif is_a(container, CONTAINERS):
        container.clear()
        (container.update if is_a(container, set) else container.extend)(items)


def _unless_absent(text: str) -> Callable[[Any, Any, Any], str | None]:
    return lambda holder, key, value: None if value is ABSENT else text


# An entry of an object's `__dict__`, or of a module's.
OWN = Kind(
    lambda holder, name: own_attributes(holder).get(name, ABSENT),
    _attribute_text,
    _quick_own,
    lambda holder, name, value: _write_item(own_attributes(holder), name, value),
)
# An attribute that is kept outside any dict, as in `__slots__`.
FIELD = Kind(_field, _attribute_text, _unless_absent("{attribute} is {value}"), _write_field)
INHERITED = Kind(inherited, _attribute_text, _quick_inherited)
TYPE = Kind(
    lambda holder, _: type(holder),
    lambda holder, _: f"the class of {_named(holder)}",
    lambda *_: "type({holder}) is {value}",
)
CELL = Kind(
    lambda cell, _: _field(cell, "cell_contents"),
    lambda _, name: f"the variable {name!r}",
    _unless_absent("{holder}.cell_contents is {value}"),
    lambda cell, _, value: _write_field(cell, "cell_contents", value),
)
ITEM = Kind(_item, lambda holder, key: f"the item {key!r} of {_named(holder)}", _quick_item, _write_item)
GLOBAL = ITEM._replace(describe=lambda _, name: f"the global {name!r}")
LENGTH = Kind(
    lambda holder, _: len(holder),
    lambda holder, _: f"the length of {_named(holder)}",
    lambda *_: "len({holder}) == {value}",
)
# All that one of `has_contents` holds, as a tuple.
CONTENTS = Kind(_contents, lambda holder, _: f"what is in {_named(holder)}", _quick_contents, _write_contents)
# What the key, which is a function, gives for the holder.
RESULT = Kind(lambda holder, function: function(holder), lambda holder, _: f"what is in {_named(holder)}")
# The same, for a function that depends only on the holder's attributes and on the trees among them.
SUMMARY = RESULT._replace()
