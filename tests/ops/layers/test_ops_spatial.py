"""Padding, pooling, resampling and the shuffles, with their gradients."""

import itertools
from functools import partial

import image_references as references
import numpy as np
import pytest
from image_references import assert_gradients
from op_harness import ALL, assert_matches, check, draw

import brograph as bg

NUMPY_MODES = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}
IMAGE = draw((2, 3, 7, 10))
WIDE = IMAGE.astype(np.float64)


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_pad_by_more_than_the_axis_holds(mode):
    op = partial(bg.pad, pad=(9, 2, 0, 5, 2, 1), mode=mode)
    reference = partial(np.pad, pad_width=[(0, 0), (2, 1), (0, 5), (9, 2)], mode=NUMPY_MODES[mode])
    check(op, reference, draw((2, 1, 3, 4)))
    with bg.options(eager=True):
        assert_gradients(op, reference, draw((2, 1, 3, 4), "float64"))


@pytest.mark.parametrize("dtype", ALL)
def test_moving_values_takes_any_dtype(dtype, eager):
    x = draw((1, 4, 2, 3), dtype)
    check(lambda x: bg.pad(x, (1, 2), value=1), lambda x: np.pad(x, [(0, 0)] * 3 + [(1, 2)], constant_values=1), x)
    check(lambda x: bg.interpolate(x, scale_factor=2), lambda x: x.repeat(2, 2).repeat(2, 3), x)
    check(lambda x: bg.unfold(x, 1), lambda x: x.reshape(1, 4, 6), x)
    check(lambda x: bg.pixel_unshuffle(bg.pixel_shuffle(x, 2), 2), lambda x: x, x)


def test_negative_widths_crop():
    assert bg.pad([[1, 2, 3], [4, 5, 6]], (-1, 2, 1, -1), value=9).tolist() == [[9, 9, 9, 9], [2, 3, 9, 9]]
    assert bg.pad([1, 2, 3], (-1, -2)).shape == (0,)


def test_zeros_that_were_padded_win_a_pool():
    assert bg.max_pool2d(bg.pad([[[-4.0, -2.0]]], (1, 1)), (1, 2)).tolist() == [[[0, 0]]]


@pytest.mark.parametrize(("size", "stride", "dilation"), [(3, 2, 1), (2, 3, 2), (5, 2, 3), (9, 1, 1), (4, 4, 2)])
def test_unfold_is_a_convolution_by_the_identity(size, stride, dilation):
    options = {"stride": (1, stride), "padding": (1, 2), "dilation": (1, dilation)}
    identity = np.eye(3 * 2 * size).reshape(-1, 3, 2, size)

    def reference(x):
        return references.conv(x, identity, **options).reshape(2, len(identity), -1)

    op = partial(bg.unfold, kernel_size=(2, size), **options)
    check(op, reference, IMAGE)
    assert_gradients(op, reference, WIDE)


def check_max_pool(x, size, **options):
    values, indices = bg.max_pool2d(x, size, return_indices=True, **options)
    expected = references.max_pool2d(x, size, **options)
    assert_matches(values, expected[0], x.dtype.name)
    assert_matches(indices, expected[1], "int64")


