import numpy as np
import pytest
from op_harness import assert_matches, draw, exact

import brograph as bg

SHAPE = (3, 13)
x = bg.zeros(3)


@pytest.mark.parametrize(("nesterov", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_sgd_step(nesterov, dtype):
    param, grad, velocity = draw(SHAPE, dtype), draw(SHAPE, dtype, seed=1), draw(SHAPE, seed=2)
    actual = bg.realize(bg.sgd_step(param, grad, velocity, lr=0.1, momentum=0.9, weight_decay=0.2, nesterov=nesterov))
    g = exact(grad) + 0.2 * exact(param)
    speed = 0.9 * exact(velocity) + g
    assert_matches(actual[0], exact(param) - 0.1 * (g + 0.9 * speed if nesterov else speed), dtype)
    assert_matches(actual[1], speed, "float32")


@pytest.mark.parametrize(
    ("decoupled", "dtype", "step", "betas"),
    [
        (False, "float32", 1, (0.9, 0.999)),
        (False, "float32", 1, (0.9, 0.9999999)),
        (False, "float32", 2**40, (0.0, 0.0)),
        (True, "float16", np.array(7, np.int32), (0.8, 0.9)),
        (True, "float64", 3, (0.9, 0.999)),
    ],
)
def test_adam_step(decoupled, dtype, step, betas):
    state = "float64" if dtype == "float64" else "float32"
    param, grad = draw(SHAPE, dtype), draw(SHAPE, dtype, seed=1)
    m, v = draw(SHAPE, state, seed=2), draw(SHAPE, state, 0, 1e-3, seed=3)
    options = {"lr": np.array(0.125, np.float32), "betas": betas, "eps": 1e-3, "weight_decay": 0.3}
    actual = bg.realize(bg.adam_step(param, grad, m, v, step, decoupled_weight_decay=decoupled, **options))
    p, g = (exact(param) * (1 - 0.125 * 0.3), exact(grad)) if decoupled else (exact(param), grad + 0.3 * exact(param))
    m, v = betas[0] * exact(m) + (1 - betas[0]) * g, betas[1] * exact(v) + (1 - betas[1]) * g**2
    p = p - 0.125 * (m / (1 - betas[0] ** int(step))) / (np.sqrt(v / (1 - betas[1] ** int(step))) + 1e-3)
    for tensor, expected, kept in zip(actual, (p, m, v), (dtype, state, state), strict=True):
        assert_matches(tensor, expected, kept)


def test_steps_and_rates_compile_nothing_new():
    bg.realize(bg.adam_step(x, x, x, x, 2, lr=0.5))
    before = bg.stats().kernels_compiled
    for step in range(3, 20):
        bg.realize(bg.adam_step(x, x, x, x, step, lr=0.7 / step))
    assert bg.stats().kernels_compiled == before


def split_mix(key, position):
    z = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


@pytest.mark.parametrize(("key", "counter"), [(0, 0), (-7, 2**64 - 3), (2**70, 11)])
def test_xavier_uniform_is_split_mix_bit_for_bit(key, counter):
    tops = np.array([split_mix(key, counter + i) >> 40 for i in range(60)], np.float32).reshape(5, 2, 2, 3)
    bound = np.float32(1.3) * np.sqrt(np.float32(6) / np.float32(7 * 6))
    actual = bg.xavier_uniform(key, (5, 2, 2, 3), counter=counter, gain=1.3)
    np.testing.assert_array_equal(actual, (tops / 2**23 - 1) * bound, strict=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bg.sgd_step(x, bg.zeros(1), x), ValueError, "grad must have shape"),
        (lambda: bg.sgd_step(x, x, x, lr=-1.0), ValueError, "lr must not be negative"),
        (lambda: bg.sgd_step(x, x, x, lr=x), ValueError, "lr must be a scalar"),
        (lambda: bg.sgd_step(x, x, x, momentum=-0.1), ValueError, "momentum"),
        (lambda: bg.sgd_step(bg.arange(3), x, x), TypeError, "param must be a float"),
        (lambda: bg.adam_step(x, x, x, x, 0), ValueError, "step must be at least 1"),
        (lambda: bg.adam_step(x, x, x, x, 1.0), TypeError, "step must be an int"),
        (lambda: bg.adam_step(x, x, x, x, bg.ones(())), TypeError, "step must be an integer"),
        (lambda: bg.adam_step(x, x, x, x, 1, betas=(0.9, 1.0)), ValueError, "betas"),
        (lambda: bg.adam_step(x, x, x, x, 1, eps=-1e-8), ValueError, "eps"),
        (lambda: bg.adam_step(x, x, x, x, 1, weight_decay=-1), ValueError, "weight_decay"),
        (lambda: bg.xavier_uniform(0, (4,)), ValueError, "shape must be"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=rf"^(sgd_step|adam_step|xavier_uniform): .*{words}"):
        call()
