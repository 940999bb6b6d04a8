"""Compiles single elementwise operations into loops over arrays, and runs them."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from brograph.codegen.emit.instructions import Instructions
from brograph.codegen.llvm import object_code
from brograph.codegen.target import Target, parse_target
from brograph.codegen.types import Type
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.runtime.loader import load

TARGETS = [parse_target(name) for name in ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")]
RUNNABLE_TARGETS = [target for target in TARGETS if target.runs_here()]


@dataclass(frozen=True)
class Case:
    operation: str
    operands: tuple[DType, ...]
    result: DType
    lanes: int
    # One more operand, of the last one's dtype, written into the code.
    constant: float | None = None

    @property
    def symbol(self) -> str:
        parts = [self.operation, *(dtypes.NAME[dtype] for dtype in (*self.operands, self.result)), str(self.lanes)]
        return "_".join(parts if self.constant is None else [*parts, str(self.constant).replace("-", "minus")])


def module_text(cases: Sequence[Case], target: Target) -> str:
    instructions = Instructions(target)
    return "\n".join([_loop(case, instructions) for case in cases]) + instructions.definitions()


def _loop(case: Case, instructions: Instructions) -> str:
    """A function of (count, result, *operands), for a count that is a positive multiple of the lanes."""
    parameters = "".join(f", ptr %in{k}" for k in range(len(case.operands)))
    lines = [f"define void @{case.symbol}(i64 %count, ptr %out{parameters}) {{", "entry:", "br label %body", "body:"]
    lines.append("%at = phi i64 [0, %entry], [%next, %body]")
    operands = [(Type(dtype, case.lanes), f"%x{k}") for k, dtype in enumerate(case.operands)]
    for k, (type, name) in enumerate(operands):
        lines.append(f"{name}.ptr = getelementptr {type.stored.element}, ptr %in{k}, i64 %at")
        lines.append(f"{name}.stored = load {type.stored}, ptr {name}.ptr, align 1")
        lines.append(f"{name} = {'bitcast' if type == type.stored else 'trunc'} {type.stored} {name}.stored to {type}")
    if case.constant is not None:
        operands.append((type, type.constant(case.constant)))
    type = Type(case.result, case.lanes)
    lines += [
        instructions.emit("%y", case.operation, type, operands),
        f"%stored = {'bitcast' if type == type.stored else 'zext'} {type} %y to {type.stored}",
        f"%to = getelementptr {type.stored.element}, ptr %out, i64 %at",
        f"store {type.stored} %stored, ptr %to, align 1",
        f"%next = add i64 %at, {case.lanes}",
        "%more = icmp slt i64 %next, %count",
        "br i1 %more, label %body, label %done",
        "done:",
        "ret void",
        "}\n",
    ]
    return "\n".join(lines)


class Compiled:
    """Some cases, loaded into this process."""

    def __init__(self, cases: Sequence[Case], target: Target) -> None:
        self._library = load([object_code(module_text(cases, target), target)], [case.symbol for case in cases])

    def run(self, case: Case, *operands: np.ndarray) -> np.ndarray:
        count = len(operands[0])
        padded = count + -count % case.lanes
        arrays = [np.empty(padded, case.result), *(np.resize(operand, padded) for operand in operands)]
        assert tuple(array.dtype for array in arrays[1:]) == case.operands
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
        signature(self._library[case.symbol])(padded, *(array.ctypes.data for array in arrays))
        return arrays[0][:count]


def same_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two arrays are the same, counting all NaNs as one."""
    assert first.dtype == second.dtype
    with np.errstate(invalid="ignore"):
        both_nan = (first != first) & (second != second)
    return (first.view(f"u{first.itemsize}") == second.view(f"u{first.itemsize}")) | both_nan


def ulp_error(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """How far `found` is from the float64 `exact`, in units of the last place of `exact` as `found`'s dtype.

    A wrong NaN, infinity or sign, even of zero, is infinitely far.
    """
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        exponent = np.frexp(np.clip(np.abs(exact), float(info.smallest_normal), float(info.max)))[1]
        error = np.abs(found - exact) / np.ldexp(1.0, exponent - 1 - info.nmant)
        error[np.isnan(error) | (np.signbit(found) != np.signbit(exact))] = np.inf
        return np.where(same_bits(found, exact.astype(found.dtype)) & ~np.isfinite(found), 0, error)


def require(holds: np.ndarray, case: Case, *columns: np.ndarray) -> None:
    """Fails with the first few rows of `columns` where something does not hold."""
    rows = np.flatnonzero(~holds)
    assert not len(rows), (
        f"{case.symbol} is wrong {len(rows)} times, as in {[[c[r] for c in columns] for r in rows[:5]]}"
    )
