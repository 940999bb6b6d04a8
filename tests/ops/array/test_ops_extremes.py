"""Large integers, and the points at which a formula for the value or the gradient breaks down."""

import operator

import numpy as np
import pytest

import brograph as bg


@pytest.mark.parametrize("name", ["sum", "prod", "cumulative_sum", "cumulative_prod"])
def test_totals_of_uint64_stay_unsigned_and_narrower_ones_are_int64(name):
    x = np.uint64([2**63, 1])
    np.testing.assert_array_equal(getattr(bg, name)(x).numpy(), getattr(np, name)(x), strict=True)
    assert {getattr(bg, name)(np.ones(2, each)).dtype for each in ("bool", "uint8", "uint32", "int8")} == {bg.int64}


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_statistics_of_integers_too_large_for_float32(dtype):
    seconds = np.array([1_700_000_000, 1_700_000_004], dtype)
    assert (bg.var(seconds).item(), bg.std(seconds).item(), bg.std(seconds).dtype) == (4, 2, bg.float32)


def test_a_mean_of_integers_that_cancel():
    x = np.int32([2**30 + 1, -(2**30)])
    assert bg.mean(x).item() == bg.masked_mean(x, [True, True]).item() == 0.5


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize("limit", [2.0**24, np.float32([2**24])])
def test_large_integers_are_not_rounded_to_be_compared_with_floats(compare, limit):
    x = np.int32([2**24 - 1, 2**24, 2**24 + 1])
    assert compare(bg.asarray(x), limit).tolist() == compare(x, limit).tolist()


def test_a_float_is_searched_for_among_large_integers():
    assert bg.searchsorted(np.int64([2**24, 2**24 + 1, 2**24 + 2]), 2.0**24, side="right").item() == 1


@pytest.mark.parametrize("value", [0, 1, 0.1, -12345.678])
@pytest.mark.parametrize("length", [3, 7, 1001])
def test_a_constant_row_has_no_spread_and_no_gradient(value, length):
    x = np.float32([[value] * length, range(length)])
    gradient = bg.grad(lambda x: bg.std(x, axis=1).sum())(x).numpy()
    assert bg.std(x, axis=1)[0].item() == 0
    assert not gradient[0].any()
    np.testing.assert_allclose(gradient[1], (x[1] - x[1].mean()) / (length * x[1].std()), atol=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: bg.atan2(x[0], x[1]),
        lambda x: bg.hypot(x[0], x[1]),
        lambda x: bg.copysign(x[0], x[1]),
        lambda x: abs(bg.complex(x[0], x[1])),
        lambda x: bg.angle(bg.complex(x[0], x[1])),
    ],
)
def test_the_gradient_at_the_origin_is_zero(function):
    assert bg.grad(function)(np.float32([0, 0])).tolist() == [0, 0]


def test_no_differences_leave_the_tensor_as_it_is():
    assert bg.diff([1, 2], n=0, prepend=7).tolist() == [1, 2]


@pytest.mark.parametrize("eager", [False, True])
def test_the_last_of_repeated_copies_wins(eager):
    with bg.options(eager=eager):
        assert bg.index_copy(np.zeros(2), 0, np.arange(100) % 2, np.arange(100.0)).tolist() == [98, 99]


def test_squeezing_every_axis_refuses_a_symbolic_length_of_one():
    program = bg.compile(lambda x: x.squeeze(), bg.Spec(("n", 1), "float32"))
    assert [program(np.ones((n, 1), np.float32)).shape for n in (0, 2)] == [(0,), (2,)]
    with pytest.raises(ValueError, match="name the axes to drop"):
        program(np.ones((1, 1), np.float32))


def test_a_truncated_normal_that_would_mostly_be_its_bounds_is_refused():
    with pytest.raises(ValueError, match="most results would be a bound"):
        bg.random.truncated_normal(0, 3, np.inf, 10)
