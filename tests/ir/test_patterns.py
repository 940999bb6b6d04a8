"""Attention and GELU that are written in pieces reach the same kernels as the named ops."""

import math

import numpy as np
import pytest

import brograph as bg
from brograph.compiler.listing import kernel_summaries

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.standard_normal((2, 3, 9, 8), np.float32) for _ in range(3))
BIAS = RANDOM.standard_normal((2, 1, 1, 9), np.float32)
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
    "regrouped keys": lambda q, k, v: bg.softmax(q @ k.reshape(6, 9, 8).mT.reshape(2, 3, 8, 9), axis=-1) @ v,
}


def operations(function, *arrays):
    """Checks the compiled function against eager, and returns what its kernels compute."""
    program = bg.compile(function, *arrays)
    with bg.options(eager=True):
        expected = function(*map(bg.asarray, arrays))
        np.testing.assert_allclose(np.asarray(program(*arrays)), np.asarray(expected), atol=1e-5)
    return [name for kernel in kernel_summaries(program.graph) for name in kernel.operations]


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


def kernels(function, *specs):
    return [kernel.kind for kernel in kernel_summaries(bg.compile(function, *specs).graph)]


def test_keys_and_values_are_not_copied_to_regroup_or_repeat_their_heads():
    def grouped(q, k, v):
        k, v = (bg.repeat(each, 2, axis=1) for each in (k, v))
        return bg.softmax(q @ k.reshape(12, 9, 8).mT.reshape(2, 6, 8, 9) + BIAS, axis=-1) @ v

    queries = np.concatenate([Q, -Q], axis=1)
    operations(grouped, queries, K, V)
    assert kernels(grouped, queries, K, V) == ["attention"]


def test_gelu_in_pieces_after_a_convolution():
    def layer(x):
        h = bg.conv2d(x, K[:, :, :2, :2])
        return h * (bg.erf(h / math.sqrt(2)) + 1) * 0.5

    assert "gelu" in operations(layer, Q)


@pytest.mark.parametrize(("fill", "count"), [(0.0, 1), (1.0, 2)])
def test_zeros_around_an_image_become_the_padding_of_its_convolution(fill, count):
    def layer(x):
        image = bg.pad(bg.moveaxis(x, -1, 1), (0, 1, 2, 0), value=fill)
        return bg.moveaxis(bg.conv2d(image, V.reshape(-1, 1, 3, 3)[:8], stride=2, padding=1, groups=8), 1, -1)

    spec = bg.Spec((2, "height", "width", 8), "float32")
    with bg.options(eager=True):
        expected = layer(bg.asarray(Q)).numpy()
    np.testing.assert_allclose(np.asarray(bg.compile(layer, spec)(Q)), expected, atol=1e-5)
    assert len(kernels(layer, spec)) == count
