"""ONNX Runtime gives the values that the default tests expect, and ours on what its own tools write."""

import pytest
from onnx_cases import CASES
from onnx_models import assert_close

pytestmark = pytest.mark.peers


def session(model, is_signed=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # This makes weights unsigned, and no kernel takes those with signed activations.
    options.add_session_config_entry("session.x64quantprecision", "0" if is_signed else "1")
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(("proto", "x", "expected"), CASES)
def test_the_expected_values_are_its_own(proto, x, expected):
    assert_close(session(proto, x.dtype == "int8").run(None, {"x0": x}), expected)
