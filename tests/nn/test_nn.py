"""Modules and layers. `tests/peers/test_nn_pytorch.py` compares each layer with PyTorch's."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import brograph as bg
from brograph import nn

X = np.random.default_rng(0).standard_normal((5, 4), np.float32)


class Net(nn.Module):
    def __init__(self):
        self.scale = bg.State(np.ones(4, np.float32))
        self.calls = bg.State(0)
        self.register_buffer("shift", np.zeros(4, np.float32))
        self.layers = [nn.Linear(4, 4), {"norm": nn.LayerNorm(4, bias=False)}]
        self.head = nn.Sequential(nn.Linear(4, 4, bias=False), bg.relu, nn.Linear(4, 2))
        self.head[0].weight = self.layers[0].weight

    def forward(self, x):
        return self.head(self.layers[1]["norm"](self.layers[0](x * self.scale.value + self.shift.value)))


PARAMETERS = ["scale", "layers.0.weight", "layers.0.bias", "layers.1.norm.weight", "head.2.weight", "head.2.bias"]


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def test_keys_are_paths_and_a_shared_parameter_counts_once():
    model = Net()
    model.head.owner = model
    assert list(model.parameters()) == PARAMETERS
    assert set(model.state_dict()) == {*PARAMETERS, "calls", "shift", "head.0.weight"}


def test_freezing_hides_parameters_but_not_their_values():
    model = Net()
    assert model.head.freeze() is model.head
    assert list(model.parameters()) == ["scale", "layers.0.bias", "layers.1.norm.weight"]
    model.freeze()
    model.adapter = bg.State(np.zeros(2, np.float32))
    assert list(model.parameters()) == ["adapter"]
    assert "head.2.bias" in model.state_dict()
    assert set(model.unfreeze().parameters()) == {*PARAMETERS, "adapter"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent(duplicate):
    model = Net().eval()
    model.head[2].freeze()
    other = duplicate(model)
    assert list(other.parameters()) == PARAMETERS[:-2] and not other.training
    assert other.head[0].weight is other.layers[0].weight is not model.layers[0].weight
    other.train()
    assert not model.head.training


def test_load_state_dict_converts_and_copies():
    model, values = Net(), {name: array.astype(np.float64) for name, array in arrays(Net()).items()}
    values["calls"] = np.array(3, np.int32)
    del values["head.0.weight"]
    expected = values["head.2.weight"].astype(np.float32)
    assert model.load_state_dict(values) == ([], [])
    values["head.2.weight"][:] = 0
    np.testing.assert_array_equal(model.head[2].weight.value, expected, strict=True)
    assert model.load_state_dict({"calls": 4, "other": 1}, strict=False).unexpected_keys == ["other"]
    assert model.calls.value.item() == 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda values: values.pop("head.2.bias"), "missing 'head.2.bias'"),
        (lambda values: values.update(extra=X), "unexpected 'extra'"),
        (lambda values: values.update({"head.2.bias": X}), r"'head.2.bias' must have shape \(2,\), but has \(5, 4\)"),
        (lambda values: values.update({"head.2.bias": np.arange(2)}), "'head.2.bias' must be float32, but is int64"),
    ],
)
def test_a_refused_state_dict_changes_nothing(change, words):
    model, values = Net(), arrays(Net())
    before = arrays(model)
    change(values)
    with pytest.raises(ValueError, match=words):
        model.load_state_dict(values)
    np.testing.assert_equal(arrays(model), before)


def test_the_seed_decides_the_first_values():
    nn.seed(1)
    first, second = nn.Linear(100, 200), nn.Linear(100, 200)
    nn.seed(1)
    np.testing.assert_equal(arrays(nn.Linear(100, 200)), arrays(first))
    nn.seed(-1)
    weights = [layer.weight.value.numpy() for layer in (first, second, nn.Linear(100, 200))]
    assert np.abs(np.corrcoef([each.ravel() for each in weights]) - np.eye(3)).max() < 0.03
    assert 0.099 < np.abs(weights[0]).max() <= 0.1
    assert weights[0].std() == pytest.approx(0.1 / 3**0.5, rel=0.02)


def test_gradients_have_the_keys_of_the_parameters():
    model = nn.Linear(4, 2)
    gradients = bg.jit(nn.value_and_grad(model, lambda x: (model(x).sum(), x * 2), has_aux=True))
    (loss, aux), grads = gradients(X)
    assert loss.item() == pytest.approx((X @ model.weight.value.numpy().T + model.bias.value.numpy()).sum(), abs=1e-5)
    np.testing.assert_array_equal(aux, X * 2)
    np.testing.assert_allclose(grads["weight"], [X.sum(0)] * 2, atol=1e-6)
    np.testing.assert_array_equal(grads["bias"], [5, 5])


def test_a_jitted_function_follows_freezing_and_does_less():
    model = nn.Sequential(nn.Linear(4, 4), bg.tanh, nn.Linear(4, 2))
    gradients = bg.jit(nn.value_and_grad(model, lambda x: model(x).sum()))

    def run():
        before = bg.stats().kernel_launches
        return gradients(X)[1], bg.stats().kernel_launches - before

    whole, launches = run()
    model[0].freeze()
    part, fewer = run()
    assert list(part) == ["2.weight", "2.bias"] and fewer < launches
    np.testing.assert_allclose(part["2.weight"], whole["2.weight"], atol=1e-6)


def test_dropout_follows_the_mode_and_the_seed_in_a_jitted_function():
    layer, ones = nn.Dropout(0.2), np.ones(4000, np.float32)
    run = bg.jit(lambda x: nn.Sequential(layer)(x))
    nn.seed(3)
    first, second = run(ones).numpy(), run(ones).numpy()
    assert set(first) == {0, 1.25}
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.04, abs=0.01)
    layer.eval()
    np.testing.assert_array_equal(run(ones), ones)
    traces = bg.stats().traces
    layer.train()
    nn.seed(3)
    np.testing.assert_array_equal(run(ones), first)
    layer.eval()
    np.testing.assert_array_equal(run(ones), ones)
    assert bg.stats().traces == traces


def test_the_gradient_of_dropout_has_the_same_mask():
    with bg.options(eager=True):
        y, pullback = bg.vjp(nn.Dropout(0.5), bg.ones(50))
        np.testing.assert_array_equal(pullback(bg.ones(50))[0], y)
        np.testing.assert_array_equal(
            nn.Dropout(1)(bg.ones(3, dtype="bfloat16")), np.zeros(3, bg.bfloat16), strict=True
        )


def test_a_mode_that_a_jitted_function_sets_is_set_by_every_call():
    layer = nn.Dropout(0.5)
    evaluate = bg.jit(lambda x: layer.eval()(x))
    for _ in range(2):
        layer.train()
        np.testing.assert_array_equal(evaluate(X), X)
        assert not layer.training


def test_batch_norm_learns_its_statistics_only_while_training():
    layer, x = nn.BatchNorm2d(2), np.random.default_rng(1).normal(3, 2, (4, 2, 3, 3)).astype(np.float32)
    run = bg.jit(layer)
    np.testing.assert_allclose(run(x).numpy().std((0, 2, 3)), 1, atol=1e-4)
    layer.eval()
    mean, variance = 0.1 * x.mean((0, 2, 3)), 0.9 + 0.1 * x.var((0, 2, 3), ddof=1)
    expected = (x - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)
    np.testing.assert_allclose(run(x), expected, atol=1e-5)
    assert layer.num_batches_tracked.value.item() == 1
    assert list(layer.parameters()) == ["weight", "bias"]


def test_the_padding_row_is_zero_and_gets_no_gradient():
    layer = nn.Embedding(3, 2, padding_idx=-1)
    with bg.options(eager=True):
        _, grads = nn.value_and_grad(layer, lambda: layer(np.array([0, 2, 0, 2])).sum())()
        assert grads["weight"].tolist() == [[2, 2], [0, 0], [0, 0]]
    assert layer.weight.value.tolist()[2] == [0, 0]


def test_attention_with_symbolic_lengths():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    specs = bg.Spec(("batch", "seq", 4), "float32"), bg.Spec(("batch", "seq"), "bool")
    program = bg.compile(lambda x, padding: layer(x, x, x, padding, is_causal=True)[0], *specs)
    padding = np.array([False, False, True, False, False])
    values = arrays(layer)
    q, k, v = (X @ values["in_proj_weight"].T).reshape(5, 3, 2, 2).transpose(1, 2, 0, 3)
    weights = np.exp(q @ k.mT / 2**0.5) * np.tri(5) * ~padding
    heads = (weights / weights.sum(-1, keepdims=True)) @ v
    expected = heads.swapaxes(0, 1).reshape(5, 4) @ values["out_proj.weight"].T
    np.testing.assert_allclose(program(X[None], padding[None]).numpy()[0], expected, atol=1e-5)


def test_modules_load_on_first_use_even_while_tracing():
    script = """