@pytest.mark.parametrize(
    ("size", "stride", "ceil_mode"), list(itertools.product((1, 2, 3, 4), (1, 2, 3), (False, True)))
)
def test_every_window_of_the_pools(size, stride, ceil_mode, eager):
    for padding, x in itertools.product(range(size // 2 + 1), (IMAGE, IMAGE[0, :, :4, :5])):
        options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        check_max_pool(np.round(x), size, **options)
        check_max_pool(IMAGE, size, dilation=(1, 2), **options)
        for counted in (False, True):
            bound = {"kernel_size": size, "count_include_pad": counted, **options}
            check(partial(bg.avg_pool2d, **bound), partial(references.avg_pool2d, **bound), x)


@pytest.mark.parametrize("size", [3, 5])
def test_compiled_pools_and_their_gradients(size):
    options = {"stride": 2, "padding": 1, "ceil_mode": True}
    x = np.round(IMAGE)
    x[0, 0, :4], x[1, 1, 3, 4] = -np.inf, np.nan
    check_max_pool(x, size, **options)
    winners = references.max_pool2d(x, size, **options)[1].reshape(6, -1)
    wins = np.array([np.bincount(plane, minlength=70) for plane in winners]).reshape(x.shape)
    assert_matches(bg.grad(lambda x: bg.max_pool2d(x, size, **options).sum())(bg.asarray(x)), wins, "float32")
    pair = [partial(pool, kernel_size=size, **options) for pool in (bg.avg_pool2d, references.avg_pool2d)]
    check(*pair, IMAGE.astype("float16"))
    assert_gradients(*pair, WIDE)


def test_ceil_mode_lets_the_only_window_overhang(eager):
    assert bg.avg_pool2d([[[1.0, 2.0]]], (1, 3), ceil_mode=True).tolist() == [[[1.5]]]


@pytest.mark.parametrize("size", [1, (7, 5), (3, 4), (1, 3), (9, 20)])
def test_adaptive_pool(size):
    pair = [partial(pool, output_size=size) for pool in (bg.adaptive_avg_pool2d, references.adaptive_avg_pool2d)]
    check(*pair, IMAGE)
    with bg.options(eager=True):
        assert_gradients(*pair, WIDE)


MODES = [
    *({"mode": mode} for mode in ("nearest", "nearest-exact", "nearest-even", "bilinear", "bicubic")),
    *({"mode": mode, "align_corners": True} for mode in ("nearest-even", "bilinear")),
    {"mode": "bicubic", "align_corners": True, "cubic_a": -0.5},
]


def resamplers(**options):
    return partial(bg.interpolate, **options), partial(references.interpolate, **options)


@pytest.mark.parametrize("options", MODES, ids=str)
def test_interpolate(options):
    check(*resamplers(size=(12, 4), **options), IMAGE)
    with bg.options(eager=True):
        for wanted in ({"size": (1, 41)}, {"size": (7, 5)}, {"scale_factor": (1.1, 0.7)}, {"scale_factor": 3}):
            check(*resamplers(**wanted, **options), WIDE)
            assert_gradients(*resamplers(**wanted, **options), WIDE)


def test_interpolate_signals_and_volumes():
    check(*resamplers(scale_factor=1.7, mode="linear"), draw((2, 3, 19), "bfloat16"))
    check(*resamplers(size=(5, 2, 7), mode="trilinear"), draw((1, 2, 3, 4, 3)))


@pytest.mark.parametrize("order", ["chw", "hwc"])
def test_pixel_shuffle(order):
    x = draw((2, 12, 3, 5))
    fine = np.zeros((2, 3, 6, 10))
    for c, i, j in np.ndindex(3, 2, 2):
        fine[:, c, i::2, j::2] = x[:, (c * 2 + i) * 2 + j if order == "chw" else (i * 2 + j) * 3 + c]
    assert_matches(bg.pixel_shuffle(x, 2, order=order), fine, "float32")
    assert_matches(bg.pixel_unshuffle(fine, 2, order=order), x, "float64")


@pytest.mark.parametrize("mode", ["replicate", "constant"])
def test_convex_upsample(mode):
    def reference(x, logits):
        weights = np.exp(logits.reshape(2, 3, 3, 2, 2, 7, 10))
        weights /= weights.sum((1, 2), keepdims=True)
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], NUMPY_MODES[mode])
        around = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return np.einsum("nabijhw,nchwab->nchiwj", weights, around).reshape(2, 3, 14, 20)

    op = partial(bg.convex_upsample, pad_mode=mode)
    check(op, reference, IMAGE, draw((2, 36, 7, 10)))
    with bg.options(eager=True):
        assert_gradients(op, reference, WIDE, draw((2, 36, 7, 10), "float64"))


# Functions of an x of shape (1, 4, height, width).
SYMBOLIC = {
    "pad to a multiple": lambda x: bg.pad(x, (0, -x.shape[3] % 4, 1, 0), mode="reflect"),
    "pad or crop": lambda x: bg.pad(x, (0, 5 - x.shape[3]), value=2),
    "unfold": lambda x: bg.unfold(x, 3, stride=2, padding=1),
    "max pool": lambda x: bg.max_pool2d(x, 3, stride=2, padding=1, ceil_mode=True, return_indices=True)[1] * x.max(),
    "dilated max pool": lambda x: bg.max_pool2d(x, 3, stride=1, padding=1, dilation=(1, 2)),
    "average pool": lambda x: bg.avg_pool2d(x, 4, stride=3, padding=2, ceil_mode=True),
    "adaptive pool": lambda x: bg.adaptive_avg_pool2d(x, (3, 4)) + bg.adaptive_avg_pool2d(x, (1, None)).sum(),
    "to a size": lambda x: bg.interpolate(x, (6, x.shape[2] + 1), mode="bicubic"),
    "by a factor": lambda x: bg.interpolate(x, scale_factor=(1.1, 2), mode="bilinear"),
    "nearest": lambda x: bg.interpolate(x, scale_factor=(1.25, 1.5)),
    "shuffles": lambda x: bg.pixel_unshuffle(bg.pixel_shuffle(x, 2), 2, order="hwc"),
    "convex": lambda x: bg.convex_upsample(x, bg.repeat(x, 9, axis=1)),
}


