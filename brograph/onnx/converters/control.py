"""Branches and loops.

They become `cond`, `scan` and `while_loop`, whose values keep their shapes. Where a body does not allow that, its
condition is read and the body is repeated in the graph.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.graph import Graph
from brograph.onnx.registry import Call, Ints, Raw, ValueNeededError, converts
from brograph.onnx.values import Known, OnnxValue, as_tensor, same_shape, scalar_of

# Exporters write a loop with no limit as one with the largest int32 or int64.
_ENDLESS = 2**31 - 1
# A loop this short is cheaper written out, where it can fuse with what is around it.
_SHORT = 2


def _native_or_unrolled(native: Callable[[], Sequence[OnnxValue]], unrolled: Callable[[], Sequence[OnnxValue]]) -> Any:
    try:
        return tuple(native())
    except (ValueError, TypeError, IndexError) as error:
        try:
            return tuple(unrolled())
        except ValueNeededError as needed:
            raise needed from error


def _tensors(values: Sequence[OnnxValue]) -> list[Tensor]:
    tensors = as_tensor(list(values))
    if not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError("a sequence or an optional cannot pass through a compiled branch or loop")
    return tensors


def _shaped_like(values: Sequence[OnnxValue], others: Sequence[Tensor]) -> list[Tensor]:
    """Left alone, symbolic lengths that differ would be required to be equal, and every call would be refused."""
    tensors = _tensors(values)
    shapes, wanted = [each.shape for each in tensors], [each.shape for each in others]
    if len(shapes) != len(wanted) or not all(map(same_shape, shapes, wanted)):
        raise ValueError(f"the shapes {shapes} and {wanted} may differ")
    return tensors


def _flag(value: OnnxValue) -> Tensor:
    return _tensors([value])[0].reshape(())


@converts("If")
def branch(condition: Raw, *, call: Call, then_branch: Graph, else_branch: Graph) -> tuple[OnnxValue, ...]:
    def chosen() -> list[OnnxValue]:
        return call.run(then_branch if call.read(condition).item() else else_branch)

    def either() -> Any:
        traced: list[list[Tensor]] = []

        def side(graph: Graph) -> list[Tensor]:
            traced.append(_tensors(call.run(graph)))
            return _shaped_like(traced[-1], traced[0])

        return bg.cond(_flag(condition), lambda: side(then_branch), lambda: side(else_branch))

    return tuple(chosen()) if isinstance(condition, Known) else _native_or_unrolled(either, chosen)


@converts("Loop")
def loop(limit: Raw = None, condition: Raw = None, *initial: Raw, call: Call, body: Graph) -> tuple[OnnxValue, ...]:
    first, carried = Known(np.array(True)) if condition is None else condition, len(initial)
    if (scalar_of(limit) or 0) >= _ENDLESS:
        limit = None

    def step(
        number: OnnxValue, goes_on: OnnxValue, state: Sequence[OnnxValue]
    ) -> tuple[OnnxValue, list[OnnxValue], list[OnnxValue]]:
        goes_on, *results = call.run(body, number, goes_on, *state)
        # ONNX Runtime heeds the body's condition even without a first one, and a `break` is exported so.
        return goes_on, results[:carried], results[carried:]

    def counted(count: Any) -> list[OnnxValue]:
        def advance(state: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            goes_on, state, emitted = step(number, first, state)
            if not scalar_of(goes_on):
                raise ValueNeededError("the loop may stop early")
            return _shaped_like(state, _tensors(initial)), _tensors(emitted)

        state, stacked = bg.scan(advance, _tensors(initial), bg.arange(count))
        return [*state, *stacked]

    def conditional() -> list[OnnxValue]:
        def holds(carry: Any) -> Tensor:
            return _flag(carry[1]) if limit is None else _flag(carry[1]) & (carry[0] < _flag(limit))

        def advance(carry: Any) -> Any:
            goes_on, state, _ = step(carry[0], carry[1], carry[2])
            return carry[0] + 1, _flag(goes_on).reshape(first.shape), _shaped_like(state, carry[2])

        return bg.while_loop(holds, advance, (bg.zeros((), dtype=bg.int64), as_tensor(first), _tensors(initial)))[2]

    def native() -> list[OnnxValue]:
        emits = any(call.node.outputs[carried:])
        if isinstance(limit, Known) and scalar_of(first):
            try:
                return counted(call.read(limit).item())
            except ValueNeededError:
                if emits:
                    raise
        if emits:
            raise ValueNeededError("the number of rows that the loop emits depends on data")
        return conditional()

    def unrolled() -> list[OnnxValue]:
        goes_on, state, rows = first, list(initial), []
        for number in itertools.count() if limit is None else range(call.read(limit).item()):
            if not call.read(goes_on).item():
                break
            goes_on, state, emitted = step(Known(np.array(number, np.int64)), goes_on, state)
            rows.append(_tensors(emitted))
        if rows or not any(call.node.outputs[carried:]):
            return [*state, *(bg.stack(column) for column in zip(*rows, strict=True))]
        emitted = step(Known(np.array(0, np.int64)), first, state)[2]
        return [*state, *(bg.zeros((0, *each.shape), dtype=each.dtype) for each in emitted)]

    is_short = scalar_of(limit) is not None and scalar_of(limit) <= _SHORT
    return _native_or_unrolled(unrolled, native) if is_short else _native_or_unrolled(native, unrolled)


@converts("Scan")
def scan(
    *inputs: Any,
    call: Call,
    body: Graph,
    num_scan_inputs: int,
    directions: Ints = None,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> tuple[Tensor, ...]:
    def oriented(tensors: Sequence[Tensor], backward: Ints) -> list[Tensor]:
        flags = backward or [0] * len(tensors)
        return [bg.flip(x, axis=0) if flag else x for x, flag in zip(tensors, flags, strict=True)]

    def advance(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(call.run(body, *state, *rows))
        return results[: len(state)], results[len(state) :]

    def one_sequence(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        initial, scanned = list(tensors[:-num_scan_inputs]), tensors[-num_scan_inputs:]
        leading = list(map(bg.moveaxis, scanned, scan_input_axes or itertools.repeat(0), itertools.repeat(0)))
        state, stacked = bg.scan(advance, initial, oriented(leading, scan_input_directions or directions))
        stacked = oriented(stacked, scan_output_directions)
        return *state, *map(bg.moveaxis, stacked, itertools.repeat(0), scan_output_axes or itertools.repeat(0))

    if call.node.opset >= 9:
        return one_sequence(inputs)
    # In opset 8 the first input is the sequences' lengths, and the others have a batch axis.
    if inputs[0] is not None:
        raise ValueError("sequence_lens is not supported: convert the model to opset 9 or later")
    return tuple(bg.scan(lambda _, rows: (None, one_sequence(rows)), None, inputs[1:])[1])
