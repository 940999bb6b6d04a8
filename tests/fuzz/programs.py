"""Writes random programs as Python source, so that one that fails can be read and run by itself.

Each value carries a bound on its size and on how far a right result may lie from the eager one. Most data are whole
numbers, whose sums are exact in any order, so most results must be equal. Only those feed comparisons and indices.

Every choice is drawn from Hypothesis, which shrinks towards the first alternative: so put the simplest first.
"""

import contextlib
import functools
import math
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import brograph as bg
from brograph.ir import dtypes, lengths
from brograph.ir.graph import in_order
from brograph.ir.node import Kind
from brograph.ir.primitives.shorts import short_product
from brograph.transforms.tracing import placeholder

SYMBOLS = (lengths.symbol("n"), lengths.symbol("m"))
LONGEST = {"n": 37, "m": 18}
LENGTHS = (2, 2, 1, 1, 3, 3, 4, 5, 6, 8, 12, 16, 17, 17, 33, 48, 64, 130, 300, 1100)
MAX_ELEMENTS = 150_000
DTYPES = [name for name in dtypes.BY_NAME if name != "complex64"]
FLOATS = ["float32"] * 6 + ["float64", "float16", "bfloat16"]
NOT_FINITE = (np.nan, np.inf, -np.inf)
# With the views, these give a zero a sign that is specified. A maximum or a sum of zeros may have either.
_KEEP_SIGNS = {
    *("input", "full", "copy", "where", "convert", "bitcast", "update_slice"),
    *("add", "subtract", "multiply", "divide", "negative", "abs", "floor", "ceil", "trunc", "round"),
}


class Known(NamedTuple):
    """Of every element. Without a finite bound it may be NaN, an infinity or an extreme integer."""

    bound: float = math.inf
    whole: bool = False
    error: float = 0
    # A further margin, as a share of the element itself. No step reads a value that has one.
    relative_error: float = 0


class Leaf(NamedTuple):
    name: str
    role: str  # input, weight or state
    shape: tuple
    dtype: np.dtype
    # The range of its whole numbers, or None for any values at all.
    between: tuple | None
    # Whether NaN and infinities take the place of a few of those whole numbers.
    is_spoiled: bool = False

    def draw(self, rng, symbols):
        shape = [lengths.evaluate(length, symbols) for length in self.shape]
        if self.between is not None:
            low, high = (lengths.evaluate(end, symbols) for end in self.between)
            array = np.asarray(rng.integers(low, max(low, high), shape, endpoint=True)).astype(self.dtype)
            if self.dtype == dtypes.complex64:
                array.imag = rng.integers(low, high, shape, endpoint=True)
            if self.is_spoiled and array.size:
                array.flat[rng.integers(0, array.size, 2)] = rng.choice(NOT_FINITE, 2)
            return array
        if self.dtype in dtypes.FLOATS:
            largest = float(ml_dtypes.finfo(self.dtype).max)
            special = [*NOT_FINITE, -0.0, 0.0, -0.0, 0.0, largest, -largest, 1, -1, -0.25, 0.5, 2.5]
            choices = [*special, *rng.normal(0, 1, 5), *rng.normal(0, 30, 12)]
        else:
            choices = [*dtypes.extremes(self.dtype), 0, 1, 2, 7, 100, -1 if self.dtype in dtypes.SIGNED else 3]
        return np.asarray(np.array(choices, self.dtype)[rng.integers(0, len(choices), shape)])


@dataclass(frozen=True, eq=False)
class Value:
    text: str
    tensor: bg.Tensor
    known: Known

    def __str__(self):
        return self.text

    @property
    def shape(self):
        return self.tensor._node.shape

    @property
    def dtype(self):
        return self.tensor.dtype

    @property
    def has_signed_zeros(self):
        """Whether each of its zeros must have the sign that it has eagerly."""
        floats = (node for node in in_order([self.tensor._node]) if node.dtype in dtypes.INEXACT)
        return all(node.name in _KEEP_SIGNS or node.kind is Kind.VIEW for node in floats)

    @property
    def suits_any_step(self):
        return not self.known.relative_error and self.dtype != dtypes.complex64

    def lengths(self):
        return [f"{self}.shape[{axis}]" if isinstance(n, lengths.Sym) else str(n) for axis, n in enumerate(self.shape)]


