"""`vmap` against a Python loop, with control flow, states, gradients and symbolic lengths. Also `tree_map`."""

import collections
import types

import numpy as np
import pytest

import brograph as bg
from brograph import nn

RANDOM = np.random.default_rng(1)
WRAPS = pytest.mark.parametrize("wrap", [lambda fn: fn, bg.jit], ids=["lazy", "jit"])


def draw(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def looped(fn, *batches):
    return bg.tree_map(lambda *each: np.stack(each), *(fn(*map(bg.asarray, row)) for row in zip(*batches, strict=True)))


def assert_close(actual, expected):
    bg.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True), actual, expected)


def test_axes_may_be_trees_that_end_early():
    x, w, b = draw(3, 5), draw(5, 4), draw(4, 2)

    def fn(x, rest, *, scale):
        return {"y": (x.sum() + rest["w"] * rest["b"].sum()) * scale, "same": (rest["b"],)}

    result = bg.vmap(fn, (-1, {"b": None, "w": 0}), {"y": 1, "same": None})(
        x, {"w": w, "b": b}, scale=np.float32(range(5))
    )
    assert_close(result, {"y": ((x.sum(0)[:, None] + w * b.sum()) * np.float32(range(5))[:, None]).T, "same": (b,)})
    assert bg.vmap(lambda n: n + 1, None, axis_size=2)(3).tolist() == [4, 4]
    assert bg.vmap(lambda x: x @ w)(draw(0, 5)).shape == (0, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bg.vmap(bg.add)(draw(2), draw(3)), ValueError, "'x1' has 2 examples, but argument 'x2' has 3"),
        (lambda: bg.vmap(bg.add)(draw(2), 1.0), ValueError, "axis 0 is out of range for argument 'x2'"),
        (lambda: bg.vmap(bg.add, (0,))(draw(2), draw(2)), ValueError, "in_axes has 1 entries"),
        (lambda: bg.vmap(bg.exp, None)(draw(2)), ValueError, "needs an argument to map over"),
        (lambda: bg.vmap(bg.exp, "0")(draw(2)), TypeError, "must hold ints and None"),
        (lambda: bg.vmap(bg.exp, ({"a": 0},))(draw(2)), ValueError, "does not fit"),
        (lambda: bg.vmap(bg.exp, 0, None)(draw(2)), ValueError, "depends on the example"),
        (lambda: bg.vmap(lambda x: x if x > 0 else -x)(draw(2)), bg.TracerError, "vmap"),
        (lambda: bg.jit(bg.vmap(lambda x: x[x > 0].sum()))(draw(2, 3)), ValueError, "a length depends on the data"),
        (lambda: bg.vmap(nn.BatchNorm1d(3))(draw(2, 4, 3)), ValueError, "use GroupNorm"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("fn", [lambda w, x: w @ x, lambda w, x: x @ w, lambda w, x: bg.linear(x, w)])
def test_a_product_stays_one_product(fn):
    w, xs = bg.asarray(draw(32, 32)), draw(6, 7, 32)
    mapped = bg.vmap(bg.vmap(lambda x: fn(w, x)))
    program = bg.compile(mapped, xs)
    (product,) = (node for node in program.graph.nodes if node.name == "matmul")
    before = bg.stats().kernel_launches
    result = program(xs)
    assert (product.shape, bg.stats().kernel_launches - before) == ((42, 32), 1)
    assert_close(result, looped(lambda rows: bg.stack([fn(w, row) for row in rows]), xs))


def test_the_gradient_of_a_mapped_embedding_is_one_table():
    ids = np.array([[1, 2], [2, 0], [5, 2]])
    program = bg.compile(
        bg.grad(lambda table: bg.vmap(lambda row: bg.embedding(row, table).sum())(ids).sum()), draw(6, 4)
    )
    assert max(node.size for node in program.graph.nodes) == 24
    assert program(draw(6, 4))[:, 0].tolist() == [1, 1, 3, 0, 0, 1]


@WRAPS
def test_per_example_gradients_of_a_module(wrap):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1), bg.relu, nn.MaxPool2d(2), lambda x: x.flatten(), nn.Linear(12, 4)
    )
    one = nn.value_and_grad(model, lambda x, y: bg.cross_entropy(model(x)[None], y[None]))
    xs, ys = draw(5, 2, 4, 4), np.array([0, 3, 1, 1, 2])
    assert_close(wrap(bg.vmap(one))(xs, ys), looped(one, xs, ys))


@pytest.mark.parametrize("op", [bg.conv1d, bg.conv_transpose1d])
def test_filters_may_be_mapped_over_a_symbolic_batch(op):
    def fn(x, w):
        return op(x, w, stride=2, groups=2)

    program = bg.compile(bg.vmap(fn), bg.Spec(("n", 1, 4, 9), "float32"), bg.Spec(("n", 4, 2, 3), "float32"))
    for count in (1, 3):
        xs, ws = draw(count, 1, 4, 9), draw(count, 4, 2, 3)
        assert_close(program(xs, ws), looped(fn, xs, ws))


@WRAPS
def test_scans_and_their_gradients(wrap):
    w = draw(3, 3)

    def fn(h, xs):
        (h, steps), ys = bg.scan(lambda c, x: ((bg.tanh(c[0] @ w + x), c[1] + 1), c[0]), (h, 0), xs, reverse=True)
        return (h * ys.sum(0)).sum() * steps

    hs, xs = draw(4, 3), draw(4, 5, 3)
    expected = looped(bg.grad(fn, (0, 1)), hs, xs)
    assert_close(wrap(bg.vmap(bg.grad(fn, (0, 1))))(hs, xs), expected)
    assert_close(wrap(bg.grad(lambda hs, xs: bg.vmap(fn)(hs, xs).sum(), (0, 1)))(hs, xs), expected)
    assert_close(wrap(bg.vmap(fn, (None, 0)))(hs[0], xs), looped(lambda x: fn(hs[0], x), xs))


