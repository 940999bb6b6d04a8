"""`einsum`, `tensordot` and `vecdot` against NumPy."""

import numpy as np
import pytest
from op_harness import assert_matches, check, draw

import brograph as bg

LENGTHS = dict(zip("abcdhijkqAZ", (2, 3, 4, 5, 2, 3, 4, 5, 6, 2, 3), strict=True))
EQUATIONS = [
    "ij,jk->ik",
    "ij,jk",
    "ij,jk->ki",
    "ji,kj->ik",
    "bhqd,bhkd->bhqk",
    "bqhd,bkhd->bhqk",
    "abc,cbd->da",
    "ij,j",
    "i,ij",
    "i,i",
    "i,j",
    "ij,ij->ij",
    "ij,ji->",
    "bij,bij->b",
    "abij,jk->k",
    "ij",
    "ji",
    "aZA",
    "ij->",
    "ijk->kj",
    "ii",
    "ii->i",
    "iii->i",
    "ijij->ji",
    "iji,jkk->ik",
    ",ij->ij",
    ",",
    "",
    " ij , jk -> ik ",
    "ij,jk,kq->iq",
    "bi,ijk,bk->bj",
    "i,j,ij->",
    "i,i,i->i",
    "ab,bc,cd,da,ij->ji",
]


def operands_for(equation, dtype="float32", lengths=LENGTHS):
    terms = equation.replace(" ", "").split("->")[0].split(",")
    return [draw([lengths[each] for each in term], dtype, -1, 1, seed) for seed, term in enumerate(terms)]


