"""RoiAlign, against ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_close, one_node, random

import brograph as bg
from brograph.onnx import load

IMAGES = random(2, 3, 5, 4)
# Inside, over the edges, smaller than a pixel, reversed, and with far more samples than the image has pixels.
REGIONS = np.array([[1, 1, 6, 9], [-5, -3, 13, 15], [2, 3, 2.5, 3.25], [6, 7, 1, 2], [-170, -101, 90, 120]], np.float32)
IMAGE_OF_REGION = np.array([1, 0, 0, 1, 1])
OPTIONS = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}


@pytest.mark.parametrize(
    ("mode", "ratio", "coordinates"),
    [
        ("avg", 0, "half_pixel"),
        ("max", 0, "output_half_pixel"),
        ("avg", 2, "output_half_pixel"),
        ("max", 1, "half_pixel"),
    ],
)
def test_regions_of_any_size_are_pooled_natively(mode, ratio, coordinates):
    options = OPTIONS | {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
    proto, x = one_node("RoiAlign", [IMAGES, REGIONS, IMAGE_OF_REGION], symbolic=(0, 2), **options)
    eager_ops = bg.stats().eager_ops
    assert_close(load(proto).compile()(x), ReferenceEvaluator(proto).run(None, {"x0": x}))
    assert bg.stats().eager_ops == eager_ops


def test_before_opset_16_regions_are_not_shifted():
    inputs = [IMAGES, REGIONS[:3], IMAGE_OF_REGION[:3]]
    old, x = one_node("RoiAlign", inputs, opset=10, **OPTIONS)
    new, _ = one_node("RoiAlign", inputs, coordinate_transformation_mode="output_half_pixel", **OPTIONS)
    with bg.options(eager=True):
        assert_close(load(old)(x), ReferenceEvaluator(new).run(None, {"x0": x}))


@pytest.mark.parametrize("regions", [[], [[0, 0, np.inf, 3]], [[np.nan, 0, 2, 3]], [[-1e30, -1e30, 1e30, 1e30]]])
def test_missing_and_boundless_regions_give_zeros(regions):
    regions = np.array(regions, np.float32).reshape(-1, 4)
    proto, x = one_node("RoiAlign", [IMAGES, regions, IMAGE_OF_REGION[: len(regions)]], **OPTIONS)
    with bg.options(eager=True):
        assert_close(load(proto)(x), [np.zeros((len(regions), 3, 2, 3), np.float32)])


def test_a_region_of_a_missing_image_is_refused():
    proto, x = one_node("RoiAlign", [IMAGES, REGIONS[:1], np.array([2])], sampling_ratio=1)
    with bg.options(eager=True), pytest.raises(IndexError):
        load(proto)(x)[0].numpy()
