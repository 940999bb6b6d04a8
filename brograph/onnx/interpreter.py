"""Applies a graph to tensors, node by node. That computes nothing, unless a shape needs a value that is at hand."""

import contextlib
import itertools
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import limits
from brograph.onnx import fallback, halves
from brograph.onnx.definitions import function_body, may_take
from brograph.onnx.graph import Graph, Node
from brograph.onnx.registry import (
    FOLDERS,
    Converter,
    Count,
    Counts,
    DeclinedError,
    Number,
    Numbers,
    Raw,
    Scalar,
    Scalars,
    ValueNeededError,
    given_inputs,
)
from brograph.onnx.support import converter_for
from brograph.onnx.values import (
    SMALL,
    Array,
    Known,
    OnnxValue,
    Ratio,
    as_count,
    as_tensor,
    is_int,
    is_known,
    is_sequence,
)

_NEEDS_VALUE = (
    "the rank or the axes of its result, or the size of its kernel, depend on a value that is not known while a "
    "function is traced or compiled. Call the model itself, which computes such values as it goes"
)
_LISTS, _SINGLES = (Numbers, Counts, Scalars), (Number, Count, Scalar)


def run(
    graph: Graph, inputs: Sequence[OnnxValue], outer: ChainMap[str, OnnxValue], warned: set[str]
) -> list[OnnxValue]:
    """`outer` has the values of the graphs around this one, and `warned` the ops whose fallback has been reported."""
    values = outer.new_child(graph.constants | dict(itertools.zip_longest(graph.inputs, inputs)))
    for node in graph.nodes:
        _run_node(graph, node, values, warned)
    return [values[name] if name else None for name in graph.outputs]


def _run_node(graph: Graph, node: Node, values: ChainMap[str, OnnxValue], warned: set[str]) -> None:
    """Adds the node's outputs to `values`, and drops what no later node reads."""
    try:
        with bg.label(str(node)):
            results = _Call(node, values, warned).results()
        if lacking := [name for name in node.outputs[len(results) :] if name]:
            raise ValueError(f"the output {lacking[0]!r} is not supported")
        for result in _tensors(results):
            limits.require_shape(result.shape, "its result")
    # A converter computes with its node's numbers, so a stride of 0 or a scale of infinity is an arithmetic error.
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        kinds = ValueNeededError, bg.FormatError, np.exceptions.AxisError, IndexError, TypeError
        raise next((kind for kind in kinds if isinstance(error, kind)), ValueError)(f"{node}: {error}") from error
    values.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
    for name in graph.last_reads[node]:
        values.maps[0].pop(name, None)


