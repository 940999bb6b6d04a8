"""PyTorch's symbolic numbers, which are SymPy's expressions, as brograph's lengths."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

import sympy
import torch

import brograph as bg

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# In which a symbolic number is passed to or from a program.
SCALAR_DTYPES = {torch.SymInt: bg.int64, torch.SymFloat: bg.float64, torch.SymBool: bg.bool}
# For a length that depends on data.
_GUESS = 64
# Beyond these, a bound only says that a length is an int64.
_UNBOUNDED = 2**31


def hint(length: Any) -> int:
    """Its value in the example."""
    if not isinstance(length, torch.SymInt):
        return length
    known, expression = length.node.hint, length.node.expr
    return known if known is not None else int(expression.xreplace(dict.fromkeys(expression.free_symbols, _GUESS)))


def _is_length(value: Any) -> bool:
    return isinstance(value, int | bg.Dim)


def _real(value: Any) -> Any:
    return bg.asarray(value, dtype=bg.float64) if isinstance(value, bg.Dim) else value


def _whole(rounding: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda x: bg.measure(rounding(bg.asarray(x, dtype=bg.float64)).astype(bg.int64))


def _is_positive(difference: Any) -> Any:
    """A truth is the length 1 or 0."""
    if _is_length(difference):
        return bg.minimum(bg.maximum(difference, 0), 1)
    return bg.measure((bg.asarray(difference) > 0).astype(bg.int64))


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(combine, terms if all(map(_is_length, terms)) else map(_real, terms))


def _power(base: Any, exponent: Any) -> Any:
    if _is_length(base) and isinstance(exponent, int) and exponent >= 0:
        return math.prod([base] * exponent)
    return _real(base) ** _real(exponent)


_subtract = _folding(operator.sub)
# By the name of SymPy's class, or of one in `torch.utils._sympy.functions`.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Mul", "And"), _folding(operator.mul)),
    **dict.fromkeys(("Max", "Or"), _folding(bg.maximum)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _folding(operator.floordiv)),
    **dict.fromkeys(("Mod", "PythonMod"), _folding(operator.mod)),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda x, y: _real(x) / _real(y)),
    "Add": _folding(operator.add),
    "Min": _folding(bg.minimum),
    "Abs": lambda x: bg.maximum(x, -x),
    "Identity": lambda x: x,
    "ToFloat": lambda x: bg.asarray(x, dtype=bg.float64),
    "TruncToInt": _whole(bg.trunc),
    **dict.fromkeys(("FloorToInt", "floor"), _whole(bg.floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _whole(bg.ceil)),
    "RoundToInt": _whole(bg.round),
    "TruncToFloat": bg.trunc,
    **{f"OpaqueUnaryFn_{name}": lambda x, name=name: getattr(bg, name)(_real(x)) for name in ("sqrt", "log", "log2")},
    **{f"OpaqueUnaryFn_{name}": lambda x, name=name: getattr(bg, name)(_real(x)) for name in ("exp", "sin", "cos")},
    "Not": lambda x: 1 - x,
    "StrictLessThan": lambda x, y: _is_positive(_subtract(y, x)),
    "StrictGreaterThan": lambda x, y: _is_positive(_subtract(x, y)),
    "LessThan": lambda x, y: 1 - _is_positive(_subtract(x, y)),
    "GreaterThan": lambda x, y: 1 - _is_positive(_subtract(y, x)),
    "Unequality": lambda x, y: _is_positive(_subtract(x, y)) + _is_positive(_subtract(y, x)),
    "Equality": lambda x, y: 1 - _is_positive(_subtract(x, y)) - _is_positive(_subtract(y, x)),
}


def _as_ratio(expression: sympy.Basic) -> tuple[sympy.Basic, Fraction] | None:
    """A float as an integer expression times a number, if no rounding can make the two differ in their whole part."""
    name, parts = type(expression).__name__, expression.args
    if name == "ToFloat":
        return parts[0], Fraction(1)
    if name == "IntTrueDiv" and parts[1].is_Integer:
        return parts[0], Fraction(1, int(parts[1]))
    if name == "Mul" and len(parts) == 2 and parts[0].is_Number and type(parts[1]).__name__ == "ToFloat":
        factor = Fraction(float(parts[0]))
        return (parts[1].args[0], factor) if factor.denominator <= 2**16 else None
    return None


class Lengths:
    """The value of each symbol: a `Dim`, an int, or for a float a 0-d tensor."""

    def __init__(self) -> None:
        self._values: dict[sympy.Basic, Any] = {}

    def give(self, symbol: sympy.Basic, value: Any) -> None:
        self._values[symbol] = value

    def knows(self, value: Any) -> bool:
        return not isinstance(value, SYMBOLIC) or self._values.keys() >= value.node.expr.free_symbols

    def learn(self, symbolic: Any, value: Any) -> None:
        """Takes the symbol that an op has brought in, if `symbolic` is one, to have this value."""
        if isinstance(symbolic, SYMBOLIC):
            for expression in (symbolic.node._expr, symbolic.node.expr):
                unknown = expression.free_symbols - self._values.keys()
                # A truth that comes from data is a new symbol's being 1.
                if len(unknown) == 1 and (expression.is_Symbol or isinstance(symbolic, torch.SymBool)):
                    self._values[unknown.pop()] = value

    def of(self, value: Any) -> Any:
        return self.evaluate(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def evaluate(self, expression: Any) -> Any:
        if expression not in self._values:
            self._values[expression] = self._computed(expression)
        return self._values[expression]

    def _computed(self, expression: Any) -> Any:
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression if expression.is_Integer else bool(expression))
        if expression.is_Number:
            return float(expression)
        name = type(expression).__name__
        if name in ("TruncToInt", "FloorToInt", "CeilToInt") and (ratio := _as_ratio(expression.args[0])):
            scaled, divisor = self.evaluate(ratio[0]) * ratio[1].numerator, ratio[1].denominator
            if name == "CeilToInt":
                return -(-scaled // divisor)
            if name == "FloorToInt" or divisor == 1 or (ratio[0].is_nonnegative and ratio[1] > 0):
                return scaled // divisor
        if name == "Piecewise":
            result: Any = 0
            for value, condition in reversed(expression.args):
                result = result + self.evaluate(condition) * (self.evaluate(value) - result)
            return result
        if name not in _FUNCTIONS:
            raise NotImplementedError(f"the symbolic number {expression} has no counterpart in brograph")
        return _FUNCTIONS[name](*map(self.evaluate, expression.args))

    def require(self, condition: Any, message: str) -> None:
        """Has each call check a relation of symbols."""
        if isinstance(condition, sympy.And):
            margins = []
            for part in condition.args:
                self.require(part, message)
        elif isinstance(condition, sympy.Eq | sympy.Le | sympy.Ge | sympy.Lt | sympy.Gt) and condition.lhs.is_integer:
            # Unlike its truth, a difference helps to prove other things.
            above = _subtract(*map(self.evaluate, condition.args))
            by_relation = {"==": [above, -above], "<=": [-above], ">=": [above], "<": [-above - 1], ">": [above - 1]}
            margins = by_relation[condition.rel_op] if _is_length(above) else [self.evaluate(condition) - 1]
        else:
            margins = [self.evaluate(condition) - 1]
        for margin in margins:
            if isinstance(margin, bg.Dim):
                margin.require_at_least(0, message)
            elif margin < 0:
                raise ValueError(message)

    def require_known(self, conditions: Iterable[Any], reason: str) -> None:
        """Those of `conditions` whose symbols have values."""
        for condition in conditions:
            if self._values.keys() >= condition.free_symbols:
                self.require(condition, f"{reason} {condition}")


def bounds(value_range: Any) -> tuple[int | None, int | None]:
    low, high = (
        int(end) if end.is_Integer and abs(end) < _UNBOUNDED else None for end in (value_range.lower, value_range.upper)
    )
    return low, high
