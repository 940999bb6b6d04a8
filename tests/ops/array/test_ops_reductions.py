import warnings

import numpy as np
import pytest
from op_harness import ALL, FLOATS, assert_matches, check, draw

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")


def result_dtype(name, dtype):
    if name in ("any", "all"):
        return "bool"
    if name in ("count_nonzero", "argmax", "argmin"):
        return "int64"
    if dtype in FLOATS or name in ("max", "min"):
        return dtype
    if name in ("sum", "prod"):
        return "uint64" if dtype == "uint64" else "int64"
    return "float32"


def compare(name, x, **options):
    ours, theirs = (lambda x, module=module: getattr(module, name)(x, **options) for module in (bg, np))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        check(ours, theirs, x, dtype=result_dtype(name, x.dtype.name))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "count_nonzero"])
def test_reductions(name):
    for dtype in ALL:
        for axis, keepdims in [(None, False), (-1, False), ((2, 0), True), ((), False)]:
            compare(name, draw((2, 3, 4), dtype, -2, 2), axis=axis, keepdims=keepdims)
    compare(name, draw(()))
    compare(name, draw((0, 3)), axis=1)
    compare(name, np.float32([[1, np.nan], [0, 2]]), axis=1)
    if name not in ("max", "min"):
        compare(name, draw((3, 0)), axis=1)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_first_extreme_or_nan_wins(name):
    for dtype in ALL:
        for axis, keepdims in [(None, False), (None, True), (0, False), (-1, True)]:
            compare(name, draw((5, 3, 9), "int8", 0, 2).astype(dtype), axis=axis, keepdims=keepdims)
    compare(name, np.float32([[np.inf, np.nan, -np.inf, np.nan], [-np.inf] * 4, [np.inf] * 4]), axis=1)
    compare(name, draw(()))


def test_methods_take_the_axis_by_position():
    x = draw((3, 5))
    for name in ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"]:
        result = getattr(bg.asarray(x), name)(1, keepdims=True)
        assert_matches(result, getattr(x, name)(1, keepdims=True), result_dtype(name, "float32"))


def test_sums_accumulate_wide():
    assert_matches(bg.sum(np.full(300, 100, "int8")), 30000, "int64")
    assert_matches(bg.sum(np.ones(4096, "bfloat16")), 4096, "bfloat16")
    assert_matches(bg.mean(np.full(100, 6e4, "float16")), 6e4, "float16")
    assert_matches(bg.sum(np.full(100, 6e4, "float16"), dtype="float32"), 6e6, "float32")


def test_variance_correction():
    x = draw((4, 3))
    check(lambda x: bg.var(x, axis=0, correction=1.5), lambda x: np.var(x, axis=0, ddof=1.5), x)
    for correction in (4, 5):
        assert_matches(bg.var(x, axis=0, correction=correction), [np.nan] * 3, "float32")


@pytest.mark.parametrize("mask_shape", [(3, 5, 4), (3, 5, 1), (4,), ()])
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_masked_mean_ignores_what_is_masked(mask_shape, axis):
    mask = draw(mask_shape, "bool")
    everywhere = np.broadcast_to(mask, (3, 5, 4))
    for dtype in FLOATS:
        x = np.where(everywhere, draw((3, 5, 4)), np.nan).astype(dtype)
        check(
            lambda x: bg.masked_mean(x, mask, axis=axis),
            lambda x: np.nansum(x, axis) / np.maximum(everywhere.sum(axis), 1),
            x,
        )


def test_masked_mean_of_nothing_is_zero():
    assert_matches(bg.masked_mean([[1.0, 2.0], [3.0, 5.0]], [[False], [True]], axis=1), [0, 4], "float32")
    assert_matches(bg.masked_mean(bg.ones((2, 0)), True, axis=1, keepdims=True), [[0], [0]], "float32")


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [0, 3, 9])
def test_topk_orders_equals_by_index(largest, k):
    ranks = draw((2, 9, 3), "int8", 0, 1)
    order = np.argsort(-ranks if largest else ranks, axis=1, kind="stable")[:, :k]
    for dtype in ALL:
        values, indices = bg.topk(ranks.astype(dtype), k, axis=1, largest=largest)
        assert_matches(indices, order, "int64")
        assert_matches(values, np.take_along_axis(ranks, order, 1), dtype)


def test_topk_ranks_nan_highest():
    x = [1.0, np.nan, np.inf, np.nan]
    assert bg.topk(x, 4)[1].tolist() == [1, 3, 2, 0]
    assert bg.topk(x, 4, largest=False)[1].tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint16", "int64", "uint64"])
def test_topk_by_heap_and_by_sorting_agree_with_a_stable_sort(dtype, largest):
    rng = np.random.default_rng(0)
    program = bg.compile(
        lambda x, wanted: bg.topk(x, wanted.shape[0], largest=largest)[1],
        bg.Spec((3, "length"), dtype),
        bg.Spec(("k",), "bool"),
    )
    for length, k in [(1, 1), (47, 47), (48, 6), (96, 96), (333, 41), (333, 42), (1000, 1), (1000, 1000)]:
        # Any bits at all, a few values many times over, and values that differ only in their lowest byte.
        x = rng.integers(0, 256, (3, length * np.dtype(dtype).itemsize), np.uint8).view(dtype)
        few = [np.nan, -np.inf, np.inf, 0.0, -0.0, 1e-40] if "float" in dtype else [0, 1, np.iinfo(dtype).min]
        x[1], x[2] = rng.choice(np.array(few, dtype), length), rng.integers(0, 100, length)
        rising = np.argsort(x[:, ::-1] if largest else x, kind="stable")
        expected = length - 1 - rising[:, ::-1] if largest else rising
        np.testing.assert_array_equal(program(x, np.zeros(k, bool)).numpy(), expected[:, :k])
