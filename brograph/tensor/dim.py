"""A symbolic length, as a function that is being traced sees it."""

import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from brograph.ir import lengths
from brograph.ir.lengths import Length, Sym
from brograph.ir.requirements import holds, require_at_most


def _arithmetic(primitive: str, exact: Callable[[Any, Any], Length] | None, swapped: bool = False) -> Any:
    """An operator that gives a length where `exact` applies, and otherwise a 0-d tensor."""

    def method(self: "Dim", other: Any) -> Any:
        if not isinstance(other, Dim | numbers.Real):
            return NotImplemented
        whole = isinstance(other, Dim | numbers.Integral)
        pair = (self._length, unwrap_length(other) if whole else float(other))
        first, second = pair[::-1] if swapped else pair
        if exact is None or not whole:
            return Dim._in_float32(primitive, first, second)
        if second == 0 and exact in (operator.floordiv, operator.mod):
            raise ZeroDivisionError(f"cannot divide the length {first} by zero")
        return wrap_length(exact(first, second))

    return method


def _is_zero(difference: Length) -> bool:
    return holds(difference, 0) and holds(0, difference)


def _is_not_zero(difference: Length) -> bool:
    return holds(1, difference) or holds(difference, -1)


def _at_most(limit: int) -> Callable[[Length], bool]:
    return lambda difference: holds(difference, limit)


def _at_least(limit: int) -> Callable[[Length], bool]:
    return lambda difference: holds(limit, difference)


def _comparison(sign: str, proves: Callable[[Length], bool], refutes: Callable[[Length], bool]) -> Any:
    """`proves` and `refutes` look at the left side minus the right."""

    def method(self: "Dim", other: Any) -> Any:
        if isinstance(other, Dim | numbers.Integral):
            difference = self._length - unwrap_length(other)
            if refutes(difference):
                return False
            if proves(difference):
                return True
        elif not isinstance(other, numbers.Real):
            return NotImplemented
        raise TypeError(
            f"cannot decide whether {self} {sign} {other}: a symbolic length has no value until the program is called; "
            "use minimum, maximum or where, or give the length as a number"
        )

    return method


class Dim:
    """The length of an axis that is known only when a compiled program is called.

    `+ - * // %` with ints and other lengths give a length; `/`, `**` and arithmetic with floats give a 0-d `float32`
    tensor. A comparison raises unless it has the same answer for every value.
    """

    __slots__ = ("_length",)
    # Makes NumPy's scalars defer to the reflected operators.
    __array_ufunc__ = None
    # Attached by `brograph.ops`, since it makes a tensor.
    _in_float32: ClassVar[Callable[..., Any]]

    def __init__(self, length: Sym) -> None:
        self._length = length

    def __repr__(self) -> str:
        atom = lengths.as_atom(self._length)
        return atom.name if atom is not None and atom.kind == "symbol" else str(self._length)

    def __hash__(self) -> int:
        return hash(self._length)

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"the symbolic length {self} has no value until the program is called, so it cannot be used as a Python "
            "number or truth value"
        )

    __int__ = __float__ = __bool__ = __index__

    def require_at_least(self, least: int, message: str) -> None:
        """Makes each call of the program at which this length is below `least` raise `ValueError(message)`."""
        require_at_most(least, self._length, message)

    def __neg__(self) -> "int | Dim":
        return wrap_length(-self._length)

    def __pos__(self) -> "Dim":
        return self

    __add__ = __radd__ = _arithmetic("add", operator.add)
    __mul__ = __rmul__ = _arithmetic("multiply", operator.mul)
    __sub__ = _arithmetic("subtract", operator.sub)
    __rsub__ = _arithmetic("subtract", operator.sub, swapped=True)
    __floordiv__ = _arithmetic("floor_divide", operator.floordiv)
    __rfloordiv__ = _arithmetic("floor_divide", operator.floordiv, swapped=True)
    __mod__ = _arithmetic("remainder", operator.mod)
    __rmod__ = _arithmetic("remainder", operator.mod, swapped=True)
    __truediv__ = _arithmetic("divide", None)
    __rtruediv__ = _arithmetic("divide", None, swapped=True)
    __pow__ = _arithmetic("power", None)
    __rpow__ = _arithmetic("power", None, swapped=True)

    __eq__ = _comparison("==", _is_zero, _is_not_zero)
    __ne__ = _comparison("!=", _is_not_zero, _is_zero)
    __lt__ = _comparison("<", _at_most(-1), _at_least(0))
    __le__ = _comparison("<=", _at_most(0), _at_least(1))
    __gt__ = _comparison(">", _at_least(1), _at_most(0))
    __ge__ = _comparison(">=", _at_least(0), _at_most(-1))


def wrap_length(length: Length) -> int | Dim:
    return Dim(length) if isinstance(length, Sym) else length


def unwrap_length(value: Any) -> Length:
    return value._length if isinstance(value, Dim) else operator.index(value)
