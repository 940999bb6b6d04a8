"""`checkpoint` changes no gradient, and keeps less."""

import numpy as np
import pytest

import brograph as bg
from brograph import nn
from brograph.codegen.target import parse_target
from brograph.compiler.planner import make_plan

RANDOM = np.random.default_rng(1)


def draw(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def assert_close(actual, expected):
    bg.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, expected)


def plain(fn):
    return fn


@pytest.mark.parametrize("wrap", [plain, bg.jit])
def test_a_layer_drops_the_same_elements_again_and_assigns_its_states_once(wrap):
    def run(around):
        nn.seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), bg.gelu, nn.Linear(8, 8))
        x = np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8)
        return wrap(nn.value_and_grad(model, lambda: (around(model)(x) ** 2).sum()))(), model.state_dict()

    assert_close(run(bg.checkpoint), run(plain))


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: bg.grad(lambda w, xs: bg.vmap(f, (None, 0))(w, xs).sum()),
        lambda f: bg.vmap(bg.grad(f), (None, 0)),
        lambda f: bg.grad(lambda w, xs: bg.scan(lambda c, x: (c + f(w * c, x), None), 1.0, xs)[0]),
        lambda f: lambda w, xs: bg.hessian(f)(w, xs[0]),
        lambda f: lambda w, xs: bg.jacrev(bg.jacrev(f))(w, xs[0]),
        lambda f: lambda w, xs: bg.jvp(f, (w, xs[0]), (w, xs[1])),
    ],
)
def test_it_composes_and_nests(transformed):
    def function(around):
        return around(lambda w, x: bg.sin(around(lambda: bg.tanh(w @ x))() @ w).sum())

    w, xs = draw(3, 3), draw(4, 3)
    assert_close(bg.jit(transformed(function(bg.checkpoint)))(w, xs), transformed(function(plain))(w, xs))


def test_values_may_be_read_found_by_python_or_of_unknown_length():
    calls = []
    doubled = bg.custom_op(lambda x: calls.append(1) or x * 2, lambda x: x, vjp=lambda g, *_: g * 2)
    x = np.float32([1, -2, 3])
    gradient = bg.jit(bg.grad(bg.checkpoint(lambda x: (doubled(x)[x > 0] ** 2).sum())))(x)
    assert (gradient.tolist(), calls) == ([8, 0, 24], [1])
    assert bg.grad(bg.checkpoint(lambda x: ((x * x).realize() * x).sum()))(x).tolist() == [3, 12, 27]


def test_twelve_layers_keep_a_third_of_their_activations():
    def arena_bytes(around):
        layers = nn.ModuleList(nn.TransformerEncoderLayer(64, 2, 256, 0, batch_first=True) for _ in range(12))

        def loss(x):
            for layer in layers:
                x = around(layer)(x)
            return (x * x).mean()

        def step(x):
            optimiser.step(nn.value_and_grad(layers, loss)(x)[1])

        optimiser = bg.optim.AdamW(layers.parameters())
        with bg.options(eager=True):
            graph = bg.compile(step, bg.Spec((16, 128, 64), "float32")).graph
        return sum(make_plan(graph, parse_target("x86-64-v3")).plan.slots)

    assert arena_bytes(bg.checkpoint) < arena_bytes(plain) / 3