def check_einsum(equation, *operands, dtype=None):
    check(lambda *xs: bg.einsum(equation, *xs), lambda *xs: np.einsum(equation, *xs), *operands, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int32"])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_equations(eager, equation, dtype):
    check_einsum(equation, *operands_for(equation, dtype))


@pytest.mark.parametrize("equation", ["bqhd,bkhd->bhqk", "abc,cbd->da", "iji,jkk->ik", "bi,ijk,bk->bj", "ij,j"])
def test_compiled(equation):
    before = bg.stats().eager_ops
    check_einsum(equation, *operands_for(equation))
    assert bg.stats().eager_ops == before


def test_random_equations_with_empty_and_stretched_axes(eager):
    generator = np.random.default_rng(0)
    for _ in range(300):
        lengths = dict(zip("abcde", generator.choice([0, 1, 2, 3, 4], 5, p=[0.05, 0.15, 0.3, 0.3, 0.2]), strict=True))
        terms = ["".join(generator.choice(list(lengths), rank)) for rank in generator.integers(0, 5, 4)]
        terms = terms[: generator.integers(1, 5)]
        output = [label for label in generator.permutation(sorted(set("".join(terms)))) if generator.random() < 0.5]
        operands = []
        for term in terms:
            own = {label: 1 if generator.random() < 0.1 else length for label, length in lengths.items()}
            operands.append(draw([own[label] for label in term], "float64"))
        check_einsum(",".join(terms) + "->" + "".join(output), *operands)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("...ij,jk->...ik", [(3, 4), (4, 2)]),
        ("i...j,j...->...i", [(3, 2, 5, 4), (4, 5)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("k...", [(2, 3, 4)]),
        ("...,...", [(2, 1), (3,)]),
        ("...i->", [(3,)]),
        ("i->...i", [(3,)]),
    ],
)
def test_ellipsis(eager, equation, shapes):
    check_einsum(equation, *map(draw, shapes))


def test_subscripts_as_lists(eager):
    a, b = draw((2, 3, 4)), draw((4, 5))
    for arguments in [(a, [..., 7, 1], b, [1, 0]), (a, [..., 7, 1], b, [1, 0], [7, ..., 0]), (a, [2, 1, 0], [])]:
        assert_matches(bg.einsum(*arguments), np.einsum(*arguments), "float32")


def test_operands_promote(eager):
    check_einsum("ij,jk", draw((3, 4), "int8"), draw((4, 5), "float16"), dtype="float16")
    check_einsum("ij,jk", draw((3, 4), "float64"), draw((4, 5), "int8"), dtype="float64")
    check_einsum("ij,jk", draw((3, 4), "float16"), draw((4, 5), "bfloat16"), dtype="float32")


def test_attention_scores_are_one_product():
    scores = bg.einsum("bqhd,bkhd->bhqk", draw((2, 20, 3, 16)), draw((2, 24, 3, 16)))
    kernels = bg.dump(scores, "kernels")
    assert kernels.count(" kernel") == kernels.count("matmul kernel") == 1


@pytest.mark.parametrize("equation", ["ij,jk,kq->iq", "kq,ij,jk->iq", "jk,kq,ij->iq"])
def test_the_pair_order_avoids_a_large_intermediate(equation):
    operands = operands_for(equation, lengths={"i": 100, "j": 2, "k": 100, "q": 3})
    graph = bg.dump(bg.einsum(equation, *operands))
    assert "[100, 3]" in graph
    assert "[100, 100]" not in graph


@pytest.mark.parametrize("equation", ["bij,bkj->bik", "bij,bkj,bkq->qib", "bii->ib", "bij,bji"])
def test_symbolic_lengths(equation):
    terms = equation.split("->")[0].split(",")
    program = bg.compile(lambda xs: bg.einsum(equation, *xs), [bg.Spec(tuple(term), "float32") for term in terms])
    for lengths in (LENGTHS, LENGTHS | {"b": 1, "i": 19}, LENGTHS | {"j": 0}):
        operands = operands_for(equation, lengths=lengths)
        assert_matches(program(operands), np.einsum(equation, *operands), "float32")


def test_symbolic_lengths_that_differ_are_refused_at_the_call(eager):
    program = bg.compile(lambda x: bg.einsum("ij,ij", x, x.T), bg.Spec(("m", "n"), "float32"))
    assert program(np.ones((3, 3), "float32")).item() == 9
    with pytest.raises(ValueError, match="einsum: the axes of subscript"):
        program(draw((3, 4)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["ij"], ValueError, "at least one operand"),
        (["ij,jk", draw((2, 3))], ValueError, "describes 2 operands, but got 1"),
        (["ij,jk", draw((2, 3)), draw((4, 2))], ValueError, r"subscript 'j'.*\(2, 3\) and \(4, 2\)"),
        (["...,...", draw((2,)), draw((3,))], ValueError, "subscript '...'"),
        (["ii", draw((1, 3))], ValueError, "subscript 'i'"),
        (["i", draw((2, 3))], ValueError, r"operand 0 has 1 subscripts, but got shape \(2, 3\)"),
        (["ij...", draw((2,))], ValueError, "operand 0 has 2 subscripts"),
        (["i->j", draw((2,))], ValueError, "'j' of the result is in no operand"),
        (["i->ii", draw((2,))], ValueError, "more than once"),
        (["...i->i", draw((2, 3))], ValueError, "must have a '...'"),
        (["i..", draw((2,))], ValueError, "letters"),
        (["...i...", draw((2,))], ValueError, "letters"),
        (["i->i->i", draw((2,))], ValueError, "letters"),
        ([draw((2,)), [-1]], ValueError, "ints from 0 up"),
        ([draw((2,)), "i"], TypeError, "must be a string, or a list"),
        (["i", draw((2,), "bool")], TypeError, "got bool"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=f"einsum: .*{message}"):
        bg.einsum(*arguments)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("axes", [0, 1, ([0, 1], [2, 1]), ([-1], [0]), (0, 2), ([], []), ([2, 0, 1], [0, 2, 1])])
def test_tensordot(eager, axes, dtype):
    operands = draw((2, 3, 4), dtype), draw((4, 3, 2), dtype)
    check(lambda a, b: bg.tensordot(a, b, axes=axes), lambda a, b: np.tensordot(a, b, axes), *operands)


@pytest.mark.parametrize(
    ("first", "second", "axis"),
    [((5,), (5,), -1), ((2, 1, 5), (3, 5), -1), ((2, 5, 3), (5, 1), -2), ((5, 3), (5, 3), 0), ((2, 0), (0,), -1)],
)
def test_vecdot(eager, first, second, axis):
    check(lambda a, b: bg.vecdot(a, b, axis=axis), lambda a, b: np.vecdot(a, b, axis=axis), draw(first), draw(second))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bg.tensordot(x, x[:, :1]), "tensordot: axis 1 of x1 and axis 1 of x2"),
        (lambda x: bg.tensordot(x, x, axes=3), "tensordot: axes must be from 0"),
        (lambda x: bg.tensordot(x, x, axes=([0], [0, 1])), "tensordot: .*two lists of one length"),
        (lambda x: bg.vecdot(x, x[:, :1]), "vecdot: axis -1 must be equally long"),
        (lambda x: bg.vecdot(x, x[:2]), "vecdot: the other axes"),
        (lambda x: bg.vecdot(x, x[0], axis=-2), "vecdot: axis -2 is out of range"),
    ],
)
def test_summed_axes_never_stretch_and_must_exist(call, message):
    with pytest.raises(ValueError, match=message):
        call(bg.zeros((3, 4)))
