"""`--matmul-precision` and `--quantize` on the commands, and what `check` reports of them."""

import json

import numpy as np
import onnx
import pytest

import brograph.onnx
from brograph import options
from brograph.compiler import planner

MODEL = """\
import numpy as np
import brograph as bg

random = np.random.default_rng(0)
W, V = (random.standard_normal((64, 64), "float32") for _ in range(2))
V[:, 0] *= 1000


def block(x):
    hidden = bg.linear(x, W)
    return bg.linear(hidden * (bg.arange(64) > 0), V)
"""
BLOCK = ("wide.py:block", "--input", "x=float32[8,64]")


@pytest.fixture(autouse=True)
def model(command, tmp_path, monkeypatch):
    (tmp_path / "wide.py").write_text(MODEL)
    monkeypatch.setattr(planner, "short_widths", lambda target: (16,))


@pytest.mark.parametrize(("flags", "usual"), [(("--quantize", "q8_0"), 1e-2), (("--matmul-precision", "high"), 1e-4)])
def test_check_reports_the_error_and_the_product_that_adds_most(command, flags, usual):
    report = json.loads(command("check", *BLOCK, *flags, "--json").out)
    (output,), (worst, other) = report["outputs"], report["products"]
    assert (worst["source"][1], other["source"][1]) == (11, 10)
    assert usual / 5 < other["relative"] < usual < worst["relative"] / 5
    assert output["relative"] == pytest.approx(worst["relative"], rel=0.2)
    outcome = command("check", *BLOCK, *flags)
    assert not outcome.status and "Of 2 products, these add the most" in outcome.out and "wide.py:11" in outcome.out


def test_an_artifact_records_its_options_and_keeps_them(command):
    command("compile", *BLOCK, "--matmul-precision", "high", "-o", "high.bgx")
    assert "Compiled with matmul_precision=high" in command("info", "high.bgx").out
    assert "short_matmul" in command("ir", "high.bgx", "--input", "x=float32[8,64]", "--stage", "shorts").out
    assert "short_matmul" not in command("ir", "high.bgx", "--matmul-precision", "highest", "--stage", "shorts").out
    assert "Against float32, with matmul_precision=high" in command("check", "high.bgx").out
    assert "--save does not go with high precision" in command("check", "high.bgx", "--save", "kept.npz").err
    command("compile", "high.bgx", "--quantize", "q4_0", "-o", "small.bgx")
    report = json.loads(command("info", "small.bgx", "--json").out)
    assert (report["matmul_precision"], report["quantize"]) == ("high", "q4_0")
    assert "integer_matmul" in command("profile", "small.bgx", "--seconds", "0").out
    assert "in q4_0 already" in command("compile", "small.bgx", "--quantize", "q8_0", "-o", "other.bgx").err


def test_an_onnx_model_follows_the_option_at_each_call(command, tmp_path):
    x, w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> m (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }'
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(graph, "m.onnx")
    np.save("x.npy", x)
    command("run", "m.onnx", "--input", "x=x.npy", "--quantize", "q8_0", "-o", "y.npz")
    rounded, loaded = np.load(tmp_path / "y.npz")["y"], brograph.onnx.load("m.onnx")
    assert 1e-3 < np.linalg.norm(rounded - x @ w) / np.linalg.norm(rounded) < 2e-2
    np.testing.assert_allclose(loaded(x)[0], x @ w, atol=1e-4)
    with options(quantize="q8_0"):
        np.testing.assert_array_equal(loaded(x)[0], rounded)
    np.testing.assert_allclose(loaded(x)[0], x @ w, atol=1e-4)


@pytest.mark.parametrize("flag", ["--quantize", "--matmul-precision"])
def test_a_wrong_value_is_named(command, flag):
    outcome = command("ir", *BLOCK, flag, "best")
    assert outcome.status and f"{flag}: must be one of" in outcome.err
