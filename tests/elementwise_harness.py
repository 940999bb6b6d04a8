"""Compiles single elementwise operations into loops over arrays, and runs them."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from brograph.codegen.instructions import Instructions
from brograph.codegen.llvm import object_code
from brograph.codegen.target import Target, parse_target
from brograph.codegen.types import Type
from brograph.ir import dtypes
from brograph.ir.dtypes import DType

TARGETS = [parse_target(name) for name in ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")]
RUNNABLE_TARGETS = [target for target in TARGETS if target.runs_here()]

_library_numbers = itertools.count()


@dataclass(frozen=True)
class Case:
    operation: str
    operands: tuple[DType, ...]
    result: DType
    lanes: int

    @property
    def symbol(self) -> str:
        return "_".join([self.operation, *(dtypes.NAME[d] for d in (*self.operands, self.result)), str(self.lanes)])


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


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


class Compiled:
    """Some cases, loaded into this process."""

    def __init__(self, cases: Sequence[Case], target: Target) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code(module_text(cases, target), target))
        builder.add_current_process()
        for case in cases:
            builder.export_symbol(case.symbol)
        self._library = builder.link(_jit(), f"cases{next(_library_numbers)}")

    def run(self, case: Case, *operands: np.ndarray) -> np.ndarray:
        count = len(operands[0])
        padded = count + -count % case.lanes
        arrays = [np.empty(padded, case.result), *(np.resize(operand, padded) for operand in operands)]
        assert tuple(array.dtype for array in arrays[1:]) == case.operands
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
        signature(self._library[case.symbol])(padded, *(array.ctypes.data for array in arrays))
        return arrays[0][:count]
