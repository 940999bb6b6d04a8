import operator

import numpy as np
import pytest

import brograph as bg


def with_lengths(function):
    """Compiles `function(m, n)` of two symbolic lengths, and returns a function of their values."""
    with bg.options(eager=True):
        program = bg.compile(lambda x: function(*x.shape), bg.Spec(("m", "n"), "bool"))
    return lambda m, n: program(np.zeros((m, n), bool))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, n: (m + 1) * (2 + n) - 3 * m,
        lambda m, n: (5 - m) // 3 + (5 - m) % 3,
        lambda m, n: m // n + 100 % n + 100 // n + -m,
        lambda m, n: np.int64(2) * m + n * np.int32(3),
    ],
)
def test_whole_arithmetic_gives_a_length(function):
    def checked(m, n):
        assert isinstance(function(m, n), bg.Dim)
        return function(m, n)

    compiled = with_lengths(checked)
    for m, n in ((0, 1), (7, 3), (20, 7)):
        assert (compiled(m, n).dtype, compiled(m, n).item()) == (np.int64, function(m, n))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, n: m / n,
        lambda m, n: 1 / n,
        lambda m, n: 0.5 - m,
        lambda m, n: n**-0.5,
        lambda m, n: np.float64(2) * m,
    ],
)
def test_other_arithmetic_gives_a_float32_tensor(function):
    result = with_lengths(function)(6, 4)
    assert (result.shape, result.dtype, result.item()) == ((), np.float32, function(6, 4))


def test_a_length_is_a_scalar_beside_a_tensor():
    program = bg.compile(lambda x: x.shape[0] * x + x.shape[0], bg.Spec(("n",), "float32"))
    assert program(np.float32([1, 2])).tolist() == [4, 6]


def test_comparisons_that_always_hold_are_answered():
    def function(m, n):
        assert (m, n + n) == (m + 0, 2 * n)
        assert type(m - m) is int
        assert [m >= 0, m + 1 > m, m != m + 1, m != -1, m <= m + n] == [True] * 5
        assert [m < 0, m == m + 1, m != m, m == "m", m + 1 <= m] == [False] * 5
        assert {m: 1, n: 2}[n * 1] == 2
        assert repr(m) == "m"

    assert with_lengths(function)(1, 1) is None


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize("other", [lambda n: 1, lambda n: n, lambda n: 1.0])
def test_other_comparisons_raise(compare, other):
    with pytest.raises(TypeError, match="cannot decide whether m "):
        with_lengths(lambda m, n: compare(m, other(n)))


@pytest.mark.parametrize("use", [int, float, bool, range])
def test_a_length_is_not_a_python_number(use):
    with pytest.raises(TypeError, match="symbolic length m has no value"):
        with_lengths(lambda m, n: use(m))


def test_dividing_by_zero_raises():
    with pytest.raises(ZeroDivisionError):
        with_lengths(lambda m, n: m // 0)


def test_a_length_that_leaks_is_refused():
    leaked = []
    with_lengths(lambda m, n: leaked.append(m))
    with pytest.raises(TypeError, match="symbolic length m"):
        (leaked[0] / 2).item()
    with pytest.raises(TypeError, match="symbolic length m"):
        bg.jit(lambda x: x * leaked[0])(np.float32([1]))
