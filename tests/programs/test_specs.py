"""Expressions, bounds and typical values in specs."""

import pickle

import numpy as np
import pytest

import brograph as bg
from brograph.ir import lengths
from brograph.ir.text import parse_graph, print_graph


def spec(*shape):
    return bg.Spec(shape, "float32")


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture(params=["compiled", "loaded"])
def built(request, tmp_path):
    def build(function, *specs):
        program = bg.compile(function, *specs)
        if request.param == "compiled":
            return program
        program.save(tmp_path / "program.bgx")
        return bg.load(tmp_path / "program.bgx", compile=False)

    return build


def test_a_length_may_be_an_expression_of_others(built):
    program = built(lambda x, y: x[1::2] + y, spec("2*n + 1"), spec("n"))
    assert program.inputs[0].shape == ("2*n + 1",) and program.outputs[0].shape == ("n",)
    assert program(np.arange(5, dtype=np.float32), ones(2)).tolist() == [2, 4]
    with pytest.raises(ValueError, match=r"'x' must have shape \('2\*n \+ 1',\), but got \(6,\): n is 2 in 'y'"):
        program(ones(6), ones(2))


def test_a_name_is_solved_for(built):
    program = built(lambda x, y: bg.asarray([0]) + y.shape[0] - x.shape[0], spec("2*n + 1"), spec("m + 2*n + 1"))
    assert program(ones(3), ones(7)).tolist() == [4]
    for lengths_given in ((4, 7), (0, 7), (5, 4)):
        with pytest.raises(ValueError, match="must have shape"):
            program(*map(ones, lengths_given))


@pytest.mark.parametrize("name", ["seq-len", "batch size", "floor(h/2)", "h // 2", "7", "max", bg.Symbol("2*n")])
def test_other_text_is_a_name(built, name):
    program = built(lambda x: -x, spec(name))
    assert program(ones(3)).shape == (3,) and program.outputs[0].shape == (name,)


def test_bounds_are_checked_at_each_call(built):
    program = built(lambda x, y: x + y, spec("n"), spec(bg.Symbol("n", min=2, max=4)))
    kept = program.inputs[1].shape[0]
    assert (kept, kept.min, kept.max, kept.typical) == ("n", 2, 4, None)
    assert [program(ones(n), ones(n)).size for n in (2, 4)] == [2, 4]
    for n, cause in ((1, "at least 2, with n = 1"), (5, "at most 4, with n = 5")):
        with pytest.raises(ValueError, match=f"n must be {cause}"):
            program(ones(n), ones(n))


def test_a_typical_value_is_kept_with_the_graph(built):
    program = built(lambda x: -x, spec(bg.Symbol("h", typical=640), bg.Symbol("c", max=4), "w"))
    assert program.inputs[0].shape[0].typical == 640
    assert program.graph.typical == parse_graph(print_graph(program.graph)).typical == (("h", 640), ("c", 4))


def test_a_typical_value_chooses_the_kernel():
    def code(length):
        with bg.options(eager=True):
            program = bg.compile(lambda x: x.sum(axis=1), spec(3, length))
        return bg.dump(program, "llvm")

    assert code(bg.Symbol("n", typical=64)) == code("n") != code(bg.Symbol("n", typical=100_000))
    assert lengths.estimate(lengths.symbol("n")) == 64


def test_a_symbol_pickles():
    (kept,) = pickle.loads(pickle.dumps(spec(bg.Symbol("n", min=1, typical=5)))).shape
    assert (type(kept), kept, kept.min, kept.max, kept.typical) == (bg.Symbol, "n", 1, None, 5)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: bg.Symbol(""), TypeError),
        (lambda: bg.Symbol("n", min=1.5), TypeError),
        (lambda: bg.Symbol("n", max=-1), ValueError),
        (lambda: bg.Symbol("n", min=3, max=2), ValueError),
        (lambda: bg.Symbol("n", max=2, typical=3), ValueError),
        (lambda: 2 * bg.Symbol("n"), TypeError),
    ],
)
def test_a_bad_symbol_is_refused(make, error):
    with pytest.raises(error, match="Symbol: "):
        make()
