import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays
from op_harness import assert_matches

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")

X = np.arange(3 * 4 * 5 * 2).reshape(3, 4, 5, 2)


def compare(x, key):
    as_tensors = tuple(bg.asarray(item) if isinstance(item, np.ndarray) else item for item in key)
    assert_matches(bg.asarray(x)[as_tensors], x[key], "int64")


def test_every_small_slice():
    bounds = [None, *range(-5, 6)]
    for length in (0, 1, 4):
        for part in itertools.product(bounds, bounds, [None, 2, 9, -1, -3]):
            compare(np.arange(length), (slice(*part),))


@settings(max_examples=200)
@given(st.data())
def test_basic_keys(data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    compare(np.arange(np.prod(shape, dtype=int)).reshape(shape), key if isinstance(key, tuple) else (key,))


def test_every_mix_of_basic_and_tensor_indices():
    items = [1, slice(None, None, -2), None, ..., np.int32([[-1], [0]]), np.array([1, 0, 1]), np.array(1), True]
    for key in itertools.chain(itertools.product(items, repeat=2), itertools.product(items[:6], repeat=4)):
        if sum(item is ... for item in key) < 2:
            compare(X, key)


@pytest.mark.parametrize(
    "key",
    [
        (X % 3 == 0,),
        (X[..., 0, 0] > 40,),
        (slice(1, None), X[0, :, :, 0] % 4 == 0, 1),
        (np.array([True, False, True]), ..., [1, 0]),
        (np.zeros(3, bool),),
        (False, 1),
        ([],),
        ([2, -3], None, [[1], [3]]),
        (np.uint8([2, 2]),),
        (np.int8(2), np.int64(-1)),
    ],
)
def test_masks_and_lists(key):
    compare(X, key)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[3],
        lambda x: x[:, -5],
        lambda x: x[[0, 3]],
        lambda x: x[[0], [4]],
        lambda x: x[:, np.int32([-5])],
        lambda x: x[np.uint64([2**64 - 1])],
        lambda x: x[:0][[0]],
        lambda x: x[0, 0, 0],
        lambda x: x[..., 0, ...],
        lambda x: x[[True, False]],
        lambda x: bg.take(x, [4], axis=1),
        lambda x: bg.take_along_axis(x, [[-5]]),
        lambda x: bg.embedding([-1], x),
        lambda x: bg.index_add(x, 0, [3], x[:1]),
        lambda x: bg.index_copy(x, 0, [-4], x[:1]),
        lambda x: bg.cross_entropy(x, [0, 4, 0]),
        lambda x: bg.cross_entropy(x, [0, -1, 0]),
        lambda x: bg.segment_softmax_stats(x[0], [0, 3, 2])[0],
        lambda x: bg.segment_softmax_stats(x[0], [-1, 2])[1],
        lambda x: bg.segment_softmax_stats(x[0], [0, 5])[2],
        lambda x: bg.scaled_dot_product_attention(x, x, x, cu_seqlens_q=[1, 3]),
        lambda x: bg.scaled_dot_product_attention(x, x, x, cu_seqlens_q=[0, 2, 1]),
        lambda x: bg.scaled_dot_product_attention(x, x, x, cu_seqlens_q=[0, 3], cu_seqlens_k=[0, 4]),
    ],
)
def test_a_bad_index_raises(read):
    with pytest.raises(IndexError):
        read(bg.ones((3, 4))).numpy()


def test_the_error_gives_the_index_and_the_length():
    with pytest.raises(IndexError, match="take: index -9 is out of range for an axis of length 4"):
        bg.take(bg.ones(4), [1, -9]).numpy()


def test_a_mask_may_be_traced_or_known():
    assert_matches(bg.jit(lambda x: x[x > 0])(X), X[X > 0], "int64")
    assert_matches(bg.jit(lambda x: x[[True, False, True]])(X), X[::2], "int64")
