"""The pooling kernel at the edges of its vectors, bands and pieces, in both layouts."""

import numpy as np
import pytest
from test_kernels import assert_gives, target, whole  # noqa: F401

import brograph as bg
from brograph.compiler.listing import stage_text
from brograph.ir.text import parse_graph


def windows(x, size, stride, pads, fill):
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))[:, :, :: stride[0], :: stride[1]]


WINDOWS = [((3, 3), (2, 2), [(1, 1), (0, 1)]), ((2, 5), (1, 1), [(0, 1), (2, 2)]), ((1, 7), (1, 6), [(0, 0), (3, 3)])]
SHAPES = [(1, 2, 2), (3, 5, 7), (17, 9, 33), (70, 3, 70), (2, 2, 2100), (1, 300, 4)]


def check(size, stride, pads, is_last, dtype):
    def pooled(x):
        y = bg.max_pool2d(bg.moveaxis(x, -1, 1) if is_last else x, size, stride=stride, padding=pads)
        return bg.moveaxis(y, 1, -1) if is_last else y

    def laid(x):
        return np.moveaxis(x, 1, -1) if is_last else x

    program = bg.compile(pooled, bg.Spec((2, "a", "b", "c"), dtype))
    assert [kernel for kernel in ("pool", "turned") if f"bg_{kernel}_" in bg.dump(program, "llvm")] == ["pool"]
    for shape in SHAPES:
        x = np.random.default_rng(shape).integers(-120, 120, (2, *shape)).astype(dtype)
        assert_gives(program, [laid(x)], laid(windows(x, size, stride, pads, -128).max(axis=(4, 5))))


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("is_last", [False, True])
def test_each_width_of_vector(is_last):
    check(*WINDOWS[0], is_last, "float32")


@pytest.mark.parametrize("dtype", ["float64", "int8"])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("size, stride, pads", WINDOWS)
def test_each_kind_of_window(size, stride, pads, is_last, dtype):
    check(size, stride, pads, is_last, dtype)


def test_a_mean_with_uneven_padding_and_an_epilogue_for_each_channel():
    size, stride, pads = WINDOWS[1]
    x, scale = whole(2, 5, 9, 13), whole(5, 1, 1)
    program = bg.compile(
        lambda x: bg.avg_pool2d(x, size, stride=stride, padding=pads, count_include_pad=False) * scale, x
    )
    assert_gives(program, [x], np.nanmean(windows(x, size, stride, pads, np.nan), axis=(4, 5)) * scale, 1e-6)


def test_nan_and_subnormals_survive():
    x = np.full((1, 1, 1, 40), 1e-41, np.float32)
    x[..., 20] = np.nan
    expected = x.copy()
    expected[..., 19:22] = np.nan
    np.testing.assert_array_equal(bg.max_pool2d(x, 3, stride=1, padding=1).numpy(), expected)


def test_bools_are_refused():
    with pytest.raises(TypeError, match=r"^max_pool2d: "):
        bg.max_pool2d(np.ones((1, 4, 4), bool), 2)


WIDE_POOL = """\
%x = input() : float32[2, 40]
%0 = pooling(%x, combine="maximum", down=(2, 1, {dilation}, 0, 0), across=(33, 4, 1, 2, {after}))
return %0
"""


def test_a_wide_pool_may_have_no_window():
    assert "float32[0, 3]" in stage_text(parse_graph(WIDE_POOL.format(dilation=2, after=0)), "kernels")


def test_negative_padding_is_refused():
    with pytest.raises(ValueError, match="negative padding"):
        parse_graph(WIDE_POOL.format(dilation=1, after=-1))
