"""Cumulative, sorting, creation and manipulation functions of the Array API standard, against NumPy's."""

import numpy as np
import pytest
from op_harness import ALL, FLOATS, assert_matches, check, draw, exact

import brograph as bg

# Each takes a namespace and an x of three axes, the last of length 4, and gives one tensor.
CALLS = {
    "tile": lambda xp, x: xp.tile(x, (2, 1, 3)),
    "tile with few repetitions": lambda xp, x: xp.tile(x, (x.shape[0],)),
    "tile with many repetitions": lambda xp, x: xp.tile(x, (2, 1, 0, 1)),
    "roll": lambda xp, x: xp.roll(x, 7, axis=1) + x,
    "roll flat": lambda xp, x: xp.roll(x, -3),
    "roll several": lambda xp, x: xp.roll(x, (1, -1, 4), axis=(0, -1, 0)),
    "roll by a length": lambda xp, x: xp.roll(x, x.shape[0], axis=(1, 2)),
    "moveaxis": lambda xp, x: xp.moveaxis(xp.moveaxis(x, 0, -1), (2, 0), (1, 2)),
    "unstack": lambda xp, x: xp.stack(xp.unstack(x, axis=-1)),
    "broadcast_arrays": lambda xp, x: xp.stack(xp.broadcast_arrays(x[..., :1], xp.ones(4, dtype=x.dtype))),
    "meshgrid": lambda xp, x: xp.stack(xp.meshgrid(xp.max(x, axis=(1, 2)), x[0, :, 0], x[0, :, 1])),
    "meshgrid ij": lambda xp, x: xp.stack(xp.meshgrid(xp.max(x, axis=(1, 2)), x[0, :, 0], indexing="ij")),
    "sort": lambda xp, x: xp.sort(x, axis=1),
    "argsort": lambda xp, x: xp.take_along_axis(-x, xp.argsort(x, axis=0, stable=True), axis=0),
    "searchsorted": lambda xp, x: xp.astype(xp.searchsorted(xp.sort(x[0, :, 0]), x), x.dtype),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=1, dtype=x.dtype, include_initial=True),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(x, axis=0, dtype=x.dtype),
    "diff": lambda xp, x: xp.diff(x, n=2),
    "diff with ends": lambda xp, x: xp.diff(x, axis=1, prepend=x[:, :1], append=1),
    "eye": lambda xp, x: xp.eye(x.shape[0], x.shape[1], k=x.shape[0] - 3, dtype=x.dtype),
    "square eye": lambda xp, x: xp.eye(x.shape[1], dtype=x.dtype, device=x.device),
}
OF_FLOATS = {
    "linspace": lambda xp, x: xp.linspace(-1, x.shape[0], x.shape[1], dtype=x.dtype),
    "open linspace": lambda xp, x: xp.linspace(2.5, -1, x.shape[1], dtype=x.dtype, endpoint=False),
}


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8"])
@pytest.mark.parametrize("name", CALLS)
def test_calls(eager, name, dtype):
    check(lambda x: CALLS[name](bg, x), lambda x: CALLS[name](np, x), draw((3, 5, 4), dtype))


@pytest.mark.parametrize("name", CALLS | OF_FLOATS)
def test_one_compiled_program_serves_every_length(name):
    call = (CALLS | OF_FLOATS)[name]
    before = bg.stats().eager_ops
    program = bg.compile(lambda x: call(bg, x), bg.Spec(("batch", "seq", 4), "float32"))
    for shape in [(3, 19, 4), (1, 1, 4), *([] if name == "diff with ends" else [(2, 0, 4)])]:
        if not (0 in shape and "meshgrid" in name):
            assert_matches(program(draw(shape)), call(np, exact(draw(shape))), "float32")
    assert bg.stats().eager_ops == before


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_cumulative_dtypes(eager, name, dtype):
    x, result = draw((7,), dtype), dtype if dtype in (*FLOATS, "uint64") else "int64"
    check(getattr(bg, name), getattr(np, name), x, dtype=result)
    assert getattr(bg, name)(x[:0], include_initial=True).tolist() == [name == "cumulative_prod"]


@pytest.mark.parametrize(("shape", "axis"), [((40, 900), 1), ((300, 131), 0), ((70, 90, 3), 1), ((5, 1, 2), 1)])
def test_cumulative_sum_across_tasks_with_its_operand_fused(shape, axis):
    x = draw(shape)
    result = bg.cumulative_sum(bg.flip(x) * x[:1], axis=axis)
    assert bg.dump(result, "kernels").count(" kernel") == 1
    assert_matches(result, np.cumsum(exact(np.flip(x) * x[:1]), axis), "float32")


@pytest.mark.parametrize("shape", [(2**20,), (2**18, 4)])
def test_a_long_float32_sum_is_rounded_once(shape):
    x = draw(shape, low=0, high=1)
    np.testing.assert_array_equal(bg.cumulative_sum(x, axis=0).numpy(), np.cumsum(exact(x), 0).astype("float32"))


def test_cumulative_sum_keeps_special_values_and_checks_indices():
    result = bg.cumulative_sum(bg.asarray([-0.0, np.inf, 1, -np.inf, 1])).numpy()
    np.testing.assert_array_equal(result, [0, np.inf, np.inf, np.nan, np.nan])
    assert np.signbit(result[0])
    with pytest.raises(IndexError, match="index 9"):
        bg.cumulative_sum(bg.take(draw((4,)), [0, 9])).realize()


