"""A model's optional inputs, its metadata, and the names of its outputs."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import assert_close, parse, random, run_saved

import brograph as bg
from brograph.onnx import load

W, B, X = random(16, 8), random(8), random(3, 16)


@pytest.fixture
def layer():
    text = """g (float[16, 8] w, float[n, 16] x, float[8] b) => (float[n, 8] y) {
        e = Exp(w)  p = MatMul(x, e)  y = Add(p, b)
    }"""
    return load(parse(text, w=W, b=B))


def test_an_input_with_an_initialiser_has_that_value_unless_it_is_fed(layer):
    assert [[spec.name for spec in specs] for specs in (layer.inputs, layer.optional_inputs)] == [["x"], ["w", "b"]]
    for fed in {}, {"w": -W}, {"b": 2 * B}, {"b": -B, "w": W / 2}, {"w": W / 3}, {}:
        assert_close(layer(X, **fed), [X @ np.exp(fed.get("w", W)) + fed.get("b", B)])


def test_a_program_takes_the_optional_inputs_whose_shapes_are_given_and_folds_the_others(layer, tmp_path):
    assert_close(run_saved(layer.compile(w=(16, 8)), tmp_path, X, w=-W), [X @ np.exp(-W) + B])
    assert "exp" in bg.dump(layer.compile(w=(16, 8)), "buffers")
    program = layer.compile(b=(8,))
    assert [spec.name for spec in program.inputs] == ["x", "b"]
    assert "exp" not in bg.dump(program, "buffers")
    assert_close(program(X, -B), [X @ np.exp(W) - B])


def test_an_optional_input_is_checked_and_goes_only_by_name(layer):
    with pytest.raises(ValueError, match="'b' must have shape"):
        layer(X, b=B[:4])
    with pytest.raises(TypeError, match="but got 2 arguments"):
        layer(X, W, b=B)


def test_an_optional_input_may_decide_a_shape():
    model = load(parse("g (float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }", to=[2, 3]))
    assert model.compile().outputs[0].shape == (2, 3)
    assert model(random(6), to=[6, 1])[0].shape == (6, 1)


def test_metadata_is_the_files():
    proto = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert load(proto).metadata == {}
    helper.set_model_props(proto, {"labels": "é\nb", "odd": "#@#"})
    assert load(proto.SerializeToString().replace(b"#@#", b"#\xff#")).metadata == {"labels": "é\nb", "odd": "#\ufffd#"}


def test_a_program_names_its_outputs_as_the_file_does_and_returns_a_tuple(tmp_path):
    proto = parse('g (float[2] x) => (float[2] "a/b:0", float[2] y) { "a/b:0" = Neg(x) y = Abs(x) }')
    program = load(proto).compile()
    program.save(tmp_path / "m.bgx")
    for each in program, bg.load(tmp_path / "m.bgx"):
        results = each(np.float32([1, -2]))
        assert [spec.name for spec in each.outputs] == ["a/b:0", "y"]
        assert type(results) is tuple
        assert [result.tolist() for result in results] == [[-1, 2], [1, 2]]


@pytest.mark.parametrize(("names", "error"), [(["a"], ValueError), ("ab", TypeError), (["a", ""], TypeError)])
def test_compile_needs_a_name_for_each_output(names, error):
    with pytest.raises(error, match="output_names"):
        bg.compile(lambda x: (x, -x), bg.Spec((2,), "float32"), output_names=names)
