"""Runs a plan: native code, with NumPy only for the steps of custom ops."""

import contextlib
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brograph.ir.buffer import Buffer, aligned_empty
from brograph.ir.dtypes import DType
from brograph.ir.interpret import bind_lengths
from brograph.ir.lengths import Shape
from brograph.ir.node import Array
from brograph.ir.primitives.custom import custom
from brograph.runtime import runner as native
from brograph.runtime.counters import Counters
from brograph.runtime.executable import Outcome, Progress, followed, write_back
from brograph.runtime.loader import Library
from brograph.runtime.plan import EagerStep, Fold, KernelStep, Place, Plan
from brograph.runtime.table import TableBuilder
from brograph.runtime.watched import Watched
from brograph.system.mapping import files_of

# Aligning a smaller output costs more than it saves.
_ALIGNED_BYTES = 2**14
# A workspace of this size is freed with the last program that needed it.
_LARGE_ARENA_BYTES = 2**26
# More than any address space, and little enough that no offset or count overflows.
_IMPOSSIBLE_BYTES = 2**60


class Code(NamedTuple):
    """A plan whose functions are in memory."""

    plan: Plan
    library: Library
    runner: native.Runner


@dataclass(eq=False)
class Compiled:
    """An `Executable`. `fold` computes a folded weight, and `counters` counts the launches."""

    code: Code
    # An array for each of the plan's weights.
    arrays: list[Array]
    fold: Callable[[Fold, Sequence[Buffer]], Buffer]
    counters: Counters

    def bind(self, symbols: Mapping[str, int]) -> Any:
        plan = self.code.plan
        for requirement in plan.requirements:
            requirement.check(symbols)
        bound, files = Bound(self, dict(symbols)), files_of(self.arrays)
        return Watched(bound, files, any(each.updates is not None for each in plan.outputs)) if files else bound

    def with_weights(self, weights: Sequence[Buffer]) -> "Compiled":
        plan = self.code.plan
        sources = [*weights, *(self.fold(fold, [weights[source] for source in fold.sources]) for fold in plan.folds)]
        # Row-major forms first, since packing lets go of one that nothing holds.
        arrays = {each: sources[each.source].array for each in plan.weights if each.layout is None}
        arrays |= {each: sources[each.source].in_layout(each.layout) for each in plan.weights}
        return Compiled(self.code, [arrays[each] for each in plan.weights], self.fold, self.counters)


class _Segment(NamedTuple):
    """Consecutive native steps from step `start` on, or one eager step."""

    start: int
    table: native.Table | None


