"""What both ONNX Runtime and the drop-in must do. Each check takes the module."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import assert_close, parse, random

SUM = "g (float[n, 2] x, float[m, 2] y) => (float[n, 2] sum, float[n, 2] same) { sum = Add(x, y) same = Identity(x) }"
X = np.float32([[1, 2], [3, 4]])
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def session_of(ort, text, options=None, **initializers):
    return ort.InferenceSession(parse(text, **initializers).SerializeToString(), options)


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


@check
def names_types_and_shapes(ort):
    text = """g (float[n, ?, 2] x, float[2] w, int64 k, bool[] u, float16[-1, 3] h)
        => (float[a, ?, ?] y, bool[] z, int64 j, float[q] r, double[] d, int64[] found) {
        y = Add(x, w)  z = Not(u)  j = Neg(k)  r = Neg(w)  d = Cast<to = 11>(h)  found = NonZero(x)
    }"""
    session = session_of(ort, text, w=np.float32([1, 2]))
    assert described(session.get_inputs()) == [
        ("x", "tensor(float)", ["n", None, 2]),
        ("k", "tensor(int64)", []),
        ("u", "tensor(bool)", []),
        ("h", "tensor(float16)", [None, 3]),
    ]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]
    assert described(session.get_outputs()) == [
        ("y", "tensor(float)", ["a", None, 2]),
        ("z", "tensor(bool)", []),
        ("j", "tensor(int64)", []),
        ("r", "tensor(float)", [2]),
        ("d", "tensor(double)", [None, 3]),
        ("found", "tensor(int64)", [3, None]),
    ]


@check
def an_output_with_no_type_is_inferred_from_a_weight(ort):
    proto = parse("g (float[n, 16] x) => (float[] y) { y = MatMul(x, w) }", w=random(16, 8))
    proto.graph.output[0].ClearField("type")
    session = ort.InferenceSession(proto.SerializeToString())
    assert described(session.get_outputs()) == [("y", "tensor(float)", ["n", 8])]
    assert_close(session.run(None, {"x": random(3, 16)}), [random(3, 16) @ random(16, 8)])


@check
def metadata(ort):
    proto = parse(SUM)
    assert ort.InferenceSession(proto.SerializeToString()).get_modelmeta().version == 2**63 - 1
    proto.MergeFrom(onnx.ModelProto(producer_name="p", domain="d", doc_string="about", model_version=3))
    proto.graph.doc_string = "adds"
    helper.set_model_props(proto, {"character": "a\nb"})
    meta = ort.InferenceSession(proto.SerializeToString()).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.description, meta.version) == ("p", "d", "about", 3)
    assert (meta.graph_name, meta.graph_description, meta.custom_metadata_map) == ("g", "adds", {"character": "a\nb"})


@check
def results_are_writable_and_their_own(ort):
    text = "g (float[2, 2] x) => (float[2, 2] same, float[100] weight) { same = Identity(x) weight = Identity(w) }"
    session, x = session_of(ort, text, w=random(100)), X.copy()
    for _ in range(2):
        results = session.run(None, {"x": x})
        assert type(results) is list
        assert_close(results, [X, random(100)], 0)
        for each in results:
            each[...] = 0


@check
def outputs_come_as_they_are_named(ort):
    session, feed = session_of(ort, SUM), {"y": X, "x": X}
    assert_close(session.run(["same", "sum", "same"], feed), [X, 2 * X, X])
    assert_close(session.run(output_names=["sum"], input_feed=feed, run_options=ort.RunOptions()), [2 * X])
    assert_close(session.run([], feed), [2 * X, X])


@check
def lists_views_and_values_are_inputs(ort):
    feed = {"x": [[1, 2], [3, 4.5]], "y": X.T[::-1]}
    session = session_of(ort, SUM)
    assert_close(session.run(["sum"], feed), [np.float32([[3, 6], [4, 7.5]])])
    assert_close(session.run(["sum"], {"x": X, "y": ort.OrtValue.ortvalue_from_numpy(X)}), [2 * X])
    session = session_of(ort, "g (int64[n] k) => (int64[n] y) { y = Neg(k) }")
    for values in [2**53 + 1, -3], []:
        assert session.run(None, {"k": values})[0].tolist() == [-each for each in values]


@check
def lengths_that_a_symbolic_program_refuses(ort):
    assert_close(session_of(ort, SUM).run(["sum"], {"x": X, "y": X[:1]}), [X + X[:1]])
    x = np.float32([1, 2, 3])
    session = session_of(ort, "g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }")
    assert_close(session.run(None, {"a": x[:2], "b": x[2:]}), [x])
    for start, end in (0, 512), (-4, 2**62):
        session = session_of(ort, "g (float[n] x) => (float[m] y) { y = Slice(x, s, e) }", s=[start], e=[end])
        for each in x, random(600), x[:0]:
            assert_close(session.run(None, {"x": each}), [each[start:end]])
    session = session_of(ort, "g (float[n, 2] x) => (float[] y) { y = Squeeze(x) }")
    assert [session.run(None, {"x": each})[0].shape for each in (X, X[:1])] == [(2, 2), (2,)]


@check
def shapes_that_depend_on_data_or_have_no_rank(ort):
    session = session_of(ort, "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    assert [session.run(None, {"x": x})[0].tolist() for x in ([1, 0, 2], [0, 3])] == [[[0, 2]], [[1]]]
    session = session_of(ort, "g (float[] x) => (float[] y) { y = Neg(x) }")
    for x in X, X[0]:
        assert_close(session.run(None, {"x": x}), [-x])


@check
def an_initialiser_is_overridden_for_one_run(ort):
    session = session_of(ort, SUM, y=X)
    for feed, y in ({}, X), ({"y": -X}, -X), ({"y": X[:1]}, X[:1]), ({}, X):
        assert_close(session.run(["sum"], {"x": X, **feed}), [X + y])


@check
def a_length_is_overridden(ort):
    proto, options = parse(SUM), ort.SessionOptions()
    proto.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 1)
    session = ort.InferenceSession(proto.SerializeToString(), options)
    assert [each.shape for each in session.get_inputs() + session.get_outputs()] == [[2, 2], [1, 2], [2, 2], [2, 2]]
    assert_close(session.run(["sum"], {"x": X, "y": X[:1]}), [X + X[:1]])


@check
def options_and_providers(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(parse(SUM).SerializeToString(), sess_options=options, providers=providers)
    assert (session.get_providers(), ort.get_device()) == (["CPUExecutionProvider"], "CPU")
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert session.get_session_options().intra_op_num_threads == 1


@check
def bound_inputs_are_read_at_each_run(ort):
    session, x = session_of(ort, SUM), ort.OrtValue.ortvalue_from_numpy(X.copy())
    binding, total = session.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32)
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("y", X)
    binding.bind_output("same")
    binding.bind_ortvalue_output("sum", total)
    for scale in 1, 5:
        x.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        assert_close([*binding.copy_outputs_to_cpu(), total.numpy()], [scale * X, (scale + 1) * X, (scale + 1) * X])
    assert (total.shape(), total.data_type(), total.device_name()) == ([2, 2], "tensor(float)", "cpu")


@check
def threads_share_a_session(ort):
    options, done = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = session_of(ort, SUM, options)
    inputs = [random(rows, 2) for rows in range(1, 20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(["sum"], {"x": x, "y": x})[0], inputs))
    assert_close(results, [2 * x for x in inputs])
    session.run_async(["sum"], {"x": X, "y": X}, lambda *given: done.put(given), "mine")
    results, data, error = done.get(timeout=60)
    assert_close(results, [2 * X])
    assert (data, error) == ("mine", "")


@check
def zip_map_gives_a_dict_for_each_row(ort):
    for attribute, labels, kind in ("int64s", [7, 3], "int64"), ("strings", ["cat", "dog"], "string"):
        text = f"""g (float[n, 2] x) => (seq(map({kind}, float[])) p, float[n, 2] y) {{
            y = Neg(x)  p = ai.onnx.ml.ZipMap<classlabels_{attribute} = {str(labels).replace("'", '"')}>(y)
        }}"""
        proto = parse(text)
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
        session = ort.InferenceSession(proto.SerializeToString())
        assert described(session.get_outputs())[0] == ("p", f"seq(map({kind},tensor(float)))", [])
        assert session.run(None, {"x": X})[0] == [dict(zip(labels, row, strict=True)) for row in (-X).tolist()]
