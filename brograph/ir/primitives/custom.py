"""Users' NumPy functions as nodes, and how a node has several results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Kind, Node, Primitive, type_text


class Custom(NamedTuple):
    label: str
    # Takes the operands as arrays, and returns a sequence with one array for each result.
    function: Callable[..., Any]
    results: tuple[tuple[Shape, DType], ...]


class Result(NamedTuple):
    position: int


def _call(attributes: Custom, *operands: Array) -> tuple[Array, ...]:
    views = [operand.view() for operand in operands]
    for view in views:
        view.flags.writeable = False
    # Copies, because the function may keep what it returns, or return an operand.
    results = tuple(np.array(result, order="C") for result in attributes.function(*views))
    if [(result.shape, result.dtype) for result in results] != list(attributes.results):
        got = ", ".join(f"{result.dtype}{list(result.shape)}" for result in results)
        promised = ", ".join(type_text(*each) for each in attributes.results)
        raise ValueError(f"{attributes.label}: returned {got}, but its infer function promised {promised}")
    return results


def _result_type(attributes: Result, several: Node) -> tuple[Shape, DType]:
    return several.attributes.results[attributes.position]


# A node with a `results` attribute stands for a tuple. Its own type is a placeholder, and only `result` reads it.
custom = Primitive("custom", Kind.EAGER, lambda _, *operands: ((), dtypes.bool_), _call, Custom)
result = Primitive("result", Kind.EAGER, _result_type, lambda a, several: several[a.position], Result)
