"""Convolutional networks stay channels-last, need no buffer of patches, and use Winograd's form where it pays."""

import re

import numpy as np
import pytest

import brograph as bg
from brograph.compiler.listing import kernel_summaries
from brograph.debug.profile import profile

RANDOM = np.random.default_rng(0)


def weight(*shape):
    return bg.asarray((RANDOM.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32))


def kernels(function, spec, *shapes):
    """Checks the compiled function against eager at each shape, and returns its kernels."""
    program = bg.compile(function, bg.Spec(spec, "float32"))
    for shape in shapes or [spec]:
        x = RANDOM.standard_normal(shape, np.float32)
        with bg.options(eager=True):
            expected = function(bg.asarray(x)).numpy()
        np.testing.assert_allclose(program(x).numpy(), expected, atol=3e-5)
    return kernel_summaries(program.graph)


def test_a_residual_block_is_its_products_and_one_padding():
    first, second, third, bias = weight(8, 3, 1, 1), weight(8, 8, 3, 3), weight(8, 8, 1, 1), weight(8)

    def block(x):
        x = bg.relu(bg.conv2d(x, first, bias))
        y = bg.relu(bg.conv2d(x, second, bias, padding=1))
        return bg.mean(bg.relu(x + bg.conv2d(y, third)), axis=(2, 3))

    assert [kernel.kind for kernel in kernels(block, (2, 3, 9, 7))] == ["matmul", "map", "matmul", "matmul", "rows"]


@pytest.mark.parametrize(("size", "padding"), [((14, 14), 1), ((9, 11), 0), ((7, 7), 1)])
def test_wide_fixed_filters_take_winograds_form(size, padding):
    filters, bias = weight(72, 70, 3, 3), weight(72)
    found = kernels(lambda x: bg.relu(bg.conv2d(x, filters, bias, padding=padding)), (2, 70, *size))
    assert [kernel.kind for kernel in found if kernel.kind != "map"] == ["to_tiles", "matmul", "from_tiles"]


def test_winograds_form_serves_every_size():
    filters = weight(64, 64, 3, 3)
    spec, shapes = ("batch", 64, "height", "width"), [(1, 64, 1, 1), (2, 64, 5, 13), (0, 64, 4, 4)]
    assert "from_tiles" in [
        kernel.kind for kernel in kernels(lambda x: bg.conv2d(x, filters, padding=1), spec, *shapes)
    ]


@pytest.mark.parametrize(("planes", "stride", "padding"), [(3, 1, 1), (2, 2, 0), (1, 1, 1)])
def test_the_planes_of_a_volume_take_winograds_form(planes, stride, padding):
    filters = weight(64, 48, planes, 3, 3)

    def convolve(x):
        return bg.conv3d(x, filters, stride=(stride, 1, 1), padding=(padding, 1, 1))

    found = kernels(convolve, ("batch", 48, "depth", 13, 10), (2, 48, 5, 13, 10), (1, 48, 2, 13, 10))
    assert "from_tiles" in [kernel.kind for kernel in found]


@pytest.mark.parametrize(("taps", "padding"), [(4, 1), (4, 0), (3, 1)])
def test_the_phases_of_a_transposed_convolution_take_winograds_form(taps, padding):
    filters = weight(192, 160, taps, taps)

    def enlarge(x):
        return bg.moveaxis(bg.conv_transpose2d(bg.moveaxis(x, -1, 1), filters, stride=2, padding=padding), 1, -1)

    assert "from_tiles" in [kernel.kind for kernel in kernels(enlarge, (3, 11, 14, 192))]


@pytest.mark.parametrize(("side", "is_tiled"), [(32, True), (4, False)])
def test_filters_that_change_take_winograds_form_only_for_many_pixels(side, is_tiled):
    x, filters = RANDOM.standard_normal((1, 64, side, side), np.float32), weight(64, 64, 3, 3)
    program = bg.compile(lambda x, filters: bg.conv2d(x, filters, padding=1), x, filters)
    assert ("from_tiles" in [kernel.kind for kernel in kernel_summaries(program.graph)]) == is_tiled
    with bg.options(eager=True):
        expected = bg.conv2d(x, filters, padding=1).numpy()
    np.testing.assert_allclose(program(x, filters), expected, atol=3e-5)


