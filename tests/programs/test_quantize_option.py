"""The option `quantize`, which encodes the weights of a float model."""

import numpy as np
import pytest

import brograph as bg
from brograph import nn
from brograph.ir.quantized.encoders import FORMATS, encode_filters


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def relative_error(result, exact):
    return np.linalg.norm(np.asarray(result) - exact) / np.linalg.norm(exact)


def quantized(function, *specs, format="q8_0"):
    with bg.options(quantize=format):
        return bg.compile(function, *specs)


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_the_product_with_the_weight_quantised_by_hand(format):
    x, w = normal(2, 5, 256), normal(70, 256)
    with bg.options(int8_activations=True):
        expected = bg.linear(x, bg.quantize(w, format)).numpy()
    np.testing.assert_array_equal(quantized(lambda x: bg.linear(x, w), x, format=format)(x), expected)


WEIGHT = normal(40, 72)
FORMS = {
    "turned": lambda x: x @ bg.asarray(WEIGHT.T.copy()),
    "on the left": lambda x: (bg.asarray(WEIGHT) @ x.T).T,
    "computed": lambda x: bg.linear(x, bg.asarray(WEIGHT) * 2 + 1),
    "stacked": lambda x: x.reshape(2, 3, 72) @ bg.asarray(normal(2, 72, 40)),
    "half": lambda x: bg.linear(x.astype("float16"), WEIGHT.astype(np.float16)).astype("float32"),
    "tiny": lambda x: bg.linear(x, WEIGHT * 1e-12),
    "huge": lambda x: bg.linear(x, WEIGHT * 1e12),
    "in a loop": lambda x: bg.scan(lambda total, row: (total + 1, bg.linear(row, WEIGHT) + total), 0.0, x[None])[1],
    "in branches": lambda x: bg.cond(
        x[0, 0] > 99, lambda: x[:, :40], lambda: bg.cond(x[0, 0] > -99, lambda: x @ WEIGHT.T, lambda: x[:, 2:42])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_weight_leaves_no_floats(form):
    x = normal(6, 72)
    program = quantized(FORMS[form], x, format="q6_k")
    assert 1e-3 < relative_error(program(x), FORMS[form](bg.asarray(x)).numpy()) < 0.02
    assert all(each.dtype == np.uint8 or not each.shape for each in program.parts.runnable.traced.constants)


def test_what_is_small_or_not_a_weight_stays_exact():
    x, small, wide = normal(6, 72), normal(4, 72), normal(40, 72).astype(float)

    def products(x):
        return bg.linear(x, small), x @ x.T, bg.linear(x.astype("float64"), wide)

    for result, expected in zip(quantized(products, x)(x), bg.compile(products, x)(x), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("format", "share"), [("q8_0", 0.3), ("int8", 0.3), ("q4_0", 0.18)])
def test_an_artifact_holds_a_tied_table_once_and_as_codes(format, share, tmp_path):
    table, ids = bg.asarray(normal(4096, 256)), np.array([[5, 4095, 0]])

    def model(ids):
        return bg.linear(bg.embedding(ids, table), table)

    program = quantized(model, bg.Spec((1, "tokens"), "int64"), format=format)
    program.save(tmp_path / "small.bgx")
    assert (tmp_path / "small.bgx").stat().st_size < share * 4 * table.size
    loaded = bg.load(tmp_path / "small.bgx", compile=False)
    np.testing.assert_array_equal(loaded(ids), program(ids))
    assert relative_error(loaded(ids), model(ids).numpy()) < (0.15 if format == "q4_0" else 0.02)
    assert f"quantize {format}\n" in bg.dump(loaded)
    with pytest.raises(IndexError):
        loaded(ids + 1)


@pytest.mark.parametrize("activation", [bg.relu, bg.tanh])
def test_a_convolution_is_of_integers_and_each_image_has_its_own_scale(activation):
    x, w = normal(4, 32, 9, 7) * np.float32([1, 1e-9, 0, 1]).reshape(4, 1, 1, 1), normal(48, 32, 3, 3)
    x[3, 0, 0, 0] = np.nan

    def layer(x):
        return bg.conv2d(activation(x), w, normal(48) * 0, padding=1, stride=2)

    program = quantized(layer, x, format="q4_0")
    assert "byte_matmul" in bg.dump(program, "kernels")
    result, exact = program(x).numpy(), layer(x).numpy()
    assert all(1e-3 < relative_error(result[n], exact[n]) < 0.02 for n in range(2))
    assert not result[2].any() and np.isnan(result[3][np.isnan(exact[3])]).all()


def test_the_errors_of_a_filter_cancel():
    filters = normal(5, 20, 9)
    filters[1], filters[2], filters[2, 0, 0] = 0, 0.3 / 127, 1
    codes, scales = encode_filters(filters)
    errors = codes - filters / np.where(scales, scales, 1)[:, None, None]
    assert np.abs(errors).max() < 1 and np.abs(errors.sum((1, 2))).max() <= 0.501


def test_a_program_refuses_to_run_on_parameters_that_it_has_outlived():
    model, x = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32)), normal(3, 64)
    program = quantized(model, x)
    assert 1e-3 < relative_error(program(x), model(x).numpy()) < 0.02
    assert [state.shape for state in program.state.values()] == [(32,)] * 3
    model[0].bias.value = bg.asarray(normal(32))
    assert relative_error(program(x), model(x).numpy()) < 0.02
    model[0].weight.value = bg.asarray(normal(32, 64))
    with pytest.raises(RuntimeError, match="quantised, which has been assigned since: compile it again"):
        program(x)


@pytest.mark.parametrize("wrap", [bg.jit, lambda model: model], ids=["jit", "lazy"])
def test_jit_and_lazy_code_follow_the_option_and_the_parameters(wrap):
    model, x = nn.Linear(64, 32), normal(3, 64)
    function = wrap(model)
    for weight in (normal(32, 64), normal(32, 64)[::-1]):
        model.weight.value = bg.asarray(weight)
        exact = x @ weight.T + model.bias.value.numpy()
        with bg.options(quantize="q8_0"):
            assert 1e-3 < relative_error(function(x), exact) < 0.02
        assert relative_error(function(x), exact) < 1e-6


def test_an_unknown_format():
    with pytest.raises(ValueError, match=r"quantize: must be one of 'int8', .* but got 'q9'"):
        bg.options(quantize="q9")
