"""Gradient rules that users write: `custom_vjp`, and the `vjp` of a `custom_op`."""

import pickle

import numpy as np
import pytest

import brograph as bg
from brograph.ir.text import parse_graph, print_graph

X = np.float32([1, -2, 3])
SYMBOLIC = bg.Spec(("n",), "float32")


@bg.custom_vjp
def square(x):
    return x * x


# Not the true gradient, so that a test can tell which was used.
square.defvjp(lambda x: (square(x), (x, x.shape)), lambda kept, g: (bg.reshape(g * kept[0] * 10, kept[1]),))


def loss(x):
    return square(x + 1).sum()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bg.grad(loss),
        lambda: bg.jit(bg.grad(loss)),
        lambda: bg.grad(bg.jit(loss)),
        lambda: bg.compile(bg.grad(loss), SYMBOLIC),
        lambda: bg.grad(bg.compile(loss, SYMBOLIC)),
        lambda: bg.grad(lambda x: loss(x).realize()),
    ],
)
def test_the_rule_replaces_the_gradient(make):
    assert make()(X).tolist() == [20, -10, 40]


def test_fwd_runs_once_and_only_for_a_gradient():
    calls = []
    double = bg.custom_vjp(lambda x: calls.append("fn") or x * 2)
    double.defvjp(lambda x: calls.append("fwd") or (x * 2, None), lambda _, g: (g,))
    assert double(X).tolist() == bg.jit(double)(X).tolist() == [2, -4, 6]
    bg.grad(double)(1.0)
    assert calls == ["fn", "fn", "fwd"]


def test_second_derivatives_go_through_the_rule():
    exp = bg.custom_vjp(lambda x: bg.exp(x))
    exp.defvjp(lambda x: (exp(x),) * 2, lambda y, g: (g * y * 2,))
    assert bg.grad(bg.grad(exp))(0.0).item() == 4


def test_trees_defaults_and_fixed_arguments():
    def parts(factor, pair, shift=1.0):
        return {"product": pair[0] * pair[1] * factor + shift, "unused": pair[0], "best": bg.argmax(pair[0])}

    def bwd(factor, pair, g):
        return (g["product"] * pair[1] * factor + g["unused"], None), None

    function = bg.custom_vjp(parts, nondiff_argnums=0)
    function.defvjp(lambda factor, pair, shift: (parts(factor, pair, shift), pair), bwd)
    first, second = bg.grad(lambda pair: function(3, pair=pair)["product"].sum())((X, X + 1))
    assert (first.tolist(), second.tolist()) == ([6, -3, 12], [0, 0, 0])


def test_a_program_with_a_rule_prints_parses_and_saves(tmp_path):
    program = bg.compile(loss, SYMBOLIC)
    text = bg.dump(program)
    assert print_graph(parse_graph(text)) == text
    program.save(tmp_path / "loss.bgx")
    for copy in (bg.load(tmp_path / "loss.bgx"), pickle.loads(pickle.dumps(program))):
        assert copy(X).item() == 21
        with pytest.raises(TypeError, match="custom_vjp square: a saved program does not keep its gradient rule"):
            bg.grad(copy)(X)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: bg.compile(f, X, X)])
def test_a_rule_cannot_hide_a_value_that_it_closes_over(wrap):
    def product(x, scale):
        scaled = bg.custom_vjp(lambda x: x * scale)
        scaled.defvjp(lambda x: (x * scale, None), lambda _, g: (g,))
        return scaled(x).sum()

    assert bg.grad(wrap(product))(X, X).tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="not among its arguments"):
        bg.grad(wrap(product), 1)(X, X)


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "message"),
    [
        (None, None, TypeError, "give it a gradient rule with defvjp"),
        (lambda x: x, lambda _, g: (g,), TypeError, r"must return a pair \(result, residuals\)"),
        (lambda x: (x, None), lambda _, g: g, TypeError, "a tuple with a cotangent for each of 1 arguments"),
        (lambda x: (x, None), lambda _, g: (g[:2],), ValueError, r"must be float32\[3\], but it is float32\[2\]"),
    ],
)
def test_a_wrong_rule_is_named(fwd, bwd, error, message):
    function = bg.custom_vjp(lambda x: x)
    if fwd:
        function.defvjp(fwd, bwd)
    with pytest.raises(error, match=message):
        bg.grad(lambda x: function(x).sum())(X)


@pytest.mark.parametrize("wrap", [lambda f: f, bg.jit, lambda f: bg.compile(f, SYMBOLIC)])
def test_a_custom_op_with_a_rule(wrap):
    calls = []
    exp = bg.custom_op(lambda x: calls.append(x) or np.exp(x), lambda x: x, vjp=lambda g, y, x: g * y)
    second = wrap(bg.grad(lambda x: bg.grad(lambda x: exp(2 * x).sum())(x).sum()))
    np.testing.assert_allclose(second(X), 4 * np.exp(2 * X), rtol=1e-6)
    assert len(calls) == 1


def test_a_custom_op_with_several_results():
    sort = bg.custom_op(
        lambda x: (np.sort(x), np.argsort(x)),
        lambda x: (x, bg.Spec(x.shape, "int64")),
        vjp=lambda g, y, x: (bg.index_copy(x, 0, y[1], g[0]),),
    )
    assert bg.grad(lambda x: (sort(x)[0] * np.float32([1, 2, 3])).sum())(X).tolist() == [2, 1, 3]


def test_a_custom_op_needs_a_rule_only_where_a_gradient_passes():
    sort = bg.custom_op(np.sort, lambda x: x)
    with pytest.raises(TypeError, match="custom_op sort: it has no gradient rule"):
        bg.grad(lambda x: sort(x).sum())(X)
    gradient = bg.grad(lambda x: (x * (sort(X) + sort(bg.stop_gradient(x)) + bg.stop_gradient(sort(x)))).sum())(X)
    assert gradient.tolist() == [-6, 3, 9]
