"""Turns what a trace read into one Python function that says whether it still holds, as quickly as Python can."""

import ctypes
import gc
import keyword
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir.graph import in_order
from brograph.tensor.capture import TracerError, nodes_lock
from brograph.tensor.dim import Dim
from brograph.tensor.tensor import Tensor
from brograph.transforms.guards import places
from brograph.transforms.guards.places import CONTAINERS, Kind, Place, is_a, is_atom, same
from brograph.transforms.guards.reads import Access, Reads
from brograph.transforms.modes import Trainable

# Stands for the object whose method was traced, which its own traces must not keep alive.
_OWNER: Any = object()
_OF_ATTRIBUTES = (places.OWN, places.TYPE, places.SUMMARY)
_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)


class _Fact(NamedTuple):
    """A place and a value."""

    kind: Kind
    holder: Any
    key: Any
    value: Any

    def place(self, owner: Any) -> Place:
        return Place(self.kind, owner if self.holder is _OWNER else self.holder, self.key)

    def holds(self, owner: Any) -> bool:
        return same(self.place(owner).read(), owner if self.value is _OWNER else self.value)


class Guards:
    """What must be as it was for a trace to serve again, and the assignments that such a call has to repeat.

    Each method takes the object whose method was traced, or None.
    """

    def __init__(self, reads: Reads, owner: Any) -> None:
        def fact(place: Place, value: Any) -> _Fact:
            holder, value = (_OWNER if each is owner is not None else each for each in (place.holder, value))
            return _Fact(place.kind, holder, place.key, value)

        # Why the trace cannot serve again, if it cannot.
        self.unrepeatable = reads.unrepeatable
        self._facts: list[_Fact] = []
        self.assignments: list[_Fact] = []
        accesses = [(access, access.place.read()) for access in reads.accesses.values()]
        _refuse_carried_tensors(accesses)
        for access, after in accesses:
            place, is_changed = access.place, not same(access.before, after)
            # Which items to assign again is not known, so all are checked, unless it is a log of traced tensors.
            if access.updated and not _has_gained_traced(access.before, after):
                access.read = True
            # An assignment that changed nothing may also have been refused, so it is checked and not repeated.
            if access.read or (access.assigned and not is_changed):
                self._facts.append(fact(place, access.before))
            if is_changed and access.assigned and _can_repeat(place, after, reads):
                self.assignments.append(fact(place, after))
            elif is_changed and access.read:
                self.unrepeatable = f"it changes {place}"
        # Reading an array takes longest.
        self._facts.sort(key=lambda each: each.kind is places.CONTENTS)
        self.hold: Callable[[Any], bool] = _Writer(owner).compiled(self._facts)

    def array_sizes(self) -> dict[int, int]:
        """The bytes of each NumPy array that these keep alive, by its id."""
        held = [each for fact in self._facts for each in (fact.holder, fact.value)]
        return {id(each): each.nbytes for each in held if is_a(each, np.ndarray)}

    def assign_again(self, owner: Any) -> None:
        for fact in self.assignments:
            assert fact.kind.write is not None
            fact.kind.write(fact.place(owner).holder, fact.key, owner if fact.value is _OWNER else fact.value)

    def first_change(self, owner: Any) -> str | None:
        return next((str(fact.place(owner)) for fact in self._facts if not fact.holds(owner)), None)


def _can_repeat(place: Place, value: Any, reads: Reads) -> bool:
    # An argument that is compared by value may be another object next time.
    is_by_value = place.kind in (places.OWN, places.FIELD) and type(place.holder).__eq__ is not object.__eq__
    return not is_by_value and is_lasting(value, reads)


def is_lasting(value: Any, reads: Reads) -> bool:
    """Whether `value` itself can stand for what the same code would make on another call."""
    if is_a(value, Tensor):
        return not _is_traced(value)
    if is_a(value, (tuple, frozenset)):
        return all(is_lasting(each, reads) for each in value)
    return is_atom(value) or reads.has_met(value)


def _is_traced(value: Any, depth: int = 4) -> bool:
    if is_a(value, Tensor):
        with nodes_lock:
            return any(node.name == "input" for node in in_order([value._node]))
    if depth and type(value) in (tuple, *CONTAINERS):
        return any(_is_traced(each, depth - 1) for each in (value.values() if type(value) is dict else value))
    return is_a(value, Dim)


