"""`x.at[key]` against NumPy's assignment, and the small ops that lack a file of their own."""

import numpy as np
import pytest
from op_harness import check, draw

import brograph as bg
from brograph import nn

MASK = np.array([True, False, True, True])
KEYS = [
    *(1, ..., (), slice(None, None, -2), (slice(1, 3), None, -1), slice(2, 2), (..., slice(4, 0, -3))),
    *(
        [0, 2, 0],
        (slice(None), [[1, 1], [4, -1]]),
        ([0, 3, 0], slice(1, None), [2, 2, 2]),
        (1, slice(None, None, -1), [0, 1]),
    ),
    *(MASK, (MASK, 0), np.array(2), draw((4, 5, 3), "bool"), (slice(None), np.zeros(0, int)), True),
]
UFUNCS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"divide": np.divide, "power": np.power}


@pytest.mark.parametrize("key", KEYS, ids=lambda key: repr(key)[:40])
def test_each_method_is_numpys(key):
    x = draw((4, 5, 3), "float64", 0.5, 2)
    for values in (draw(x[key].shape, "float64", 0.5, 2, seed=1), draw(x[key].shape[-1:], "float64", 0.5, 2), 1.5):
        expected = {name: x.copy() for name in ("set", *UFUNCS)}
        expected["set"][key] = values
        for name, ufunc in UFUNCS.items():
            ufunc.at(expected[name], key, values)
        for is_eager in (True, False)[: 1 + (np.ndim(values) > 1)]:
            with bg.options(eager=is_eager):
                actual = bg.realize({name: getattr(bg.asarray(x).at[key], name)(values) for name in expected})
            for name in expected:
                np.testing.assert_allclose(actual[name], expected[name], rtol=1e-12, err_msg=name)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex64"])
def test_the_result_keeps_the_dtype(dtype):
    x = bg.zeros(3, dtype=dtype).at[[0, 0]].set(True).at[2:].set(np.ones((1, 1), bool))
    assert (x.dtype, x.astype("bool").tolist()) == (dtype, [True, False, True])
    if dtype != "bool":
        assert (x.at[[1, 1]].add(1).at[0].multiply(3) == bg.asarray([3, 2, 1])).all()


def test_refusals():
    x = bg.zeros((2, 3), dtype="int32")
    with pytest.raises(TypeError, match="float32 values would lose something"):
        x.at[0].set(0.5)
    with pytest.raises(ValueError, match=r"values must broadcast to \(3,\)"):
        x.at[0].set([1, 2])
    with pytest.raises(IndexError):
        x.at[[2]].add(1).realize()


def test_bounds_masks_and_indices_may_be_traced():
    def fn(x, start):
        return x.at[start : start + 2].add(10.0).at[x < 0].set(0).at[start].multiply(2)

    program = bg.compile(fn, bg.Spec(("n",), "float32"), bg.Spec((), "int64"))
    assert program(np.float32([-1, 2, 3, 4]), 1).tolist() == [0, 24, 13, 4]
    assert bg.vmap(lambda x, i: x.at[x < 0].set(0).at[i].add(1))(
        np.array([[-1, 2], [3, -4]]), np.array([1, 1])
    ).tolist() == [[0, 3], [3, 1]]


def test_the_gradient_of_a_product_with_zeros():
    gradient = bg.grad(lambda x, v: x.at[[0, 0, 1, 1]].multiply(v).sum(), (0, 1))
    assert [each.tolist() for each in gradient(np.float32([2, 3]), np.float32([0, 5, 0, 0]))] == [[0, 0], [10, 0, 0, 0]]


def test_logsumexp():
    x = np.float32([[1000, 1000, -np.inf], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [-1, 0, 2]])
    check(lambda x: bg.logsumexp(x, axis=1), lambda x: np.logaddexp.reduce(x, 1), x)
    assert bg.logsumexp(bg.zeros((0, 2)), axis=0, keepdims=True).tolist() == [[-np.inf] * 2]
    assert bg.grad(bg.logsumexp)(x[0]).tolist() == [0.5, 0.5, 0]


def test_one_hot():
    assert bg.one_hot([[2], [0]], 3).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]
    assert bg.one_hot(1, 2, dtype="float32").dtype == bg.float32
    with pytest.raises(IndexError, match="index -1 is out of range"):
        bg.one_hot(-1, 3).realize()


def test_random_integers_are_even_and_stay_within_their_bounds():
    values = bg.random.randint(0, 60000, -2, 4).numpy()
    assert np.abs(np.bincount(values + 2, minlength=6) - 10000).max() < 400
    assert bg.random.randint(0, 5, -2, 4, counter=3).tolist() == values[3:8].tolist()
    assert set(bg.random.randint(1, 9000, 0, 256, "uint8").tolist()) == set(range(256))
    wide = bg.random.randint(2, 100, -(2**63), 2**63 - 1).numpy()
    assert wide.min() < -(2**62) and wide.max() > 2**62
    assert bg.random.randint(3, (4, 2), np.array([1, 7]), np.array([2, 8])).tolist() == [[1, 7]] * 4
    with pytest.raises(ValueError, match="minval must be below maxval"):
        bg.random.randint(0, 3, 2, 2)
    with pytest.raises(IndexError, match="minval must be below maxval"):
        bg.random.randint(0, 3, 2, bg.asarray(2)).realize()


def test_every_permutation_is_as_likely():
    orders = bg.vmap(lambda key: bg.random.permutation(key, 3))(bg.arange(6000)).numpy()
    found, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(found) == [0, 1, 2]).all() and len(found) == 6 and np.abs(counts - 1000).max() < 130
    x = draw((2, 9))
    np.testing.assert_array_equal(bg.random.permutation(4, x, 1), x[:, bg.random.permutation(4, 9).numpy()])


def test_attention_drops_its_weights():
    q, k = draw((2, 5, 4)), draw((2, 64, 4))
    weights = bg.attention_weights(q, k, kv_len=60).numpy()
    nn.seed(0)
    attend = bg.jit(
        lambda: bg.scaled_dot_product_attention(q, k, np.eye(64, dtype=np.float32), dropout_p=0.25, kv_len=60)
    )
    first, second = attend().numpy(), attend().numpy()
    np.testing.assert_allclose(first, np.where(first == 0, 0, weights / 0.75), rtol=1e-4)
    assert 0.18 < (first[..., :60] == 0).mean() < 0.32 and (first != second).any()
