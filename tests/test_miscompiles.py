"""Programs that were once compiled wrongly, and their near relations."""

import numpy as np
import pytest

import brograph as bg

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