class _Call:
    def __init__(self, node: Node, values: ChainMap[str, OnnxValue], warned: set[str]) -> None:
        self.node, self._values, self._warned = node, values, warned

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def _inlined(self, graph: Graph, inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
        if len(inputs) > len(graph.inputs):
            raise ValueError(f"its body takes {len(graph.inputs)} inputs, but is given {len(inputs)}")
        return run(graph, inputs, self._values, self._warned)

    def run(self, graph: Graph, *inputs: OnnxValue) -> list[OnnxValue]:
        return list(map(halves.rounded, self._inlined(graph, inputs)))

    def read(self, value: OnnxValue) -> Array:
        if isinstance(_present(value), Known) and not value.is_symbolic:
            return value.array
        value = as_tensor(value)
        # All that later nodes read is computed along with it, so that what they share is not computed again.
        with contextlib.suppress(bg.TracerError):
            bg.realize(value, list(_tensors(self._values.values())))
        try:
            return value.numpy()
        except bg.TracerError:
            raise ValueNeededError(_NEEDS_VALUE) from None

    def scalars(self, value: OnnxValue) -> list[Any]:
        if isinstance(_present(value), Known):
            return [_as_scalar(each, value, position) for position, each in enumerate(value.array.ravel().tolist())]
        if not isinstance(value.size, int):
            raise ValueNeededError(_NEEDS_VALUE)
        if value.dtype.kind not in "iu" or value.size > SMALL:
            with contextlib.suppress(ValueNeededError):
                return list(self.read(value).ravel().tolist())
        limits.require_count(value.size, limits.MAX_TAPS, "lengths that depend on data")
        return list(map(_followed, bg.unstack(value.reshape((value.size,)))))

    def reads(self) -> list[OnnxValue]:
        return [self._values[name] for name in self.node.reads]

    def results(self) -> Sequence[OnnxValue]:
        node = self.node
        given = [self._values[name] if name else None for name in node.inputs]
        if node.function is not None:
            return self._inlined(node.function, given)
        inputs = list(map(halves.rounded, given))
        for position, (name, value) in enumerate(zip(node.inputs, inputs, strict=True)):
            if name and (value is None or is_sequence(value)) and not may_take(node, position, value):
                raise TypeError(f"its input {name!r} must be a tensor, not a sequence or an absent value")
        reason = "no converter"
        if (converter := converter_for(node)) is not None:
            try:
                results = self._converted(converter, inputs)
                if (wide := halves.wide_inputs(node, given)) is None:
                    return results
                # The first results give only their types, and are never computed.
                return list(map(halves.typed_like, self._converted(converter, wide), results))
            except DeclinedError as error:
                reason = f"no converter for {error}"
        if (body := function_body(node, inputs)) is not None:
            return self._inlined(body, given[: len(body.inputs)])
        try:
            results = fallback.evaluate(self, inputs)
        except NotImplementedError:
            raise ValueError(f"there is {reason}, and ONNX's reference evaluator lacks it too") from None
        if node.op not in self._warned:
            self._warned.add(node.op)
            message = (
                f"the {node} has {reason}, so it and its like run through ONNX's reference evaluator, which is slow"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return results

    def _converted(self, converter: Converter, inputs: Sequence[OnnxValue]) -> Sequence[OnnxValue]:
        return self._folded(inputs) or self._apply(converter, inputs, as_tensor)

    def _folded(self, inputs: Sequence[OnnxValue]) -> list[OnnxValue] | None:
        folder = FOLDERS.get(self.node.op)
        given = [each for each in inputs if each is not None]
        if folder is None or not all(isinstance(each, Known) for each in given) or folder.mismatch(self.node):
            return None
        try:
            with np.errstate(all="ignore"):
                results = self._apply(folder, inputs, lambda known: known.array)
        except TypeError:
            return None
        # An array of objects has lost its dtype, which is that of the data that it came from.
        data = [each for position, each in enumerate(inputs) if folder.kind(position) not in _LISTS + _SINGLES]
        dtype = next((each.dtype for each in data if each is not None and each.is_symbolic), np.int64)
        known = [each if isinstance(each, Known) else Known(each, _dtype(each, dtype)) for each in results]
        return [each if each.array.size <= SMALL else each.tensor for each in known]

    def _apply(
        self, converter: Converter, inputs: Sequence[OnnxValue], data: Callable[[OnnxValue], Any]
    ) -> Sequence[Any]:
        def argument(value: OnnxValue, kind: Any) -> Any:
            if value is None or kind is Raw:
                return value
            return self._deciding(value, kind) if kind in _LISTS + _SINGLES else data(value)

        count = len(given_inputs(self.node))
        arguments = [argument(value, converter.kind(position)) for position, value in enumerate(inputs[:count])]
        call = {"call": self} if converter.takes_call else {}
        results = converter.function(*arguments, **self.node.attributes, **call)
        return results if isinstance(results, tuple) else (results,)

    def _deciding(self, value: OnnxValue, kind: Any) -> Any:
        """An input whose values decide a shape."""
        elements = self.scalars(value)
        if kind in (Count, Counts):
            elements = list(map(as_count, elements))
        elif kind in (Number, Numbers) and any(isinstance(each, bg.Tensor) for each in elements):
            raise ValueNeededError(_NEEDS_VALUE)
        if kind in _SINGLES and len(elements) != 1:
            raise ValueError(f"needs one number, but got {len(elements)}")
        return elements if kind in _LISTS else elements[0]


def _dtype(result: Any, of_objects: Any) -> Any:
    dtype = getattr(result, "dtype", np.dtype(object))
    return of_objects if dtype.kind == "O" else dtype


def _present(value: OnnxValue) -> OnnxValue:
    if value is None or is_sequence(value):
        raise TypeError("an input whose value it needs is left out, or is a sequence")
    return value


def _as_scalar(element: Any, owner: Known, position: int) -> Any:
    if not isinstance(element, Ratio):
        return element
    if not is_int(element.denominator, 1):
        return owner.tensor.reshape((owner.size,))[position]
    if owner.dtype == np.float32:
        element.require_exact_in_float32()
    return element.numerator


def _followed(element: bg.Tensor) -> Any:
    """A shape that was put together from constants, lengths and data keeps the first two."""
    if element.dtype.kind not in "iu":
        return 1.0 if is_int(bg.measure(bg.where(element == 1, 1, 0)), 1) else element
    length = bg.measure(element)
    return length if isinstance(length, int) or is_known(lambda: length >= 0) else element


def _tensors(values: Iterable[OnnxValue]) -> Iterable[bg.Tensor]:
    elements = (each for value in values for each in (value if isinstance(value, list) else [value]))
    computed = (each.wide if isinstance(each, halves.Unrounded) else each for each in elements)
    return (each for each in computed if isinstance(each, bg.Tensor))
