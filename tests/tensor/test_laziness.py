import cProfile
import math
import weakref

import numpy as np
import pytest

import brograph as bg
from brograph.compiler import driver
from brograph.tensor import lazy

X = np.float32([1, 2, 3, 4])


@pytest.fixture
def counted():
    """The identity as an op, and a list that grows each time it runs."""
    runs = []
    return bg.custom_op(lambda x: runs.append(1) or x, lambda x: x), runs


def test_a_value_is_computed_when_needed_and_only_once(counted):
    identity, runs = counted
    shared = identity(X)
    later = shared + 1
    assert (later.shape, later.dtype, runs) == ((4,), np.float32, [])
    assert shared.realize() is shared
    assert (later.tolist(), shared.tolist(), runs) == ([2, 3, 4, 5], [1, 2, 3, 4], [1])


def test_trees_are_realized_in_one_graph(counted):
    identity, runs = counted
    shared = identity(X)
    tree, other = {"a": [shared + 1, None]}, shared + 2
    assert bg.realize(tree, other, other)[0] is tree
    assert runs == [1]
    assert (tree["a"][0].tolist(), bg.realize(other).tolist(), runs) == ([2, 3, 4, 5], [3, 4, 5, 6], [1])
    with pytest.raises(TypeError, match=r"realize: .* got State"):
        bg.realize([bg.State(X)])


def test_a_realized_tensor_lets_go_of_its_graph():
    source = X.copy()
    watched = weakref.ref(source)
    result = bg.asarray(source, copy=False) + 1
    del source
    assert watched() is not None
    result.realize()
    assert watched() is None


def test_a_failure_leaves_the_rest_usable():
    table = bg.asarray(X) + 1
    bad = table[bg.asarray([4])]
    for _ in range(2):
        with pytest.raises(IndexError):
            bg.realize(table, bad)
    assert table.tolist() == [2, 3, 4, 5]


def test_reading_only_a_loss_does_not_recompute_earlier_steps(counted):
    identity, runs = counted
    state = bg.State(X)
    for step in range(1, 11):
        state.value = identity(state.value) + 1
        assert state.value.sum().item() == 10 + 4 * step
    assert len(runs) == 10


def test_only_given_right_sides_of_products_are_weights(monkeypatch):
    seen, build = [], driver.build
    monkeypatch.setattr(driver, "build", lambda graph, weights, _: seen.append(weights) or build(graph, weights))
    x, weight = bg.asarray(np.ones((2, 4), np.float32)), bg.asarray(np.ones((3, 4), np.float16))
    with bg.options(eager=True):
        computed = (x + 1).realize()
        bg.realize(x @ weight.T.astype("float32"), x @ computed.T, computed @ (x + 1).T)
    assert [[buffer.shape for buffer in weights] for weights in seen] == [[], [(3, 4)]]


def chain(steps):
    x = bg.asarray(X)
    for _ in range(steps):
        x = x + 1
    return x


def test_a_long_chain_is_realized():
    assert chain(100_000).tolist() == (X + 100_000).tolist()


def test_a_long_chain_is_dropped(monkeypatch):
    monkeypatch.setattr(lazy.pace, "sweep_at", math.inf)
    watched = weakref.ref(chain(100_000))
    assert watched() is None


def test_a_stack_of_many_tensors():
    assert bg.stack([bg.asarray(number) for number in range(10_000)]).tolist() == list(range(10_000))


@pytest.mark.parametrize(
    "build",
    [lambda count: chain(count).realize(), chain, lambda count: bg.stack([*map(bg.asarray, range(count))]).realize()],
    ids=["realized", "dropped", "stacked"],
)
def test_ten_times_the_ops_take_at_most_twelve_times_the_calls(build):
    def calls(count):
        with cProfile.Profile() as profile:
            build(count)
        return sum(entry.callcount for entry in profile.getstats())

    # Once both sizes have been seen the kernels are in the cache, so that LLVM's share does not hide the rest.
    for count in (38, 380):
        build(count)
    assert calls(400) <= 12 * calls(40)


def test_shared_operands_are_visited_once():
    x = bg.asarray(1.0)
    for _ in range(60):
        x = x + x
    assert x.item() == 2**60


def test_a_small_expression_is_captured_once_and_told_from_its_near_twins(monkeypatch):
    first, second = np.float32([1, -2, 3]), np.float32([5, 7, -11])
    x, y = bg.asarray(first), bg.asarray(second)
    twins = [
        lambda x, y: x - y * x,
        lambda x, y: x - y * y,
        lambda x, y: y - x * y,
        lambda x, y: y * x - x,
        lambda x, y: 1 / (x * 0.0),
        lambda x, y: 1 / (x * -0.0),
    ]

    def check():
        for function in twins:
            for operands, arrays in [((x, y), (first, second)), ((y, x), (second, first)), ((x, x), (first, first))]:
                with np.errstate(divide="ignore"):
                    np.testing.assert_array_equal(function(*operands).numpy(), function(*arrays))

    check()
    monkeypatch.setattr("brograph.tensor.lazy.capture", None)
    check()
