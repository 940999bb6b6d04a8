"""Branches and loops. They become `cond`, `scan` and `while_loop`, or are written out where their course is known."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.sequences import packed, shapes_of, without_rows
from brograph.onnx.graph import Graph
from brograph.onnx.loops import ENDLESS
from brograph.onnx.registry import Call, Ints, Raw, ValueNeededError, converts
from brograph.onnx.values import (
    Known,
    OnnxValue,
    Packed,
    as_count,
    as_tensor,
    is_sequence,
    require_true,
    same_shape,
    scalar_of,
)

# A loop this short is cheaper written out, where it can fuse with what is around it.
_SHORT = 2
# What a node raises for inputs that do not fit it.
_MISFITS = ValueError, TypeError, IndexError


def _tensors(values: Sequence[OnnxValue]) -> list[Tensor]:
    tensors = as_tensor(list(values))
    if not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError("needs tensors, but got a sequence or an absent value")
    return tensors


def _flag(value: OnnxValue) -> Tensor:
    return _tensors([value])[0].reshape(())


def _as_trees(values: Sequence[OnnxValue], others: Sequence[Any] = ()) -> list[Any]:
    """A sequence goes through a branch or a loop as its rows and shapes. An empty one takes its type from `others`."""

    def tree(value: OnnxValue, other: Any) -> Any:
        if not is_sequence(value):
            return as_tensor(value)
        sequence = packed(value, like=other[0] if isinstance(other, tuple) else None)
        return sequence.rows, shapes_of(sequence)

    return list(map(tree, values, [*others, *[None] * len(values)]))


def _as_values(trees: Sequence[Any]) -> list[OnnxValue]:
    return [Packed(*each) if isinstance(each, tuple) else each for each in trees]


def _decided(flag: Tensor) -> bool | None:
    """Its value, if that can be had now."""
    value = bg.measure(bg.where(flag, 1, 0))
    return bool(value) if isinstance(value, int) else None


class _BranchError(Exception):
    """One branch does not fit the shapes, which is an error only if it is taken."""

    def __init__(self, side: bool, problem: Exception) -> None:
        self.side, self.problem = side, problem


class _UntypedError(Exception):
    """The first branch gives an empty sequence, whose type only the other can tell."""


def _either(flag: Tensor, run: Callable[[bool], list[OnnxValue]], first: bool = True) -> list[OnnxValue]:
    """`run(True)` or `run(False)`, of which `run(first)` is traced first."""
    trees: list[Any] = []

    def leading() -> list[Any]:
        values = run(first)
        if first and any(isinstance(each, list) and not each for each in values):
            raise _UntypedError
        trees[:] = _as_trees(values)
        return trees

    try:
        return _as_values(bg.cond(flag if first else ~flag, leading, lambda: _as_trees(run(not first), trees)))
    except _UntypedError:
        return _either(flag, run, first=False)


@converts("If")
def branch(condition: Raw, *, call: Call, then_branch: Graph, else_branch: Graph) -> tuple[OnnxValue, ...]:
    graphs, flag = {True: then_branch, False: else_branch}, _flag(condition)
    if (known := _decided(flag)) is not None:
        return tuple(call.run(graphs[known]))

    def run(side: bool) -> list[OnnxValue]:
        try:
            return call.run(graphs[side])
        except _MISFITS as error:
            if isinstance(error, ValueNeededError | bg.FormatError):
                raise
            raise _BranchError(side, error) from None

    try:
        return tuple(_either(flag, run))
    except _BranchError as failed:
        require_true(~flag if failed.side else flag, f"the branch that is taken cannot run: {failed.problem}")
        return tuple(call.run(graphs[not failed.side]))
    except (ValueNeededError, bg.FormatError):
        raise
    except _MISFITS as error:
        raise ValueNeededError(
            f"its branches differ in rank or type, so its condition must be known while the model is compiled: give "
            f"the lengths that decide it, or call the model itself ({error})"
        ) from None


class _Progress(NamedTuple):
    """How far a loop has come."""

    steps: Tensor
    goes_on: Tensor
    state: list[Any]
    # The rows that it has emitted, and room for more.
    stacks: list[Tensor]


class _Loop:
    def __init__(self, call: Call, body: Graph, limit: Any, first: OnnxValue, initial: Sequence[OnnxValue]) -> None:
        self.call, self.body, self.limit, self.first, self.initial = call, body, limit, first, list(initial)
        self.emits = any(call.node.outputs[len(initial) :])

    def step(self, number: OnnxValue, goes_on: OnnxValue, state: Sequence[OnnxValue]) -> tuple[Any, Any, list[Tensor]]:
        goes_on, *results = self.call.run(self.body, number, goes_on, *state)
        # ONNX Runtime heeds the body's condition even without a first one, and a `break` is exported so.
        return goes_on, results[: len(state)], _tensors(results[len(state) :]) if self.emits else []

    def scanned(self) -> list[OnnxValue]:
        """For a loop that runs up to its limit, and whose values keep their shapes."""

        def advance(old: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            goes_on, state, emitted = self.step(number, self.first, old)
            pairs = zip(old, new := _tensors(state), strict=True)
            if not scalar_of(goes_on) or not all(same_shape(a.shape, b.shape) for a, b in pairs):
                raise ValueError("it may stop early, or change a shape")
            return new, emitted

        state, stacked = bg.scan(advance, _tensors(self.initial), bg.arange(self.limit))
        return [*state, *stacked]

    def unrolled(self) -> list[OnnxValue]:
        """Raises `ValueNeededError` unless each condition can be had now."""
        if not isinstance(self.limit, int | None):
            raise ValueNeededError("its number of steps is not known")
        goes_on, state, rows = self.first, self.initial, []
        for number in itertools.count() if self.limit is None else range(self.limit):
            if not self.call.read(goes_on).item():
                break
            goes_on, state, emitted = self.step(Known(np.array(number, np.int64)), goes_on, state)
            rows.append(emitted)
        if rows or not self.emits:
            return [*state, *(bg.stack(column) for column in zip(*rows, strict=True))]
        emitted = self.step(Known(np.array(0, np.int64)), self.first, state)[2]
        return [*state, *(bg.zeros((0, *each.shape), dtype=each.dtype) for each in emitted)]

    def repeated(self) -> list[OnnxValue]:
        """For any loop whose values keep their ranks."""
        start = _Progress(bg.zeros((), dtype=bg.int64), as_tensor(self.first), [], [])
        if not self.emits and not any(map(is_sequence, self.initial)):
            return self._to_the_end(start._replace(state=_as_trees(self.initial)))
        stacks: list[Tensor] = []

        def run(has_steps: bool) -> list[OnnxValue]:
            if not has_steps:
                return [*self.initial, *map(without_rows, stacks)]
            # Only a step can tell the types of the rows, and of the elements of a sequence that starts empty.
            goes_on, state, emitted = self.step(start.steps, self.first, self.initial)
            stacks[:] = [row[None] for row in emitted]
            return self._to_the_end(_Progress(start.steps + 1, self._condition(goes_on), _as_trees(state), stacks))

        flag = self._holds(start)
        return run(True) if _decided(flag) else _either(flag, run)

    def _condition(self, goes_on: OnnxValue) -> Tensor:
        return _flag(goes_on).reshape(self.first.shape)

    def _holds(self, progress: _Progress) -> Tensor:
        goes_on = _flag(progress.goes_on)
        return goes_on if self.limit is None else goes_on & (progress.steps < self.limit)

    def _advanced(self, old: _Progress) -> _Progress:
        goes_on, state, emitted = self.step(old.steps, old.goes_on, _as_values(old.state))
        pairs = zip(old.stacks, emitted, strict=True)
        stacks = [bg.index_copy(stack, 0, old.steps[None], row[None]) for stack, row in pairs]
        return _Progress(old.steps + 1, self._condition(goes_on), _as_trees(state, old.state), stacks)

    def _with_twice_the_room(self, old: _Progress) -> _Progress:
        """Rows are written in place until the room is full, so that none is copied more than twice on average."""
        stacks = [bg.concat([stack, bg.zeros_like(stack)]) for stack in old.stacks]
        room = stacks[0].shape[0]
        return bg.while_loop(
            lambda now: self._holds(now) & (now.steps < room), self._advanced, old._replace(stacks=stacks)
        )

    def _to_the_end(self, progress: _Progress) -> list[OnnxValue]:
        end = bg.while_loop(self._holds, self._with_twice_the_room if self.emits else self._advanced, progress)
        count = as_count(end.steps) if self.emits else 0
        return [*_as_values(end.state), *(stack[:count] for stack in end.stacks)]


@converts("Loop")
def loop(limit: Raw = None, condition: Raw = None, *initial: Raw, call: Call, body: Graph) -> tuple[OnnxValue, ...]:
    first = Known(np.array(True)) if condition is None else condition
    if limit is not None:
        (limit,) = call.scalars(limit)
        limit = None if isinstance(limit, int) and limit >= ENDLESS else limit
    this, has_lists = _Loop(call, body, limit, first, initial), any(isinstance(each, list) for each in call.reads())
    is_counted = limit is not None and scalar_of(first)
    # A list is best taken apart where each position is a number.
    if is_counted and not (isinstance(limit, int) and (limit <= _SHORT or has_lists)):
        with contextlib.suppress(*_MISFITS):
            return tuple(this.scanned())
    # Written out, it has a gradient, and may change ranks. But one that only a condition ends may be very long.
    if not (is_counted or this.emits or has_lists):
        with contextlib.suppress(*_MISFITS):
            return tuple(this.repeated())
    with contextlib.suppress(ValueNeededError):
        return tuple(this.unrolled())
    return tuple(this.repeated())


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
