"""ONNX Runtime gives the values that the default tests expect, and ours on what its own tools write."""

import itertools
import pkgutil
import types

import numpy as np
import onnx
import pytest
from onnx_cases import CASES
from onnx_models import assert_close, parse, random

import brograph as bg
from brograph.onnx import load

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


def saved(proto, folder):
    load(proto).compile().save(folder / "model.bgx")
    return bg.load(folder / "model.bgx")


CLASSIFIERS = [
    "ensemble.RandomForestClassifier",
    "ensemble.ExtraTreesClassifier",
    "ensemble.GradientBoostingClassifier",
    "ensemble.AdaBoostClassifier",
    "tree.DecisionTreeClassifier",
    "linear_model.LogisticRegression",
    "linear_model.RidgeClassifier",
    "linear_model.SGDClassifier",
]
REGRESSORS = ["ensemble.RandomForestRegressor", "ensemble.GradientBoostingRegressor", "linear_model.Ridge"]


@pytest.mark.parametrize(
    ("name", "classes"), [*itertools.product(CLASSIFIERS, (2, 4)), *itertools.product(REGRESSORS, (0,))]
)
def test_a_scikit_learn_pipeline(name, classes, tmp_path):
    from skl2onnx import to_onnx
    from sklearn import impute, pipeline, preprocessing

    x = random(200, 6)
    y = x[:, 0] * x[:, 1] + x[:, 2] + random(200)
    y = np.digitize(y, np.linspace(-2, 2, classes + 1)[1:-1]) * 3 + 1 if classes else y
    x[::9, 3] = np.nan
    estimator = pkgutil.resolve_name(f"sklearn.{name}")(random_state=0)
    steps = impute.SimpleImputer(), preprocessing.StandardScaler(), estimator
    proto = to_onnx(pipeline.make_pipeline(*steps).fit(x, y), x[:1])
    program, reference = saved(proto, tmp_path), session(proto)
    for rows in x[:1], x[:7], random(500, 6):
        expected = reference.run(None, {"X": rows})
        expected = [np.float32([[*row.values()] for row in each]) if type(each) is list else each for each in expected]
        assert_close(program(rows), expected)


NETWORK = """g (float[n, 3, 8, 8] x) => (float[n, 5] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, kernel)
    l = LeakyRelu <alpha = 0.1> (c)
    s = Sigmoid(c)
    m = Mul(l, s)
    a = Add(m, c)
    w = Where(flags, a, m)
    j = Concat <axis = 1> (w, s)
    p = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (j)
    g = GlobalAveragePool(p)
    f = Flatten(g)
    z = Gemm <transB = 1> (f, weight, bias)
    y = Softmax(z)
}"""


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_network_quantised_into_operators(per_channel, tmp_path):
    from onnxruntime import quantization

    weights = {"kernel": random(4, 3, 3, 3) / 4, "weight": random(5, 8), "bias": random(5), "flags": random(8) > 0}
    onnx.save(parse(NETWORK, **weights), tmp_path / "float.onnx")
    batches = iter([{"x": random(16, 3, 8, 8)}])
    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "model.onnx",
        types.SimpleNamespace(get_next=lambda: next(batches, None)),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=per_channel,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    proto = onnx.load(tmp_path / "model.onnx")
    assert sum(node.domain == "com.microsoft" for node in proto.graph.node) == 10
    program = saved(proto, tmp_path)
    for batch in 1, 3, 20:
        x = random(batch, 3, 8, 8)
        assert_close(program(x), session(proto).run(None, {"x": x}))
