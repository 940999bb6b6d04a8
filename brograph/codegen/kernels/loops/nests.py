"""The code of loop nests that reduce in stages.

A stage is one run of the inner loops. It ends with the reductions whose operands were ready, so a softmax takes three:
for the maximum, for the sum, and to store.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from brograph.codegen.emit.emitter import Emitter, Lanes, Register, Scope, effects, needed_for
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import SCRATCH_HEADER, Kernel, KernelSpec, Op
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.node import PRIMITIVES
from brograph.ir.primitives.reductions import identity

# A float32 sum takes this many terms in each lane before it is added to a float64 total.
_BLOCK_STEPS = 16
# A value of this cost is kept for later stages, and a cheaper one computed again.
_STASH_COST = 8


@dataclass
class StageCode:
    """The text for each place in a template's stage."""

    name: str
    before: str = ""
    line: str = ""
    step: dict[str, str] = field(default_factory=dict)
    # Runs after every `block` steps, if there is any.
    flush: str = ""
    block: int = _BLOCK_STEPS


@dataclass(frozen=True)
class _Nest(KernelSpec):
    ops: tuple[Op, ...]
    lanes: int
    # The stores inside the inner loops. The others come after them.
    inner_stores: tuple[int, ...]

    def _depending_on(self, *indices: str) -> set[int]:
        """The ops that change with `indices`."""
        found: set[int] = set()
        for number, op in enumerate(self.ops):
            if op.detail in indices if op.name == "index" else op.name != "reduce" and found.intersection(op.operands):
                found.add(number)
        return found

    def _stage_roots(self, *indices: str) -> list[list[int]]:
        stage: list[int] = []
        for op in self.ops:
            stage.append(max((stage[each] + (self.ops[each].name == "reduce") for each in op.operands), default=0))
        checks = [number for number in sorted(self._depending_on(*indices)) if self.ops[number].name == "check"]
        last = [*checks, *self.inner_stores]
        reductions = [number for number, op in enumerate(self.ops) if op.name == "reduce"]
        count = max((stage[number] + 1 for number in reductions + last), default=0)
        return [
            [number for number in reductions if stage[number] == each] + (last if each == count - 1 else [])
            for each in range(count)
        ]

    def _final(self, stages: list[list[int]]) -> list[int]:
        return [number for number in effects(self.ops) if not stages or number not in stages[-1]]

    def _accumulators(self, emitter: Emitter, roots: list[int]) -> list["_Accumulator"]:
        return [_Accumulator(emitter, root) for root in roots if self.ops[root].name == "reduce"]


@dataclass(frozen=True)
class Columns(_Nest):
    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        stages = self._stage_roots("inner")
        everything = [*effects(self.ops), *(root for roots in stages for root in roots)]
        entry = Scope(emitter)
        entry.hoist(everything)
        line = entry.inside(outer=Register("%outer"))
        line.hoist(everything)
        code, finish = {}, {}
        for part in emitter.parts("span"):
            column = line.in_vector_loop("lane", "lane", part)
            code[part] = [self._stage(entry, column, roots) for roots in stages]
            column.run(self._final(stages))
            finish[part] = column.take()
        return emitter.render("columns", entry=entry.take(), line=line.take(), stages=code, finish=finish)

    def _stage(self, entry: Scope, column: Scope, roots: list[int]) -> StageCode:
        code = StageCode(column.emitter.name("stage"))
        accumulators = self._accumulators(column.emitter, roots)
        column.hoist(roots)
        for accumulator in accumulators:
            accumulator.start(entry, column)
        code.before = column.take()
        step = column.inside(inner=Register(f"%{code.name}.inner"))
        step.run(roots)
        for accumulator in accumulators:
            accumulator.add(step, None)
        code.step["whole"], code.flush = step.take(), _flushed(accumulators, column)
        for accumulator in accumulators:
            accumulator.finish(column, across_lanes=False)
        return code


@dataclass(frozen=True)
class Scatter(_Nest):
    # The op by which shards share out the work: the place along the axis that is written.
    place: int | None

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter, roots = Emitter(kernel, self.ops, self.lanes, target), effects(self.ops)
        scopes = {"entry": Scope(emitter)}
        scopes["entry"].hoist(roots)
        for name, around, index in (("line", "entry", "outer"), ("turn", "line", "inner")):
            scopes[name] = scopes[around].inside(**{index: Register(f"%{index}")})
            scopes[name].hoist(roots)
        steps = {}
        for part in emitter.parts("span"):
            step = scopes["turn"].in_vector_loop("lane", "lane", part)
            step.run(roots)
            steps[part] = step.take()
        place = None if self.place is None else scopes["turn"].values[self.place].text
        code = {name: scope.take() for name, scope in scopes.items()}
        return emitter.render("scatter", steps=steps, place=place, **code)