@WRAPS
def test_a_branch_that_an_example_does_not_take_cannot_harm_it(wrap):
    table = bg.asarray([10.0, 20.0])

    def fn(scale, x, index):
        return bg.cond(index < 2, lambda: table[index] * bg.sqrt(x * scale), lambda: x)

    xs, indices = np.float32([4, -1, 9]), np.array([1, 7, 0])
    assert wrap(bg.vmap(fn, (None, 0, 0)))(1.0, xs, indices).tolist() == [40, -1, 30]
    assert wrap(bg.vmap(fn, (None, 0, 0)))(1.0, xs, indices + 5).tolist() == xs.tolist()
    gradient = bg.grad(lambda scale, xs: bg.vmap(fn, (None, 0, 0))(scale, xs, indices).sum(), (0, 1))
    assert_close(wrap(gradient)(bg.asarray(1.0), xs), (np.float32(35), np.float32([5, 1, 10 / 6])))
    with pytest.raises(IndexError):
        wrap(bg.vmap(fn, (None, 0, 0)))(1.0, xs, np.array([1, 7, -3])).realize()


@WRAPS
def test_each_example_leaves_a_loop_when_it_is_done(wrap):
    def total(row, start):
        return bg.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] + row[c[0]]), (start, 0.0))[1]

    rows, starts = draw(3, 4), np.array([0, 4, 3])
    assert_close(wrap(bg.vmap(total))(rows, starts), looped(total, rows, starts))
    assert_close(wrap(bg.vmap(lambda row: total(row, 1)))(rows), rows[:, 1:].sum(1))


@WRAPS
def test_each_example_drops_its_own_elements(wrap):
    drop = nn.Dropout(0.5)

    def fn(x):
        return bg.scan(lambda c, row: (c, bg.cond(row[0] > 0, drop, drop, row)), 0, x)[1]

    mapped = wrap(bg.vmap(bg.vmap(fn)))
    masks = np.concatenate([mapped(np.ones((2, 3, 2, 64), np.float32)).numpy().reshape(12, 64) for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 24
    assert len(set(wrap(bg.vmap(lambda _: bg.random.fresh_key()))(draw(5)).tolist())) == 5


def test_a_state_takes_a_value_that_the_examples_share():
    calls = bg.State(0)

    def fn(x):
        calls.value += 1
        return x + calls.value

    assert bg.jit(bg.vmap(fn))(np.array([0, 10])).tolist() == [1, 11] and calls.value.item() == 1


def test_custom_ops_and_rules():
    scaled = bg.custom_op(lambda x, w: np.cumsum(x) * w, lambda x, w: x, vjp=lambda g, y, x, w: (None, g * y / w))
    clipped = bg.custom_vjp(lambda x, w: x * w)
    clipped.defvjp(lambda x, w: (x * w, x), lambda x, g: (bg.clip(g, -0.5, 0.5), (g * x).sum()))

    def fn(x, w, s):
        return (scaled(x, w) + clipped(x, s) ** 2).sum()

    xs, w, s = draw(4, 3), draw(3), np.float32(2)
    each = looped(lambda x: bg.grad(fn, (0, 1, 2))(x, w, s), xs)
    whole = bg.grad(lambda *args: bg.vmap(fn, (0, None, None))(*args).sum(), (0, 1, 2))(xs, w, s)
    assert_close(whole, (each[0], each[1].sum(0), each[2].sum(0)))


def test_tree_map():
    point = collections.namedtuple("point", "x y")
    first, second = {"a": point(1, [2, None]), "b": 3}, {"b": (4, 5), "a": (10, (20, None))}
    assert bg.tree_map(lambda *leaves: leaves, first, second) == {
        "a": point((1, 10), [(2, 20), None]),
        "b": (3, (4, 5)),
    }
    assert bg.tree_map(len, [[1, 2], [3]], is_leaf=lambda each: isinstance(each[0], int)) == [2, 1]
    with pytest.raises(ValueError, match=r"the first tree at 'a' has a point of 2 where another has a tuple of 1"):
        bg.tree_map(max, first, {"a": (1,), "b": 2})


class Pairs(collections.abc.Mapping):
    def __init__(self, items):
        self.keys_, self.values_ = zip(*items.items(), strict=True)

    def __getitem__(self, key):
        return self.values_[self.keys_.index(key)]

    def __iter__(self):
        return iter(self.keys_)

    def __len__(self):
        return len(self.keys_)


@pytest.mark.parametrize("kind", [collections.UserDict, types.MappingProxyType, collections.ChainMap, Pairs])
def test_any_mapping_is_a_tree(kind, tmp_path):
    def loss(given):
        return (given["x"] * given["y"]).sum()

    step, before = bg.jit(bg.grad(loss)), bg.stats().traces
    for _ in range(2):
        batch = kind({"x": draw(3), "y": draw(3)})
        assert_close(step(batch), {"x": batch["y"], "y": batch["x"]})
    assert bg.stats().traces == before + 1
    assert_close(bg.vmap(loss)(batch), batch["x"] * batch["y"])
    bg.compile(bg.grad(loss), batch).save(tmp_path / "step.bgx")
    assert_close(bg.load(tmp_path / "step.bgx")(batch)["x"], batch["y"])