class Bound:
    def __init__(self, compiled: Compiled, symbols: dict[str, int]) -> None:
        self._compiled = compiled
        self._plan = plan = compiled.code.plan
        self._runner, self._counters = compiled.code.runner, compiled.counters
        self._builder = builder = TableBuilder(plan, symbols, compiled.code.library.__getitem__)
        self._output_arrays, self._arena_bytes = builder.output_arrays, builder.arena_bytes
        self._constants = native.references(compiled.arrays)
        self._fresh = [self._maker(each.shape, each.dtype) for each in plan.outputs if each.updates is None]
        _require_possible(self._arena_bytes)
        self._scratch_bytes = 0
        self._segments = self._make_segments()
        self._launches = sum(isinstance(step, KernelStep) for step in plan.steps)
        self._updated = [each.updates for each in plan.outputs if each.updates is not None]
        self._calls_after_writing = any(isinstance(step, EagerStep) for step in plan.steps[plan.first_write :])
        is_plain = len(self._segments) == 1 and not self._updated
        self._only_table = self._segments[0].table if is_plain else None
        if self._arena_bytes > _LARGE_ARENA_BYTES:
            weakref.finalize(self, native.release_workspaces, _LARGE_ARENA_BYTES)

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        outputs = [make(shape, dtype) for make, shape, dtype in self._fresh]
        if self._only_table is None:
            if self._calls_after_writing:
                return self._run_aside(arrays, outputs, threads)
            return self._run_in_segments([*arrays, *outputs], threads)
        self._counters.kernel_launches += self._launches
        try:
            self._runner.run(self._only_table, (*arrays, *outputs), threads, self._constants)
        except native.KernelFault as fault:
            raise self._refusal(fault, 0) from None
        return outputs

    def _run_aside(self, arrays: Sequence[Array], outputs: list[Array], threads: int) -> list[Array]:
        """On copies of the updated inputs, since a custom op that fails after a write would leave them half done."""
        copies = {number: aligned_empty(arrays[number].shape, arrays[number].dtype) for number in self._updated}
        for number, copy in copies.items():
            copy[...] = arrays[number]
        self._run_in_segments([*(copies.get(number, each) for number, each in enumerate(arrays)), *outputs], threads)
        write_back(arrays, [(arrays[number], copy) for number, copy in copies.items()])
        every = [*arrays, *outputs]
        return [every[number] for number in self._output_arrays]

    def _run_in_segments(self, arrays: list[Array], threads: int) -> list[Array]:
        self._counters.kernel_launches += self._launches
        progress = followed.get(id(arrays[self._plan.input_count - 1])) if self._updated else None
        with self._runner.workspace(self._arena_bytes, self._scratch_bytes, threads) as workspace:
            for start, table in self._segments:
                try:
                    if table is None:
                        self._call(self._plan.steps[start], arrays, workspace.arena)
                    elif progress and start + table.step_count > self._plan.first_write:
                        self._write(start, table, arrays, threads, workspace, progress)
                    else:
                        self._runner.run(table, arrays, threads, self._constants, workspace)
                except native.KernelFault as fault:
                    raise self._refusal(fault, start) from None
        return [arrays[number] for number in self._output_arrays]

    def _write(
        self,
        start: int,
        table: native.Table,
        arrays: list[Array],
        threads: int,
        workspace: native.Workspace,
        progress: Progress,
    ) -> None:
        """Runs the last segment, which has every write."""
        first_write = self._plan.first_write - start

        def finish() -> Outcome:
            check, step = workspace.stop()
            if check == native.PAUSED and step > first_write:
                with contextlib.suppress(native.KernelFault):
                    self._runner.resume(table, arrays, threads, self._constants, workspace)
                check, step = workspace.stop()
            if check == 0:
                return Outcome.WRITTEN
            is_untouched = check in (native.PAUSED, native.NOT_STARTED) or step < first_write
            return Outcome.UNTOUCHED if is_untouched else Outcome.DAMAGED

        workspace.forget_stop()
        outcome = Outcome.DAMAGED  # If a second exception cuts `finish` short.
        try:
            progress.finish = finish
            self._runner.run(table, arrays, threads, self._constants, workspace)
            outcome = Outcome.WRITTEN
        except BaseException:
            outcome = finish()
            raise
        finally:
            progress.outcome = outcome

    def profile(self, arrays: Sequence[Array], threads: int) -> list[int]:
        """Runs the plan, and returns the nanoseconds that each of its spans took."""
        arrays = [*arrays, *(make(shape, dtype) for make, shape, dtype in self._fresh)]
        with self._runner.workspace(self._arena_bytes, self._scratch_bytes, threads) as workspace:
            times = [each for segment in self._segments for each in self._timed(segment, arrays, threads, workspace)]
        return [sum(times[span.start : span.stop]) for span in self._plan.spans()]

    def stepwise(self, arrays: Sequence[Array], threads: int) -> Iterator[Callable[[Place, Shape, DType], Array]]:
        """Runs the plan, pausing before the first span and after each. Yields a function that views any place."""
        arrays = [*arrays, *(make(shape, dtype) for make, shape, dtype in self._fresh)]
        with self._runner.workspace(self._arena_bytes, self._scratch_bytes, threads) as workspace:
            view = functools.partial(self._view, arrays, workspace.arena)
            yield view
            for span in self._plan.spans():
                steps = self._plan.steps[span.start : span.stop]
                table = None if isinstance(steps[0], EagerStep) else self._table(steps)
                self._timed(_Segment(span.start, table), arrays, threads, workspace)
                yield view

    def _timed(self, segment: _Segment, arrays: list[Array], threads: int, workspace: native.Workspace) -> list[int]:
        if segment.table is None:
            began = time.perf_counter_ns()
            self._call(self._plan.steps[segment.start], arrays, workspace.arena)
            return [time.perf_counter_ns() - began]
        try:
            return self._runner.profile(segment.table, arrays, threads, self._constants, workspace)
        except native.KernelFault as fault:
            raise self._refusal(fault, segment.start) from None

    def _view(self, arrays: list[Array], arena: Array, place: Place, shape: Shape, dtype: DType) -> Array:
        base, offset = self._builder.argument(place)
        memory = arena if base == native.ARENA else [*arrays, *self._compiled.arrays][base - native.FIRST_ARRAY]
        return np.ndarray(bind_lengths(shape, self._builder.symbols), dtype, memory.reshape(-1).view(np.uint8), offset)

    def _call(self, step: Any, arrays: list[Array], arena: Array) -> None:
        assert isinstance(step, EagerStep) and custom.reference is not None
        view = functools.partial(self._view, arrays, arena)
        self._counters.eager_ops += 1
        # Copies, since the function may keep an operand, whose memory is used again.
        operands = [view(*operand).copy() for operand in step.operands]
        results = custom.reference(bind_lengths(step.custom, self._builder.symbols), *operands)
        for place, result in zip(step.results, results, strict=True):
            if place is not None:
                view(place, result.shape, result.dtype)[...] = result

    def _refusal(self, fault: native.KernelFault, start: int) -> IndexError:
        step = self._plan.steps[start + fault.step]
        assert isinstance(step, KernelStep)
        check = step.checks[fault.check - 1]
        return check.error(fault.value, self._builder.value(check.limit))

    def _make_segments(self) -> list[_Segment]:
        segments = []
        for is_eager, run in itertools.groupby(enumerate(self._plan.steps), lambda it: isinstance(it[1], EagerStep)):
            numbered: list[Any] = list(run)
            if is_eager:
                segments += [_Segment(number, None) for number, _ in numbered]
                continue
            table = self._table([step for _, step in numbered])
            self._scratch_bytes = max(self._scratch_bytes, table.scratch_bytes)
            segments.append(_Segment(numbered[0][0], table))
        return segments

    def _table(self, steps: Sequence[Any]) -> native.Table:
        return native.Table(map(self._builder.step, steps), self._arena_bytes, self._builder.scratch_bytes(steps))

    def _maker(self, shape: Shape, dtype: DType) -> tuple[Callable[..., Array], tuple[int, ...], DType]:
        lengths = tuple(map(self._builder.value, shape))
        size = math.prod(lengths) * dtype.itemsize
        _require_possible(size)
        return aligned_empty if size >= _ALIGNED_BYTES else np.empty, lengths, dtype


def _require_possible(size: int) -> None:
    if size >= _IMPOSSIBLE_BYTES:
        raise MemoryError(f"a call with these lengths needs {size:,} bytes")