@dataclass(frozen=True)
class Rows(_Nest):
    may_stash: bool = True

    @functools.cached_property
    def stashed(self) -> dict[int, int]:
        """The values that are kept in scratch memory for later stages, and the stage that computes each."""
        if not self.may_stash:
            return {}
        moving = self._depending_on("lane")
        cost: dict[int, int] = {}
        for number in sorted(moving):
            op = self.ops[number]
            own = PRIMITIVES[op.name].cost if op.name in PRIMITIVES and op.dtype != dtypes.int64 else 0
            cost[number] = own + max((cost.get(operand, 0) for operand in op.operands), default=0)
        computed: dict[int, int] = {}
        stashed: dict[int, int] = {}
        fixed = set(range(len(self.ops))) - moving
        for stage, roots in enumerate(self._stage_roots("inner", "lane")):
            costly = {number for number in computed if cost[number] >= _STASH_COST}
            sources = [operand for root in roots for operand in self.ops[root].operands]
            fresh = needed_for(self.ops, sources, fixed | costly)
            read = {*sources, *(operand for number in fresh for operand in self.ops[number].operands)}
            stashed |= {number: computed[number] for number in sorted(read & costly)}
            computed = dict.fromkeys(fresh, stage) | computed
        return stashed

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        stages = self._stage_roots("inner", "lane")
        entry = Scope(emitter)
        entry.hoist([*effects(self.ops), *(root for roots in stages for root in roots)])
        for slot, number in enumerate(self.stashed):
            entry.write(f"%stash{number}.above = mul i64 {emitter.word['stash_bytes']}, {slot}")
            entry.write(f"%stash{number}.offset = add i64 %stash{number}.above, {SCRATCH_HEADER}")
            entry.write(f"%stash{number} = getelementptr i8, ptr %scratch, i64 %stash{number}.offset")
        row = entry.inside(outer=Register("%outer"))
        code = [self._stage(entry, row, stage, roots) for stage, roots in enumerate(stages)]
        row.run(self._final(stages))
        return emitter.render("rows", entry=entry.take(), stages=code, finish=row.take())

    def _stage(self, entry: Scope, row: Scope, stage: int, roots: list[int]) -> StageCode:
        emitter = row.emitter
        code = StageCode(emitter.name("stage"), block=_BLOCK_STEPS * self.lanes)
        accumulators = self._accumulators(emitter, roots)
        row.hoist(roots)
        for accumulator in accumulators:
            accumulator.start(entry, row)
        code.before = row.take()
        line = row.inside(inner=Register(f"%{code.name}.inner"))
        line.hoist(roots)
        line.write(f"%{code.name}.above = mul i64 %{code.name}.inner, {emitter.word['span']}")
        code.line = line.take()
        for part in emitter.parts("span"):
            step = line.in_vector_loop("lane", f"{code.name}.lane", part)
            at = Register(f"%{code.name}.at.{part}", Lanes.CONSECUTIVE)
            step.write(f"{at.text} = add i64 %{code.name}.above, %{code.name}.lane.{part}")
            for number in self._stashed_in(range(stage)):
                step.values[number] = step.load(self.ops[number].dtype, f"%stash{number}", at)
            step.run(roots)
            for number in self._stashed_in(range(stage, stage + 1)):
                step.store(self.ops[number].dtype, f"%stash{number}", at, step.values[number])
            for accumulator in accumulators:
                accumulator.add(step, step.mask)
            code.step[part] = step.take()
        code.flush = _flushed(accumulators, row)
        for accumulator in accumulators:
            accumulator.finish(row, across_lanes=True)
        return code

    def _stashed_in(self, stages: range) -> Iterator[int]:
        return (number for number, stage in self.stashed.items() if stage in stages)


def _flushed(accumulators: list["_Accumulator"], outside: Scope) -> str:
    scope = outside.inside()
    for accumulator in accumulators:
        accumulator.flush(scope)
    return scope.take()


class _Accumulator:
    """The running value of one `reduce`, in each lane."""

    def __init__(self, emitter: Emitter, number: int) -> None:
        self.emitter, self.number, self.op = emitter, number, emitter.ops[number]
        self.partial = emitter.name("partial")
        self.total = emitter.name("total") if (self.op.detail, self.op.dtype) == ("add", dtypes.float32) else None

    def start(self, entry: Scope, scope: Scope) -> None:
        for name, dtype in [(self.partial, self.op.dtype), *([(self.total, dtypes.float64)] if self.total else [])]:
            entry.write(f"%{name} = alloca {self._type(dtype)}")
            self._set(scope, name, dtype, self._identity(dtype))

    def add(self, scope: Scope, mask: str | None) -> None:
        dtype, term = self.op.dtype, scope.values[self.op.operands[0]]
        if mask is not None:
            given = (dtypes.bool_, dtype, dtype)
            term = scope.apply("where", dtype, Register(mask, Lanes.VARYING), term, self._identity(dtype), given=given)
        # The term comes first: a maximum tests its first operand for NaN, which then does not delay the next step.
        combined = scope.apply(self.op.detail, dtype, term, self._get(scope, self.partial, dtype))
        self._set(scope, self.partial, dtype, combined)

    def flush(self, scope: Scope) -> None:
        if self.total:
            narrow, wide = self.op.dtype, dtypes.float64
            block = scope.apply("convert", wide, self._get(scope, self.partial, narrow), given=[narrow])
            self._set(scope, self.total, wide, scope.apply("add", wide, self._get(scope, self.total, wide), block))
            self._set(scope, self.partial, narrow, self._identity(narrow))

    def finish(self, scope: Scope, across_lanes: bool) -> None:
        dtype = dtypes.float64 if self.total else self.op.dtype
        value = self._get(scope, self.total or self.partial, dtype)
        if across_lanes:
            name = "%" + self.emitter.name("reduced")
            scope.write(self.emitter.math.across(name, self.op.detail, self._type(dtype), value.text))
            value = Register(name)
        scope.values[self.number] = scope.apply("convert", self.op.dtype, value, given=[dtype]) if self.total else value

    def _identity(self, dtype: DType) -> Register:
        return Register(self._type(dtype).constant(identity(self.op.detail, dtype)), Lanes.VARYING)

    def _get(self, scope: Scope, variable: str, dtype: DType) -> Register:
        name = self.emitter.name(variable)
        scope.write(f"%{name} = load {self._type(dtype)}, ptr %{variable}")
        return Register(f"%{name}", Lanes.VARYING)

    def _set(self, scope: Scope, variable: str, dtype: DType, value: Register) -> None:
        scope.write(f"store {self._type(dtype)} {value.text}, ptr %{variable}")

    def _type(self, dtype: DType) -> Type:
        return Type(dtype, self.emitter.lanes)
