"""What a trace has read and written of the objects that were there before it.

An object is known to be one of those once it has been *met*: as an argument, or as the value of a place of another.
Objects that the function makes for itself are never met, so they cost no guard.
"""

import functools
import gc
import io
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from brograph.transforms.guards import places
from brograph.transforms.guards.places import ABSENT, Place, inherited, is_a, is_atom, is_descriptor, own_attributes
from brograph.transforms.scope import is_followed, is_sealed

# In the place of a value that cannot be had without running code.
UNKNOWN: Any = object()

NATIVE_FUNCTIONS = (BuiltinMethodType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)

_IMMUTABLE_TYPE = 1 << 8
_CACHED_FUNCTION = type(functools.cache(len))
_DICT_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_ARRAY_LAYOUT = ("shape", "dtype", "ndim", "size")


@dataclass
class Access:
    place: Place
    # The value when the function first touched it.
    before: Any
    # Whether the function may depend on that value.
    read: bool = False
    assigned: bool = False
    # Whether it has stored into this dict under keys that could not be told.
    updated: bool = False


class Reads:
    def __init__(self) -> None:
        self.accesses: dict[tuple[int, int, Any], Access] = {}
        # Why another call could differ even if no place does.
        self.unrepeatable: str | None = None
        # The functions that have been met, by their code.
        self.functions: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        self._met: dict[int, Any] = {}
        self._exposed: set[int] = set()
        self._cells: defaultdict[str, list[CellType]] = defaultdict(list)
        # Attributes that were read of some object that could not be told, and so perhaps of any.
        self._loose_names: set[str] = set()
        # The object that each `__dict__` belongs to.
        self._owners: dict[int, Any] = {}

    def has_met(self, value: Any) -> bool:
        return id(value) in self._met

    def meet(self, value: Any) -> None:
        if id(value) in self._met or is_atom(value):
            return
        self._met[id(value)] = value
        if is_a(value, FunctionType):
            self._meet_function(value)
        elif is_a(value, type):
            self._meet_class(value)
        elif is_a(value, (MethodType, staticmethod, classmethod)):
            self.meet(value.__func__)
            self.meet(getattr(value, "__self__", None))
        elif is_a(value, property):
            for function in (value.fget, value.fset, value.fdel):
                self.meet(function)
        elif is_sealed(type(value)):
            self._meet_and_expose(own_attributes(value).get("__wrapped__"))
        else:
            self.meet(type(value))
            if is_a(value, ModuleType) and value.__name__ == "torch":
                # Its random functions are native, and name no generator.
                self._meet_and_expose(own_attributes(value).get("default_generator"))
        for name in list(self._loose_names):
            self._read_if_there(value, name)

    def _meet_function(self, function: FunctionType) -> None:
        self.functions[function.__code__].append(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells[name].append(cell)
            if not is_followed(function.__code__):
                self._meet_and_expose(places.CELL.read(cell, name))

    def _meet_class(self, cls: type) -> None:
        if cls.__flags__ & _IMMUTABLE_TYPE or is_sealed(cls):
            return
        for value in [*cls.__bases__, *vars(cls).values()]:
            if is_a(value, type) or is_descriptor(value):
                self.meet(value)

    def read(self, place: Place) -> Any:
        value = place.read()
        access = self._access(place, value)
        # What the function has put there itself does not come from outside.
        if not access.assigned or value is access.before:
            access.read = True
        if value is access.before:
            self.meet(value)
        return value

    def assign(self, place: Place) -> None:
        """To be called just before the assignment."""
        self._access(place, place.read()).assigned = True

    def _access(self, place: Place, value: Any) -> Access:
        return self.accesses.setdefault(_identity(place), Access(place, value))

    def attribute(self, holder: Any, name: str) -> Any:
        """`holder.name`, by Python's rules of look-up, or `UNKNOWN` where those run a descriptor or find nothing."""
        if is_a(holder, weakref.ProxyTypes):
            is_met, holder = self.has_met(holder), _behind(holder)
            self.meet(holder if is_met else None)
        cls = type(holder)
        if is_a(holder, type):
            found = self.inherited(holder, name)
            return UNKNOWN if found is ABSENT or (is_descriptor(found) and not is_a(found, FunctionType)) else found
        if is_a(holder, ModuleType):
            self.meet(holder)
            if name not in vars(holder):
                getattr(holder, name, None)  # A submodule that is imported on demand is no change of the function's.
            if name not in vars(holder):
                self._own(holder, "__getattr__")
        if self.has_met(holder) and not cls.__flags__ & _IMMUTABLE_TYPE:
            self.read(Place(places.TYPE, holder))
        if name == "__dict__":
            return self.attributes(holder)
        found = self.inherited(cls, name) if inherited(cls, name) is not ABSENT else ABSENT
        if is_a(found, MemberDescriptorType) or (is_a(holder, np.ndarray) and name in _ARRAY_LAYOUT):
            found = self._read_of(Place(places.FIELD, holder, name))
        elif not hasattr(type(found), "__set__") and (own := self._own(holder, name)) is not ABSENT:
            found = own
        elif found is ABSENT:
            self.inherited(cls, name)
            if _has_items_as_attributes(holder):
                place = self.item_place(holder, name)
                found = self.read(place) if place else ABSENT
                self.expose(None if place else holder)
        elif is_a(found, (FunctionType, MethodDescriptorType, WrapperDescriptorType)):
            found = found.__get__(holder, cls)
        elif is_descriptor(found):
            self.expose(holder)
            self.expose(found)
            return UNKNOWN
        return UNKNOWN if found is ABSENT else found

    def _own(self, holder: Any, name: str) -> Any:
        return self._read_of(Place(places.OWN, holder, name)) if places.dict_of(holder) is not None else ABSENT

    def _read_of(self, place: Place) -> Any:
        return self.read(place) if self.has_met(place.holder) else place.read()

    def inherited(self, cls: type, name: str) -> Any:
        self.meet(cls)
        place = Place(places.INHERITED, cls, name)
        is_private = name[:1] == "_" != name[1:2] and cls.__module__.partition(".")[0] == "brograph"
        return place.read() if is_private or cls.__flags__ & _IMMUTABLE_TYPE else self.read(place)

    def attributes(self, holder: Any) -> Any:
        """`vars(holder)`. Of a class, which has no dict to give, all of it is read."""
        if is_a(holder, type):
            self.expose_attributes(holder)
            return UNKNOWN
        found = own_attributes(holder)
        if self.has_met(holder):
            self._met[id(found)], self._owners[id(found)] = found, holder
        return found

    def attribute_place(self, holder: Any, name: str) -> Place | None:
        """Where `holder.name = ...` goes, if that is in something that was met."""
        found = inherited(type(holder), name)
        if not self.has_met(holder) or is_a(holder, type):
            return None
        if inherited(type(holder), "__setattr__") is dict.__setitem__:
            return self.item_place(holder, name)
        if is_a(found, MemberDescriptorType):
            return Place(places.FIELD, holder, name)
        return None if hasattr(type(found), "__set__") else Place(places.OWN, holder, name)

    def item_place(self, container: Any, key: Any) -> Place | None:
        """Where `container[key]` is, if that is one place of something that was met."""
        is_plain = not is_a(inherited(type(container), "__getitem__"), FunctionType) and self.has_met(container)
        if not is_plain or _identity(Place(places.CONTENTS, container)) in self.accesses:
            return None
        if id(container) in self._owners and type(key) is str:
            return Place(places.OWN, self._owners[id(container)], key)
        if is_a(container, dict) and self._is_lasting_key(key):
            is_there = not hasattr(type(container), "__missing__") or dict.__contains__(container, key)
            return Place(places.ITEM, container, key) if is_there else None
        return Place(places.ITEM, container, key) if is_a(container, list) and type(key) is int else None

    def _is_lasting_key(self, key: Any) -> bool:
        if type(key) is tuple:
            return all(map(self._is_lasting_key, key))
        return is_atom(key) or (self.has_met(key) and inherited(type(key), "__hash__") is object.__hash__)

    def cells(self, name: str, value: Any) -> list[Place]:
        """The cells that a free variable with this name and value may be. A frame does not say which."""
        found = (Place(places.CELL, cell, name) for cell in self._cells.get(name, ()))
        return [place for place in found if place.read() is value]

    def read_anywhere(self, name: str) -> None:
        if name not in self._loose_names:
            self._loose_names.add(name)
            for holder in list(self._met.values()):
                self._read_if_there(holder, name)

    def _read_if_there(self, holder: Any, name: str) -> None:
        if is_a(holder, type):
            is_there = name in vars(holder) and not is_sealed(holder)
        else:
            is_slot = not type(holder).__flags__ & _IMMUTABLE_TYPE and name in getattr(type(holder), "__slots__", ())
            is_there = not is_sealed(type(holder)) and (is_slot or name in own_attributes(holder))
        if is_there or _has_items_as_attributes(holder):
            self.expose(self.attribute(holder, name))

    def add_to(self, container: Any) -> None:
        """Notes a change that reads nothing, such as to a log. It matters only if the container is read later."""
        if self.has_met(container):
            place = Place(places.CONTENTS, container)
            if _identity(place) not in self.accesses:
                self._access(place, place.read())

    def update(self, container: Any) -> None:
        """Notes a store into a dict, under keys that could not be told."""
        if id(container) in self._owners:
            self.expose(container)
        elif self.has_met(container):
            place = Place(places.CONTENTS, container)
            self._access(place, place.read()).updated = True

    def clear(self, container: Any) -> None:
        """From now on, all that is in it is the function's own."""
        if id(container) in self._owners:
            self.expose(container)
        elif self.has_met(container):
            self.assign(Place(places.CONTENTS, container))

    def expose(self, value: Any) -> None:
        """Takes all that native code could read of `value` to be read."""
        if is_a(value, (BuiltinMethodType, MethodWrapperType, MethodType)):
            if value is os.urandom:
                self.unrepeatable = "it draws on the system's randomness"
            if self.has_met(value):
                self.meet(value.__self__)
            value = value.__self__
        pending = [value]
        while pending:
            value = pending.pop()
            if id(value) in self._met and id(value) not in self._exposed:
                self._exposed.add(id(value))
                parts = [part for part in self._parts(value) if not is_atom(part)]
                for part in parts:
                    self.meet(part)
                pending += parts

    def _parts(self, value: Any) -> Any:
        if is_sealed(type(value)):
            return ()
        if places.has_contents(value):
            if id(value) in self._owners:
                self.read(Place(places.FIELD, self._owners[id(value)], "__dict__"))
            place = Place(places.CONTENTS, value)
            access = self._access(place, place.read())
            if access.assigned:
                return ()
            access.read = True
            return access.before
        if is_a(value, (tuple, frozenset, slice, *_DICT_VIEWS)):
            return [part for part in gc.get_referents(value) if part is not type(value)]
        if is_a(value, weakref.ProxyTypes):
            return (_behind(value),)
        if is_a(value, functools.partial):
            return value.func, value.args, value.keywords
        if is_a(value, (BuiltinMethodType, MethodWrapperType, MethodType)):
            return (value.__self__,)
        if is_a(value, _CACHED_FUNCTION):
            return self._cached_results(value)
        if callable(value) and not is_a(value, type) and not type(value).__flags__ & _IMMUTABLE_TYPE:
            self.read(Place(places.TYPE, value))
            self.inherited(type(value), "__call__")
        if is_a(value, Iterator) and not is_a(value, io.IOBase):
            name = value.__name__ if is_a(value, GeneratorType) else type(value).__name__
            if not is_a(inherited(type(value), "__next__"), FunctionType):
                self.unrepeatable = f"it takes from an iterator ({name})"
        return ()

    def _cached_results(self, function: Any) -> list[Any]:
        held = _held_by_cache(function)
        wanted = set(map(id, held))

        def still_held(function: Any, _: Any = held) -> bool:
            return wanted <= set(map(id, _held_by_cache(function)))

        self.read(Place(places.RESULT, function, still_held))
        return [function.__wrapped__, *held]

    def expose_attributes(self, holder: Any) -> None:
        """Takes every attribute of `holder` to be read, and also which ones it has. `UNKNOWN` could be any object."""
        if holder is UNKNOWN:
            for each in list(self._met.values()):
                if not is_a(each, (ModuleType, FunctionType)):
                    self.expose_attributes(each)
        if is_sealed(type(holder)) or not self.has_met(holder):
            return
        if not is_a(holder, type):
            self.expose(self.attributes(holder))
        for cls in (holder if is_a(holder, type) else type(holder)).__mro__:
            if not cls.__flags__ & _IMMUTABLE_TYPE:
                for name in [name for name in vars(cls) if not name.startswith("__")]:
                    self.expose(self.attribute(holder, name))

    def summarise(self, function: Callable[[Any], Any], holder: Any, result: Any) -> None:
        if self.has_met(holder):
            self._access(Place(places.SUMMARY, holder, function), result).read = True
            self._meet_and_expose(result)

    def depend_on(self, function: Callable[[Any], Any], holder: Any, result: Any) -> None:
        self._access(Place(places.RESULT, holder, function), result).read = True

    def _meet_and_expose(self, value: Any) -> None:
        self.meet(value)
        self.expose(value)


def _has_items_as_attributes(holder: Any) -> bool:
    """As after `__getattr__ = dict.get`, which runs no Python that could be followed."""
    return is_a(holder, dict) and type(inherited(type(holder), "__getattr__")) in NATIVE_FUNCTIONS


def _behind(proxy: Any) -> Any:
    """The object that a weak proxy stands for, or None."""
    try:
        method: Any = proxy.__init_subclass__ if isinstance(proxy, type) else proxy.__repr__
        return method.__self__
    except ReferenceError:
        return None


def _identity(place: Place) -> tuple[int, int, Any]:
    return id(place.kind), id(place.holder), place.key


def _held_by_cache(function: Any) -> list[Any]:
    """The keys and results of a `functools.lru_cache`, which lists them only to the garbage collector."""
    referents = [each for each in gc.get_referents(function) if each is not vars(function)]
    # Its table comes after the entries, which a bounded one keeps in a list of its own.
    *entries, table = referents[: max(n for n, each in enumerate(referents) if type(each) is dict) + 1]
    return list(table.values()) if function.cache_info().maxsize is None else entries
