"""Opens the modules and optimisers that release 0.1.0 pickled, which kept some attributes in cells."""

from typing import Any


class Cell:
    value: Any


def restore_attributes(instance: Any, state: Any) -> None:
    """A `__setstate__`. The state is a dict, or for a class with slots a pair of them."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    for name, value in (attributes or {}).items():
        vars(instance)[name] = value.value if isinstance(value, Cell) else value
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