import sys, numpy as np, brograph as bg
assert "brograph.nn" not in sys.modules
with bg.options(eager=True):
    assert bg.jit(lambda x: bg.nn.Dropout(0.5)(x))(np.ones(99, np.float32)).numpy().max() == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Linear(0, 2), ValueError, "in_features must be at least 1"),
        (lambda: nn.Linear(2, 2.5), TypeError, "out_features must be an int"),
        (lambda: nn.Linear(2, 2, dtype="int32"), TypeError, "dtype must be a float"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), ValueError, "padding_idx"),
        (lambda: nn.Dropout(1.5), ValueError, r"p must be in \[0, 1\]"),
        (lambda: nn.GroupNorm(3, 4), ValueError, "must divide"),
        (lambda: nn.BatchNorm2d(4)(X), ValueError, r"\(N, C, H, W\)"),
        (lambda: nn.MultiheadAttention(4, 3), ValueError, "must divide"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X[None], X[None]), ValueError, "2-d or all be 3-d"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, attn_mask=X), ValueError, "attn_mask must have shape"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, np.ones(5, int)), TypeError, "key_padding_mask must be a bool"),
        (lambda: nn.Sequential([nn.Dropout()]), TypeError, "layer 0 must be a module"),
        (lambda: nn.Module()(X), NotImplementedError, "no forward"),
        (lambda: setattr(nn.Linear(4, 5), "weight", X), TypeError, "assign to weight.value"),
        (lambda: nn.value_and_grad(len, Net()), TypeError, "takes a Module"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_module_list_is_a_list_that_jit_follows():
    first, second, third = (nn.Linear(2, 2, bias=False) for _ in range(3))
    layers = nn.ModuleList([first])
    count = bg.jit(lambda: sum(layer.weight.value.sum() for layer in layers))
    count()
    layers.append(second).insert(0, third)
    del layers[1]
    assert list(layers) == [third, second] and layers[-1] is second and len(layers[:1]) == 1
    assert list(layers.state_dict()) == ["0.weight", "1.weight"]
    assert count().item() == pytest.approx((third.weight.value + second.weight.value).sum().item())
    with pytest.raises(TypeError, match="holds modules"):
        layers.append(bg.relu)


def test_a_gru_follows_its_equations():
    gru, x = nn.GRU(3, 2), np.sin(np.arange(12, dtype=np.float32)).reshape(4, 3)
    weights, h = {name[:-3]: each.numpy() for name, each in gru.state_dict().items()}, np.zeros(2)
    for row in x:
        given = (weights["weight_ih"] @ row + weights["bias_ih"]).reshape(3, 2)
        kept = (weights["weight_hh"] @ h + weights["bias_hh"]).reshape(3, 2)
        reset, update = 1 / (1 + np.exp(-given[:2] - kept[:2]))
        h = (1 - update) * np.tanh(given[2] + reset * kept[2]) + update * h
    y, last = gru(x)
    np.testing.assert_allclose([y[-1], last[0]], [h, h], rtol=1e-5)


def test_pools_and_transposed_convolutions_of_lines():
    line = np.float32([[1, 5, 2, 0]])
    assert [each.tolist() for each in nn.MaxPool1d(2, return_indices=True)(line)] == [[[5, 2]], [[1, 2]]]
    assert nn.AvgPool1d(2)(line).tolist() == nn.AdaptiveAvgPool1d(2)(line).tolist() == [[3, 1]]
    spread = nn.ConvTranspose1d(1, 1, 1, 2, bias=False)
    spread.weight.value = np.ones((1, 1, 1), np.float32)
    assert spread(line, output_size=[8]).tolist() == [[1, 0, 5, 0, 2, 0, 0, 0]]
    with pytest.raises(ValueError, match=r"output_size must be \[7\]"):
        spread(line, output_size=[9])


def test_a_layer_of_pytorch_that_has_no_state_points_to_its_function():
    for layer, function in bg.nn._FUNCTIONS.items():
        assert callable(getattr(bg, function))
        with pytest.raises(AttributeError, match=f"use bg.{function}$"):
            getattr(bg.nn, layer)
