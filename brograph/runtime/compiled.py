"""Runs a plan: native code, with NumPy only for the steps of custom ops."""

import bisect
import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brograph.ir.buffer import Buffer, Empty, aligned_empty
from brograph.ir.dtypes import DType, bool_
from brograph.ir.interpret import bind_lengths
from brograph.ir.lengths import Shape, evaluate
from brograph.ir.node import Array
from brograph.ir.primitives.custom import custom
from brograph.runtime import runner as native
from brograph.runtime.counters import Counters
from brograph.runtime.executable import Allocator, Outcome, Progress, followed, write_back
from brograph.runtime.loader import Library
from brograph.runtime.pauses import UNUSED, pause_of, touched
from brograph.runtime.plan import EagerStep, Fold, Jump, KernelStep, Place, Plan, Sizing
from brograph.runtime.results import Results, require_possible
from brograph.runtime.runner import Timing
from brograph.runtime.table import TableBuilder
from brograph.runtime.watched import Watched
from brograph.system.mapping import files_of

# A workspace of this size is freed with any program that may have needed it.
_LARGE_ARENA_BYTES = 2**26


class _Segment(NamedTuple):
    """Consecutive native steps from step `start` on, or one step that Python takes."""

    start: int
    table: native.Table | None


class Code:
    """A plan whose functions are in memory, and its tables, which serve all weights and lengths."""

    def __init__(self, plan: Plan, library: Library, runner: native.Runner) -> None:
        self.plan, self.library, self.runner = plan, library, runner
        self.builder = TableBuilder(plan, library.__getitem__)
        require_possible(self.builder.arena_bytes)
        self._in_python = _steps_in_python(plan)
        self.segments = self.segments_of(range(len(plan.steps)))
        kernels = [step for step in plan.steps if isinstance(step, KernelStep)]
        self.launches = len(kernels)
        self.is_divisible = any(step.tasks not in (0, 1) or step.shards != 1 for step in kernels)
        self.updated = [each.updates for each in plan.outputs if each.updates is not None]
        # An output is made before a run, or else is left in the arena, at an offset to which a cell may add.
        self.fresh = Results([each for each in plan.outputs if each.updates is None and each.place is None])
        self.left = Results([each for each in plan.outputs if each.place])
        self.left_places = [
            (self.builder.argument(each.place)[1], each.place.cell) for each in plan.outputs if each.place
        ]
        self.calls_after_writing = any(isinstance(step, EagerStep) for step in plan.steps[plan.first_write :])
        is_plain = len(self.segments) == 1 and not self.updated and not plan.measured
        self.only_table = self.segments[0].table if is_plain else None

    @functools.cached_property
    def halves(self) -> tuple[list[_Segment], Any, list[_Segment], set[int]]:
        """The segments before a pause, its step, those after it, and the fresh outputs that are begun before it."""
        pause, steps = pause_of(self.plan), self.plan.steps
        begun = (self.builder.output_arrays[number] for number in touched(steps[: pause + 1], "output"))
        early = {number - self.plan.input_count for number in begun if number is not None}
        before, after = ([each for each in self.segments if test(each.start)] for test in (pause.__gt__, pause.__lt__))
        return before, steps[pause], after, early

    def segments_of(self, numbers: range) -> list[_Segment]:
        segments = []
        for is_in_python, run in itertools.groupby(numbers, self._in_python.__contains__):
            some = list(run)
            if is_in_python:
                segments += [_Segment(number, None) for number in some]
            else:
                segments.append(_Segment(some[0], self.builder.table(range(some[0], some[-1] + 1))))
        return segments


def _steps_in_python(plan: Plan) -> set[int]:
    """The eager steps, and the jumps of the loops around them."""
    eager = {number for number, step in enumerate(plan.steps) if isinstance(step, EagerStep)}
    jumps = ((n, sorted([n, n + step.distance])) for n, step in enumerate(plan.steps) if isinstance(step, Jump))
    return eager | {number for number, (first, stop) in jumps if any(first <= each < stop for each in eager)}


