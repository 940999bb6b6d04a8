"""The drop-in for ONNX Runtime. tests/peers runs the same checks on ONNX Runtime itself."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from drop_in_cases import CHECKS, SUM, X, session_of
from onnx_models import assert_close, parse, random

import brograph as bg
from brograph.onnx import runtime as ort


@pytest.mark.parametrize("check", CHECKS)
def test_it_behaves_as_onnx_runtime_does(check):
    check(ort)


def test_one_program_serves_every_length():
    session = session_of(ort, SUM)
    before = bg.stats()
    for rows in 5, 1, 0, 300:
        x = random(rows, 2)
        assert_close(session.run(None, {"x": x, "y": x}), [2 * x, x])
    assert (bg.stats().traces, bg.stats().kernels_compiled) == (before.traces, before.kernels_compiled)


def test_a_run_has_the_threads_that_the_session_was_made_with(monkeypatch):
    options, seen, call = ort.SessionOptions(), [], bg.Program.__call__
    options.intra_op_num_threads = 3
    session = session_of(ort, SUM, options)
    options.intra_op_num_threads = 1
    monkeypatch.setattr(bg.Program, "__call__", lambda *a, **k: seen.append(bg.get_options()) or call(*a, **k))
    session.run(None, {"x": X, "y": X})
    assert [each["threads"] for each in seen] == [3]


def test_a_path_with_external_data_loads(tmp_path):
    w = random(40, 40)
    proto = parse("g (float[n, 40] x) => (float[] y) { y = MatMul(x, w) }", w=w)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True)
    session = ort.InferenceSession(tmp_path / "m.onnx")
    assert session.get_outputs()[0].shape == ["n", 40]
    assert_close(session.run(None, {"x": w}), [w @ w])


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (["total"], {"x": X, "y": X}, ValueError, "no output 'total'"),
        (None, {"x": X, "y": X, "z": X}, ValueError, "no input 'z'"),
        (None, {"x": X}, ValueError, r"\['y'\] are missing"),
        (None, {"x": X, "y": np.float64(X)}, TypeError, "'y' must be float32, but got float64"),
        (None, {"x": X, "y": None}, TypeError, "'y' must be float32"),
        (None, {"x": X, "y": X[0]}, ValueError, "'y' must have shape"),
        (None, {"x": X, "y": random(3, 2)}, ValueError, "Add node"),
    ],
)
def test_a_bad_run_names_its_cause(names, feed, error, message):
    with pytest.raises(error, match=message):
        session_of(ort, SUM).run(names, feed)


def test_a_bad_file_names_its_cause(tmp_path):
    with pytest.raises(FileNotFoundError):
        ort.InferenceSession(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(parse(SUM).SerializeToString()[:40])
    with pytest.raises(bg.FormatError, match=r"m\.onnx: cut short"):
        ort.InferenceSession(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "use",
    [
        lambda: ort.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1"),
        lambda: ort.SessionOptions().add_session_config_entry("session.unheard_of", "1"),
        lambda: ort.SessionOptions().add_initializer("w", ort.OrtValue.ortvalue_from_numpy(X)),
        lambda: ort.SessionOptions().register_custom_ops_library("ops.so"),
        lambda: ort.RunOptions().add_active_adapter(None),
        lambda: ort.IOBinding().bind_output("y", buffer_ptr=X.ctypes.data),
        lambda: ort.set_seed(1),
    ],
)
def test_what_would_change_results_raises(use):
    with pytest.raises(NotImplementedError, match="supported"):
        use()


@pytest.mark.parametrize(("name", "value"), [("enable_profiling", True), ("optimized_model_filepath", "m.onnx")])
def test_a_file_that_is_not_written_gives_a_warning(name, value):
    with pytest.warns(UserWarning, match=f"{name} writes no file"):
        session_of(ort, SUM, ort.SessionOptions(**{name: value}))


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (int64[b, n] input_ids, int64[b, n] attention_mask) => (int64[] y) { y = Add(input_ids, attention_mask) }"
    onnx.save(parse(text), "model.onnx")
    page, names = (Path(__file__).parents[2] / "docs" / "onnx-runtime.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["hidden"].tolist() == [[102, 7593, 103]]


def test_terminate_refuses_a_run():
    with pytest.raises(RuntimeError, match="terminate"):
        session_of(ort, SUM).run(None, {"x": X, "y": X}, ort.RunOptions(terminate=True))
