"""An RMS norm's factor moves behind the products that round its result, and only those."""

import numpy as np
import pytest

import brograph as bg
from brograph.codegen.target import parse_target
from brograph.compiler.planner import make_plan
from brograph.runtime.plan import KernelStep

RANDOM = np.random.default_rng(0)
GAIN = RANDOM.uniform(0.5, 2, 256).astype(np.float32)
MATRICES = [bg.quantize(RANDOM.standard_normal((70, 256), np.float32), format) for format in ("q4_0", "q8_0")]
# Each row has a scale of its own, down to where `eps` is most of the norm.
X = RANDOM.standard_normal((2, 5, 256), np.float32) * np.logspace(-6, 12, 10, dtype=np.float32).reshape(2, 5, 1)


def products(y):
    return bg.concat([bg.linear(y, each) for each in MATRICES], axis=-1)


def normed(x):
    return bg.rms_norm(x, 256, GAIN)


@pytest.mark.parametrize(
    ("function", "moves"),
    [
        (lambda x: products(normed(x)), True),
        (lambda x: products(bg.rms_norm(x, 256)), True),
        (lambda x: products(normed(x).reshape(-1, 256) * GAIN), True),
        (lambda x: products((y := normed(x)) * y), False),
        (lambda x: products(normed(x) + 1), False),
        (lambda x: products(y := normed(x)) + y[..., :140], False),
        (lambda x: products(bg.layer_norm(x, 256)), False),
        (lambda x: products(bg.rms_norm(x, (5, 256))), False),
        (lambda x: products(bg.rms_norm(x.reshape(-1, 64), 64).reshape(-1, 256)), False),
    ],
)
def test_results_are_those_of_the_norm_in_front(function, moves):
    with bg.options(int8_activations=True):
        program = bg.compile(function, bg.Spec(("batch", 5, 256), "float32"))
        with bg.options(eager=True):
            expected = function(bg.asarray(X)).numpy()
    assert ("standardize" not in bg.dump(program, "norms")) == moves
    peaks = np.abs(expected).max(axis=-1, keepdims=True)
    np.testing.assert_allclose(program(X).numpy() / peaks, expected / peaks, atol=1e-5)


def test_a_row_that_is_not_finite_spoils_only_itself():
    x = X[0].copy()
    x[1, 7], x[2, 9], x[3] = np.nan, np.inf, 0
    with bg.options(int8_activations=True):
        result = bg.compile(lambda x: products(normed(x)), x)(x).numpy()
    assert np.isnan(result[1:3]).all()
    assert np.isfinite(result[[0, 4]]).all()
    assert not result[3].any()


def test_the_sum_of_squares_and_the_rounding_are_one_step():
    matrix = bg.quantize(RANDOM.standard_normal((256, 256), np.float32), "q4_0")

    def steps(count):
        def layers(x):
            for _ in range(count):
                x = x + bg.linear(normed(x), matrix)
            return x

        with bg.options(int8_activations=True, eager=True):
            graph = bg.compile(layers, X[0, :1]).graph
        return sum(isinstance(step, KernelStep) for step in make_plan(graph, parse_target("host")).plan.steps)

    # The other step of a layer is its product.
    assert steps(11) - steps(10) == 2
