"""The Hypothesis strategy: a program, and the way in which it is compiled and called."""

import contextlib
from dataclasses import dataclass

from hypothesis import assume, strategies as st

from brograph.codegen.target import parse_target
from brograph.ir import scopes
from brograph.ir.requirements import collecting
from fuzz.complex_numbers import through_complex
from fuzz.elementwise import ELEMENTWISE
from fuzz.gradients import differentiate
from fuzz.layers import LAYERS
from fuzz.programs import LONGEST, Program, Unsuitable, Writer
from fuzz.steps import STEPS, state_changed
from fuzz.transforms import TRANSFORMS

_MAX_STEPS = 16
_FAMILIES = [*[ELEMENTWISE] * 10, *[STEPS] * 12, *[LAYERS] * 2, *[TRANSFORMS] * 3, {through_complex: 1}]
_TARGETS = {
    name: weight
    for name, weight in {"host": 7, "x86-64-v3": 2, "x86-64-v2": 1}.items()
    if parse_target(name).runs_here()
}
# Compiling is most of a case's cost. A kernel that takes its sizes as arguments is often in the cache already, and one
# that has them as constants hardly ever.
_MODES = {"jit": 12, "compile": 5, "lazy": 2, "compile and jit": 1}


@dataclass(repr=False)
class Case:
    program: Program
    # One of `_MODES`. Under "jit" no size is a constant.
    mode: str
    target: str
    # The values of the symbolic lengths, for each call.
    bindings: list
    guards_the_end: bool
    data_seed: int

    def __repr__(self):
        how = f"{self.mode} for {self.target}, lengths {self.bindings}, data {self.data_seed}"
        return f"\n# {how}, a guard page {'after' if self.guards_the_end else 'before'} each buffer\n{self.program}\n"


@st.composite
def _further_step(draw, w, likelihood):
    """Whether there is one. A strategy of its own, so that Hypothesis can drop a step with all of its choices."""
    w.draw = draw
    if not w.chance(likelihood):
        return False
    with contextlib.suppress(Unsuitable):
        w.weighted(w.one_of(*_FAMILIES))(w)
    return True


def _write(w):
    # This is nearly always past the last line. Shrinking lowers it, to the first line whose value is wrong.
    only_line = w.below(100)
    # Most faults need only two or three ops to meet, and some need many.
    likelihood = w.weighted({0.3: 5, 0.5: 4, 0.7: 2, 0.9: 1})
    for _ in range(_MAX_STEPS):
        ops = sum(map(bool, w.program.operands.values()))
        if not w.draw(_further_step(w, 1 if ops == 0 else 0.9 if ops == 1 else likelihood)):
            break
    read = {value for values in w.program.operands.values() for value in values}
    ends = [value for value in w.values if value not in read and w.program.operands.get(value.text)]
    assume(ends)
    w.program.outputs = ends[-w.one_of(1, 2, 4) :]
    if w.chance(0.15):
        w.program.outputs.append(w.one_of(*w.values[-20:]))
    for name, old in list(w.states.items()):
        with contextlib.suppress(Unsuitable):
            if not w.chance(0.85):
                continue
            if w.chance(0.4):
                state_changed(w, old)
            w.program.assigned[name] = w.pick(lambda x, old=old: (x.shape, x.dtype) == (old.shape, old.dtype))
    if w.chance(0.25):
        with contextlib.suppress(Unsuitable):
            differentiate(w)
    computed = [value for value in w.values if w.program.operands.get(value.text)]
    if only_line < len(computed):
        w.program.outputs, w.program.assigned = [computed[only_line]], {}
    return w.program.pruned()


@st.composite
def cases(draw):
    w = Writer(draw)
    # These come first, so that they stay as they are when the steps shrink.
    mode, target, guards_the_start, data_seed = w.weighted(_MODES), w.weighted(_TARGETS), w.chance(0.25), w.below(100)
    bindings = [LONGEST, *({name: w.one_of(1, 0, 2, 5, 6, 16, 17) for name in LONGEST} for _ in range(2))]
    with collecting(), scopes.of_function(LONGEST):
        program = _write(w)
    if any(not isinstance(length, int) for leaf in program.leaves for length in leaf.shape):
        return Case(program, "compile", target, bindings, not guards_the_start, data_seed)
    return Case(program, mode, target, [LONGEST], not guards_the_start, data_seed)
