"""Follows one frame an instruction at a time, to see which places it reads and writes.

Python does not show a frame's stack, so each frame gets a shadow: the top of its stack, as far as that can be worked
out without running anything. At an instruction that is not known here, the shadow is emptied and all that was on it
counts as read in full. So other versions of Python may cost a needless trace, but never give a stale one.
"""

import ctypes
import dis
import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from brograph.transforms.guards import places
from brograph.transforms.guards.places import ABSENT, CONTAINERS, Place, is_a
from brograph.transforms.guards.reads import NATIVE_FUNCTIONS, UNKNOWN, Reads
from brograph.transforms.scope import is_followed, is_own, is_sealed

# On a shadow, in the place of a value that has just been made, as a tensor is by an op.
_FRESH: Any = object()
_VARIADIC = 0x04 | 0x08
_NO_EFFECT = {"NOP", "RESUME", "PRECALL", "KW_NAMES", "PUSH_NULL", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD"}
_ADDERS = {"append", "appendleft", "extend", "add"}
_READERS = {*dir(dict), *dir(list), *dir(set)} - {*dir(object), *_ADDERS, "__setitem__", "update"}
# Native functions that read attributes which no instruction names.
_REFLECTIVE = {"getattr", "hasattr", "vars", "dir", "dumps", "__getattribute__", "__getstate__", "__reduce_ex__"}

Instruction = tuple[Callable[..., None], Any]


def variables_of(frame: FrameType) -> Any:
    variables = frame.f_locals
    if sys.version_info < (3, 13):
        # Python would write this copy back after the trace function, over what other threads have put in the cells.
        _write_back(frame, 0)
    return variables


if sys.version_info < (3, 13):
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))


