"""The node tests that ship in the onnx package, compiled: none may be wrong, and most must need no eager op."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import brograph as bg
from brograph.onnx import backend

pytestmark = pytest.mark.peers

LEAST_NATIVE = 1918
# These, and each again as "_expanded", expect a softmax that is summed in bfloat16. We sum in float32, and differ by
# one last bit, which is more than 1e-3.
SUMMED_IN_BFLOAT16 = [
    f"test_attention_{name}_bf16"
    for name in ("4d_causal", "4d_padded_kv", "4d_causal_padded_kv", "4d_attn_mask_causal", "3d_causal")
]
RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# With those, the ops that deployed models lean on, of which no node test may need an eager op.
ALWAYS_NATIVE = RANDOM_OPS | {
    *("Compress", "NonMaxSuppression", "NonZero", "Unique", "Dropout", "Scatter", "ScatterElements", "ScatterND"),
    *("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
    *("ArrayFeatureExtractor", "Binarizer", "TreeEnsemble"),
}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def difference(actual, expected):
    """How the two differ, or None. Floats may be off by 1e-3 of the largest."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"got {actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biu":
        return None if np.array_equal(actual, expected) else f"got {actual} for {expected}"
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    allowed = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    close = np.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    return None if close.all() else f"got {actual[~close][:4]} for {expected[~close][:4]}, with {allowed:.2g} allowed"


def outcome(case):
    """One of "native", "eager", "random", "refused" and "wrong", and the details. Any other error is raised."""
    try:
        prepared = backend.prepare(case.model)
    except bg.FormatError as error:
        return "refused", str(error)
    eager_ops = bg.stats().eager_ops
    for inputs, outputs in case.data_sets:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*reference evaluator")
            results = prepared.run([as_array(each) for each in inputs])
        if any(node.op_type in RANDOM_OPS for node in case.model.graph.node):
            return "random" if bg.stats().eager_ops == eager_ops else "eager", ""
        for actual, expected in zip(results, outputs, strict=True):
            if problem := difference(actual, as_array(expected)):
                return "wrong", problem
    return "native" if bg.stats().eager_ops == eager_ops else "eager", ""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of the expected values overflow on purpose.
        return collect_testcases(None)


@pytest.fixture(scope="module")
def outcomes(cases):
    found = defaultdict(dict)
    for case in cases:
        try:
            kind, details = outcome(case)
        except Exception as error:
            kind, details = "raised", repr(error)
        found[kind][case.name] = details
    print({kind: len(names) for kind, names in found.items()})
    return found


def test_only_the_known_results_differ(outcomes):
    assert outcomes["wrong"].keys() == {name + suffix for name in SUMMED_IN_BFLOAT16 for suffix in ("", "_expanded")}


@pytest.mark.parametrize("suffix", ["", "_expanded"])
@pytest.mark.parametrize("name", SUMMED_IN_BFLOAT16)
def test_those_are_nearer_to_the_exact_result_than_what_is_expected(cases, name, suffix):
    by_name = {case.name: case for case in cases}
    model, ((inputs, outputs),) = by_name[name].model, by_name[name].data_sets
    arrays = [as_array(each) for each in inputs]
    wide = [each.astype(np.float64) if each.dtype == bg.bfloat16 else each for each in arrays]
    exact = ReferenceEvaluator(model).run(None, {each.name: x for each, x in zip(model.graph.input, wide, strict=True)})
    results = backend.prepare(by_name[name + suffix].model).run(arrays)[0], as_array(outputs[0])
    ours, expected = (np.linalg.norm(each.astype(np.float64) - exact[0]) for each in results)
    assert ours < expected


def test_a_model_that_loads_runs(outcomes):
    assert outcomes["raised"] == {}


def test_only_types_are_refused(outcomes):
    assert {name: why for name, why in outcomes["refused"].items() if " of type " not in why} == {}


def test_most_need_no_eager_op(cases, outcomes):
    assert len(outcomes["native"]) >= LEAST_NATIVE
    eager = [case for case in cases if case.name in outcomes["eager"]]
    assert [case.name for case in eager if {node.op_type for node in case.model.graph.node} <= ALWAYS_NATIVE] == []


@pytest.mark.parametrize(
    ("name", "control"),
    [
        ("test_if", "cond"),
        ("test_scan_sum", "scan"),
        ("test_scan9_sum", "scan"),
        ("test_lstm_defaults", "scan"),
    ],
)
def test_branches_and_loops_become_nodes(cases, name, control, monkeypatch):
    made, make = [], getattr(bg, control)
    monkeypatch.setattr(bg, control, lambda *args, **kwargs: made.append(make(*args, **kwargs)) or made[-1])
    (case,) = (case for case in cases if case.name == name)
    assert outcome(case) == ("native", "") and made
