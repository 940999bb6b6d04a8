"""A case of each kind of fault that the fuzzer in `file_fuzz/` has found."""

import functools
import json
import operator

import gguf_models
import numpy as np
import pytest
from file_fuzz.artifact_files import manifest_of, sealed
from file_fuzz.weight_files import ModelFolders
from onnx_models import one_node, parse, random
from past_limits import KEPT

import brograph as bg
import brograph.llm
import brograph.onnx
from brograph.cli.sources import load_graph
from brograph.formats.bgx.container import Artifact

GRAPH = Artifact(KEPT, "kept").read(Artifact(KEPT, "kept").manifest.graph)
IMAGE = random(1, 2, 4, 4)


@pytest.fixture(autouse=True)
def eager():
    with bg.options(eager=True):
        yield


def loaded(tmp_path, manifest, graph=None):
    (tmp_path / "model.bgx").write_bytes(sealed(KEPT, manifest, graph))
    return bg.load(tmp_path / "model.bgx")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("native", 0), "x", "the native of a Manifest cannot be"),
        (("graph", "offset"), 0.5, "the offset of a Section cannot be 0.5"),
        (("graph", "offset"), -8, "outside the file's sections"),
        (("weights", 0, "shape", 0), 2**30, "cannot be stored as"),
        (("weights", 0, "forms", 0, "layout", "width"), 0, "cannot hold the shape"),
        (("written", 1, "shape"), [19], r"graph's inputs is <input float32\[20\]>, not float32\[19\]"),
        (("parameters", "children", 0, "shape", 1), "other", "one of the graph's inputs"),
        (("parameters", "keys"), ["ids"], "a dict of 2 cannot have the keys"),
        (("results",), None, "the graph has other outputs"),
        (("results", "children", 0, "shape", 2), 21, "the output 'scores' is"),
        (("states", 0, "number"), 7, "wrongly numbered"),
        (("derived", 0, "sources"), [99], "cannot be derived from"),
        (("derived", 0, "sources"), [0], "the sources of a weight"),
        (("derived", 0, "graph"), "%x =", "the graph of a derived weight, line 1"),
    ],
)
def test_a_manifest_must_be_well_formed_and_agree_with_its_graph(tmp_path, place, value, cause):
    manifest = manifest_of(KEPT)
    functools.reduce(operator.getitem, place[:-1], manifest)[place[-1]] = value
    with pytest.raises(bg.FormatError, match=f"model.bgx: .*{cause}"):
        loaded(tmp_path, manifest)


def test_an_artifacts_graph_must_be_utf8(tmp_path):
    with pytest.raises(bg.FormatError, match=r"model\.bgx: .*can't decode"):
        loaded(tmp_path, manifest_of(KEPT), b"\xff" + GRAPH)


def test_an_artifacts_graph_gets_the_requirements_that_it_lacks(tmp_path):
    graph = b"\n".join(line for line in GRAPH.split(b"\n") if not line.startswith(b"require"))
    with pytest.raises(ValueError, match="seq = 7"):
        loaded(tmp_path, manifest_of(KEPT), graph)(np.zeros((1, 7), np.int64), {"bias": np.zeros(20, np.float32)})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("full(value=1) : float32[n]", "no input has the length 'n'"),
        ("full(value=1) : float32[-1 - m]", "negative length"),
        ("relu(%x, %x)", "relu: does not take"),
        ("clip_below(%x, %image)", "clip_below: does not take"),
        ("softmax(%x, axis=3)", "softmax: does not take"),
        ("straight_through(%x, %image)", "which would give"),
        ("slice(%x, starts=(0,), steps=(0,)) : float32[2]", "a step cannot be 0"),
        ("depthwise(%image, %filter, down=(1, 1, 1, -1, 0), across=(1, 1, 1, 0, 0))", "does not fit an axis"),
        ("to_tiles(%image, matrix=((1, 2), (3,)), step=1, margins=(0, 0), grid=(1, 1))", "rows of one length"),
        ("to_tiles(%image, matrix=((1, 2),), step=1, margins=(-1, 0), grid=(1, 1))", "no negative margin"),
        ("to_tiles(%image, matrix=((1, 2),), step=1, margins=(0, 0), grid=(-1, -1))", "grid cannot be negative"),
    ],
)
def test_text_that_could_not_run_is_refused(tmp_path, line, cause):
    path = tmp_path / "graph.txt"
    shapes = {"x": "4", "image": "1, m, 4, 3", "filter": "1, 1, 1, 3"}
    inputs = "".join(f"%{name} = input() : float32[{shape}]\n" for name, shape in shapes.items())
    path.write_text(f"{inputs}%y = {line}\nreturn %y")
    with pytest.raises(bg.FormatError, match=f"graph.txt.*{cause}"):
        load_graph(str(path), [], [])


