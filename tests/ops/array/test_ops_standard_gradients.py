"""Gradients of the Array API standard's functions and of `einsum`, against finite differences."""

import numpy as np
import pytest
from op_harness import assert_matches, draw

import brograph as bg

# Functions of an x of shape (3, 4) between -0.9 and 0.9.
FUNCTIONS = {
    **{name: getattr(bg, name) for name in ("sinh", "cosh", "asinh", "atanh", "asin", "acos", "atan", "sort")},
    **{name: lambda x, name=name: getattr(bg, name)(x + 2) for name in ("acosh", "log2", "log10", "reciprocal")},
    "logaddexp": lambda x: bg.logaddexp(x, x[0]),
    "hypot": lambda x: bg.hypot(x, x[0] + 1),
    "signs": lambda x: bg.copysign(x + 2, x[::-1] + 0.01) * bg.sign(x + 0.01) + bg.nextafter(x, 1),
    "cumulative_sum": lambda x: bg.cumulative_sum(x, axis=0, include_initial=True),
    "cumulative_prod": lambda x: bg.cumulative_prod(x, axis=1),
    "diff": lambda x: bg.diff(x, n=2, prepend=x),
    "views": lambda x: bg.tile(bg.roll(x, 5), (2, 1, 2)),
    "linspace": lambda x: bg.linspace(x[0, 1], x[1, 1], 5, dtype=x.dtype),
    "einsum": lambda x: bg.einsum("ij,kj,kk->ki", x, x, x[:, :3]),
}


def point():
    """Its rows hold no, one and two zeros, where a formula with a branch or a division would go wrong."""
    x = draw((3, 4), "float64", -0.9, 0.9)
    x[1, 2] = x[2, 0] = x[2, 3] = 0
    return x


def weighed(function):
    def loss(x):
        y = function(x)
        return bg.sum(y * draw(y.shape, "float64", seed=1))

    return loss


def differences(loss, x, step=1e-6):
    nudges = np.eye(x.size).reshape(-1, *x.shape) * step
    slopes = [float(loss(bg.asarray(x + each)) - loss(bg.asarray(x - each))) / (2 * step) for each in nudges]
    return np.reshape(slopes, x.shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(eager, name):
    x = point() + (draw((3, 4)) / 100 if name == "sort" else 0)
    first = weighed(FUNCTIONS[name])
    for loss in (first, weighed(bg.grad(first))):
        np.testing.assert_allclose(bg.grad(loss)(bg.asarray(x)).numpy(), differences(loss, x), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_compiled_with_symbolic_lengths(name):
    gradient = bg.grad(lambda x: bg.sum(bg.square(FUNCTIONS[name](x))))
    program = bg.compile(gradient, bg.Spec(("rows", "columns"), "float64"))
    for x in (point(), draw((1, 19), "float64"), draw((0, 0), "float64")):
        with bg.options(eager=True):
            expected = gradient(bg.asarray(x)).numpy()
        assert_matches(program(x), expected, "float64")


def test_gradients_at_the_edges(eager):
    def slope(function, at):
        return bg.grad(function)(bg.asarray(at)).item()

    assert slope(lambda x: bg.hypot(x, 0), 0.0) == 0
    assert slope(lambda x: bg.logaddexp(x, -np.inf), -np.inf) == 0.5
    assert slope(lambda x: bg.logaddexp(x, 0), -np.inf) == 0
    for function in (bg.asinh, bg.acosh):
        np.testing.assert_allclose(slope(function, 1e30), 1e-30, rtol=1e-6)
