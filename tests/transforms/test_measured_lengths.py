"""Lengths that depend on data: in one program, lazily, under jit, compiled, saved, eagerly and in the debugger."""

import numpy as np
import pytest
from guards import guarded_runtime
from numpy.testing import assert_allclose, assert_array_equal

import brograph as bg
from brograph.debug.check import check
from brograph.debug.profile import profile
from brograph.ir.text import parse_graph, print_graph
from brograph.tensor import trees


def count_of(x):
    return (x > 0).sum()


def collatz(x):
    def step(carry):
        n, seen = carry
        return bg.where(n % 2 == 0, n // 2, 3 * n + 1), bg.concat([seen, n[None]])

    return bg.while_loop(lambda carry: carry[0] > 1, step, (count_of(x) + 1, bg.zeros(0, dtype="int64")))[1]


def collatz_in_python(x):
    n, seen = (x > 0).sum() + 1, []
    while n > 1:
        seen.append(n)
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    return np.array(seen, np.int64)


def thinned(x):
    """Each step keeps what is above the mean, so the carry shrinks by as much as the data say."""
    return bg.while_loop(lambda x: bg.asarray(x.shape[0]) > 2, lambda x: x[x > x.mean()], x)


def thinned_in_python(x):
    while len(x) > 2:
        x = x[x > x.mean()]
    return x


def positives_of_rows(x):
    table = x[:, None] * bg.arange(-2, 3, dtype="float32")
    return bg.scan(lambda total, row: (total + row[row > 0].sum(), count_of(row)), 0.0, table)


def positives_of_rows_in_numpy(x):
    table = x[:, None] * np.arange(-2, 3, dtype="float32")
    return table[table > 0].sum(), (table > 0).sum(axis=1)


def either(xp):
    return (lambda flag, yes, no: yes() if flag else no()) if xp is np else bg.cond


def nested_branches(xp, x):
    def inner():
        return either(xp)(count_of(x) % 2 == 0, lambda: x[x > 0], lambda: xp.concat([x, x]))

    chosen = either(xp)(count_of(x) > 1, inner, lambda: xp.ones(3, dtype="float32"))
    return chosen * 2, chosen.sum()


ALIKE = {
    "mask": lambda xp, x: x[x > 0] * 2,
    "two masks alike": lambda xp, x: (x[x > 0] + (x * 3)[x > 0]).sum(),
    "mask of a mask": lambda xp, x: (y := x[x > 0])[y < 4],
    "mask of two axes": lambda xp, x: (table := x[:, None] - x[None, :])[table > 1],
    "mask of rows": lambda xp, x: xp.stack([x, -x], axis=1)[x > 0] @ xp.ones((2, 3), dtype="float32"),
    "0-d mask": lambda xp, x: x[count_of(x) > 2],
    "nonzero": lambda xp, x: xp.nonzero(x[:, None, None] * xp.arange(6, dtype="float32").reshape(2, 3) > 1),
    "unique": lambda xp, x: tuple(xp.unique_all(x)),
    "zeros": lambda xp, x: xp.zeros((count_of(x), 2), dtype="int64") + xp.arange(count_of(x))[:, None],
    "range": lambda xp, x: xp.arange(count_of(x), -3, -2),
    "slice": lambda xp, x: (x[: count_of(x) - 2], x[count_of(x) - 3 :: 2], x[count_of(x) : 0 : -2]),
    "repeat": lambda xp, x: xp.repeat(x, xp.abs(x).astype("int64")),
    "roll": lambda xp, x: xp.roll(xp.concat([x, xp.ones(2, dtype="float32")]), count_of(x) - 3),
    "branches": lambda xp, x: either(xp)(count_of(x) > 2, lambda: xp.concat([x, -x]), lambda: x),
    "nested branches": nested_branches,
}
CASES = {name: (lambda x, f=f: f(bg, x), lambda x, f=f: f(np, x)) for name, f in ALIKE.items()} | {
    "growing carry": (collatz, collatz_in_python),
    "shrinking carry": (thinned, thinned_in_python),
    "mask in a scan": (positives_of_rows, positives_of_rows_in_numpy),
}
INPUTS = [np.random.default_rng(n).integers(-5, 7, n).astype(np.float32) for n in (7, 0, 1, 26, 3, 300)]
INPUTS.append(-np.ones(7, np.float32))
ROW = bg.Spec(("n",), "float32")


def assert_same(got, expected):
    got, expected = trees.leaves(got), trees.leaves(expected)
    for one, other in zip(got, expected, strict=True):
        assert one.shape == np.shape(other)
        assert_array_equal(one.numpy(), other)


@pytest.mark.parametrize("name", CASES)
def test_one_saved_program_serves_all_data(name, tmp_path):
    ours, theirs = CASES[name]
    bg.compile(ours, ROW).save(tmp_path / "program.bgx")
    program = bg.load(tmp_path / "program.bgx", compile=False)
    before = bg.stats()
    for x in INPUTS:
        with guarded_runtime():
            assert_same(program(x), theirs(x))
    after = bg.stats()
    assert (after.kernels_compiled, after.eager_ops) == (before.kernels_compiled, before.eager_ops)
    text = print_graph(program.graph)
    assert print_graph(parse_graph(text)) == text
    assert check(program, INPUTS[0]).agrees


@pytest.mark.parametrize("name", CASES)
def test_eagerly_and_lazily_and_inside_another_function(name):
    ours, theirs = CASES[name]
    with bg.options(eager=True):
        program = bg.compile(ours, ROW)
        twice = bg.jit(lambda x: (program(x), program(-x)))
        for x in INPUTS[:4]:
            assert_same(program(x), theirs(x))
            assert_same(ours(bg.asarray(x)), theirs(x))
        assert_same(twice(INPUTS[0]), (theirs(INPUTS[0]), theirs(-INPUTS[0])))


def test_jit_traces_once_for_all_data():
    select = bg.jit(lambda x: x[x > 0])
    select(INPUTS[0])
    traces = bg.stats().traces
    assert select(INPUTS[-1]).shape == (0,) and select(-INPUTS[-1]).shape == (7,)
    assert bg.stats().traces == traces


def test_gradients():
    def loss(x):
        chosen = bg.cond(x.sum() > 0, lambda: x[x > 0] ** 2, lambda: bg.concat([x, x]))
        return chosen.sum() + positives_of_rows(x)[0]

    program = bg.compile(bg.grad(loss), ROW)
    for x in INPUTS:
        assert_allclose(program(x), (2 * x * (x > 0) if x.sum() > 0 else 2) + 3 * np.sign(x))


def test_a_requirement_on_a_found_length_is_checked_before_any_state_is_written():
    total = bg.State(bg.zeros(2))

    def add(x):
        total.value = total.value + 1
        total.value = total.value + x[x > total.value.min()].reshape(2)

    program = bg.compile(add, ROW)
    program(np.float32([5, 0, 7]))
    with pytest.raises(ValueError, match=r"reshape: cannot turn.*found0 = 3"):
        program(np.float32([9, 9, 9]))
    assert total.value.tolist() == [6, 8]


def test_a_branch_that_is_not_taken_requires_nothing():
    program = bg.compile(lambda x: bg.cond(x.sum() > 0, lambda: x[4:].sum() + x[4], x.sum), ROW)
    assert program(np.float32([-1, -2])).item() == -3
    with pytest.raises(ValueError, match="n = 2"):
        program(np.float32([1, 2]))


def test_bad_lengths_are_refused():
    program = bg.compile(lambda n: bg.ones((n, n)), bg.Spec((), "int64"))
    with pytest.raises(ValueError, match="ones: a length must not be negative"):
        program(-2)
    for huge in (2**31, 2**40):
        with pytest.raises(MemoryError):
            program(huge)
    assert program(2).tolist() == [[1, 1], [1, 1]]
    with pytest.raises(TypeError, match="0-d integer tensor"):
        bg.zeros(bg.ones(()))
    with pytest.raises(ValueError, match="same at every step"):
        bg.scan(lambda _, row: (None, row[row > 0]), None, bg.ones((2, 3)))


def test_an_index_error_names_a_found_length():
    program = bg.compile(lambda x: x[x > 0][bg.asarray([2])], ROW)
    with pytest.raises(IndexError, match="index 2 is out of range for an axis of length 1"):
        program(np.float32([1, -1, -1]))


def test_a_shape_that_is_put_together_in_a_tensor_keeps_what_is_known():
    def fn(x):
        shape = bg.stack([bg.asarray(x.shape[0]) + 1, bg.asarray(4), count_of(x)])
        return bg.zeros(tuple(shape)), bg.zeros(shape[::-1][0])

    first, second = bg.compile(fn, ROW).outputs
    assert first.shape == ("n + 1", 4, *second.shape)


def test_a_custom_op_takes_and_gives_found_lengths():
    doubled = bg.custom_op(lambda x: 2 * x, lambda x: x)
    program = bg.compile(lambda x: (y := doubled(x[x > 0]))[y > 4], ROW)
    for x in INPUTS:
        assert_same(program(x), 2 * x[x > 2])


def test_a_profile_has_the_found_lengths():
    timed = profile(bg.compile(lambda x: x[x > 0] + 1, ROW), np.float32([1, -1, 2]), seconds=0)
    assert timed.kernels[-1].outputs == ("float32[2]",)


@pytest.mark.parametrize(
    "lines",
    [
        ["%y = iota(length=k)", "%m = measure(%n, defines=(k,))", "return %y"],
        [
            "%y = iota(length=k)",
            '%s = reduce(%y, combine="add", axes=(0,))',
            "%r = reshape(%s) : int64[]",
            "%m = measure(%r, defines=(k,))",
            "keep %m",
            "return %y",
        ],
        ["%m = measure(%n, defines=(k,))", "%o = measure(%m, defines=(k,))", "keep %m", "keep %o", "return %o"],
    ],
)
def test_text_must_define_each_length_once_and_before_its_use(lines):
    with pytest.raises(bg.FormatError, match="the length 'k'"):
        parse_graph("\n".join(["%n = input() : int64[]", *lines]), closed=True)