@dataclass(eq=False)
class Compiled:
    """An `Executable`. `fold` computes a folded weight, and `counters` counts the launches."""

    code: Code
    # An array for each of the plan's weights.
    arrays: list[Array]
    fold: Callable[[Fold, Sequence[Buffer]], Buffer]
    counters: Counters

    def __post_init__(self) -> None:
        self.references, self._files = native.references(self.arrays), files_of(self.arrays)
        if self.code.plan.cell_count or self.code.builder.arena_bytes > _LARGE_ARENA_BYTES:
            weakref.finalize(self, native.release_workspaces, _LARGE_ARENA_BYTES)

    def bind(self, symbols: Mapping[str, int], allocate: Allocator | None = None) -> Any:
        for requirement in self.code.plan.requirements:
            requirement.check(symbols)
        bound = Bound(self, dict(symbols), allocate)
        return Watched(bound, self._files, bool(self.code.updated)) if self._files else bound

    def late_inputs(self) -> set[int]:
        """Those that are read after the pause."""
        return touched(self.code.plan.steps[pause_of(self.code.plan) + 1 :], "input")

    def with_weights(self, weights: Sequence[Buffer], empty: Empty = aligned_empty) -> "Compiled":
        plan = self.code.plan
        sources = [*weights, *(self.fold(fold, [weights[source] for source in fold.sources]) for fold in plan.folds)]
        # Row-major forms first, since packing lets go of one that nothing holds.
        arrays = {each: sources[each.source].array for each in plan.weights if each.layout is None}
        arrays |= {each: sources[each.source].in_layout(each.layout, empty) for each in plan.weights}
        return Compiled(self.code, [arrays[each] for each in plan.weights], self.fold, self.counters)


