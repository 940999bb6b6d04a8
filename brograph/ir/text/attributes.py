"""Makes a primitive's attribute record from parsed values, going by the record's own annotations."""

import functools
import types
import typing
from collections.abc import Mapping
from typing import Any

from brograph.ir import dtypes, lengths
from brograph.ir.bodies import Body
from brograph.ir.node import Float, Primitive, full
from brograph.ir.primitives import leaves
from brograph.ir.text.values import print_value


class _MismatchError(Exception):
    pass


def make_attributes(primitive: Primitive, given: Mapping[str, Any], implied: Mapping[str, Any]) -> Any:
    """The record with the `given` fields. One that is not given is taken from `implied`, or has its default."""
    record: Any = primitive.attributes
    annotations = _annotations(record)
    for field in given:
        if field not in annotations:
            raise ValueError(f"{primitive} has no attribute '{field}' (it has {', '.join(annotations) or 'none'})")
    values = {**record._field_defaults, **implied, **given}
    fields = []
    for field, annotation in annotations.items():
        if field not in values:
            needed = "a type" if field in ("shape", "dtype") else f"the attribute '{field}'"
            raise ValueError(f"{primitive} needs {needed}")
        try:
            fields.append(_conformed(values[field], annotation))
        except _MismatchError:
            raise ValueError(f"the {field} of {primitive} cannot be {print_value(values[field])}") from None
    attributes = record(*fields)
    return _canonical_fill(attributes) if primitive is leaves.full_ else attributes


@functools.cache
def body_fields(primitive: Primitive) -> list[str]:
    record: Any = primitive.attributes
    return [field for field, annotation in _annotations(record).items() if annotation is Body]


@functools.cache
def _annotations(record: type) -> dict[str, Any]:
    # `Length` and `Shape` are strings, which name what the record's own module need not have imported.
    return typing.get_type_hints(record, localns={"Sym": lengths.Sym, "Length": lengths.Length})


def _conformed(value: Any, annotation: Any) -> Any:
    """`value` as the annotated type: a tuple becomes the record that it stands for, and an int a float."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any or type(value) is annotation or (origin is typing.Literal and value in arguments):
        return value
    if origin in (typing.Union, types.UnionType):
        if type(value) in arguments:
            return value
        for option in arguments:
            try:
                return _conformed(value, option)
            except _MismatchError:
                continue
    elif isinstance(value, tuple) and (origin is tuple or hasattr(annotation, "_fields")):
        parts = arguments if origin is tuple else tuple(_annotations(annotation).values())
        if parts[-1] is Ellipsis:
            parts = parts[:1] * len(value)
        if len(parts) == len(value):
            items = map(_conformed, value, parts)
            return tuple(items) if origin is tuple else annotation(*items)
    elif annotation in (float, Float) and type(value) in (int, Float):
        return Float(value)
    elif annotation is not int and isinstance(origin or annotation, type) and isinstance(value, origin or annotation):
        return value
    raise _MismatchError


def _canonical_fill(fill: leaves.Full) -> leaves.Full:
    """Passes count on the form that `full` gives a value, so `value=1` becomes 1.0 in a float tensor."""
    value, shape, dtype = fill
    if isinstance(value, lengths.Sym):
        fits = dtype == dtypes.int64
    elif dtype in dtypes.INEXACT:
        fits = True
    else:
        lowest, highest = dtypes.extremes(dtype)
        fits = lowest <= value <= highest and not value % 1
    if not fits:
        raise ValueError(f"{dtype} cannot hold {print_value(value)}")
    return full(value, shape, dtype).attributes
