import collections
import copy
import dataclasses
import gc
import pickle
import warnings
import weakref

import numpy as np
import pytest

import brograph as bg

X = np.float32([1, 2, 3, 4])
Pair = collections.namedtuple("Pair", "first second")


def traces_of(function, *calls):
    before = bg.stats().traces
    for arguments in calls:
        function(*arguments)
    return bg.stats().traces - before


@bg.jit
def increment(x):
    """Adds one."""
    return x + 1


def test_one_trace_serves_every_form_of_an_array():
    function = bg.jit(lambda x: x + 1)
    forms = [X, bg.asarray(X), bg.asarray(X - 1) + 1, X.astype(">f4"), np.repeat(X, 2)[::2], increment(X - 1)]
    assert traces_of(function, *[(form,) for form in forms]) == 1
    assert [function(form).tolist() for form in forms] == [[2, 3, 4, 5]] * len(forms)
    assert traces_of(function, (X[:3],), (X.astype(np.int32),), (X,)) == 2


def test_other_arguments_are_compared_by_type_and_bits():
    @dataclasses.dataclass
    class Settings:
        scale: float

    function = bg.jit(lambda x, _: x)
    distinct = [
        1,
        1.0,
        True,
        0.0,
        -0.0,
        np.float32(1),
        "1",
        None,
        (1,),
        [1],
        {1: 0},
        {True: 0},
        slice(1),
        Settings(0.0),
    ]
    assert traces_of(function, *[(X, value) for value in [*distinct, *copy.deepcopy(distinct), Settings(-0.0)]]) == 15
    assert traces_of(bg.jit(lambda x, _: x), (X, float("nan")), (X, float("nan"))) == 1


def test_keyword_arguments():
    function = bg.jit(lambda x, y=None, *, scale=1.0: (x if y is None else x - y) * scale)
    assert function(X).tolist() == [1, 2, 3, 4]
    assert function(X, scale=2.0).tolist() == [2, 4, 6, 8]
    assert function(y=X, x=X * 2).tolist() == [1, 2, 3, 4]
    assert function(x=X, y=X * 2).tolist() == [-1, -2, -3, -4]


def test_arguments_and_results_are_trees():
    @bg.jit
    def function(tree):
        pair = tree["pair"]
        return {"swapped": Pair(pair.second, pair.first), "more": [None, (tree["x"] + 1, len(tree["x"]))]}

    result = function({"pair": Pair(X, X * 2), "x": bg.asarray(X)})
    assert (result["swapped"].first.tolist(), result["swapped"].second.tolist()) == ([2, 4, 6, 8], [1, 2, 3, 4])
    nothing, (incremented, length) = result["more"]
    assert (nothing, incremented.tolist(), length.item()) == (None, [2, 3, 4, 5], 4)
    assert bg.jit(lambda: None)() is None


def test_results_are_the_callers_to_keep():
    first, second = increment(bg.asarray(1.0)), increment(bg.asarray(5.0))
    third = increment(first)
    assert (first.item(), second.item(), third.item()) == (2, 6, 3)


def test_results_never_alias_arguments():
    source = X.copy()
    results = bg.jit(lambda x: (x, x, x.reshape(2, 2), x[1:]))(source)
    source[:] = 0
    assert [result.tolist() for result in results] == [[1, 2, 3, 4], [1, 2, 3, 4], [[1, 2], [3, 4]], [2, 3, 4]]


def test_a_captured_tensor_is_a_constant_and_an_array_is_read_at_each_call():
    array, pending = X.copy(), bg.asarray(X) + 1
    function = bg.jit(lambda x: x + pending + array)
    assert function(X).tolist() == [4, 7, 10, 13]
    array[:] = 0
    pending.realize()
    assert function(X).tolist() == [3, 5, 7, 9]


def test_nested_calls_are_inlined():
    outer = bg.jit(lambda x: increment(increment(x)) + increment(X))
    assert traces_of(outer, (X,), (X,)) == 1
    assert outer(X).tolist() == [5, 7, 9, 11]


