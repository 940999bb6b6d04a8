"""Running sums and their kin. Each lane walks along the axis by itself, so the lanes lie across the axes after it."""

from dataclasses import dataclass

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import Emitter, Lanes, Register, Scope, effects
from brograph.codegen.kernels.loops.nests import StageCode
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op
from brograph.ir import dtypes, lengths
from brograph.ir.lengths import ceil_div, estimate, maximum, product
from brograph.ir.primitives.running import carried_in
from brograph.ir.schedule.groups import Group

_TASK_ELEMENTS = 2**14
# Each step jumps to other cache lines, so it takes up to this many vectors at once.
_MAX_VECTORS = 4
# For each primitive, the value to start from, and how each operand in turn is combined with the value so far.
_STEPS = {
    "running_sum": (-0.0, ("add",)),
    "running_product": (1.0, ("multiply",)),
    "recurrence": (0.0, ("multiply", "add")),
}


@dataclass(frozen=True)
class Running(KernelSpec):
    ops: tuple[Op, ...]
    lanes: int
    initial: float
    # The op whose value is given to the next step as "carried".
    carried: int

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.lanes, target)
        roots, type = effects(self.ops), Type(self.ops[self.carried].dtype, self.lanes)
        entry = Scope(emitter)
        entry.write(f"%carried = alloca {type}")
        entry.hoist(roots)
        line = entry.inside(outer=Register("%outer"))
        line.hoist(roots)
        stages = {}
        for part in emitter.parts("span"):
            code = StageCode(emitter.name("stage"))
            column = line.in_vector_loop("lane", "lane", part)
            column.hoist(roots)
            column.write(f"store {type} {type.constant(self.initial)}, ptr %carried")
            carried = Register(f"%{code.name}.carried", Lanes.VARYING if self.lanes > 1 else Lanes.UNIFORM)
            step = column.inside(inner=Register(f"%{code.name}.inner"), carried=carried)
            step.write(f"{carried.text} = load {type}, ptr %carried")
            step.run(roots)
            step.write(f"store {type} {step.values[self.carried].text}, ptr %carried")
            code.before, code.step["whole"] = column.take(), step.take()
            stages[part] = [code]
        finish = dict.fromkeys(stages, "")
        return emitter.render("columns", entry=entry.take(), line=line.take(), stages=stages, finish=finish)


@lowers("running_sum", "running_product", "recurrence")
def lower(group: Group, target: Target) -> Launch:
    (root,) = group.roots
    axis, reverse = root.attributes
    lines, length, span = product(root.shape[:axis]), root.shape[axis], product(root.shape[axis + 1 :])
    step = lengths.index("inner", length)
    along = length - 1 - step if reverse else step
    position = (lengths.index("outer", lines) * length + along) * span + (0 if span == 1 else loop_index("lane", span))

    body, wide = KernelBody(group, ("outer", "lane", "inner")), carried_in(root.dtype)
    initial, combinations = _STEPS[root.name]
    carried = body.add("given", wide, detail="carried")
    for combine, operand in zip(combinations, root.operands, strict=True):
        value = body.value(operand, position)
        carried = body.add(combine, wide, carried, value if wide == root.dtype else body.add("convert", wide, value))
    body.store(root, position, carried if wide == root.dtype else body.add("convert", root.dtype, carried))

    lanes = min(1 << max(estimate(span) - 1, 0).bit_length(), _MAX_VECTORS * target.lanes(dtypes.float64))
    columns = maximum(_TASK_ELEMENTS // maximum(length, 1), 1)
    width, per_task = lengths.round_up(columns, lanes), maximum(columns // maximum(span, 1), 1)
    pieces = ceil_div(span, width)
    return body.launch(
        Running(tuple(body.ops), lanes, initial, carried),
        ceil_div(lines, per_task) * pieces,
        {"span": span, "inner_count": length},
        {"lines": lines, "lines_per_task": per_task, "pieces": pieces, "piece_width": width},
    )