def test_a_deep_gradient_of_filters_is_summed_in_parts_of_the_image():
    # Whole numbers, whose sums are exact in any order.
    x, g = RANDOM.integers(-2, 3, (2, 3, 5, 36, 40)).astype(np.float32)

    def gradient(x, g):
        return bg.vjp(lambda w: bg.conv2d(x, w, padding=1), bg.zeros((5, 5, 3, 3)))[1](g)[0]

    program = bg.compile(gradient, x, g)
    assert re.search(r"matmul.*\[\d, 45, 5\]", bg.dump(program, "products"))
    with bg.options(eager=True):
        expected = gradient(x, g).numpy()
    np.testing.assert_array_equal(program(x, g), expected)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(10, 14), (3, 2), (7, 11)])
def test_the_gradient_of_resampling_is_gathered(mode, size):
    x, g = RANDOM.standard_normal((1, 2, 5, 7), np.float32), RANDOM.standard_normal((1, 2, *size), np.float32)
    g[0, 0, 0, 0] = np.nan

    def gradient(x, g):
        return bg.vjp(lambda x: bg.interpolate(x, size, mode=mode), x)[1](g)[0]

    fixed, symbolic = (bg.compile(gradient, each, g) for each in (x, bg.Spec((1, 2, "h", "w"), "float32")))
    assert "scatter" not in bg.dump(fixed, "kernels") and "scatter" in bg.dump(symbolic, "kernels")
    np.testing.assert_allclose(fixed(x, g), symbolic(x, g), atol=1e-5)


def test_standardized_values_are_computed_again_and_not_stored():
    def gradients(x, gain, g):
        return bg.vjp(lambda x, gain: bg.group_norm(x, 4, gain), x, gain)[1](g)

    image = bg.Spec((2, 32, 64, 64), "float32")
    text = bg.dump(bg.compile(gradients, image, weight(32), image), "kernels")
    assert "1, 1]  # stored in slot" in text and "64, 64]  # stored in slot" not in text


def test_few_channels_are_convolved_directly():
    filters = weight(16, 3, 3, 3)
    assert "to_tiles" not in [kernel.kind for kernel in kernels(lambda x: bg.conv2d(x, filters), (1, 3, 20, 20))]


@pytest.mark.parametrize("groups", [1, 4, 12])
def test_group_norm_between_convolutions_stays_channels_last(groups):
    first, second, gain, bias = weight(12, 3, 1, 1), weight(5, 12, 1, 1), weight(12), weight(12)

    def block(x):
        return bg.conv2d(bg.silu(bg.group_norm(bg.conv2d(x, first), groups, gain, bias)), second)

    kernels(block, ("batch", 3, "height", 9), (2, 3, 9, 9), (1, 3, 1, 9), (0, 3, 4, 9))
    text = bg.dump(block(bg.asarray(np.ones((2, 3, 9, 9), np.float32))), "short_runs")
    assert not re.search(r"permute.*\[2, (12, 9, 9|9, 9, 12)\]", text)
    # The pixels are summed for each channel, and together with the channels only where all of those form one group.
    assert ("axes=(1, 2, 4)" in text) == (groups == 1)


@pytest.mark.parametrize("reduce", [bg.sum, bg.max, bg.mean])
def test_a_reduction_that_ends_on_a_short_axis_is_done_in_two_steps(reduce):
    def centre(x):
        return x - reduce(x, axis=(1, 3, 4), keepdims=True)

    x = bg.asarray(RANDOM.integers(-9, 9, (2, 70, 5, 1, 3)).astype(np.float32))
    np.testing.assert_allclose(
        centre(x).numpy(), x.numpy() - getattr(np, reduce.__name__)(x.numpy(), (1, 3, 4), keepdims=True), atol=1e-6
    )
    assert bg.dump(centre(x), "short_runs").count("reduce(") == 2


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: bg.max_pool2d(x, 3, stride=2, padding=1),
        lambda x: bg.avg_pool2d(x, 2),
        lambda x: bg.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: bg.upfirdn2d(x, np.float32([1, 3, 3, 1]) / 8, up=2, padding=(2, 1, 2, 1)),
    ],
)
def test_an_image_that_comes_and_goes_with_its_channels_last_keeps_them_there_both_ways(layer):
    def loss(x):
        return bg.sum(bg.sin(bg.moveaxis(layer(bg.moveaxis(x, -1, 1)), 1, -1)))

    shape = (2, 10, 12, 19)
    assert kernels(bg.grad(loss), shape)
    program = bg.compile(bg.grad(loss), bg.Spec(shape, "float32"))
    for kernel in profile(program, np.ones(shape, np.float32), seconds=0).kernels:
        assert kernel.bytes < 1024 or all(output.endswith(" 19]") for output in kernel.outputs)
