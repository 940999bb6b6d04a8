"""The steps of random programs that work on each element by itself."""

import ml_dtypes

from brograph.ir import dtypes
from fuzz.programs import DTYPES, FLOATS, Known, added, listed, multiplied, need

# Functions whose slope is at most 1.2 everywhere, and whether they grow with their operand.
_GENTLE = {
    **dict.fromkeys(("tanh", "sigmoid", "sin", "cos", "erf", "atan"), False),
    **dict.fromkeys(("gelu", "silu", "softplus", "asinh"), True),
}
# The others, each with a range in which its slope is at most 3 and its size at most 4.
_RANGES = {
    **dict.fromkeys(("exp", "expm1", "sinh", "cosh"), (-2, 1)),
    **dict.fromkeys(("log", "log1p", "log2", "log10", "sqrt"), (0.5, 9)),
    **dict.fromkeys(("tan", "asin", "acos", "atanh"), (-0.75, 0.75)),
    "acosh": (1.5, 9),
}
_OF_TWO = ("pow", "atan2", "logaddexp", "hypot")
_KEEP_BOUNDS = (
    "-{}",
    "abs({})",
    "bg.relu({})",
    "bg.tril({})",
    "bg.clip({}, -1, 2)",
    "bg.stop_gradient({})",
    "steeper({})",
)
_ROUNDINGS = ("floor", "ceil", "trunc", "round", "sign", "isnan", "isinf", "logical_not")


def margin(dtype):
    """The relative error of a function: a few units in the last place, or one if it is computed wider and rounded."""
    return float(ml_dtypes.finfo(dtype).eps) * (8 if dtype in dtypes.WIDE_FLOATS else 1)


def unary(w):
    x = w.pick_any()
    if w.chance(0.5):
        need(x.known.error == 0)
        w.let(f"bg.{w.one_of(*_ROUNDINGS)}({x})", Known(x.known.bound + 1, True))
    else:
        w.let(w.one_of(*_KEEP_BOUNDS).format(x), x.known)


def smooth(w):
    x, name = w.pick_float(), w.one_of(*_GENTLE, *_RANGES)
    if name in _RANGES:
        x = w.let(f"bg.clip({x}, *{_RANGES[name]})", Known(9, False, x.known.error))
        w.let(f"bg.{name}({x})", Known(4, False, 3 * x.known.error + 4e-6))
    else:
        bound = x.known.bound + 1 if _GENTLE[name] else 1.6
        w.let(f"bg.{name}({x})", Known(bound, False, 1.2 * x.known.error + 1e-6 * bound))


def gated(w):
    x = w.pick_float(rank=1)
    gate = Known(x.known.bound, False, 1.2 * x.known.error + 1e-6)
    w.let(f"bg.{w.one_of('swiglu', 'geglu')}({x})", multiplied(gate, x.known))


def anywhere(w):
    """A function of any floats at all, inside its domain or not."""
    x = w.pick_or_make(lambda x: x.dtype in dtypes.FLOATS and not x.known.error, w.float_dtype)
    name = w.one_of(*_OF_TWO * 6, *_GENTLE, *_RANGES)
    # The last two lose their relative accuracy as they near 0.
    need(name not in ("gelu", "silu"))
    operands = [x, w.operand(x.shape, x.dtype)] if name in _OF_TWO else [x]
    need(not operands[-1].known.error and (name not in ("pow", "atan2") or all(x.has_signed_zeros for x in operands)))
    # This one is a sum of two terms below 1 in size where it crosses 0, and there has their error.
    computed_in = x.dtype if x.dtype in dtypes.WIDE_FLOATS else dtypes.float32
    error = 2 * float(ml_dtypes.finfo(computed_in).eps) if name == "logaddexp" else 0
    w.let(f"bg.{name}{listed(operands)}", Known(error=error, relative_error=margin(x.dtype)))


def cast(w):
    x, dtype = w.pick_any(), dtypes.as_dtype(w.one_of(*FLOATS, *DTYPES))
    if x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        # What a float outside the integer's range turns into is not specified.
        need(x.known.bound < 127 and dtype in dtypes.SIGNED)
    w.let(f"{x}.astype('{dtype}')", x.known)


def _partner(w, x):
    """Something that broadcasts with `x`."""
    if w.chance(0.5):
        return w.pick(lambda y: all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)))
    return w.leaf([1 if w.chance(0.3) else length for length in x.shape[w.one_of(0, 0, 1, 2) :]], x.dtype)


def binary(w, x=None):
    x = x or w.pick_any()
    if w.chance(0.7):
        y = _partner(w, x)
        other = y.known
    else:
        y = w.one_of(1, 0, 2, -1, -2, 3, 0.5, 0.0, -0.0, True)
        other = Known(abs(y), y == int(y))
    first, second = (y, x) if w.chance(0.4) else (x, y)
    form = w.one_of("+", "+", "-", "-", "*", "*", "maximum", "minimum", "where", "compared", "/")
    known = multiplied(x.known, other) if form == "*" else added(x.known, other)
    if form in ("maximum", "minimum"):
        w.let(f"bg.{form}({first}, {second})", known)
    elif form == "where":
        w.let(f"bg.where({w.leaf(x.shape[w.below(2) :], 'bool')}, {first}, {second})", known)
    elif form == "compared":
        need(known.error == 0)
        w.let(f"{first} {w.one_of('<', '<=', '==', '!=')} {second}", Known())
    elif form == "/":
        need(known.error == 0)
        # The quotient must not be subnormal: a product's kernel may flush that, and a comparison would tell.
        w.let(f"{first} / (bg.minimum(abs({second}), 100) + 1)", Known())
    else:
        w.let(f"{first} {form} {second}", known)


def bitwise(w):
    x = w.pick_or_make(lambda x: x.dtype in dtypes.INTEGERS, lambda: w.one_of(*sorted(map(str, dtypes.INTEGERS))))
    y = w.operand(x.shape, x.dtype) if w.chance(0.7) else w.one_of(1, 0, 2, 7, -1, 64)
    w.let(f"{x} {w.one_of('//', '%', '&', '|', '^', '<<', '>>', '**', '& ~')} {y}", Known())


def by_sign(w):
    """What tells the two zeros apart."""
    x = w.pick_or_make(lambda x: x.dtype in dtypes.FLOATS and x.has_signed_zeros, w.float_dtype)
    y = w.operand(x.shape, x.dtype)
    need(y.has_signed_zeros and not x.known.error and not y.known.error)
    forms = ("{x} / {y}", "1 / ({x} * 0.0)", "1 / ({x} + 0.0)", "{x} // {y}", "{x} % {y}", "bg.nextafter({x} + 2, {y})")
    w.let(w.one_of(*forms).format(x=x, y=y), Known())


def random_numbers(w):
    x, key = w.pick_any(), w.leaf((), w.one_of("int64", "int32"))
    w.let(f"bg.random.uniform({key}, {listed(x.lengths())}, counter={w.one_of(0, 5, 2**32 - 2, -3)})", Known(1))


ELEMENTWISE = {
    binary: 14,
    unary: 5,
    cast: 4,
    smooth: 5,
    gated: 1,
    anywhere: 6,
    bitwise: 4,
    by_sign: 2,
    random_numbers: 1,
}
