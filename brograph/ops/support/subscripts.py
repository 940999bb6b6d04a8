"""Reads the arguments of `einsum` into a label for every axis."""

import string
from collections import Counter
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from brograph.ir.node import Node
from brograph.ops.support.arguments import as_int
from brograph.ops.support.operands import as_node

# A letter or a number. The axes under an ellipsis are -1, -2, ... from the right, so that they line up to broadcast.
Label: TypeAlias = str | int
Labels: TypeAlias = tuple[Label, ...]
_Term: TypeAlias = list[Label | EllipsisType]


def label_text(label: Label) -> str:
    return "'...'" if isinstance(label, int) and label < 0 else repr(label)


def parse(arguments: Sequence[Any]) -> tuple[list[Node], list[Labels], Labels]:
    """The operands, the labels of each, and those of the result."""
    if len(arguments) < 2:
        raise ValueError("einsum: needs subscripts and at least one operand")
    if isinstance(arguments[0], str):
        left, arrow, right = arguments[0].replace(" ", "").partition("->")
        values, terms = arguments[1:], [_from_text(part) for part in left.split(",")]
        output = _from_text(right) if arrow else None
    else:
        terms = [_from_list(each) for each in arguments[1::2]]
        values = arguments[: 2 * len(terms) : 2]
        output = _from_list(arguments[-1]) if len(arguments) % 2 else None
    if len(terms) != len(values):
        raise ValueError(f"einsum: {arguments[0]!r} describes {len(terms)} operands, but got {len(values)}")
    nodes = [as_node("einsum", value) for value in values]
    labelled = [_of_operand(number, *pair) for number, pair in enumerate(zip(terms, nodes, strict=True))]
    unnamed = max(len(labels) - len(_named(term)) for labels, term in zip(labelled, terms, strict=True))
    return nodes, labelled, _of_result(output, Counter(label for term in terms for label in _named(term)), unnamed)


def _from_text(text: str) -> _Term:
    before, ellipsis, after = text.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"einsum: subscripts must be letters and at most one '...', but got {text!r}")
    return [*before, ..., *after] if ellipsis else [*before]


def _from_list(items: Any) -> _Term:
    if not isinstance(items, list | tuple | range):
        raise TypeError(
            f"einsum: subscripts must be a string, or a list after each operand, but got {type(items).__name__}"
        )
    term: _Term = [item if item is ... else as_int("einsum", "a subscript", item) for item in items]
    if term.count(...) > 1 or any(isinstance(label, int) and label < 0 for label in term):
        raise ValueError(f"einsum: subscripts must be ints from 0 up and at most one '...', but got {items}")
    return term


def _named(term: _Term) -> list[Label]:
    return [label for label in term if not isinstance(label, EllipsisType)]


def _spelled_out(term: _Term, unnamed: int) -> Labels:
    return tuple(label for item in term for label in (range(-unnamed, 0) if isinstance(item, EllipsisType) else [item]))


def _of_operand(number: int, term: _Term, x: Node) -> Labels:
    labels = _spelled_out(term, x.ndim - len(_named(term)))
    if len(labels) != x.ndim:
        raise ValueError(f"einsum: operand {number} has {len(_named(term))} subscripts, but got shape {x.shape}")
    return labels


def _of_result(term: _Term | None, counts: Counter[Label], unnamed: int) -> Labels:
    if term is None:
        term = [..., *sorted(label for label, count in counts.items() if count == 1)]
    if unnamed and ... not in term:
        raise ValueError(f"einsum: the result must have a '...', since it stands for {unnamed} axes of an operand")
    for label in _named(term):
        if label not in counts:
            raise ValueError(f"einsum: subscript {label!r} of the result is in no operand")
        if term.count(label) > 1:
            raise ValueError(f"einsum: subscript {label!r} is in the result more than once")
    return _spelled_out(term, unnamed)
