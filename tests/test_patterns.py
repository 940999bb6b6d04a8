"""Attention and GELU that are written in pieces reach the same kernels as the named ops."""

import math

import numpy as np
import pytest

import brograph as bg
from brograph.frontend.stages import kernel_summaries

RNG = np.random.default_rng(0)
Q, K, V = (RNG.standard_normal((2, 3, 9, 8), np.float32) for _ in range(3))
BIAS = RNG.standard_normal((2, 1, 1, 9), np.float32)
VISIBLE = np.tril(np.ones((9, 9), bool), -1)
LOWEST = float(np.finfo(np.float32).min)


def guarded(weights):
    return bg.where(bg.isnan(weights), 0.0, weights)


def merged_heads(q, k, v):
    scores = (q * 0.3).reshape(6, 9, 8) @ k.reshape(6, 9, 8).mT
    return bg.softmax((scores.reshape(2, 3, 9, 9) + BIAS).reshape(6, 9, 9), axis=-1) @ v.reshape(6, 9, 8)


FORMS = {
    "divided": lambda q, k, v: bg.softmax(q @ k.mT / math.sqrt(8) + BIAS, axis=-1) @ v,
    "scaled first": lambda q, k, v: guarded(bg.softmax((q * 0.6) @ (k.mT * 0.6) + BIAS, axis=-1)) @ v,
    "scaled last": lambda q, k, v: bg.softmax((BIAS + q @ k.mT) * 0.5, axis=-1) @ v,
    "hidden": lambda q, k, v: bg.softmax(bg.where(VISIBLE, q @ k.mT, -math.inf), axis=-1) @ v,
    "filled": lambda q, k, v: bg.softmax(bg.where(~VISIBLE, LOWEST, q @ k.mT * 0.3) + BIAS, axis=-1) @ v,
    "merged heads": merged_heads,
}


def operations(function, *arrays):
    """Checks the compiled function against eager, and returns what its kernels compute."""
    program = bg.compile(function, *arrays)
    with bg.options(eager=True):
        expected = function(*map(bg.asarray, arrays))
        np.testing.assert_allclose(np.asarray(program(*arrays)), np.asarray(expected), atol=1e-5)
    return [name for kernel in kernel_summaries(program._runnable.traced.graph) for name in kernel.operations]


@pytest.mark.parametrize("form", FORMS)
def test_attention_in_pieces_is_one_attention(form):
    found = operations(FORMS[form], Q, K, V)
    assert found.count("attention") == 1 and "matmul" not in found


def test_a_key_that_a_mask_replaces_may_be_nan():
    keys = K.copy()
    keys[..., -1, :] = np.nan
    assert np.isfinite(bg.jit(FORMS["hidden"])(Q, keys, V).numpy()).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: bg.softmax(q @ k.mT, axis=-2) @ v,
        lambda q, k, v: bg.softmax(bg.where(VISIBLE, q @ k.mT, -1e4), axis=-1) @ v,
        lambda q, k, v: bg.concat([(weights := bg.softmax(q @ k.mT, axis=-1)), weights @ v], axis=-1),
    ],
    ids=["other axis", "mild fill", "weights needed"],
)
def test_what_only_looks_like_attention_is_left(function):
    assert "attention" not in operations(function, Q, K, V)


@pytest.mark.parametrize(
    ("function", "is_gelu"),
    [
        (lambda h: h * (bg.erf(h / math.sqrt(2)) + 1) * 0.5, True),
        (lambda h: 0.5 * h * (1 + bg.erf(h * math.sqrt(0.5))), True),
        (lambda h: h * ((1 + bg.erf(h / 1.4142135381698608)) / 2), True),
        (lambda h: h * (bg.erf(h / 1.414) + 1) * 0.5, False),
        (lambda h: h * (bg.erf(h / math.sqrt(2)) + 1), False),
    ],
)
def test_gelu_in_pieces_after_a_product(function, is_gelu):
    assert ("gelu" in operations(lambda q, k: function(q @ k.mT), Q, K)) == is_gelu
