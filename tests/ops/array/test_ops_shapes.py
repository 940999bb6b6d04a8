import numpy as np
import pytest
from op_harness import ALL, assert_matches, check, draw

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")

# Each runs as it stands on NumPy and on brograph, for an x of shape (2, n, 4).
SHARED = {
    "reshape": lambda xp, x: xp.reshape(x, (4, -1)),
    "reshape method": lambda xp, x: x.reshape(-1, 2).reshape((2, -1)).reshape(-1),
    "permute_dims": lambda xp, x: xp.permute_dims(x, [2, 0, -2]),
    "matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "T and mT": lambda xp, x: x.T.mT,
    "expand_dims": lambda xp, x: xp.expand_dims(xp.expand_dims(x, axis=-1), axis=1),
    "squeeze": lambda xp, x: xp.squeeze(x[None, :1], axis=(0, 1)),
    "squeeze method": lambda xp, x: x[:1, :, None].squeeze(),
    "flatten": lambda xp, x: x.flatten(),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x[:1], (5, 3, x.shape[1], 4)),
    "flip": lambda xp, x: xp.flip(x),
    "flip an axis": lambda xp, x: xp.flip(x, axis=1),
    "repeat": lambda xp, x: xp.repeat(x, 2),
    "repeat an axis": lambda xp, x: xp.repeat(x, 3, axis=-2),
    "repeat never": lambda xp, x: xp.repeat(x, 0, axis=0),
    "concat": lambda xp, x: xp.concat([x, x[:, :0], x[:, 1:]], axis=1),
    "concat flat": lambda xp, x: xp.concat((x, x[0]), axis=None),
    "stack": lambda xp, x: xp.stack([x, x[::-1]], axis=-1),
    "tril": lambda xp, x: xp.tril(x, k=-1),
    "triu": lambda xp, x: xp.triu(x, k=1),
    "zeros_like": lambda xp, x: xp.zeros_like(x),
    "ones_like": lambda xp, x: xp.ones_like(x),
    "full_like": lambda xp, x: xp.full_like(x, 7),
    "take": lambda xp, x: xp.take(x, np.int32([[3, -4], [0, 3], [1, -1]]), axis=2),
    "take nothing": lambda xp, x: xp.take(x, np.int64([]), axis=1),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, np.int64([[[3, -4, 1]]]), axis=-1),
    "iteration": lambda xp, x: xp.concat(list(x), axis=1),
}


@pytest.mark.parametrize("name", SHARED)
def test_agrees_with_numpy(name):
    function = SHARED[name]
    for x in [*(draw((2, 3, 4), dtype) for dtype in ALL), draw((2, 0, 4))]:
        check(lambda x: function(bg, x), lambda x: function(np, x), x)


def test_flatten_merges_a_run_of_axes():
    assert bg.flatten(bg.ones((2, 3, 4, 5)), 1, -2).shape == (2, 12, 5)
    assert bg.ones(()).flatten().shape == (1,)


@pytest.mark.parametrize(("sizes", "cuts"), [(3, [3, 6]), (7, []), (9, []), ([2, 0, 5], [2, 2]), ((7,), [])])
def test_split(sizes, cuts):
    check(lambda x: bg.split(x, sizes, axis=-1), lambda x: np.split(x, cuts, axis=-1), draw((2, 7)))


def test_splitting_an_empty_axis_gives_one_piece():
    assert [piece.shape for piece in bg.split(bg.ones((0, 2)), 3)] == [(0, 2)]


def test_joining_promotes():
    pieces = [np.uint64([1]), np.int8([-2]), np.float16([0.5])]
    assert_matches(bg.concat(pieces), [1, -2, 0.5], "float16")
    assert_matches(bg.stack(pieces), [[1], [-2], [0.5]], "float16")


def test_creation():
    for dtype in ALL:
        assert_matches(bg.zeros([2, 3], dtype=dtype), np.zeros((2, 3)), dtype)
        assert_matches(bg.ones(0, dtype=getattr(bg, dtype)), np.ones(0), dtype)
        assert_matches(bg.full((), 1, dtype=dtype), 1, dtype)
    for value, dtype in [(True, "bool"), (-3, "int64"), (1.5, "float32"), (bg.ones((), dtype="int8"), "int8")]:
        assert_matches(bg.full(2, value), np.full(2, value), dtype)


@pytest.mark.parametrize(
    "bounds", [(5,), (0,), (-2,), (2, 9, 3), (9, 2), (13, -2, -3), (2, 9, -1), (0.5, 3.0, 0.25), (1, 0, -0.1), (2.0,)]
)
def test_arange(bounds):
    expected = np.arange(*bounds)
    assert_matches(bg.arange(*bounds), expected, "float32" if expected.dtype.kind == "f" else "int64")
    assert_matches(bg.arange(*bounds, dtype="float64"), expected, "float64")


def test_arange_may_fill_its_dtype():
    assert_matches(bg.arange(256, dtype="uint8"), np.arange(256), "uint8")


@pytest.mark.parametrize("dtype", ALL)
def test_embedding_and_updates(dtype):
    x, source = draw((5, 4), dtype), draw((5, 2), dtype, seed=1)
    assert_matches(bg.embedding(np.int32([[4], [0]]), x), x[[[4], [0]]], dtype)
    expected = x.copy()
    expected[:, [3, 1]] = source
    assert_matches(bg.index_copy(x, -1, [-1, 1], source), expected, dtype)
    assert_matches(bg.slice_scatter(x, source[:, ::-1], axis=1, start=-3, end=99, step=2), expected, dtype)
    assert_matches(bg.slice_scatter(x, x[:0], start=3, end=1), x, dtype)


@pytest.mark.parametrize("dtype", ALL[1:])
def test_index_add_accumulates_repeats(dtype):
    index = np.array([2, 0, 2, -3])

    def reference(x, source):
        x = x.copy()
        np.add.at(x, index, 2 * source)
        return x

    check(
        lambda x, source: bg.index_add(x, 0, index, source, alpha=2),
        reference,
        draw((5, 3), dtype),
        draw((4, 3), dtype),
    )


def test_nonzero():
    x = draw((3, 4), "int8", 0, 1)
    check(bg.nonzero, np.nonzero, x, dtype="int64")
