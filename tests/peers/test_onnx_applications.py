"""Applications that were written for ONNX Runtime run unmodified on the drop-in, and give the same results."""

import importlib.util
import subprocess
import sys

import numpy as np
import onnx_applications
import pytest
from onnx_models import assert_close

pytestmark = pytest.mark.peers
DROP_IN = "brograph.onnx.runtime"


def run(application, runtime, folder, *arguments):
    out = folder / f"{runtime}.npz"
    command = [sys.executable, onnx_applications.__file__, application, runtime, out, *arguments]
    subprocess.run(command, check=True, timeout=1200)
    return dict(np.load(out))


@pytest.fixture(scope="module")
def speech_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    run("piper", "onnxruntime", folder)
    return folder / "onnxruntime.npz"


@pytest.mark.skipif(not importlib.util.find_spec("rapidocr_onnxruntime"), reason="it needs a Python before 3.13")
def test_rapidocr_reads_a_page(tmp_path):
    ours, theirs = run("rapidocr", DROP_IN, tmp_path), run("rapidocr", "onnxruntime", tmp_path)
    lines = [*onnx_applications.LINES, onnx_applications.LINES[0]]
    assert [each.replace(" ", "") for each in ours["texts"]] == [each.replace(" ", "") for each in lines]
    assert ours["texts"].tolist() == theirs["texts"].tolist()
    assert_close([ours["boxes"], ours["scores"]], [theirs["boxes"], theirs["scores"]], 1e-3)


def test_piper_speaks(tmp_path, speech_file):
    ours, theirs = run("piper", DROP_IN, tmp_path), np.load(speech_file)
    assert len(ours) == 2
    assert_close(ours.values(), theirs.values(), 1e-3)


def test_silero_finds_the_speech(tmp_path, speech_file):
    ours, theirs = (run("silero", runtime, tmp_path, speech_file) for runtime in (DROP_IN, "onnxruntime"))
    for rate in 16000, 8000:
        assert len(ours[f"spans{rate}"]) >= 2
        assert ours[f"spans{rate}"].tolist() == theirs[f"spans{rate}"].tolist()
        assert_close([ours[f"probabilities{rate}"]], [theirs[f"probabilities{rate}"]], 1e-3)