@pytest.mark.parametrize(
    "read", [bg.Tensor.numpy, bg.Tensor.realize, np.asarray, lambda x: bool(x.sum() > 0), lambda x: float(x[0])]
)
def test_reading_a_traced_value_raises(read):
    with pytest.raises(TypeError, match=r"traced value 'x' \(float32\[4\]\)"):
        bg.jit(lambda x: read(x + 1))(X)
    assert increment(X).tolist() == [2, 3, 4, 5]


def test_what_depends_on_no_argument_can_be_read_while_tracing():
    def function(x):
        assert repr(x) == "Tensor(traced float32[4])"
        return x + (bg.asarray(1.0) + 1).item()

    assert bg.jit(function)(X).tolist() == [3, 4, 5, 6]


def test_a_leaked_tensor_is_refused():
    leaked = []
    bg.jit(lambda x: leaked.append(x + 1))(X)
    for use in (leaked[0].numpy, lambda: increment(leaked[0]), lambda: bg.jit(lambda x: x + leaked[0])(X)):
        with pytest.raises(TypeError, match="traced value 'x'"):
            use()


def test_options_that_change_the_code_retrace():
    function = bg.jit(lambda x: x + 1)
    function(X)
    for options, traces in (({"eager": True}, 1), ({"threads": 1}, 0), ({"int8_activations": True}, 1), ({}, 0)):
        with bg.options(**options):
            assert traces_of(function, (X,)) == traces


def test_many_retraces_warn_once_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("brograph.transforms.jit.CACHE_ENTRIES", 8)
    function = bg.jit(lambda x, settings: x)
    with warnings.catch_warnings(record=True) as caught, bg.options(eager=True):
        warnings.simplefilter("always")
        for step in range(50):
            function(X, {"mode": "fast", "rate": step})
        assert traces_of(function, (X, {"mode": "fast", "rate": 49})) == 0
        assert traces_of(function, (X, {"mode": "fast", "rate": 0})) == 1
    [warning] = caught
    assert "'settings.rate'" in str(warning.message)
    assert warning.filename == __file__


def test_bad_arguments_and_results_are_named():
    function = bg.jit(lambda x, extra: x)
    with pytest.raises(TypeError, match=r"argument 'extra\.0'.*bytearray"):
        function(X, [bytearray()])
    with pytest.raises(TypeError, match=r"argument 'extra'.*unsupported dtype"):
        function(X, np.array(["a"]))
    with pytest.raises(TypeError, match="returned a str at 'label'"):
        bg.jit(lambda: {"label": "a"})()
    with pytest.raises(TypeError, match="needs a function"):
        bg.jit(3)


class Shift:
    def __init__(self, amount):
        self.amount = bg.State(amount)
        self.twice = bg.jit(self.apply_twice)

    @bg.jit
    def apply(self, x):
        return x + self.amount.value

    def apply_twice(self, x):
        return self.apply(self.apply(x))


def test_each_object_has_its_own_traces_of_a_method():
    one, two = Shift(1.0), Shift(2.0)
    assert traces_of(lambda shift: shift.apply(X), (one,), (two,), (one,), (two,)) == 2
    assert (one.apply(X).tolist(), two.apply(X).tolist()) == ([2, 3, 4, 5], [3, 4, 5, 6])
    assert bg.compile(one.apply, X).inputs[0].name == "x"
    state = weakref.ref(one.amount)
    del one
    gc.collect()
    assert state() is None


def test_a_copied_object_uses_its_own_states():
    original = Shift(1.0)
    original.twice(X)
    copied = copy.deepcopy(original)
    copied.amount.value = 2.0
    assert (original.twice(X).tolist(), copied.twice(X).tolist()) == ([3, 4, 5, 6], [5, 6, 7, 8])


def test_a_decorated_function_keeps_its_identity():
    assert (increment.__name__, increment.__doc__) == ("increment", "Adds one.")
    assert pickle.loads(pickle.dumps(increment)) is increment