def check_symbolic(function):
    program = bg.compile(function, bg.Spec((1, 4, "height", "width"), "float32"))
    for lengths in ((1, 3), (6, 7), (11, 4)):
        x = draw((1, 4, *lengths), low=-1, high=1)
        with bg.options(eager=True):
            expected = function(bg.asarray(x)).numpy()
        assert_matches(program(x), expected, "float32")


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_lengths_give_what_known_ones_do(name):
    check_symbolic(SYMBOLIC[name])
    with bg.options(eager=True):
        check_symbolic(bg.grad(lambda x: bg.sin(SYMBOLIC[name](x)).mean()))


def test_an_axis_that_turns_out_to_keep_its_length_is_left_as_it_is(eager):
    program = bg.compile(lambda x: bg.interpolate(x, 3, mode="linear"), bg.Spec((1, 1, "length"), "float32"))
    assert program(np.array([[[1, np.inf, 2]]], np.float32)).tolist() == [[[1, np.inf, 2]]]


def test_a_factor_whose_rounding_decides_a_symbolic_length_is_refused():
    assert bg.interpolate(draw((1, 1, 90)), scale_factor=0.7).shape == (1, 1, 62)
    with pytest.raises(ValueError, match=r"give a size, such as length \* 7 // 10"):
        bg.compile(lambda x: bg.interpolate(x, scale_factor=0.7), bg.Spec((1, 1, "length"), "float32"))


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "a pair of widths", lambda: bg.pad(IMAGE, (1, 2, 3))),
        (ValueError, "a pair of widths", lambda: bg.pad(IMAGE, (1,) * 10)),
        (ValueError, "mode must be one of", lambda: bg.pad(IMAGE, (1, 1), mode="edge")),
        (ValueError, "crop more than", lambda: bg.pad(IMAGE, (-11, 5))),
        (ValueError, "negative width", lambda: bg.pad(IMAGE, (-1, 1), mode="reflect")),
        (ValueError, "takes a value", lambda: bg.pad(IMAGE, (1, 1), mode="circular", value=1)),
        (ValueError, "an empty axis", lambda: bg.pad(IMAGE[..., :0], (1, 0), mode="replicate")),
        (ValueError, "300 does not fit uint8", lambda: bg.pad(draw((3,), "uint8"), (1, 1), value=300)),
        (ValueError, "spans 8 does not fit", lambda: bg.unfold(IMAGE, 8)),
        (ValueError, "kernel_size must be at least 1", lambda: bg.max_pool2d(IMAGE, 0)),
        (ValueError, "at most half", lambda: bg.max_pool2d(IMAGE, 3, padding=2)),
        (ValueError, "no element", lambda: bg.max_pool2d(IMAGE[..., :2], 2, padding=1, dilation=3)),
        (ValueError, "does not fit", lambda: bg.avg_pool2d(IMAGE, 9, stride=2, ceil_mode=True)),
        (ValueError, "must not be empty", lambda: bg.avg_pool2d(IMAGE[..., :0], 2, padding=1)),
        (TypeError, "must be a float", lambda: bg.avg_pool2d(IMAGE.astype(int), 2)),
        (ValueError, "output_size must be at least 1", lambda: bg.adaptive_avg_pool2d(IMAGE, (2, 0))),
        (ValueError, "exactly one of", lambda: bg.interpolate(IMAGE)),
        (ValueError, "exactly one of", lambda: bg.interpolate(IMAGE, 3, scale_factor=2)),
        (ValueError, "1 spatial axes", lambda: bg.interpolate(IMAGE, 3, mode="linear")),
        (ValueError, "align_corners", lambda: bg.interpolate(IMAGE, 3, align_corners=True)),
        (ValueError, "at least 1", lambda: bg.interpolate(IMAGE, scale_factor=0.1)),
        (ValueError, "positive and finite", lambda: bg.interpolate(IMAGE, scale_factor=np.nan)),
        (ValueError, "must divide the channels", lambda: bg.pixel_shuffle(IMAGE, 2)),
        (ValueError, "must divide the height", lambda: bg.pixel_unshuffle(IMAGE, 2)),
        (ValueError, "at least 1", lambda: bg.pixel_shuffle(IMAGE, 0)),
        (ValueError, "for a whole r", lambda: bg.convex_upsample(IMAGE, draw((2, 18, 7, 10)))),
    ],
)
def test_refusals(error, words, call):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolating_many_channels_in_one_pass(mode):
    x = draw((2, 17, 3, 5))
    for wanted in ({"size": (7, 4)}, {"scale_factor": 2}):
        check(*resamplers(mode=mode, **wanted), x)
        assert_gradients(*resamplers(mode=mode, **wanted), x[:1, :, :2, :2].astype(np.float64))
    doubled = bg.compile(lambda x: bg.interpolate(x, scale_factor=2, mode=mode), bg.Spec((2, 17, "h", "w"), x.dtype))
    assert_matches(doubled(x), resamplers(mode=mode, scale_factor=2)[1](x), "float32")