class Shadow:
    """The trace function of one frame. A method that is named for an instruction runs just before it."""

    def __init__(self, reads: Reads, caches: dict[Any, int], frame: FrameType, earlier: Any) -> None:
        self._reads, self._caches, self.earlier = reads, caches, earlier
        self._instructions, self._is_own = _instructions(frame.f_code), is_own(frame.f_code)
        self._stack: list[Any] = []
        self._last: Instruction | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            instruction = self._instructions[frame.f_lasti]
            # One with a prefix may be reported twice.
            if instruction is not self._last:
                self._last = instruction
                instruction[0](self, frame, instruction[1])
        elif self.earlier is not None:
            self.earlier = self.earlier(frame, event, argument) or self.earlier
        return self

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else UNKNOWN

    def _expose_all(self, values: list[Any]) -> None:
        for value in values:
            self._reads.expose(value)
            if _is_reflective(value):
                self._reads.expose_attributes(UNKNOWN)

    def other(self, frame: FrameType, _: Any) -> None:
        above = UNKNOWN
        while self._stack:
            value = self._pop()
            if _is_reflective(value):
                self._reads.expose_attributes(above if value is getattr or value is hasattr else UNKNOWN)
            self._reads.expose(above := value)

    def combine(self, frame: FrameType, count: int) -> None:
        """Makes one value of several."""
        self._expose_all([self._pop() for _ in range(count)])
        self._stack.append(UNKNOWN)

    def test(self, frame: FrameType, _: Any) -> None:
        self._reads.expose(self._pop())

    def format_simple(self, frame: FrameType, _: Any) -> None:
        """With the next, this works out names such as `f"layer{number}"`."""
        if self._stack and type(self._stack[-1]) in (int, str):
            self._stack[-1] = str(self._stack[-1])
        else:
            self.combine(frame, 1)

    def build_string(self, frame: FrameType, count: int) -> None:
        parts = [self._pop() for _ in range(count)]
        self._stack.append("".join(parts[::-1]) if all(type(part) is str for part in parts) else UNKNOWN)

    def nothing(self, frame: FrameType, _: Any) -> None:
        pass

    def drop(self, frame: FrameType, _: Any) -> None:
        """Takes a value off without looking into it."""
        self._pop()

    def operator(self, frame: FrameType, _: Any) -> None:
        operands = [self._pop(), self._pop()]
        self._expose_all(operands)
        is_op = any(is_sealed(type(each)) for each in operands) or all(map(_is_inert, operands))
        self._stack.append(_FRESH if is_op else UNKNOWN)

    def contains_op(self, frame: FrameType, _: Any) -> None:
        """Depends on one item, however large the dict."""
        key, container = [UNKNOWN, UNKNOWN, *self._stack][-2:]
        is_dict = places.inherited(type(container), "__contains__") is dict.__contains__
        if is_dict and (place := self._reads.item_place(container, key)):
            self._reads.read(place)
            self.is_op(frame, None)
        else:
            self.operator(frame, None)

    def is_op(self, frame: FrameType, _: Any) -> None:
        self._stack[-2:] = [UNKNOWN]

    def load_const(self, frame: FrameType, value: Any) -> None:
        self._stack.append(value)

    def load_fast(self, frame: FrameType, names: str | tuple[str, ...]) -> None:
        variables = variables_of(frame)
        self._stack += [variables.get(name, UNKNOWN) for name in ([names] if isinstance(names, str) else names)]

    def store_fast_load_fast(self, frame: FrameType, names: tuple[str, str]) -> None:
        if names[0] != names[1]:
            self._pop()
            self.load_fast(frame, names[1])

    def load_deref(self, frame: FrameType, name: str) -> None:
        self.load_fast(frame, name)
        if name in frame.f_code.co_freevars:
            for place in self._reads.cells(name, self._stack[-1]):
                self._reads.read(place)

    def store_deref(self, frame: FrameType, name: str) -> None:
        self._pop()
        if name in frame.f_code.co_freevars:
            for place in self._reads.cells(name, variables_of(frame).get(name, ABSENT)):
                self._reads.assign(place)

    def load_global(self, frame: FrameType, name: str) -> None:
        place = Place(places.GLOBAL, frame.f_globals, name)
        value = place.read() if self._is_own else self._reads.read(place)
        self._stack.append(frame.f_builtins.get(name, UNKNOWN) if value is ABSENT else value)

    def store_global(self, frame: FrameType, name: str) -> None:
        self._expose_all([self._pop()])
        self._reads.assign(Place(places.GLOBAL, frame.f_globals, name))

    def load_name(self, frame: FrameType, name: str) -> None:
        if frame.f_locals is not frame.f_globals and name in frame.f_locals:
            self.load_fast(frame, name)
        else:
            self.load_global(frame, name)

    def import_name(self, frame: FrameType, name: str) -> None:
        self.other(frame, name)
        self._imported = name

    def import_from(self, frame: FrameType, name: str) -> None:
        for module_name, module in list(sys.modules.items()):
            if module_name.endswith(self._imported) and name in places.own_attributes(module):
                self._reads.attribute(module, name)

    def load_attr(self, frame: FrameType, name: str) -> None:
        holder = self._pop()
        if holder is UNKNOWN and name in _READERS and "__class__" in frame.f_code.co_freevars:
            # Perhaps `super().get`, in a subclass of a container.
            variables = variables_of(frame)
            self._expose_all([variables.get(first) for first in frame.f_code.co_varnames[:1]])
        self._stack.append(self._attribute(holder, name))

    def load_super_attr(self, frame: FrameType, name: str) -> None:
        self.other(frame, name)
        self.load_attr(frame, name)

    def match_class(self, frame: FrameType, _: Any) -> None:
        for name in [*self._pop(), *getattr(self._stack[-1] if self._stack else None, "__match_args__", ())]:
            self._reads.read_anywhere(name)
        self.other(frame, None)

    def _attribute(self, holder: Any, name: str) -> Any:
        if _is_inert(holder):
            return _FRESH
        if holder is UNKNOWN or is_a(holder, super):
            if name == "__dict__":
                self._reads.expose_attributes(UNKNOWN)
            self._reads.read_anywhere(name)
            return object.__getattribute__ if name == "__getattribute__" else UNKNOWN
        if self._is_own and is_a(holder, ModuleType):
            return getattr(holder, name, UNKNOWN)
        value = self._reads.attribute(holder, name)
        # Nobody changes brograph's private containers, and a guard for each of their items would be slow.
        return _FRESH if self._is_own and name.startswith("_") and type(value) in (dict, list) else value

    def store_attr(self, frame: FrameType, name: str) -> None:
        self._assign(self._reads.attribute_place(self._pop(), name))
        self._expose_all([self._pop()])

    def _assign(self, place: Place | None) -> None:
        if place is not None:
            self._reads.assign(place)

    def binary_subscr(self, frame: FrameType, _: Any) -> None:
        key, container = self._pop(), self._pop()
        self._stack.append(self._item(container, key))

    def _item(self, container: Any, key: Any) -> Any:
        if place := self._reads.item_place(container, key):
            value = self._reads.read(place)
            return UNKNOWN if value is ABSENT else value
        self._reads.expose(key)
        self._reads.expose(container)
        if type(container) in (tuple, list) and type(key) is int and -len(container) <= key < len(container):
            return container[key]
        return _FRESH if is_sealed(type(container)) else UNKNOWN

    def store_subscr(self, frame: FrameType, _: Any) -> None:
        key, container = self._pop(), self._pop()
        if place := self._reads.item_place(container, key):
            self._reads.assign(place)
        elif type(container) is dict:
            self._reads.expose(key)
            self._reads.update(container)
        else:
            self._item(container, key)
        self._expose_all([self._pop()])

    def call_kw(self, frame: FrameType, count: int) -> None:
        self._pop()
        self.call(frame, count)

    def call(self, frame: FrameType, count: int) -> None:
        arguments = [self._pop() for _ in range(count)][::-1]
        self._stack.append(self._result(frame, self._pop(), arguments))

    def _result(self, frame: FrameType, callee: Any, arguments: list[Any]) -> Any:
        reads, first = self._reads, arguments[0] if arguments else None
        is_told = first is not UNKNOWN
        owner = callee.__self__ if type(callee) is BuiltinMethodType else None
        name = _native_name(callee)
        if len(arguments) > 1 and type(arguments[1]) is str:
            if callee is getattr or callee is hasattr:
                found = self._attribute(first, arguments[1])
                for default in arguments[2:]:
                    reads.expose(default)
                return found if callee is getattr else UNKNOWN
            if callee is setattr:
                self._assign(reads.attribute_place(first, arguments[1]))
        if callee is vars and arguments and is_told:
            return reads.attributes(first)
        if callee is globals:
            reads.meet(frame.f_globals)
            return frame.f_globals
        if callee is type and len(arguments) == 1 and is_told and first is not _FRESH:
            return reads.read(Place(places.TYPE, first)) if reads.has_met(first) else type(first)
        if callee is isinstance or callee is callable:
            return UNKNOWN
        if callee is len and is_a(first, np.ndarray):
            reads.attribute(first, "shape")
            return UNKNOWN
        if callee is len and type(first) in CONTAINERS and reads.item_place(first, 0):
            return reads.read(Place(places.LENGTH, first))
        if name == "get" and arguments and (place := reads.item_place(owner, first)):
            found = reads.read(place)
            return found if found is not ABSENT else [*arguments, None][1]
        if name in _ADDERS and type(owner) in CONTAINERS:
            reads.add_to(owner)
        elif name == "update" and type(owner) is dict:
            reads.update(owner)
        elif name == "clear" and type(owner) in CONTAINERS:
            reads.clear(owner)
        else:
            reads.expose(callee)
        self._note_reflection(frame, callee, name, arguments)
        function = callee.__func__ if type(callee) is MethodType else callee
        if type(function) is FunctionType and is_followed(function.__code__):
            if not function.__code__.co_flags & _VARIADIC:
                return UNKNOWN  # Its own shadow sees what it reads of the arguments.
        elif reads.has_met(callee) and hasattr(type(callee), "cache_info"):
            self._caches.setdefault(callee, callee.cache_info().misses)
        self._expose_all(arguments)
        is_op = type(function) is FunctionType and is_own(function.__code__) and not is_followed(function.__code__)
        return _FRESH if is_op or callee is _FRESH else UNKNOWN

    def _note_reflection(self, frame: FrameType, callee: Any, name: str | None, arguments: list[Any]) -> None:
        reads = self._reads
        if callee is locals or (callee is vars and not arguments):
            for value in list(variables_of(frame).values()):
                reads.expose(value)
        elif is_a(callee, (operator.attrgetter, operator.methodcaller)):
            self._read_paths(callee.__reduce__()[1])
        elif callee is operator.attrgetter or callee is operator.methodcaller:
            self._read_paths(arguments)
        elif name == "__getattribute__" and arguments and type(arguments[-1]) is str:
            reads.read_anywhere(arguments[-1])
        elif _is_of_an_extension(callee):
            for argument in arguments:
                if not is_a(argument, (type, ModuleType)) and places.own_attributes(argument):
                    reads.expose(reads.attributes(argument))
        elif name in _REFLECTIVE:
            for holder in [
                getattr(callee, "__self__", None) if name and name.startswith("__") else None,
                *arguments[:1],
            ]:
                reads.expose_attributes(holder)

    def _read_paths(self, paths: Any) -> None:
        for path in paths:
            if path is UNKNOWN or path is _FRESH:
                self._reads.expose_attributes(UNKNOWN)
            for name in path.split(".") if type(path) is str else ():
                self._reads.read_anywhere(name)