class Bound:
    def __init__(self, compiled: Compiled, symbols: dict[str, int], allocate: Allocator | None = None) -> None:
        self._code = code = compiled.code
        self._plan, self._runner, self._counters = code.plan, code.runner, compiled.counters
        self._symbols, self._only_table, self._launches = symbols, code.only_table, code.launches
        self._fixed = [*compiled.arrays, np.array([symbols[name] for name in code.plan.given], np.int64)]
        self._constants = compiled.references + native.references(self._fixed[-1:])
        self._allocate, self._fresh = allocate, code.fresh.makers(symbols, allocate)

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        outputs = [make(shape, dtype) for make, shape, dtype in self._fresh]
        if self._only_table is None:
            if self._code.calls_after_writing:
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
        copies = {number: aligned_empty(arrays[number].shape, arrays[number].dtype) for number in self._code.updated}
        for number, copy in copies.items():
            copy[...] = arrays[number]
        stand_ins = [copies.get(number, each) for number, each in enumerate(arrays)]
        results = self._run_in_segments([*stand_ins, *outputs], threads)
        write_back(arrays, [(arrays[number], copy) for number, copy in copies.items()])
        pairs = zip(results, self._plan.outputs, strict=True)
        return [result if output.updates is None else arrays[output.updates] for result, output in pairs]

    def _workspace(self, threads: int) -> native.Workspace:
        return self._runner.workspace(self._code.builder.arena_bytes, 0, threads)

    def _run_in_segments(self, arrays: list[Array], threads: int) -> list[Array]:
        self._counters.kernel_launches += self._launches
        progress = followed.get(id(arrays[self._plan.input_count - 1])) if self._code.updated else None
        with self._workspace(threads) as workspace:
            self._run_segments(self._code.segments, arrays, threads, workspace, progress)
            return self._outputs(arrays, workspace)

    def _run_segments(
        self,
        segments: Sequence[_Segment],
        arrays: list[Array],
        threads: int,
        workspace: native.Workspace,
        progress: Progress | None = None,
    ) -> None:
        for start, table in self._in_turn(segments, arrays, workspace):
            try:
                if table is None:
                    self._call(self._plan.steps[start], arrays, workspace)
                elif progress and start + table.step_count > self._plan.first_write:
                    self._write(start, table, arrays, threads, workspace, progress)
                else:
                    self._runner.run(table, arrays, threads, self._constants, workspace)
            except native.KernelFault as fault:
                raise self._refusal(fault, start, workspace) from None

    def _in_turn(
        self, segments: Sequence[_Segment], arrays: list[Array], workspace: native.Workspace
    ) -> Iterator[_Segment]:
        """Each segment when it is to run. This takes the jumps among them."""
        place = 0
        while place < len(segments):
            start, table = segment = segments[place]
            place += 1
            if table is not None or not isinstance(step := self._plan.steps[start], Jump):
                yield segment
            elif bool(self._viewer(arrays, workspace)(step.flag, (), bool_)) == step.when:
                place = bisect.bisect_left(segments, start + step.distance, key=lambda each: each.start)

    def _outputs(self, arrays: list[Array], workspace: native.Workspace) -> list[Array]:
        left = iter(self._copies_from(workspace) if self._plan.measured else ())
        return [next(left) if number is None else arrays[number] for number in self._code.builder.output_arrays]

    def begin(self, arrays: Sequence[Array], threads: int) -> "_Paused":
        """Runs a plan that has a pause up to there."""
        self._counters.kernel_launches += self._launches
        return _Paused(self, arrays, threads)

    def _copies_from(self, workspace: native.Workspace) -> list[Array]:
        makers, results = self._code.left.makers(self._lengths(workspace), self._allocate), []
        for (make, shape, dtype), (offset, cell) in zip(makers, self._code.left_places, strict=True):
            result = make(shape, dtype)
            result[...] = np.ndarray(shape, dtype, workspace.arena, offset + (workspace.cell(cell) if cell else 0))
            results.append(result)
        return results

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

    def profile(self, arrays: Sequence[Array], threads: int) -> tuple[list[Timing], dict[str, int]]:
        """Runs the plan. Returns the timing of each of its steps, and the values of its lengths."""
        arrays = [*arrays, *(make(shape, dtype) for make, shape, dtype in self._fresh)]
        with self._workspace(threads) as workspace:
            times = [Timing(0, 0)] * len(self._plan.steps)
            for segment in self._in_turn(self._code.segments, arrays, workspace):
                for number, more in enumerate(self._timed(segment, arrays, threads, workspace), segment.start):
                    times[number] = Timing(
                        times[number].nanoseconds + more.nanoseconds, times[number].turns + more.turns
                    )
            return times, self._lengths(workspace)

    def stepwise(self, arrays: Sequence[Array], threads: int) -> Iterator["Viewer"]:
        """Runs the plan, pausing before the first span and after each."""
        arrays = [*arrays, *(make(shape, dtype) for make, shape, dtype in self._fresh)]
        spans = self._plan.spans()
        # Nothing on the heap has a place before the first sizing.
        opening = int(bool(spans) and isinstance(self._plan.steps[0], Sizing))
        with self._workspace(threads) as workspace:
            for span in [range(opening), *(range(max(opening, span.start), span.stop) for span in spans)]:
                for segment in self._in_turn(self._code.segments_of(span), arrays, workspace):
                    self._timed(segment, arrays, threads, workspace)
                yield self._viewer(arrays, workspace)

    def _timed(self, segment: _Segment, arrays: list[Array], threads: int, workspace: native.Workspace) -> list[Timing]:
        if segment.table is None:
            began = time.perf_counter_ns()
            self._call(self._plan.steps[segment.start], arrays, workspace)
            return [Timing(time.perf_counter_ns() - began, 1)]
        try:
            return self._runner.profile(segment.table, arrays, threads, self._constants, workspace)
        except native.KernelFault as fault:
            raise self._refusal(fault, segment.start, workspace) from None

    def _lengths(self, workspace: native.Workspace | None) -> dict[str, int]:
        """One that the run has not yet measured has any value."""
        if workspace is None:
            return self._symbols
        return self._symbols | {name: workspace.cell(number) for name, number in self._plan.measured}

    def _viewer(self, arrays: list[Array], workspace: native.Workspace) -> "Viewer":
        return Viewer(self._code.builder, [*arrays, *self._fixed], workspace, self._lengths(workspace))

    def _call(self, step: Any, arrays: list[Array], workspace: native.Workspace) -> None:
        assert isinstance(step, EagerStep) and custom.reference is not None
        view = self._viewer(arrays, workspace)
        self._counters.eager_ops += 1
        # Copies, since the function may keep an operand, whose memory is used again.
        operands = [view(*operand).copy() for operand in step.operands]
        results = custom.reference(bind_lengths(step.custom, view.symbols), *operands)
        for place, result in zip(step.results, results, strict=True):
            if place is not None:
                view(place, result.shape, result.dtype)[...] = result

    def _refusal(self, fault: native.KernelFault, start: int, workspace: native.Workspace | None = None) -> Exception:
        step, symbols = self._plan.steps[start + fault.step], self._lengths(workspace)
        if isinstance(step, Sizing):
            if fault.check == 1:
                return MemoryError("a call with these lengths needs more bytes than any machine has")
            return step.requirements[fault.check - 2].error(symbols)
        assert isinstance(step, KernelStep)
        check = step.checks[fault.check - 1]
        return check.error(fault.value, evaluate(check.limit, symbols))


