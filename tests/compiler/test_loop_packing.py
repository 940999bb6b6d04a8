"""A matrix that changes between calls, but not between the steps of a loop, is packed once before the loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import brograph as bg
from brograph.debug.profile import profile

STEPS = 3


def draw(*shape):
    return (np.random.default_rng(shape).standard_normal(shape) / 8).astype(np.float32)


def recurrent(right):
    def fn(h, xs, w):
        return bg.scan(lambda h, x: (h := bg.tanh(h @ right(w) + x), h * 2), h, xs)

    return fn


def packings(fn, *arrays):
    """Checks the results for two values of the last argument, and counts the kernels that make a copy in panels."""
    program = bg.compile(fn, *arrays)
    for last in (arrays[-1], -arrays[-1]):
        with bg.options(eager=True):
            expected = bg.realize(fn(*map(bg.asarray, (*arrays[:-1], last))))
        for got, wanted in zip(program(*arrays[:-1], last), expected, strict=True):
            assert_allclose(got, wanted, 1e-5, 1e-5)
    kernels = profile(program, *arrays, seconds=0).kernels
    return sum(each.turns for each in kernels if any(name.endswith(("permute", "concat")) for name in each.operations))


@pytest.mark.parametrize("width", [5, 48, 101])
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_a_transposed_matrix_is_packed_once(rows, width):
    assert packings(recurrent(lambda w: w.T), draw(rows, width), draw(STEPS, rows, width), draw(width, width)) == 1


@pytest.mark.parametrize(("rows", "count"), [(2, 0), (9, 1)])
def test_a_plain_matrix_is_packed_only_for_more_than_a_few_rows(rows, count):
    assert packings(recurrent(lambda w: w), draw(rows, 101), draw(STEPS, rows, 101), draw(101, 101)) == count


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_part_of_a_stack_of_matrices(dtype):
    fn = recurrent(lambda w: w[:, 3:73, 1::2].astype(bg.float32))
    assert packings(fn, draw(2, 9, 70), draw(STEPS, 2, 9, 70), draw(2, 80, 140).astype(dtype)) == 1


def test_a_carried_matrix_is_not():
    def fn(h, w):
        return bg.scan(lambda state, _: ((state[0] @ state[1], state[1] * 0.5), None), (h, w), length=STEPS)[0]

    assert packings(fn, draw(9, 101), draw(101, 101)) == 0


def test_nor_is_one_that_is_used_once():
    h, w = draw(9, 101), draw(101, 101)
    assert packings(recurrent(lambda w: w), h, draw(1, 9, 101), w) == 0
    assert packings(lambda h, w: [bg.cond(h[0, 0] < 9, lambda: h @ w, lambda: h)], h, w) == 0


def test_an_inner_loop_packs_what_the_outer_one_carries_at_each_turn():
    def fn(h, xs, w):
        def turn(state, _):
            return (recurrent(lambda w: w)(state[0], xs, state[1])[0], state[1] * -0.5), None

        return bg.scan(turn, (h, w), length=2)[0]

    assert packings(fn, draw(9, 101), draw(STEPS, 9, 101), draw(101, 101)) == 2


@pytest.mark.parametrize("steps", [0, 4])
def test_rows_and_steps_may_be_symbolic(steps, tmp_path):
    fn, arrays = recurrent(lambda w: (w + 1 / 64).T), (draw(9, 50), draw(steps, 9, 50), draw(50, 50))
    specs = (bg.Spec(shape, "float32") for shape in (("rows", 50), ("steps", "rows", 50), (50, 50)))
    bg.compile(fn, *specs).save(tmp_path / "loop.bgx")
    with bg.options(eager=True):
        expected = bg.realize(fn(*map(bg.asarray, arrays)))
    for got, wanted in zip(bg.load(tmp_path / "loop.bgx")(*arrays), expected, strict=True):
        assert_allclose(got, wanted, 1e-5, 1e-5)
