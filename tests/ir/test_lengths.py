"""The algebra of symbolic lengths, against integer arithmetic."""

import functools
import itertools
import math
import operator
import pickle

import pytest
from hypothesis import given, settings, strategies as st

from brograph.ir import lengths
from brograph.ir.lengths import Sym, at_most, evaluate, index, maximum, minimum, recombine, substitute, symbol
from brograph.ir.requirements import Requirement, collecting, require_at_most, require_equal

a, b = symbol("a"), symbol("b")
i, j, k = index("i", 4), index("j", a), index("k", 3 * b)

# Every way to give the symbols small values, and the indices values inside their extents.
SYMBOL_POINTS = [{"a": x, "b": y} for x, y in itertools.product((0, 1, 2, 3, 7, 12), (0, 1, 2, 5))]
INDEX_POINTS = [
    {"a": x, "b": y, "i": p, "j": q, "k": r}
    for x, y in ((1, 1), (2, 3), (7, 2))
    for p, q, r in itertools.product((0, 1, 3), sorted({0, x // 2, x - 1}), (0, y, 3 * y - 1))
]

SYMBOLIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, **lengths.APPLY}
INTEGER = {**SYMBOLIC, "//": operator.floordiv, "%": operator.mod, "min": min, "max": max}


def formulas(leaves, divisors):
    """Trees `(operator, left, right)`, which can be worked out with symbols or with numbers."""
    return st.recursive(
        st.one_of(st.sampled_from(leaves), st.sampled_from(leaves), st.integers(-6, 12)),
        lambda inner: st.one_of(
            st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner),
            st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from(divisors)),
        ),
        max_leaves=8,
    )


def work_out(formula, operators, leaf):
    if not isinstance(formula, tuple):
        return leaf(formula)
    return operators[formula[0]](*(work_out(side, operators, leaf) for side in formula[1:]))


def simplified(formula):
    return work_out(formula, SYMBOLIC, lambda value: value)


def true_value(formula, point):
    return work_out(formula, INTEGER, lambda value: evaluate(value, point))


# A symbolic divisor is taken to be positive, so these are: `a` itself only where an index runs below it.
NUMBERS = [1, 2, 3, 4, 6, 8, 12, -1, -2, -3]
CASES = {
    "symbols": (formulas([a, b], [*NUMBERS, a + 1, 2 * b + 2]), SYMBOL_POINTS),
    "indices": (formulas([a, b, i, j, k, 4 * j + i, k * a + j], [*NUMBERS, a, b, 4 * a, a * b, a + 1]), INDEX_POINTS),
}
each_case = pytest.mark.parametrize(("strategy", "points"), CASES.values(), ids=CASES)


@each_case
@settings(max_examples=300)
@given(data=st.data())
def test_simplifying_keeps_the_value(strategy, points, data):
    formula = data.draw(strategy)
    length = simplified(formula)
    joined = recombine(length)
    for point in points:
        assert evaluate(length, point) == evaluate(joined, point) == true_value(formula, point)


@each_case
@settings(max_examples=200)
@given(data=st.data())
def test_no_false_bound_is_proved(strategy, points, data):
    first, second = data.draw(strategy), data.draw(strategy)
    gaps = [true_value(first, point) - true_value(second, point) for point in points]
    # The tightest claims that are false.
    assert not at_most(simplified(first), simplified(second) + max(gaps) - 1)
    assert not at_most(simplified(second) + min(gaps) + 1, simplified(first))


@each_case
@settings(max_examples=100)
@given(data=st.data())
def test_substituting_numbers_is_evaluating(strategy, points, data):
    formula, point = data.draw(strategy), data.draw(st.sampled_from(points))
    length = simplified(formula)
    assert substitute(length, point) == true_value(formula, point)
    for name in data.draw(st.permutations(sorted(point))):
        length = substitute(length, {name: point[name]})
        assert name not in lengths.symbols_of(length) | lengths.indices_of(length)
    assert length == true_value(formula, point)


@settings(max_examples=100)
@given(CASES["indices"][0], CASES["indices"][0])
def test_substituting_an_index_by_a_formula(formula, replacement):
    inside = ("%", replacement, 4)
    length = substitute(simplified(formula), {"i": simplified(inside)})
    for point in INDEX_POINTS:
        assert evaluate(length, point) == true_value(formula, {**point, "i": true_value(inside, point)})


