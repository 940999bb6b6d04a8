"""ONNX's signal ops, compiled, against its reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_close, one_node, parse, random, run_saved

import brograph as bg
import brograph.onnx

CASES = [
    ("DFT", [random(2, 7, 3, 1)], {"opset": 17, "onesided": 1}),
    ("DFT", [random(2, 7, 6, 2), np.int64(9)], {"inverse": 1}),
    ("DFT", [random(5, 3, 2), None, np.int64(0)], {"inverse": 1, "onesided": 1}),
    ("STFT", [random(2, 90, 1), np.int64(7), random(16)], {"symbolic": [0, 1]}),
    ("STFT", [random(1, 40, 2), np.int64(5), None, np.int64(9)], {"onesided": 0}),
    ("MelWeightMatrix", [np.array(40), np.int64(400), np.int64(16000), np.float32(20), np.float32(7600)], {}),
]


@pytest.mark.parametrize(("op", "inputs", "options"), CASES)
def test_signal_ops_need_no_eager_op(op, inputs, options):
    model, x = one_node(op, inputs, **options)
    eager_ops = bg.stats().eager_ops
    loaded = brograph.onnx.load(model)
    results = (loaded.compile() if "symbolic" in options else loaded)(x)
    assert_close(results, ReferenceEvaluator(model).run(None, {"x0": x}))
    assert bg.stats().eager_ops == eager_ops


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("DFT", [random(2, 7, 3)], "last axis of length 1 or 2"),
        ("DFT", [random(2, 7, 1), None, np.int64(-1)], "not a signal's axis"),
        ("MelWeightMatrix", [np.array(4), np.int64(8), np.int64(100), np.float32(0), np.float32(99)], "cannot fit"),
    ],
)
def test_bad_signal_nodes_are_refused(op, inputs, message):
    model, x = one_node(op, inputs)
    with pytest.raises(ValueError, match=message):
        brograph.onnx.load(model)(x)


@pytest.mark.parametrize("transform", ["STFT(x, step, , size)", "DFT<onesided = 1>(x)"])
def test_a_phase_as_exporters_write_it_is_finite_where_a_bin_is_empty(transform, tmp_path):
    text = f"""g (float[3, 8, 1] x) => (phase) <int64 step = {{8}}, int64 size = {{8}}, float zero = {{0}}> {{
        bins = {transform}
        real, imag = Split<axis = -1, num_outputs = 2>(bins)
        ratio = Div(imag, real)  angle = Atan(ratio)  above = Add(angle, pi)  below = Sub(angle, pi)
        is_up = Greater(imag, zero)  is_left = Less(real, zero)
        left = Where(is_up, above, below)  phase = Where(is_left, left, angle)
    }}"""
    steady = np.float32([2, -2, 0])[:, None, None] * np.ones((8, 1), np.float32)
    (phase,) = run_saved(brograph.onnx.load(parse(text, pi=np.float32(np.pi))).compile(), tmp_path, steady)
    np.testing.assert_allclose(phase.numpy().reshape(3, 5), [[0] * 5, [np.pi, 0, 0, 0, 0], [0] * 5], atol=1e-6)