def test_a_dtype_that_numpy_would_evaluate_is_refused():
    with pytest.raises(TypeError, match="unsupported dtype"):
        bg.Spec((), "9" * 5000 + "f")


def changed(model, change):
    change(model)
    return model


def transposed(**attributes):
    return one_node("Transpose", [IMAGE], **attributes)[0]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (transposed().SerializeToString().replace(b"Transpose", b"Transp\xffse"), "is not UTF-8"),
        (transposed(perm=1.5), "the attribute 'perm' .* cannot be 1.5"),
        (one_node("com.microsoft.QuickGelu", [IMAGE], alpha=[1])[0], "the attribute 'alpha' .* cannot be"),
        (parse("g (bool c) => (y) { y = If <then_branch = [1], else_branch = [2]> (c) }"), "_branch' .* cannot be"),
        (parse("g (float x) => (y) { y = Elu <alpha: float = @a> (x) }"), "refers to a function's"),
        (parse('g () => (y) { y = Constant <value_float = "a"> () }'), "no value of the type"),
        (parse('g (float[1] x) => (y) { y = Concat <axis = 0> (x, "", x) }'), "is missing"),
        (changed(transposed(), lambda m: setattr(m.opset_import[0], "version", -(2**40))), "the opset of the domain"),
        (changed(transposed(), lambda m: m.graph.output.add()), "an output of the graph .* has no name"),
        (changed(transposed(), lambda m: m.graph.sparse_initializer.add()), "UNDEFINED, is not supported"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_ill_formed_onnx_model_is_refused_at_load(model, cause):
    with pytest.raises(bg.FormatError, match=cause):
        brograph.onnx.load(model)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (one_node("Resize", [IMAGE, None, np.float32([1, 1, np.inf, 1])])[0], "Resize node .*infinity"),
        (one_node("Resize", [IMAGE, None, None, [1, 2, 8, 8]], opset=9)[0], "Resize node .*left out"),
        (one_node("Unsqueeze", [IMAGE, [0.5]])[0], "Unsqueeze node .*must be an integer"),
        (one_node("GatherND", [IMAGE, [0]], batch_dims=7)[0], "GatherND node"),
        (parse(f"g (float[2] x, int64[{2**40}] i) => (y) {{ y = GatherND(x, i) }}"), "cannot point into 1 axes"),
        (parse("g (float[2] x) => (y) { s = SequenceConstruct(x) y = Shape(s) }"), "Shape node .*must be a tensor"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_onnx_node_that_does_not_fit_its_inputs_is_named(model, cause):
    model = brograph.onnx.load(model)
    assert len(model.outputs) == 1
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        model.compile()


def test_a_vast_resize_takes_no_memory_until_it_runs():
    model = brograph.onnx.load(one_node("Resize", [IMAGE, None, None, [1, 2, 4, 2**40 + 1]], mode="linear")[0])
    assert model.compile().outputs[0].shape == (1, 2, 4, 2**40 + 1)


def test_a_long_resize_is_right():
    proto, x = one_node("Resize", [np.float32([0, 1, 4]), None, None, [70001]], mode="linear")
    expected = np.interp((np.arange(70001) + 0.5) * 3 / 70001 - 0.5, [0, 1, 2], x)
    np.testing.assert_allclose(brograph.onnx.load(proto)(x)[0].numpy(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_theta": 10**400}, "rope_theta cannot be"),
        ({"num_hidden_layers": 2**40}, "the limit is"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 1e-300}}, "not finite"),
    ],
)
def test_a_models_settings_must_be_usable(tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(ModelFolders(tmp_path).configs[0] | changes))
    with pytest.raises(bg.FormatError, match=cause):
        brograph.llm.load(tmp_path)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_divisor_of_zero_in_a_gguf_file_is_refused(tmp_path):
    weights = gguf_models.random_weights() | {"rope_freqs.weight": np.zeros(8, np.float32)}
    with pytest.raises(bg.FormatError, match="not finite"):
        brograph.llm.load(gguf_models.write_model(tmp_path / "model.gguf", weights))