@given(CASES["symbols"][0], CASES["symbols"][0], CASES["symbols"][0])
def test_equal_polynomials_have_one_form(first, second, third):
    x, y, z = map(simplified, (first, second, third))
    assert {x * (y + z)} == {z * x + y * x} == {pickle.loads(pickle.dumps(x * (y + z)))}
    assert x + y - x == y
    assert minimum(x, y) == minimum(y, x)
    if y != 0:
        assert lengths.divide_exactly(x * y, y) == x
    quotient = lengths.divide_exactly(x, y)
    assert quotient is None or quotient * y == x


def flattened(position, shape):
    return functools.reduce(lambda offset, axis: offset * axis[1] + axis[0], zip(position, shape, strict=True), 0)


def unflattened(offset, shape):
    position = []
    for length in shape[:0:-1]:
        offset, rest = offset // length, offset % length
        position.append(rest)
    return [offset, *position[::-1]]


SHAPES = st.lists(st.sampled_from([1, 2, 3, 8, a, b, 2 * a, a + 1]), min_size=1, max_size=4)


@settings(max_examples=200)
@given(SHAPES)
def test_a_reshape_and_its_inverse_leave_no_division(shape):
    position = [index(f"i{axis}", length) for axis, length in enumerate(shape)]
    assert unflattened(flattened(position, shape), shape) == position
    offset = index("offset", math.prod(shape))
    assert recombine(flattened(unflattened(offset, shape), shape)) == offset


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (a - a, 0),
        ((6 * a + 7) // 3, 2 * a + 2),
        ((6 * a + 7) % 3, 1),
        (a // 2 // 3, a // 6),
        (a % 6 % 3, a % 3),
        (a * b // b, a),
        ((4 * j + i) // 8, j // 2),
        (a // 0, 0),
        (minimum(a, a + 1), a),
        (maximum(a, 0), a),
        (minimum(j, a), j),
        (index("only", 1), 0),
        (lengths.round_up(8 * a + 1, 4), 8 * a + 4),
        (substitute(j, {"a": 4}), index("j", 4)),
    ],
)
def test_what_is_evident_simplifies(length, expected):
    assert length == expected
    assert isinstance(length, Sym) == isinstance(expected, Sym)


def test_what_is_evident_is_proved():
    assert at_most(0, a * b)
    assert at_most(4 * j + i + 1, 4 * a)
    assert at_most((k * a + j) // a + 1, 3 * b)
    assert not at_most(a, b)
    assert not at_most(1, a)


def test_names_that_look_like_formulas_stay_apart():
    assert len({a + b, symbol("a + b"), symbol("2"), 2, a // 2, symbol("(a // 2)"), symbol("i<4>"), i}) == 8


def test_division_by_a_length_of_zero_gives_zero():
    assert evaluate(b // a + b % a, {"a": 0, "b": 5}) == substitute(b // a + b % a, {"a": 0}) == 0


def test_a_symbolic_length_has_no_truth_value():
    with pytest.raises(TypeError, match="no truth value"):
        bool(a)


def test_a_requirement_is_settled_at_once_or_kept_for_the_call():
    with collecting() as found:
        require_at_most(a, a + 1, "always")
        require_equal(a, 8, "sometimes")
        with pytest.raises(ValueError, match="never"):
            require_at_most(a + 1, a, "never")
    assert list(found) == [Requirement(a, 8, "sometimes"), Requirement(8, a, "sometimes")]
    Requirement(a, 8, "too long").check({"a": 8})
    with pytest.raises(ValueError, match="too long, with a = 9"):
        Requirement(a, 8, "too long").check({"a": 9})
    with pytest.raises(ValueError, match="after its function was compiled"):
        require_at_most(a, 8, "outside a trace")


def test_whole_windows_are_known_to_fit():
    samples = lengths.symbol("samples")
    assert lengths.at_most((samples + 80) // 160 * 160, samples + 80)
    assert not lengths.at_most((samples + 80) // 160 * 160, samples + 79)
    assert not lengths.at_most(samples // 160 * 320, samples)