@dataclass
class Program:
    leaves: list = field(default_factory=list)
    # Name -> expression.
    lines: dict = field(default_factory=dict)
    # For each line, the values that it reads.
    operands: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    # A state's name -> its new value.
    assigned: dict = field(default_factory=dict)
    # The names of gradients and of what is made of them. No bound is known, so their margin is a share of their size.
    gradients: set = field(default_factory=set)

    @property
    def inputs(self):
        return [leaf for leaf in self.leaves if leaf.role == "input"]

    def __str__(self):
        notes = [f"# {leaf.role} {leaf.name}: {leaf.dtype}{list(leaf.shape)} in {leaf.between}" for leaf in self.leaves]
        body = [f"{name} = {expression}" for name, expression in self.lines.items()]
        body += [f"{name}.value = {value}" for name, value in self.assigned.items()]
        body.append(f"return [{', '.join(map(str, self.outputs))}]")
        header = f"def function({', '.join(leaf.name for leaf in self.inputs)}):"
        return "\n".join([*notes, header, *(f"    {line}" for line in body)])

    def function(self, captured):
        """`captured` has a tensor for each weight and a `State` for each state."""
        names = NAMES | captured
        exec(str(self), names)
        return names["function"]

    def pruned(self):
        """Without the lines and leaves that no result needs."""
        used = {*self.assigned, *(value.text for value in (*self.outputs, *self.assigned.values()))}
        for name, line in reversed(self.lines.items()):
            if name in used:
                used.update(_words(line))
        lines = {name: line for name, line in self.lines.items() if name in used}
        return replace(self, lines=lines, leaves=[leaf for leaf in self.leaves if leaf.name in used])


def _words(expression):
    return set(re.findall(r"\w+", expression))


@functools.lru_cache(16)
def quantized(format, rows, columns, seed, *stack):
    values = np.random.default_rng(seed).uniform(-1, 1, (*stack, rows, columns))
    with bg.options(eager=True):
        return bg.quantize(values.astype(np.float32), format)


def rounding_linear(x, weight, *indices):
    with bg.options(int8_activations=True):
        return (bg.indexed_linear if indices else bg.linear)(x, weight, *indices)


def in_shorts(left, right, width):
    return bg.Tensor(short_product(bg.asarray(left)._node, bg.asarray(right)._node, width))


steeper = bg.custom_vjp(lambda x: x + 0)
steeper.defvjp(lambda x: (x + 0, None), lambda _, cotangent: (cotangent * 2,))

NAMES = {
    "steeper": steeper,
    "bg": bg,
    "quantized": quantized,
    "in_shorts": in_shorts,
    "rounding_linear": rounding_linear,
    "flipped": bg.custom_op(np.flip, lambda x: x),
    "swapped": bg.custom_op(lambda x, y: (y, x), lambda x, y: (y, x)),
}


class Unsuitable(Exception):
    """The step that was being written does not fit the values that it drew."""


def need(condition):
    if not condition:
        raise Unsuitable


def union(*values):
    bounds, wholes, errors, _ = zip(*(value.known for value in values), strict=True)
    return Known(max(bounds), all(wholes), max(errors))


def added(first, second):
    return Known(first.bound + second.bound, first.whole and second.whole, first.error + second.error)


def summed(known, count):
    """A sum of `count` such elements in an unknown order."""
    bound = known.bound * max(count, 1)
    need(bound < 2**22)
    return Known(bound, known.whole, known.error * count + (0 if known.whole else bound * 2e-6))


def multiplied(first, second):
    error = sum(
        one.error * (other.bound + other.error) for one, other in ((first, second), (second, first)) if one.error
    )
    return Known(max(first.bound, 1) * max(second.bound, 1), first.whole and second.whole, error)


def longest(*shape):
    return lengths.evaluate(lengths.product(shape), LONGEST)


def listed(items):
    return "(" + "".join(f"{item}, " for item in items) + ")"


@functools.cache
def _numbers_below(count):
    # From 100 on Hypothesis mixes in constants from whichever modules are imported, and a seed would not repeat a run.
    assert count <= 100
    return st.integers(0, count - 1)


