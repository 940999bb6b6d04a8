"""Ops that are composed from others: each compiles, saves, loads and gives the right values with no eager op."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_cases import CASES, ML, forest
from onnx_models import assert_close, one_node, random, run_saved

import brograph as bg
from brograph.onnx import load


@pytest.mark.parametrize(("proto", "x", "expected"), CASES)
def test_a_saved_program_gives_the_right_values(proto, x, expected, tmp_path):
    assert_close(run_saved(load(proto).compile(), tmp_path, x), expected)


@pytest.mark.parametrize(
    ("x", "updates", "expected"),
    [
        (np.float32([1, 5, 3e38]), [2, 6, 3e38], [3, 5, 3e38]),
        (np.int8([-1, 5, 127]), [-1, -2, 127], [-2, 5, 127]),
        (np.int64([1, 5, 2**63 - 1]), [1, 2, 2**63 - 2], [1, 5, 2**63 - 2]),
    ],
)
def test_a_scattered_mean_does_not_overflow(x, updates, expected):
    inputs = [x, [0, 0, 2], np.array(updates, x.dtype)]
    proto, _ = one_node("ScatterElements", inputs, opset=29, symbolic=[0], reduction="mean")
    np.testing.assert_array_equal(load(proto).compile()(x)[0].numpy(), np.array(expected, x.dtype), strict=True)


def zipped(key, **labels):
    proto, x = one_node(ML + "ZipMap", [random(3, 2)], symbolic=[0], **labels)
    row = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    proto.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(row))
    return proto, x


def test_a_zip_map_gives_the_probabilities():
    proto, x = zipped(TensorProto.INT64, classlabels_int64s=[4, 2])
    model = load(proto)
    assert_close(model.compile()(x), [x])
    assert model.outputs[0].shape == ("n0", 2)


def test_labels_that_are_strings_are_refused():
    with pytest.raises(bg.FormatError, match="ZipMap with labels of type STRING"):
        load(zipped(TensorProto.STRING, classlabels_strings=["no", "yes"])[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_truenodeids": [9, 0, 3, 0, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_featureids": [0]}, "nodes_featureids must have 6 entries"),
        ({"nodes_featureids": [2, 0, 0, 0, 0, 0]}, "reads the feature 2, but there are 2"),
        ({"nodes_nodeids": [0] * 6}, "an id of its own"),
        ({"target_ids": [0, 0, 0, 1]}, "not for 1 targets"),
    ],
)
def test_a_damaged_tree_is_refused(damage, message):
    attributes = forest("target", [0] * 4, [1, 2, 3, 4], n_targets=1) | damage
    proto, x = one_node(ML + "TreeEnsembleRegressor", [random(3, 2)], **attributes)
    with pytest.raises((ValueError, IndexError), match=message):
        load(proto)(x)[0].numpy()
