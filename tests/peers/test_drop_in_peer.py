"""What the drop-in is held to is what ONNX Runtime does."""

import dataclasses
import importlib.util
from pathlib import Path

import pytest
from drop_in_cases import CHECKS, described

from brograph.onnx import runtime

pytestmark = pytest.mark.peers
# A known difference: we report the file's name for this length, and ONNX Runtime finds its value as it optimises.
FOUND_BY_FOLDING = {"LSTMhn_dim_1": 1}


@pytest.fixture
def ort():
    import onnxruntime

    return onnxruntime


@pytest.mark.parametrize("check", CHECKS)
def test_onnx_runtime_passes_the_same_checks(ort, check):
    check(ort)


def test_names_enums_and_defaults_are_onnx_runtimes(ort):
    assert set(runtime.__all__) <= set(dir(ort))
    for name in "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder":
        for member in getattr(runtime, name):
            assert int(getattr(getattr(ort, name), member.name)) == member
    for name in "SessionOptions", "RunOptions":
        ours, theirs = getattr(runtime, name)(), getattr(ort, name)()
        for field in (each.name for each in dataclasses.fields(ours) if each.init):
            value = getattr(theirs, field)
            assert getattr(ours, field) == getattr(value, "value", value)


@pytest.mark.parametrize("package", ["rapidocr_onnxruntime", "silero_vad"])
def test_deployed_files_are_described_alike(ort, package):
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    files = sorted(Path(spec.origin).parent.rglob("*.onnx"))
    assert files
    for file in files:
        ours, theirs = runtime.InferenceSession(file), ort.InferenceSession(file)
        assert described(ours.get_inputs()) == described(theirs.get_inputs()), file.name
        outputs = described(ours.get_outputs())
        for _, _, shape in outputs:
            shape[:] = [FOUND_BY_FOLDING.get(length, length) for length in shape]
        assert outputs == described(theirs.get_outputs()), file.name
        meta = vars(ours.get_modelmeta())
        assert meta == {name: getattr(theirs.get_modelmeta(), name) for name in meta}
