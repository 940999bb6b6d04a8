"""Complex operands, and comparisons of values and gradients with a NumPy formula in double precision."""

import numpy as np
import pytest
from op_harness import draw

import brograph as bg

STEP = 1e-6


def draw_complex(shape, seed=0):
    return draw(shape, seed=seed + 100) + 1j * draw(shape, seed=seed + 200)


def double(array):
    return array.astype(np.result_type(array, np.float64))


def assert_near(tensor, expected, share=1e-6):
    """The error is at most `share` of what is expected, by their norms."""
    assert (tensor.shape, tensor.dtype) == (expected.shape, bg.complex64 if np.iscomplexobj(expected) else bg.float32)
    assert np.linalg.norm(tensor.numpy() - expected) <= share * np.linalg.norm(expected)


def assert_gradients(op, formula, *operands):
    """The gradients of `op` for a random cotangent are the central differences of `formula` in random directions."""

    def random_like(like, seed):
        return (draw_complex(like.shape, seed) if like.dtype == bg.complex64 else draw(like.shape, seed=seed)).astype(
            like.dtype
        )

    result, pull_back = bg.vjp(op, *operands)
    cotangent = random_like(result, 7)
    for position, gradient in enumerate(bg.realize(pull_back(cotangent))):
        assert (gradient.shape, gradient.dtype) == (operands[position].shape, operands[position].dtype)
        for direction in (double(random_like(gradient, seed)) for seed in (8, 9)):
            ahead, behind = (
                formula(*(double(x) + step * direction if n == position else double(x) for n, x in enumerate(operands)))
                for step in (STEP, -STEP)
            )
            expected = np.vdot(cotangent, ahead - behind).real / (2 * STEP)
            allowed = 1e-5 * np.linalg.norm(gradient.numpy() * direction) + 1e-6
            assert np.vdot(gradient.numpy(), direction).real == pytest.approx(expected, abs=allowed)
