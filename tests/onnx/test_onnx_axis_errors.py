import numpy as np
import onnx
import pytest

from brograph.onnx import load


def test_a_node_with_an_axis_out_of_range_raises_a_value_error(tmp_path):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    model = onnx.parser.parse_model(header + "g (float[3] x) => (float[3] y) { y = Softmax <axis = 4> (x) }")
    onnx.save(model, tmp_path / "model.onnx")

    with pytest.raises(ValueError, match="axis 4 is out of range"):
        load(tmp_path / "model.onnx")(np.ones(3, np.float32))