def _is_inert(value: Any) -> bool:
    """Whether nothing of the user's can be reached through `value`."""
    return value is _FRESH or is_sealed(type(value))


def _native_name(function: Any) -> str | None:
    return function.__name__ if type(function) in NATIVE_FUNCTIONS else None


def _is_of_an_extension(function: Any) -> bool:
    """Such a one may read its arguments' attributes, as pydantic's serialiser does."""
    if type(function) is not BuiltinMethodType or _is_reflective(function):
        return False
    module = function.__module__ or type(function.__self__).__module__
    return module.partition(".")[0] not in sys.stdlib_module_names


def _is_reflective(value: Any) -> bool:
    return _native_name(value) in _REFLECTIVE


def _decoded(instruction: dis.Instruction) -> Instruction:
    name = instruction.opname
    if name == "FORMAT_VALUE" and not instruction.arg:
        return Shadow.format_simple, None
    if name.startswith(("BUILD_", "UNARY_", "FORMAT_", "TO_BOOL", "BINARY_SLICE")) and name.lower() not in vars(Shadow):
        return Shadow.combine, 1 - dis.stack_effect(instruction.opcode, instruction.arg)
    return _handler(instruction), instruction.argval


def _handler(instruction: dis.Instruction) -> Callable[..., None]:
    name = instruction.opname.replace("_BORROW", "")
    if name in _NO_EFFECT:
        return Shadow.nothing
    if name in ("POP_TOP", "STORE_FAST") or name.endswith("_NONE"):
        return Shadow.drop
    if name.startswith("POP_JUMP_"):
        return Shadow.test
    if name in ("BINARY_OP", "COMPARE_OP"):
        return Shadow.binary_subscr if instruction.argrepr == "[]" else Shadow.operator
    name = _ALIKE.get(name, name)
    return vars(Shadow).get(name.lower(), Shadow.other)


_ALIKE = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_LOAD_FAST": "LOAD_FAST",
}


@functools.lru_cache(maxsize=2048)
def _instructions(code: CodeType) -> dict[int, Instruction]:
    """By offset. A prefix stands for the instruction that it belongs to, which is not always reported itself."""
    found: dict[int, Instruction] = {}
    offsets = []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            found |= dict.fromkeys(offsets, _decoded(instruction))
            offsets = []
    return found
