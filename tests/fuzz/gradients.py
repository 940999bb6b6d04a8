"""Ends a random program with the gradients of one of its values, and with what an optimiser would make of them."""

import math
import re

from brograph.ir import dtypes
from fuzz.programs import Known, need

# At these a gradient jumps, so the last bit of an operand could decide it.
_KINKS = re.compile(r"abs|relu|clip|max|min|topk|sort|hypot")
_WITHOUT_GRADIENT = re.compile(r"flipped|swapped|rounding_linear|while_loop|agreeing")


def _is_tame(value):
    return value.dtype in dtypes.INEXACT - dtypes.HALVES and value.known.bound < math.inf


def _can_pass(w, value):
    line, operands = w.program.lines.get(value.text, ""), w.program.operands.get(value.text)
    if not operands or not _is_tame(value) or _WITHOUT_GRADIENT.search(line) or "float('inf')" in line:
        return False
    is_exact = all(each.known.error == 0 for each in operands)
    return all(_is_tame(each) for each in operands if each.dtype in dtypes.INEXACT) and (
        is_exact or not _KINKS.search(line)
    )


def differentiate(w):
    result = w.pick(lambda value: _can_pass(w, value))
    reached, lines, variables = {result}, [], []
    for value in reversed(w.values):
        if value in reached and _can_pass(w, value):
            lines.insert(0, f"({value} := {w.program.lines[value.text]})")
            reached.update(w.program.operands[value.text])
        elif value in reached and _is_tame(value) and (w.chance(0.8) or not variables):
            variables.append(value)
    need(variables)
    cotangent = w.one_of(w.leaf(result.shape, result.dtype, (-2, 2)), result)
    cotangent = cotangent if cotangent.shape == result.shape else result
    names = ", ".join(map(str, variables))
    function = f"lambda {names}: [{', '.join(lines)}][-1]"
    function = f"bg.checkpoint({function})" if w.chance(0.25) else function
    if w.chance(0.2):
        w.program.outputs.append(_unbounded(w, f"bg.jvp({function}, [{names}], [{names}])[1]"))
        return
    pulled = f"bg.vjp({function}, {names})[1]({cotangent})"
    states = {old: name for name, old in w.states.items()}
    del w.program.outputs[w.one_of(0, 1) :]
    w.program.outputs.append(w.let(f"bg.vjp({function}, {names})[0]", result.known) if w.chance(0.5) else result)
    for number, variable in enumerate(variables[:5]):
        gradient = _unbounded(w, f"{pulled}[{number}]")
        if variable not in states:
            w.program.outputs.append(gradient)
            continue
        moment = w.leaf(variable.shape, variable.dtype, (-2, 2))
        step = _unbounded(w, f"0.5 * {moment} + {gradient}")
        w.program.assigned[states[variable]] = _unbounded(w, f"{variable} - 0.25 * {step}")
        w.program.assigned |= {name: step for name, old in w.states.items() if old is moment}


def _unbounded(w, expression):
    value = w.let(expression, Known())
    w.program.gradients.add(value.text)
    return value
