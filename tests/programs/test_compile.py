import numpy as np
import pytest
from numpy.testing import assert_array_equal

import brograph as bg

VECTOR = bg.Spec(("n",), "float32")
X = np.float32([1, 2, 3, 4])


@pytest.fixture(scope="module")
def subtract():
    return bg.compile(lambda x, y: x - y, VECTOR, bg.Spec(["n"], np.float32, name="other"))


def test_one_program_serves_every_length(subtract):
    before = bg.stats().traces
    for length in (0, 1, 17, 1000, 17):
        x = np.arange(length, dtype=np.float32)
        assert_array_equal(subtract(3 * x, bg.asarray(x)).numpy(), 2 * x)
    assert bg.stats().traces == before


def test_inputs_go_by_position_or_name(subtract):
    assert subtract.inputs == (bg.Spec(("n",), "float32", "x"), bg.Spec(("n",), "float32", "other"))
    for result in (subtract(2 * X, X), subtract(other=X, x=2 * X), subtract(2 * X, other=X)):
        assert result.tolist() == [1, 2, 3, 4]


def test_inputs_may_have_any_layout(subtract):
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    unaligned[:] = X
    for form in (X, X.astype(">f4"), X[::-1].copy()[::-1], unaligned, bg.asarray(X - 1) + 1, X.tolist()):
        assert subtract(2 * X, form).tolist() == [1, 2, 3, 4]
    assert subtract(X, np.broadcast_to(np.float32(1), 4)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("positional", "named", "error", "message"),
    [
        ((X, X.astype(np.float64)), {}, TypeError, "'other' must be float32, but got float64"),
        ((X, np.array(["a"])), {}, TypeError, "'other': unsupported dtype"),
        ((X, None), {}, TypeError, "'other'"),
        ((X.reshape(2, 2), X), {}, ValueError, r"'x' must have shape \('n',\), but got \(2, 2\)"),
        ((X, X[:1]), {}, ValueError, r"'other' .* got \(1,\): n is 4 in 'x'"),
        ((X,), {}, TypeError, "no value for 'other'"),
        ((X, X, X), {}, TypeError, "3 arguments"),
        ((X, X), {"x": X}, TypeError, "two values for 'x'"),
        ((X,), {"z": X}, TypeError, "no input 'z': it takes 'x', 'other'"),
    ],
)
def test_a_bad_call_is_refused_by_name(subtract, positional, named, error, message):
    subtract(X, X)
    with pytest.raises(error, match=message):
        subtract(*positional, **named)


def test_an_example_gives_a_fixed_shape():
    program = bg.compile(lambda x: x + 1, X)
    assert (program.inputs, program.outputs) == (
        (bg.Spec((4,), "float32", "x"),),
        (bg.Spec((4,), "float32", "output0"),),
    )
    assert repr(program) == "<Program (x: float32[4]) -> (output0: float32[4])>"
    with pytest.raises(ValueError, match=r"'x' must have shape \(4,\), but got \(3,\)"):
        program(X[:3])


def test_a_scalar_adopts_the_dtype_of_its_input():
    program = bg.compile(lambda rate, count: (rate, count), bg.Spec((), "float64"), bg.Spec((), "int8"))
    assert [result.item() for result in program(0.1, np.int64(3))] == [0.1, 3]
    for count, error in ((2.5, TypeError), (300, ValueError), (np.int64(300), TypeError)):
        with pytest.raises(error, match="'count'"):
            program(1, count)


def test_leaves_are_named_by_their_paths():
    def function(batch, unused, *rest):
        return batch["a"] - batch["b"][0], {"joined": [bg.concat([batch["a"], batch["a"]]), rest[0]]}, None

    program = bg.compile(function, {"a": VECTOR, "b": [VECTOR]}, None, bg.Spec(("Rows",), "float32"))
    assert [spec.name for spec in program.inputs] == ["batch.a", "batch.b.0", "rest.0"]
    outputs = [(spec.name, spec.shape) for spec in program.outputs]
    assert outputs == [("output0", ("n",)), ("output1.joined.0", ("2*n",)), ("output1.joined.1", ("Rows",))]
    for difference, more, nothing in (
        program({"b": (X,), "a": 2 * X}, None, X[:1]),
        program(batch={"a": 2 * X, "b": [X]}, **{"rest.0": X[:1]}),
        program(**{"batch.b.0": X, "batch.a": 2 * X, "rest.0": X[:1]}),
        program(2 * X, X, X[:1]),
    ):
        assert (difference.tolist(), more["joined"][1].tolist(), nothing) == ([1, 2, 3, 4], [1], None)
    with pytest.raises(TypeError, match=r"'batch' must be a dict with the keys \['a', 'b'\], but got .* \['a'\]"):
        program({"a": X}, None, X)
    with pytest.raises(TypeError, match=r"'batch\.b' must be a list of 1, but got a list of 2"):
        program({"a": X, "b": [X, X]}, None, X)


def test_dict_results_are_named_by_their_keys():
    assert [spec.name for spec in bg.compile(lambda x: {"logits": x, "extra": x}, X).outputs] == ["logits", "extra"]


def test_results_never_alias_inputs():
    source = X.copy()
    result = bg.compile(lambda x: x, VECTOR)(source)
    source[:] = 0
    assert result.tolist() == [1, 2, 3, 4]


@pytest.fixture(scope="module")
def add_positions():
    table = bg.asarray(X)
    return bg.compile(lambda x: x + table[: x.shape[0]], VECTOR)


def test_what_ops_need_of_lengths_is_checked_at_each_call(add_positions):
    for _ in range(2):
        with pytest.raises(ValueError, match="n = 5"):
            add_positions(np.zeros(5, np.float32))
        assert add_positions(X[:2]).tolist() == [2, 4]


def test_a_program_is_inlined_with_its_requirements(add_positions):
    assert bg.jit(lambda x: add_positions(x) + 1)(X[:2]).tolist() == [3, 5]
    with pytest.raises(ValueError):
        bg.jit(add_positions)(np.zeros(5, np.float32))
    outer = bg.compile(lambda x: add_positions(x=bg.concat([x, x])), VECTOR)
    assert outer(X[:2]).tolist() == [2, 4, 4, 6]
    with pytest.raises(ValueError, match="n = 3"):
        outer(X[:3])


def test_inlining_requires_equal_lengths_to_be_equal(subtract):
    outer = bg.compile(lambda a, b: subtract(a, b), bg.Spec(("p",), "float32"), bg.Spec(("q",), "float32"))
    assert outer(2 * X, X).tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="p = 4, q = 3"):
        outer(X, X[:3])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: bg.Spec("batch", "int64"), TypeError, "tuple or a list"),
        (lambda: bg.Spec((-1, 3), "int64"), ValueError, "got -1"),
        (lambda: bg.Spec((None,), "int64"), TypeError, "got None"),
        (lambda: bg.Spec((2.0,), "int64"), TypeError, "got 2.0"),
        (lambda: bg.Spec((2,), "int63"), TypeError, "int63"),
        (lambda: bg.compile(lambda x: x, (2, 3)), TypeError, "must be a Spec or an example array"),
        (lambda: bg.compile(lambda x, y: x, X, bg.Spec((), "bool", "x")), ValueError, "two inputs are named 'x'"),
        (lambda: bg.compile(X), TypeError, "needs a function"),
    ],
)
def test_a_bad_spec_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
