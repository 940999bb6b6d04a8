"""The LLVM instructions of each elementwise operation."""

from collections.abc import Sequence

from brograph.codegen.emit.conversions import convert
from brograph.codegen.emit.math.routines import Routines, Speller
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.ir import dtypes
from brograph.system.errors import CompilerError

_FLOAT_OPCODES = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_INTEGER_OPCODES = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "round": "roundeven",
}
# The predicate for floats, for signed integers, and for unsigned integers and bools.
_PREDICATES = {
    "equal": ("oeq", "eq", "eq"),
    "not_equal": ("une", "ne", "ne"),
    "less": ("olt", "slt", "ult"),
    "less_equal": ("ole", "sle", "ule"),
}


class Instructions:
    """Writes the elementwise operations of one LLVM module, and collects the functions that they call."""

    def __init__(self, target: Target) -> None:
        self._routines = Routines(target)

    def emit(self, result: str, operation: str, result_type: Type, operands: Sequence[tuple[Type, str]]) -> str:
        """IR that defines `result` without starting a basic block. Temporaries are named `<result>.<role>`."""
        # The last operand, because the first of `where` is its condition.
        speller = self._routines.speller(operands[-1][0])
        values = [value for _, value in operands]
        if operation == "convert":
            return convert(result, speller, result_type.dtype, values[0])
        if operation == "bitcast":
            return f"{result} = bitcast {speller} {values[0]} to {result_type}"
        if operation == "where":
            return f"{result} = {speller.select(*values)}"
        if speller.type.dtype in dtypes.HALVES:
            raise CompilerError(f"{operation} cannot compute in {speller.type.dtype}, which is a storage format")
        if operation in _PREDICATES:
            return f"{result} = {_comparison(operation, speller, values)}"
        arithmetic = _float_arithmetic if speller.is_float else _integer_arithmetic
        return f"{result} = {arithmetic(operation, speller, values)}"

    def across(self, result: str, operation: str, type: Type, value: str) -> str:
        """IR that defines `result` as the lanes of `value` combined by `operation`, half with half."""
        lines = []
        while type.lanes > 1:
            half = Type(type.dtype, type.lanes // 2)
            halves = [f"{result}.{side}{half.lanes}" for side in ("low", "high")]
            for name, first in zip(halves, (0, half.lanes), strict=True):
                if half.lanes == 1:
                    lines.append(f"{name} = extractelement {type} {value}, i64 {first}")
                else:
                    lanes = ", ".join(f"i32 {first + lane}" for lane in range(half.lanes))
                    lines.append(f"{name} = shufflevector {type} {value}, {type} poison, {half.of('int32')} <{lanes}>")
            type, value = half, result if half.lanes == 1 else f"{result}.both{half.lanes}"
            lines.append(self.emit(value, operation, half, [(half, name) for name in halves]))
        return "\n".join(lines)

    def definitions(self) -> str:
        """The functions and declarations that the emitted code needs, each once."""
        return self._routines.definitions()


def _comparison(operation: str, speller: Speller, values: list[str]) -> str:
    for_floats, signed, unsigned = _PREDICATES[operation]
    if speller.is_float:
        return f"fcmp {for_floats} {speller} {', '.join(values)}"
    return f"icmp {signed if speller.is_signed else unsigned} {speller} {', '.join(values)}"


def _float_arithmetic(operation: str, speller: Speller, values: list[str]) -> str:
    if operation in _FLOAT_OPCODES:
        return f"{_FLOAT_OPCODES[operation]} {speller} {', '.join(values)}"
    if operation in _FLOAT_INTRINSICS:
        return speller.intrinsic(_FLOAT_INTRINSICS[operation], *values)
    if operation in ("maximum", "minimum"):
        return speller.extreme(operation, *values)
    if operation in ("at_least", "at_most"):
        return speller.at_least(*values) if operation == "at_least" else speller.at_most(*values)
    return speller.call(operation, *values)


def _integer_arithmetic(operation: str, speller: Speller, values: list[str]) -> str:
    if operation in _INTEGER_OPCODES:
        return f"{_INTEGER_OPCODES[operation]} {speller} {', '.join(values)}"
    if operation in ("maximum", "minimum"):
        return speller.intrinsic(("s" if speller.is_signed else "u") + operation[:3], *values)
    if operation == "negative":
        return f"sub {speller} {speller(0)}, {values[0]}"
    if operation == "bitwise_not":
        return f"xor {speller} {values[0]}, {speller(-1)}"
    if operation == "abs" and speller.is_signed:
        return f"call {speller} @llvm.abs.{speller.type.suffix}({speller} {values[0]}, i1 false)"
    if operation == "abs":
        return speller.cast("bitcast", values[0], speller)
    return speller.call(operation, *values)