class _Paused:
    """A `Paused` run, which keeps its workspace for as long as it may go on."""

    def __init__(self, bound: Bound, arrays: Sequence[Array], threads: int) -> None:
        self._bound, self._workspace = bound, bound._workspace(threads)
        self._release = weakref.finalize(self, self._workspace.__exit__)
        before, step, _, early = bound._code.halves
        self._early = {number: bound._fresh[number][0](*bound._fresh[number][1:]) for number in early}
        arrays = [*arrays, *(self._early.get(number, UNUSED) for number in range(len(bound._fresh)))]
        bound._run_segments(before, arrays, threads, self._workspace)
        view = bound._viewer(arrays, self._workspace)
        self.values = [self._copy(view(*operand)) for operand in step.operands]

    def _copy(self, array: Array) -> Array:
        copy = (self._bound._allocate or aligned_empty)(array.shape, array.dtype)
        copy[...] = array
        return copy

    def resume(self, arrays: Sequence[Array], given: Sequence[Array], threads: int, again: bool) -> list[Array]:
        bound, workspace, early = self._bound, self._workspace, self._early
        _, step, after, _ = bound._code.halves
        if again:
            early, kept = {number: self._copy(each) for number, each in early.items()}, workspace.arena.copy()
        else:
            self._early = {}
        fresh = (early[n] if n in early else make(shape, dtype) for n, (make, shape, dtype) in enumerate(bound._fresh))
        arrays = [*arrays, *fresh]
        try:
            view = bound._viewer(arrays, workspace)
            for place, value, (shape, dtype) in zip(step.results, given, step.custom.results, strict=True):
                if place is not None:
                    view(place, shape, dtype)[...] = value
            bound._run_segments(after, arrays, threads, workspace)
            return bound._outputs(arrays, workspace)
        finally:
            if again:
                workspace.arena[: len(kept)] = kept
            else:
                self._release()


class Viewer(NamedTuple):
    """The memory of a run that is between two steps."""

    builder: TableBuilder
    arrays: list[Array]
    workspace: native.Workspace
    symbols: dict[str, int]

    def __call__(self, place: Place, shape: Shape, dtype: DType) -> Array:
        base, offset = self.builder.argument(place._replace(cell=0))
        offset += self.workspace.cell(place.cell) if place.cell else 0
        memory = self.workspace.arena if base == native.ARENA else self.arrays[base - native.FIRST_ARRAY]
        return np.ndarray(bind_lengths(shape, self.symbols), dtype, memory.reshape(-1).view(np.uint8), offset)
