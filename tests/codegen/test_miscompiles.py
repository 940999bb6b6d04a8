"""Programs that were once compiled wrongly, and their near relations."""

import platform
from unittest import mock

import numpy as np
import pytest

import brograph as bg
from brograph.runtime import runner

BAD = np.array([0, 7])


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x, index: bg.take(x, index, axis=0), (4, 0)),
        (lambda x, index: bg.take(x, index, axis=1), (0, 4)),
        (lambda x, index: bg.take(x, index, axis=0), (0, 4)),
        (lambda x, index: bg.take(x, index, axis=0)[:0], (4, 3)),
        (lambda x, index: bg.take(x, index, axis=0)[0], (4, 3)),
        (lambda x, index: bg.take(x, index, axis=0).sum(), (4, 0)),
        (lambda x, index: bg.index_add(x, 0, index, bg.ones((2, x.shape[1]))), (0, 3)),
        (lambda x, index: bg.index_copy(x, 0, index, bg.ones((2, x.shape[1]))), (4, 0)),
        (lambda x, index: bg.scaled_dot_product_attention(x, x, x, bg.take(x[0], index), kv_len=1), (2, 3)),
        (lambda x, index: bg.scaled_dot_product_attention(x, x, x, kv_len=bg.take(index, index[1])), (2, 3)),
    ],
)
def test_a_bad_index_is_refused_even_where_it_picks_nothing(function, shape, symbolic):
    program = bg.compile(function, bg.Spec(("n", "m") if symbolic else shape, "float32"), BAD)
    with pytest.raises(IndexError, match=r"index [07] is out of range"):
        program(zeros(*shape), BAD)


def test_a_product_of_depth_one_with_one_column_beside_a_reduction():
    x = np.arange(120, dtype=np.float32).reshape(3, 40)
    result = bg.asarray(x).max(axis=1, keepdims=True) @ np.array([[2]], np.float32)
    assert result.tolist() == [[78], [158], [238]]
    assert (bg.asarray(x[0]).max(axis=0, keepdims=True) @ np.array([[2]], np.float32)).tolist() == [78]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("keys", [5, 300])
def test_attention_in_pieces_keeps_its_guard_against_nan(bad, keys):
    def guarded(q, k):
        weights = bg.softmax(q @ k.mT, axis=-1)
        return bg.where(bg.isnan(weights), 0, weights) @ k

    q, k = zeros(2, 8), zeros(keys, 8) + 1
    q[1, 3] = bad
    np.testing.assert_allclose(bg.compile(guarded, q, k)(q, k).numpy(), [[1] * 8, [0] * 8], rtol=1e-6)


def test_a_narrow_transposed_left_side_is_not_copied_into_far_more_memory():
    x = zeros(100_000, 3) + 1
    spy = mock.patch.object(runner, "_aligned", wraps=runner._aligned)
    with mock.patch.object(runner, "_idle", []), spy as asked, bg.options(threads=1):
        assert bg.compile(lambda x: x.mT @ x, x)(x).tolist() == [[100_000] * 3] * 3
    assert max(call.args[0] for call in asked.call_args_list) < x.nbytes


def test_a_complex_weight_that_is_padded_when_folded():
    weight = np.complex64([[1 + 2j, 3j], [-1, 2 - 1j]])
    program = bg.compile(lambda: bg.fft.fft(weight, n=8))
    np.testing.assert_allclose(program().numpy(), np.fft.fft(weight, n=8), atol=1e-5)


@pytest.mark.parametrize("target", ["host", "x86-64-v2"] if platform.machine() == "x86_64" else ["host"])
def test_softplus_keeps_the_smallest_normal_results(target):
    x = np.float32([-86.5, -87, -87.3])
    with bg.options(target=target):
        np.testing.assert_allclose(bg.compile(bg.softplus, x)(x).numpy(), np.exp(np.float64(x)), rtol=1e-6)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_a_scalar_bound_gives_the_bits_that_a_tensor_does(name):
    x = np.float32([np.nan, -np.inf, -2, -0.0, 0, 1e-40, 0.5, 2, np.inf])
    for bound in (0.0, -0.0, 0.5, 1e-41, np.inf, np.nan):
        by_scalar, by_tensor = (getattr(bg, name)(x, each).numpy() for each in (bound, np.full_like(x, bound)))
        assert by_scalar.tobytes() == by_tensor.tobytes()


def test_a_sliced_transpose_of_two_equal_symbolic_lengths_compiles():
    def function(x):
        return bg.permute_dims(x, (0, 2, 3, 1))[:, 1:, 1:, 1:] + 1

    x = np.arange(100, dtype=np.float32).reshape(2, 5, 2, 5)
    program = bg.compile(function, bg.Spec((2, "n", 2, "n"), "float32"))
    np.testing.assert_array_equal(program(x), x.transpose(0, 2, 3, 1)[:, 1:, 1:, 1:] + 1)


def test_one_row_of_16_bit_floats_by_a_wide_matrix():
    x, matrix = np.float16([1, 2]), (np.arange(2200) % 7).astype(np.float16).reshape(2, 1100)
    np.testing.assert_array_equal(bg.jit(lambda x, matrix: x @ matrix)(x, matrix).numpy(), x @ matrix)