def _has_gained_traced(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    old = set(map(id, before))
    return any(_is_traced(each) for each in after if id(each) not in old)


def _refuse_carried_tensors(accesses: Sequence[tuple[Access, Any]]) -> None:
    """Raises if the function left a traced tensor where its next call would read it, and puts the old values back."""
    changed = [(access, after) for access, after in accesses if access.read and not same(access.before, after)]
    carried = [access for access, after in changed if access.place.kind.write and _is_traced(after)]
    for access in carried:
        assert access.place.kind.write is not None
        access.place.kind.write(access.place.holder, access.place.key, access.before)
    if carried:
        raise TracerError(
            f"jit: the function reads {carried[0].place} and leaves a traced tensor there, which the next call could "
            "not use: keep that value in a State, or pass it in and return it"
        )


class _Snapshot:
    """Which objects some modules have for their classes and attributes, found by the garbage collector's quick walk.

    It has no names, which is enough because a module also counts its deletions.
    """

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        # What to walk, the addresses that it gave, and their objects, so that no other takes one of those addresses.
        self.kept: tuple[tuple[Any, ...], bytes | None, list[Any]] = (), None, []

    def if_changed(self) -> Any:
        """None, or else what to keep if the modules pass their checks."""
        walked, addresses, _ = self.kept
        if _walk(walked)[0] == addresses:
            return None
        walked = (*self._modules, *map(vars, self._modules))
        return walked, *_walk(walked)


def _walk(objects: tuple[Any, ...]) -> tuple[bytes, list[Any]]:
    found = gc.get_referents(*objects)
    # A list ends in the address of its items, and its capacity.
    items = ctypes.c_size_t.from_address(id(found) + list.__basicsize__ - 2 * _WORD_BYTES).value
    return ctypes.string_at(items, len(found) * _WORD_BYTES), found


class _Writer:
    """Writes the checks out one by one, which Python's interpreter then specialises for each object."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._names: dict[int, str] = {id(_OWNER): "owner"}
        self._values: dict[str, Any] = {"is_": operator.is_}

    def compiled(self, facts: Sequence[_Fact]) -> Callable[[Any], bool]:
        of_modules = [fact for fact in facts if fact.kind in _OF_ATTRIBUTES and is_a(fact.holder, Trainable)]
        # The outermost of the user's own modules is the likeliest to have a counter, which would spoil a snapshot.
        outermost = next((x.holder for x in of_modules if not type(x.holder).__module__.startswith("brograph.")), None)
        inner = [fact for fact in of_modules if fact.holder is not outermost]
        in_snapshot = set(map(id, inner))
        tests: list[tuple[str | None, _Fact]]
        tests = [(self._trees_unchanged(fact), fact) for fact in facts if fact.kind is places.SUMMARY]
        tests += [(self._quick(fact), fact) for fact in facts if id(fact) not in in_snapshot]
        lines = [f"if not ({quick} or {self._slow(fact)}): return False" for quick, fact in tests if quick != ""]
        body = "\n        ".join([*lines, *(self._for_modules(inner) if inner else ()), "return True"])
        # A quick test raises where its place has become empty.
        on_empty = "except (AttributeError, LookupError, ValueError): return False"
        source = f"def hold(owner):\n    try:\n        {body}\n    {on_empty}"
        exec(compile(source, "<guards>", "exec"), self._values)
        return self._values.pop("hold")

    def _for_modules(self, facts: list[_Fact]) -> Iterator[str]:
        """Checks the modules' attributes one by one only if they are not all as they were when that last passed."""
        snapshot = self._name(_Snapshot([*{id(fact.holder): fact.holder for fact in facts}.values()]))
        yield f"if taken := {snapshot}.if_changed():"
        for fact in facts:
            yield f"    if not ({self._quick(fact)}):"
            yield f"        if not {self._slow(fact)}: return False"
            # The trees that are checked apart may no longer be the module's.
            yield "        taken = None" if fact.kind is places.SUMMARY else ""
        yield f"    {snapshot}.kept = taken or {snapshot}.kept"

    def _name(self, value: Any) -> str:
        value = _OWNER if value is self._owner is not None else value
        name = self._names.setdefault(id(value), f"v{len(self._names)}")
        self._values[name] = value
        return name

    def _slow(self, fact: _Fact) -> str:
        return f"{self._name(fact)}.holds(owner)"

    def _quick(self, fact: _Fact) -> str | None:
        if fact.kind is places.SUMMARY:
            return self._attributes_unchanged(fact.place(self._owner).holder)
        text = fact.kind.quick(fact.place(self._owner).holder, fact.key, fact.value)
        if text is None:
            return None
        holder, key, value = map(self._name, (fact.holder, fact.key, fact.value))
        # Only a plain name may be written into code. Python would respell some of those that are not ASCII.
        is_plain = type(fact.key) is str and fact.key.isascii() and fact.key.isidentifier()
        is_plain = is_plain and not keyword.iskeyword(fact.key)
        attribute = f"{holder}.{fact.key}" if is_plain else f"getattr({holder}, {key})"
        return text.format(holder=holder, key=key, value=value, attribute=attribute)

    def _attributes_unchanged(self, holder: Any) -> str:
        attributes = places.own_attributes(holder)
        facts = [_Fact(places.OWN, holder, name, value) for name, value in attributes.items()]
        tests = [f"len({self._name(holder)}.__dict__) == {len(attributes)}", *map(self._same_or_alike, facts)]
        return " and ".join(f"({test})" for test in tests)

    def _trees_unchanged(self, summary: _Fact) -> str:
        """Of the lists and dicts among the holder's attributes. It is empty if there are none."""
        pending, seen, tests = list(places.own_attributes(summary.place(self._owner).holder).values()), set(), []
        while pending:
            if is_a(value := pending.pop(), (tuple, list, dict)) and id(value) not in seen:
                seen.add(id(value))
                items = value if is_a(value, tuple) else places.CONTENTS.read(value, None)
                tests += [] if items is value else [self._same_or_alike(_Fact(places.CONTENTS, value, None, items))]
                pending += items
        return " and ".join(f"({test})" for test in tests)

    def _same_or_alike(self, fact: _Fact) -> str:
        """One number in the place of another changes no summary."""
        test = self._quick(fact)
        if test is None:
            return self._slow(fact)
        if fact.kind is places.OWN and is_atom(fact.value):
            return f"{test} or type({test.rpartition(' is ')[0]}) is {self._name(type(fact.value))}"
        return test