def test_a_state_takes_its_own_cumulative_sum():
    x = draw((5, 19))
    state = bg.State(bg.asarray(x))

    @bg.jit
    def step():
        state.value = bg.cumulative_sum(bg.flip(state.value, axis=0), axis=0)

    for _ in range(2):
        step()
        x = np.cumsum(x[::-1], 0)
    assert_matches(state.value, x, "float32")


def test_sorting_is_stable_and_ranks_nan_highest():
    x = bg.asarray([1.0, np.nan, 0.0, -0.0, 1.0, -np.inf, np.nan])
    assert bg.argsort(x).tolist() == [5, 2, 3, 0, 4, 1, 6]
    assert bg.argsort(x, descending=True).tolist() == [1, 6, 0, 4, 2, 3, 5]
    np.testing.assert_array_equal(bg.sort(x, descending=True).numpy(), np.sort(x.numpy())[::-1])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["bool", "uint64", "bfloat16", "float32"])
def test_searchsorted(eager, dtype, side):
    values = np.array([2, 0, 2, 1, 5, 2, *([np.nan, -0.0, np.nan, np.inf] if dtype in FLOATS else [])]).astype(dtype)
    for length in range(len(values) + 1):
        table = values[:length]
        order = np.argsort(exact(table))
        expected = np.searchsorted(exact(table), exact(values), side, order)
        assert_matches(bg.searchsorted(table, values, side=side, sorter=order), expected, "int64")
    assert bg.searchsorted(bg.arange(5), 2.5, side=side).item() == 3


@pytest.mark.parametrize("name", ["unique_all", "unique_counts", "unique_inverse"])
@pytest.mark.parametrize(
    "x", [draw((4, 5), "int8"), draw((), "bool"), draw((0, 2)), np.array([1, np.nan, 0, -0.0, np.nan], "bfloat16")]
)
def test_unique(eager, name, x):
    found, everything = getattr(bg, name)(x), np.unique_all(exact(x))
    assert found._fields == getattr(np, name)([0])._fields
    for field, tensor in found._asdict().items():
        assert_matches(tensor, getattr(everything, field), x.dtype.name if field == "values" else "int64")
    assert_matches(bg.unique_values(x), everything.values, x.dtype.name)


def test_repeat_takes_a_count_for_each_element(eager):
    x = draw((2, 3))
    for counts, axis in [([2, 0, 1], 1), ([3], 0), (range(6), None)]:
        assert_matches(bg.repeat(x, bg.asarray(counts), axis=axis), np.repeat(x, counts, axis), "float32")


def test_diff_of_bools_and_of_too_few_elements(eager):
    check(bg.diff, np.diff, draw((2, 9), "bool"))
    assert bg.diff(bg.ones((2, 3)), n=5).shape == (2, 0)


def test_linspace_ends_exactly_at_stop(eager):
    assert bg.linspace(0, 1, 50, dtype="float64").tolist() == np.linspace(0, 1, 50).tolist()


def test_unique_tells_nans_apart_under_jit():
    x = np.array([1, np.nan, 0, -0.0, np.nan, 1], "bfloat16")
    for got, expected in zip(bg.jit(bg.unique_all)(x), np.unique_all(exact(x)), strict=True):
        np.testing.assert_array_equal(exact(got.numpy()), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: bg.cumulative_sum(x), ValueError, "cumulative_sum: axis may be left out only"),
        (lambda x: bg.cumulative_prod(x, axis=0, dtype="bool"), TypeError, "cumulative_prod: dtype"),
        (lambda x: bg.diff(x, n=-1), ValueError, "diff: n must not be negative"),
        (lambda x: bg.diff(x, append=x.T), ValueError, "diff: append must have shape"),
        (lambda x: bg.sort(x, axis=2), ValueError, "sort: axis 2"),
        (lambda x: bg.searchsorted(x, x), ValueError, "searchsorted: x1 must be 1-d"),
        (lambda x: bg.searchsorted(x[0], x, side="up"), ValueError, "searchsorted: side"),
        (lambda x: bg.searchsorted(x[0], x, sorter=[0]), ValueError, "searchsorted: sorter must have shape"),
        (lambda x: bg.tile(x, (-1,)), ValueError, "tile: a repetition must not be negative"),
        (lambda x: bg.roll(x, (1, 2)), ValueError, "roll: needs one shift"),
        (lambda x: bg.roll(x, 0.5), TypeError, "roll: shift must be an int"),
        (lambda x: bg.moveaxis(x, (0, 1), 0), ValueError, "moveaxis: needs a destination"),
        (lambda x: bg.meshgrid(x), ValueError, "meshgrid: tensors must be 1-d"),
        (lambda x: bg.broadcast_arrays(x, x.T), ValueError, "broadcast_arrays: shapes"),
        (lambda x: bg.repeat(x, [1, -1], axis=0), ValueError, "repeat: repeats must not be negative"),
        (lambda x: bg.repeat(x, [1, 1], axis=1), ValueError, "repeat: repeats must broadcast"),
        (lambda x: bg.eye(-1), ValueError, "eye: a length must not be negative"),
        (lambda x: bg.linspace(0, 1, 3, dtype="int32"), TypeError, "linspace: dtype must be a float"),
        (lambda x: bg.sign(x > 0), TypeError, "sign: needs"),
        (lambda x: bg.compile(bg.unstack, bg.Spec(("n",), "int8")), ValueError, "unstack: axis 0 must have a known"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(bg.zeros((2, 3)))
