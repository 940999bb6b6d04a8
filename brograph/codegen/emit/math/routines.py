"""The functions behind operations that take more than one instruction, and the spelling that their templates use.

A routine is a macro in one of the `math_*` templates. It gets a `Speller` for the type of its operands, reads them as
`%x` and `%y`, and defines `%result`. Every routine is inlined, and gives the same bits for any number of lanes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from brograph.codegen.render import macros
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.system.errors import CompilerError

# An SSA name or a constant in IR, or a number that stands for a constant.
Operand: TypeAlias = str | int | float

_FLOAT32 = frozenset({dtypes.float32})
_FLOAT64 = frozenset({dtypes.float64})
# Each template, with the dtypes that it serves and its routines. They are small, so Jinja compiles only what is used.
_TEMPLATES: tuple[tuple[str, frozenset[DType], tuple[str, ...]], ...] = (
    ("math_select", dtypes.WIDE_FLOATS, ("larger", "smaller", "larger_or_nan", "maximum", "minimum")),
    ("math_exp", _FLOAT32, ("exp", "exp_nonpositive", "expm1", "sigmoid", "tanh")),
    ("math_erf", _FLOAT32, ("erf", "gelu")),
    ("math_log", _FLOAT32, ("log", "log1p", "power")),
    ("math_trig", _FLOAT32, ("sin", "cos")),
    ("math_float64", _FLOAT64, ("exp_nonpositive", "sigmoid", "gelu")),
    ("math_divmod", dtypes.WIDE_FLOATS, ("floor_divide", "remainder")),
    ("math_integer", dtypes.INTEGERS, ("floor_divide", "remainder", "power", "shift_left", "shift_right")),
    ("math_philox", frozenset({dtypes.uint64}), ("philox",)),
    ("math_convert", dtypes.HALVES, ("float16_to_float32", "bfloat16_to_float32")),
    ("math_convert", _FLOAT32, ("float32_to_float16", "float32_to_bfloat16")),
    ("math_convert", _FLOAT64, ("float64_to_odd_float32",)),
    ("math_convert", dtypes.INTEGERS, ("integer_to_odd_float64",)),
)
_TEMPLATE_OF = {(name, dtype): template for template, served, names in _TEMPLATES for dtype in served for name in names}
# The float32 routines that `math_avx512` replaces. It is written for one whole register.
_AVX512_ROUTINES = frozenset({"exp", "exp_nonpositive", "tanh", "erf", "gelu"})
_AVX512_LANES = 16
# What libm computes, a lane at a time, for a float dtype that has no routine.
_LIBM_NAMES = {"power": "pow"} | {
    name: name for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "tan", "atan2", "fmod")
}
_PARAMETERS = ("%x", "%y")


class Routines:
    """The functions that one LLVM module has asked for."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._texts: dict[str, str] = {}

    def speller(self, type: Type) -> "Speller":
        return Speller(type, self)

    def require(self, symbol: str, text: Callable[[], str]) -> None:
        if symbol not in self._texts:
            self._texts[symbol] = text()

    def definitions(self) -> str:
        return "\n".join(self._texts.values())