class Writer:
    """Has the values so far, and makes new ones. The steps say which. `draw` is that of a Hypothesis strategy."""

    def __init__(self, draw):
        self.draw = draw
        self.program, self.values, self.names = Program(), [], dict(NAMES)
        self.is_symbolic, self.has_states, self.has_bad_indices = self.chance(0.35), self.chance(0.3), self.chance(0.1)
        self.states = {}

    def below(self, count):
        return self.draw(_numbers_below(count)) if count > 1 else 0

    def chance(self, probability):
        """Shrinks to False."""
        return self.below(100) >= 100 - round(100 * probability)

    def one_of(self, *choices):
        return choices[self.below(len(choices))]

    def weighted(self, weights):
        """A key of `weights`, whose values are whole numbers."""
        return self.one_of(*(choice for choice, weight in weights.items() for _ in range(weight)))

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in range(len(rest))]

    def length(self):
        if self.is_symbolic and self.chance(0.5):
            return self.one_of(*SYMBOLS)
        return self.one_of(*LENGTHS * 2, 0)

    def float_dtype(self):
        return dtypes.as_dtype(self.one_of(*["float32"] * 9, *FLOATS))

    def axis(self, x):
        need(x.shape)
        return self.below(len(x.shape))

    def leaf(self, shape, dtype, between=None, role=None, is_spoiled=False):
        """A length that no input can have becomes 1."""
        shape = tuple(length if isinstance(length, int) or length in SYMBOLS else 1 for length in shape)
        need(longest(*shape) <= MAX_ELEMENTS)
        dtype = dtypes.as_dtype(dtype)
        roles = ["input"] * 3
        if all(isinstance(length, int) for length in (*shape, *(between or ()))):
            roles += ["weight"] * 2 + ["state"] * 4 * self.has_states
        if between is None and (dtype == bg.bool or not self.chance(0.35)):
            between = (0, 1) if dtype == bg.bool else (0, 3) if dtype.kind == "u" else (-3, 3)
        role = role or self.one_of(*roles)
        name = f"{role[0]}{len(self.program.leaves)}"
        self.program.leaves.append(Leaf(name, role, shape, dtype, between, is_spoiled))
        tensor = bg.Tensor(placeholder(name, shape, dtype))
        known = Known() if between is None or is_spoiled else Known(max(abs(longest(end)) for end in between), True)
        if dtype == dtypes.complex64:
            known = added(known, known)
        self.names[name] = tensor
        value = Value(name, tensor, known)
        if role == "state":
            self.program.lines[f"{name}_old"], self.program.operands[f"{name}_old"] = f"{name}.value", []
            self.names[f"{name}_old"] = tensor
            value = self.states[name] = replace(value, text=f"{name}_old")
        self.values.append(value)
        return value

    def pick(self, suits=lambda value: True):
        """Mostly a recent value, so that programs are deep."""
        found = [value for value in self.values if value.suits_any_step and suits(value)]
        need(found)
        return (
            found[-1 - min(self.one_of(0, 0, 0, 0, 0, 0, 1, 1, 2, 3, 5, 9), len(found) - 1)] if found[1:] else found[0]
        )

    def new_shape(self, rank=0):
        return [self.length() for _ in range(max(rank, self.one_of(1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 0)))]

    def pick_or_make(self, suits, dtype, rank=0, between=None):
        """A new leaf if no value suits, so that a short program may hold any step."""
        with contextlib.suppress(Unsuitable):
            return self.pick(lambda x: len(x.shape) >= rank and suits(x))
        return self.leaf(self.new_shape(rank), dtype(), between)

    def pick_any(self, rank=0):
        return self.pick_or_make(lambda _: True, lambda: self.one_of(*FLOATS * 2, *DTYPES), rank)

    def pick_float(self, rank=0):
        return self.pick_or_make(
            lambda x: x.dtype in dtypes.FLOATS and x.known.bound < 1e4, self.float_dtype, rank, (-3, 3)
        )

    def operand(self, shape, dtype, tame=False):
        """An old or a new value of this type, perhaps behind a view."""
        shape = tuple(shape)
        with contextlib.suppress(Unsuitable):
            need(self.chance(0.6))
            return self.pick(lambda x: (x.shape, x.dtype) == (shape, dtype) and not (tame and x.known.bound > 1e4))
        between = (-2, 2) if tame else None
        if len(shape) > 1 and self.chance(0.25):
            x = self.leaf((*shape[:-2], shape[-1], shape[-2]), dtype, between)
            x = self.let(f"{x}.mT", x.known)
        else:
            x = self.leaf(shape, dtype, between)
        need(x.shape == shape)
        return x

    def indices(self, shape, length):
        beyond = self.has_bad_indices and self.chance(0.5)
        dtype = self.one_of("int64", "int32", "int16", "uint32")
        return self.leaf(shape, dtype, (0 if dtype == "uint32" else -length, length - 1 + beyond))

    def let(self, expression, known):
        """Adds a line, unless the ops refuse it."""
        try:
            tensor = eval(expression, self.names)
        except (TypeError, ValueError, IndexError, OverflowError):
            raise Unsuitable from None
        need(longest(*tensor._node.shape) <= MAX_ELEMENTS and tensor.ndim <= 5)
        bound, whole, error, relative_error = known
        if tensor.dtype == bg.bool:
            bound, whole = 1, True
        elif tensor.dtype in dtypes.INEXACT:
            # A relative margin covers the rounding, and needs no bound.
            if (error or not whole) and not relative_error:
                rounding = float(ml_dtypes.finfo(tensor.dtype).eps) * 2 * bound
                bound, error = bound + rounding, error and error + rounding
            bound = bound if bound < min(float(ml_dtypes.finfo(tensor.dtype).max) / 2, 2**22) else math.inf
        else:
            wraps = tensor.dtype.kind == "u" or bound > min(np.iinfo(tensor.dtype).max, 2**22)
            bound, whole = math.inf if wraps else bound, True
        # A margin as wide as the values would prove nothing.
        need(error == 0 or relative_error or (tensor.dtype in dtypes.INEXACT and error < 0.1 * bound < math.inf))
        value = Value(f"v{len(self.program.lines)}", tensor, Known(bound, whole, error, relative_error))
        self.program.lines[value.text], self.names[value.text] = expression, tensor
        words = _words(expression)
        self.program.operands[value.text] = [each for each in self.values if each.text in words]
        self.values.append(value)
        return value
