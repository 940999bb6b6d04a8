"""Trees of records as JSON. Unlike a pickle, the text can name only the types that one root's annotations lead to.

A tuple is a JSON array. A record, a dtype or a symbolic length is an object whose `"$"` says which. A length is
spelt out once, term by term, since parsing its text would simplify it again, which is slow. After that it is a number.
"""

import dataclasses
import functools
import json
import typing
from typing import Any, Generic, TypeVar

import numpy as np

from brograph.ir import dtypes, lengths
from brograph.ir.lengths import Atom, Sym

Root = TypeVar("Root")

_TAG = "$"


class Codec(Generic[Root]):
    """Writes and reads a `root`, which is a NamedTuple or a dataclass, as are the records in it."""

    def __init__(self, root: type[Root]) -> None:
        self._root = root
        self._types: dict[str, type] = {}
        self._fields: dict[type, dict[str, Any]] = {}
        self._holds_lengths = False
        pending: list[Any] = [root]
        while pending:
            annotation = pending.pop()
            if not _is_record(annotation):
                pending += typing.get_args(annotation)
            elif annotation not in self._fields:
                if self._types.setdefault(annotation.__name__, annotation) is not annotation:
                    raise TypeError(f"two records in a {root.__name__} are named {annotation.__name__}")
                # `Length` and `Shape` hold strings, which name what the record's own module need not have imported.
                names = {"Sym": Sym, "Length": lengths.Length}
                self._fields[annotation] = typing.get_type_hints(annotation, localns=names)
                pending += self._fields[annotation].values()
            # Lengths refer to earlier ones, so a short text can stand for a vast one.
            self._holds_lengths |= annotation is Sym

    @property
    def schema(self) -> str:
        """Every record's fields and their types."""
        return "\n".join(
            f"{name}.{field}: {_spelt(annotation)}"
            for name, record in sorted(self._types.items())
            for field, annotation in self._fields[record].items()
        )

    def write(self, value: Root) -> bytes:
        return json.dumps(self._plain(value, {}), separators=(",", ":")).encode()

    def read(self, text: bytes) -> Root:
        """Raises `ValueError` if it cannot. A field that a record does not have is ignored."""
        try:
            value = json.loads(text, object_hook=functools.partial(self._restored, []))
        except (TypeError, LookupError, RecursionError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from None
        if not isinstance(value, self._root):
            raise ValueError(f"it is not a {self._root.__name__}")
        return value

    def _plain(self, value: Any, seen: dict[Sym, int]) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if type(value) in self._fields:
            fields = {field: self._plain(getattr(value, field), seen) for field in self._fields[type(value)]}
            return {_TAG: type(value).__name__, **fields}
        if type(value) is tuple:
            return [self._plain(item, seen) for item in value]
        if isinstance(value, Sym):
            if value in seen:
                return {_TAG: "length", "number": seen[value]}
            terms = tuple(
                (factor, *((atom.kind, atom.operands, atom.name) for atom in term))
                for term, factor in value.terms.items()
            )
            spelt = self._plain(terms, seen)
            seen[value] = len(seen)
            return {_TAG: "length", "terms": spelt}
        if isinstance(value, np.dtype):
            return {_TAG: "dtype", "name": dtypes.NAME[value]}
        if isinstance(value, np.integer | np.bool_):
            return value.item()
        raise TypeError(f"a {type(value).__name__} cannot be written in a {self._root.__name__}")

    def _restored(self, seen: list[Sym], entries: dict[str, Any]) -> Any:
        tag = entries.pop(_TAG)
        if (record := self._types.get(tag)) is not None:
            # A large plan has tens of thousands of these, and reading them is much of a load.
            fields = self._fields[record]
            for field, value in entries.items():
                if type(value) is list:
                    entries[field] = _frozen(value)
            is_known = entries.keys() <= fields.keys()
            return record(**(entries if is_known else {field: entries[field] for field in fields.keys() & entries}))
        if tag == "length" and self._holds_lengths:
            if "number" in entries:
                return seen[entries["number"]]
            terms = _frozen(entries["terms"])
            seen.append(Sym({tuple(Atom(*atom) for atom in atoms): factor for factor, *atoms in terms}))
            return seen[-1]
        name = entries["name"] if tag == "dtype" else tag
        if tag != "dtype" or name not in dtypes.BY_NAME:
            raise ValueError(f"it holds a {name}, which this release of brograph does not know")
        return dtypes.BY_NAME[name]


def _is_record(annotation: Any) -> bool:
    return isinstance(annotation, type) and (hasattr(annotation, "_fields") or dataclasses.is_dataclass(annotation))


def _spelt(annotation: Any) -> str:
    """The same in every version of Python, which `repr` is not."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return getattr(annotation, "__name__", repr(annotation))
    if origin is np.dtype:
        return "dtype"
    parts = [_spelt(argument) for argument in arguments]
    return f"({', '.join(parts)})" if origin is tuple else " | ".join(sorted(parts))


def _frozen(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_frozen(each) if type(each) is list else each for each in items])
