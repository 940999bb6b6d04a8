"""Python attributes that choose what a function computes, such as a module's training mode.

A `State` changes a value within one program. A setting changes the program, so `jit` notes the ones that a trace reads
and keeps a trace for each combination of their values.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class _Cell:
    """One object's value of a setting. A trace holds this, and so does not keep the object alive."""

    def __init__(self, value: Any) -> None:
        self.value = value


class SettingsUsed:
    """The values that a trace found, and those that it left."""

    def __init__(self) -> None:
        self.found: dict[_Cell, Any] = {}
        self.left: dict[_Cell, Any] = {}

    def still_hold(self) -> bool:
        return all(cell.value is value or cell.value == value for cell, value in self.found.items())

    def assign_again(self) -> None:
        for cell, value in self.left.items():
            cell.value = value


_used: ContextVar[SettingsUsed | None] = ContextVar("settings", default=None)


@contextlib.contextmanager
def noting_settings() -> Iterator[SettingsUsed]:
    used = SettingsUsed()
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)


class Setting(Generic[Value]):
    """Declares such an attribute in a class. Its values are immutable."""

    def __init__(self, default: Value) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _cell(self, instance: Any) -> _Cell:
        return vars(instance).setdefault(self._name, _Cell(self._default))

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self._default
        cell, used = self._cell(instance), _used.get()
        if used is not None and cell not in used.left:
            used.found.setdefault(cell, cell.value)
        return cell.value

    def __set__(self, instance: Any, value: Value) -> None:
        cell, used = self._cell(instance), _used.get()
        cell.value = value
        if used is not None:
            used.left[cell] = value
