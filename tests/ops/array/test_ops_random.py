import math

import numpy as np
import pytest

import brograph as bg


def philox(key, block):
    """Philox4x32-10 on Python's ints."""
    key, block, low = key % 2**64, block % 2**64, 2**32 - 1
    w0, w1, w2, w3 = block & low, block >> 32, 0, 0
    for r in range(10):
        k0, k1 = (key + r * 0x9E3779B9) & low, ((key >> 32) + r * 0xBB67AE85) & low
        m, n = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        w0, w1, w2, w3 = (n >> 32) ^ w1 ^ k0, n & low, (m >> 32) ^ w3 ^ k1, m & low
    return w0, w1, w2, w3


def uniforms(key, counter, count):
    return np.array([(philox(key, counter + i)[0] >> 8) / 2**24 for i in range(count)], np.float32)


def normal(key, block):
    first, second = ((word >> 8) / 2**24 for word in philox(key, block)[:2])
    return math.sqrt(-2 * math.log(1 - first)) * math.cos(math.tau * second)


def test_the_reference_gives_the_published_first_block():
    assert philox(0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@pytest.mark.parametrize(("key", "counter"), [(0, 0), (-1, 2**32 - 9), (2**64 - 5, 2**64 - 9), (-(2**63), -3)])
def test_uniform_and_normal_follow_the_stream(key, counter):
    actual = bg.random.uniform(key, (3, 13), counter=counter)
    np.testing.assert_array_equal(actual, uniforms(key, counter, 39).reshape(3, 13), strict=True)
    expected = [normal(key, counter + i) for i in range(39)]
    np.testing.assert_allclose(bg.random.normal(key, 39, counter=counter), expected, rtol=0, atol=1e-5)


def test_a_new_key_compiles_nothing():
    bg.random.uniform(5, 39, counter=1).realize()
    before = bg.stats()
    for key in range(10):
        bg.random.uniform(key, 39, counter=key * 39).realize()
    assert (bg.stats().kernels_compiled, bg.stats().eager_ops) == (before.kernels_compiled, before.eager_ops)


def test_one_program_serves_every_key_counter_and_length():
    specs = bg.Spec((), "int32"), bg.Spec((), "int64"), bg.Spec(("n",), "float32")
    program = bg.compile(lambda key, counter, x: bg.random.uniform(key, x.shape, counter=counter), *specs)
    for key, counter, count in [(-1, -2, 5), (7, 2**40, 70), (0, 0, 0)]:
        np.testing.assert_array_equal(program(key, counter, np.zeros(count, np.float32)), uniforms(key, counter, count))


def test_bernoulli_compares_the_uniform_draws():
    draws, p = uniforms(3, 5, 39).reshape(3, 13), np.array([[0.1], [0.5], [2.0]], np.float32)
    np.testing.assert_array_equal(bg.random.bernoulli(3, p, (3, 13), counter=5), draws < p, strict=True)
    with bg.options(eager=True):
        np.testing.assert_array_equal(bg.random.bernoulli(3, p, counter=5), draws[0, :3, None] < p, strict=True)
        assert not bg.random.bernoulli(3, float(draws[0, 0]), counter=5).item()
        assert bg.random.bernoulli(3, 1).item()


@pytest.mark.parametrize("at_once", [2**20, 400])
def test_truncated_normal_takes_the_first_draw_within_the_bounds(monkeypatch, at_once):
    monkeypatch.setattr("brograph.ops.array.random._DRAWS_AT_ONCE", at_once)
    lower, upper, count = 2.0, 2.5, 20
    draws = [[normal(9, 4 + i + r * count) for r in range(64)] for i in range(count)]
    expected = [next((z for z in row if lower <= z <= upper), min(max(row[-1], lower), upper)) for row in draws]
    assert lower in expected and len(set(expected)) > 5
    actual = bg.random.truncated_normal(9, lower, upper, count, counter=4)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_empty_and_scalar_shapes(eager):
    assert bg.random.truncated_normal(0, -math.inf, math.inf, ()).item() == pytest.approx(0.737926, abs=1e-5)
    assert bg.random.truncated_normal(0, 0, 1, (2, 0)).numpy().shape == (2, 0)
    assert bg.random.normal(0, 0).numpy().shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bg.random.uniform(2**64, 3), ValueError, "key must be in"),
        (lambda: bg.random.uniform(0, 3, counter=-(2**63) - 1), ValueError, "counter must be in"),
        (lambda: bg.random.uniform(0.5, 3), TypeError, "key must be an int"),
        (lambda: bg.random.uniform(bg.zeros(()), 3), TypeError, "float32"),
        (lambda: bg.random.normal(bg.arange(2), 3), ValueError, "key must be a scalar"),
        (lambda: bg.random.normal(0, (2, -1)), ValueError, "negative"),
        (lambda: bg.random.bernoulli(0, 1.5), ValueError, "p must be in"),
        (lambda: bg.random.bernoulli(0, math.nan), ValueError, "p must be in"),
        (lambda: bg.random.bernoulli(0, bg.zeros(3), (2,)), ValueError, "broadcast"),
        (lambda: bg.random.truncated_normal(0, 1, 1 + 1e-10, 3), ValueError, "below upper"),
        (lambda: bg.random.truncated_normal(0, math.nan, 1, 3), ValueError, "below upper"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=rf"^random\.\w+: .*{words}"):
        call()