@dataclass(frozen=True)
class Speller:
    """Spells instructions on one type. It prints as that type, and calling it gives a constant.

    Each method returns the right-hand side of one instruction, and defines whatever function that calls.
    """

    type: Type
    routines: Routines

    def __str__(self) -> str:
        return str(self.type)

    def __call__(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else self.type.constant(operand)

    @property
    def is_float(self) -> bool:
        return self.type.dtype in dtypes.WIDE_FLOATS

    @property
    def is_signed(self) -> bool:
        return self.type.dtype in dtypes.SIGNED

    @property
    def width(self) -> int:
        return 1 if self.type.dtype == dtypes.bool_ else 8 * self.type.dtype.itemsize

    @property
    def bits(self) -> "Speller":
        """The signed integers of the same size."""
        return self.of(f"int{self.width}")

    @property
    def mask(self) -> "Speller":
        return self.of(dtypes.bool_)

    @property
    def infinity(self) -> str:
        return self(math.inf)

    @property
    def nan(self) -> str:
        return self(math.nan)

    def of(self, dtype: DType | str) -> "Speller":
        return Speller(self.type.of(dtype), self.routines)

    def with_lanes(self, lanes: int) -> "Speller":
        return Speller(Type(self.type.dtype, lanes), self.routines)

    def target_has(self, *features: str) -> bool:
        """Whether the target has any of `features`."""
        return not self.routines.target.features.isdisjoint(features)

    def vector(self, values: Sequence[int | float]) -> str:
        """A constant with one of `values` in each lane."""
        scalar = self.type.scalar
        return "<" + ", ".join(f"{scalar} {scalar.constant(value)}" for value in values) + ">"

    def cast(self, opcode: str, value: Operand, wanted: "Speller") -> str:
        return f"{opcode} {self} {self(value)} to {wanted}"

    def select(self, condition: str, chosen: Operand, otherwise: Operand) -> str:
        return f"select {self.mask} {condition}, {self._arguments((chosen, otherwise))}"

    def intrinsic(self, name: str, *operands: Operand) -> str:
        return f"call {self} @llvm.{name}.{self.type.suffix}({self._arguments(operands)})"

    def fma(self, first: Operand, second: Operand, addend: Operand) -> str:
        """`first * second + addend`, rounded once if the target can and otherwise twice."""
        return self.intrinsic("fmuladd", first, second, addend)

    def any(self, condition: str) -> str:
        """Whether `condition` holds in any lane, as an `i1`."""
        if self.type.lanes == 1:
            return f"bitcast i1 {condition} to i1"
        return f"call i1 @llvm.vector.reduce.or.{self.mask.type.suffix}({self.mask} {condition})"

    def extreme(self, name: str, first: Operand, second: Operand) -> str:
        """The float `maximum` or `minimum`, which is NaN if either operand is.

        As in NumPy, AArch64 puts -0.0 below 0.0, and x86 gives the second of two zeros.
        """
        if self.target_has("neon"):
            return self.intrinsic(name, first, second)
        # On x86 only the first operand needs a test for NaN, which LLVM drops if that one is a constant.
        if not self(second).startswith("%") and self(second) not in (self(0.0), self(-0.0)):
            first, second = second, first
        return self.call("larger_or_nan" if (name, self(second)) == ("maximum", self(0.0)) else name, first, second)

    def at_least(self, value: str, bound: Operand) -> str:
        """One instruction, which keeps a NaN in `value`. `bound` is none. Of two zeros it may give either."""
        return self.intrinsic("maximum", bound, value) if self.target_has("neon") else self.call("larger", bound, value)

    def at_most(self, value: str, bound: Operand) -> str:
        return (
            self.intrinsic("minimum", bound, value) if self.target_has("neon") else self.call("smaller", bound, value)
        )

    def call(self, name: str, *operands: Operand, gives: "Speller | None" = None) -> str:
        """A call of the routine `name`, whose result has this type unless it `gives` another."""
        template = _TEMPLATE_OF.get((name, self.type.dtype))
        if template is None:
            return self.libm(name, *operands)
        if self.type.dtype == dtypes.float32 and name in _AVX512_ROUTINES and self.target_has("avx512f"):
            if self.type.lanes != _AVX512_LANES:
                return self._inlined(name, operands, lambda: macros("math_lanes").regrouped(self, name, _AVX512_LANES))
            template = "math_avx512"
        return self._inlined(name, operands, lambda: getattr(macros(template), name)(self), gives)

    def libm(self, name: str, *operands: Operand) -> str:
        """A call of the C library's function for each lane."""
        if name not in _LIBM_NAMES or not self.is_float:
            raise CompilerError(f"there is no elementwise operation {name!r} on {self.type.dtype}")
        symbol = "@" + _LIBM_NAMES[name] + ("f" if self.type.dtype == dtypes.float32 else "")
        scalar = self.type.element
        self.routines.require(symbol, lambda: f"declare {scalar} {symbol}({', '.join([scalar] * len(operands))})\n")
        if self.type.lanes == 1:
            return f"call {self} {symbol}({self._arguments(operands)})"
        parameters = _PARAMETERS[: len(operands)]
        return self._inlined(f"libm.{name}", operands, lambda: macros("math_lanes").each(self, symbol, parameters))

    def _inlined(
        self, name: str, operands: Sequence[Operand], body: Callable[[], str], gives: "Speller | None" = None
    ) -> str:
        returned = gives or self
        symbol = f"@math.{name}.{dtypes.NAME[self.type.dtype]}x{self.type.lanes}"

        def definition() -> str:
            head = f"define internal {returned} {symbol}({self._arguments(_PARAMETERS[: len(operands)])}) alwaysinline"
            return f"{head} {{\nentry:\n{body()}ret {returned} %result\n}}\n"

        self.routines.require(symbol, definition)
        return f"call {returned} {symbol}({self._arguments(operands)})"

    def _arguments(self, operands: Sequence[Operand]) -> str:
        return ", ".join(f"{self} {self(operand)}" for operand in operands)
