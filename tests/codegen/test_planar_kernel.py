"""The channels-first convolution, in each of its forms and against guard pages."""

from unittest import mock

import numpy as np
import pytest
from graphs import Draw
from guards import guarded, guarded_runtime

import brograph as bg
from brograph.ir.passes import planes
from brograph.ir.primitives.convolutions.planar import planar


def whole(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


# The op, the image, the filters, the options, and how many taps Winograd's form takes at a time.
CASES = {
    "one output": (bg.conv2d, (2, 17, 37, 45), (1, 17, 3, 3), {"padding": 1}, 0),
    "pointwise": (bg.conv2d, (2, 5, 9, 11), (70, 5, 1, 1), {}, 0),
    "strided": (bg.conv2d, (1, 3, 23, 300), (7, 3, 5, 4), {"stride": (2, 3), "padding": (2, 1)}, 0),
    "skipping": (bg.conv2d, (1, 3, 12, 40), (5, 3, 1, 1), {"stride": 2}, 0),
    "many inputs": (bg.conv1d, (1, 200, 130), (80, 200, 3), {"dilation": 2}, 0),
    "grouped": (bg.conv2d, (2, 6, 8, 9), (9, 2, 3, 3), {"groups": 3, "padding": 3, "dilation": 2}, 0),
    "stencil": (bg.conv2d, (2, 3, 75, 133), (3, 1, 5, 3), {"groups": 3, "padding": (2, 9), "dilation": (1, 2)}, 0),
    "strided stencil": (bg.conv2d, (2, 3, 23, 48), (6, 1, 7, 4), {"groups": 3, "stride": 2, "padding": (8, 1)}, 0),
    "thin": (bg.conv2d, (1, 3, 2, 40), (5, 3, 7, 3), {"padding": (3, 1)}, 0),
    "thin stencil": (bg.conv2d, (2, 3, 1, 203), (3, 1, 3, 5), {"groups": 3, "padding": (4, 2)}, 0),
    "thin strided stencil": (bg.conv2d, (2, 3, 3, 90), (6, 1, 7, 7), {"groups": 3, "stride": 2, "padding": 3}, 0),
    "by taps": (bg.conv2d, (1, 80, 9, 21), (2, 80, 3, 3), {"padding": 1, "dilation": (2, 1)}, 0),
    "transposed by taps": (bg.conv_transpose2d, (1, 40, 5, 19), (40, 2, 2, 2), {"stride": 2}, 0),
    "tiles": (bg.conv2d, (1, 5, 19, 50), (6, 5, 3, 3), {"padding": 1}, 3),
    "chunks": (bg.conv1d, (2, 9, 5003), (10, 9, 11), {"padding": 15, "dilation": 3}, 4),
    "transposed": (bg.conv_transpose2d, (1, 4, 13, 21), (4, 3, 3, 3), {"stride": 2, "padding": 1}, 0),
    "gaps": (bg.conv_transpose2d, (1, 2, 5, 19), (2, 3, 2, 2), {"stride": 3, "output_padding": 1}, 0),
    "upsampling": (bg.conv_transpose1d, (1, 12, 333), (12, 6, 16), {"stride": 8, "padding": 4}, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_the_eager_convolution(case):
    op, image, filters, options, chunk = CASES[case]
    weight = bg.asarray(whole(*filters))

    def layer(x):
        return bg.relu(op(x + 1, weight, **options))

    spec = bg.Spec(("batch", image[1], *("height", "width")[: len(image) - 2]), "float32")
    with (
        mock.patch.object(planes, "cost_last", lambda _: 1e15),
        mock.patch.object(planes, "best_chunk", lambda _: chunk),
    ):
        program = bg.compile(layer, spec)
        assert "planar" in bg.dump(program, "planes")
    for at_end, shape in ((True, image), (False, (*image[:-1], 7))):
        x = whole(*shape)
        with bg.options(eager=True):
            expected = layer(bg.asarray(x)).numpy()
        results = []
        for threads in (1, 3):
            with guarded_runtime(at_end), bg.options(threads=threads):
                results.append(program(guarded(x, at_end)).numpy())
        np.testing.assert_array_equal(*results)
        np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-5 * expected.max() if chunk else 0)


@pytest.mark.parametrize("dilation", [3, 7])
def test_a_line_of_whole_vectors_is_cut_at_whole_vectors(dilation):
    x, weight = whole(1, 32, 8000), whole(32, 32, 7)
    program = bg.compile(lambda x: bg.conv1d(x, weight, padding=3 * dilation, dilation=dilation), x)
    assert "planar" in bg.dump(program, "planes")
    with bg.options(eager=True):
        expected = bg.conv1d(x, weight, padding=3 * dilation, dilation=dilation).numpy()
    np.testing.assert_allclose(program(x).numpy(), expected, rtol=0, atol=1e-5 * expected.max())


def forms(function, *shape):
    lines = bg.dump(bg.compile(function, bg.Spec(shape, "float32")), "planes").splitlines()
    return [name for line in lines for name in ("planar", "convolution") if f"{name}(" in line]


def test_an_image_one_pixel_wide_is_convolved_as_a_line():
    x, weight = whole(1, 64, 300, 1), whole(64, 64, 5, 1)
    program = bg.compile(lambda x: bg.conv2d(x, weight, padding=(2, 0)), x)
    assert "slides=((5, 1, 1, 2, 2),)" in bg.dump(program, "planes")
    with bg.options(eager=True):
        expected = bg.conv2d(x, weight, padding=(2, 0)).numpy()
    np.testing.assert_allclose(program(x).numpy(), expected, rtol=0, atol=1e-5 * expected.max())


def test_few_channels_come_first_and_many_last():
    def head(x):
        y = bg.relu(bg.conv_transpose2d(x, whole(24, 24, 2, 2), stride=2))
        return bg.conv_transpose2d(y, whole(24, 1, 2, 2), stride=2)

    def body(x):
        return bg.conv2d(bg.relu(bg.conv2d(x, whole(256, 256, 3, 3), padding=1)), whole(512, 256, 1, 1))

    assert forms(head, 1, 24, 120, 160) == ["planar"] * 2
    assert forms(body, 1, 256, 14, 14) == ["convolution"] * 2


def test_the_reference_of_tiles_takes_a_dilation_far_longer_than_the_line():
    tiled = next(each for each in planar.samples(Draw()) if each.attributes.matrices)
    x, weight = (whole(*each.shape) for each in tiled.operands)

    def result(dilation):
        slides = (tiled.attributes.slides[0]._replace(dilation=dilation, before=dilation),)
        return planar.reference(tiled.attributes._replace(slides=slides), x, weight)

    assert result(40).any()
    np.testing.assert_array_equal(result(2**40), result(40), strict=True)
