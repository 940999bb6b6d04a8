"""One program with symbolic lengths gives what the same ops give with known ones, which other files check."""

import pytest
from op_harness import assert_matches, draw

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")
TABLE = bg.asarray(draw((8, 4)))


def symbolic(function, *shapes):
    return bg.compile(function, *(bg.Spec(shape, "float32") for shape in shapes))


def labels(x):
    return bg.argmax(x, axis=-1)


# Functions of an x of shape (batch, seq, 4).
FUNCTIONS = {
    "position table": lambda x: x + TABLE[: x.shape[1]],
    "tail of a table": lambda x: x * TABLE[-x.shape[1] :],
    "differences": lambda x: x[:, 1:] - x[:, :-1],
    "last token": lambda x: x - x[:, -1:] + x[:, x.shape[1] - 1, None],
    "strides": lambda x: bg.concat([x[:, ::2], x[:, 1::2], x[:, ::-1], x[:, -1::-3]], axis=1),
    "clamped by hand": lambda x: x[:, : bg.minimum(x.shape[1], 3)],
    "unequal forms": lambda x: x[:, 1:] * bg.arange(1, x.shape[1])[:, None],
    "lengths as scalars": lambda x: x * x.shape[0] / x.shape[1] + bg.maximum(x.shape[1], 2) + bg.sqrt(x.shape[1]),
    "reshape": lambda x: x.reshape(-1, 2).reshape(x.shape[0], -1, 4).flatten(1),
    "creation": lambda x: bg.tril(bg.full((x.shape[1], x.shape[1]), x.shape[0]), k=x.shape[0] - 2),
    "arange down": lambda x: bg.arange(x.shape[1], 0, -2, dtype="int32"),
    "flip, repeat, stack": lambda x: bg.repeat(bg.stack([x, bg.flip(x)]), x.shape[0], axis=2),
    "halves": lambda x: bg.swiglu(bg.concat([x, x + 1], axis=1), axis=1),
    "split": lambda x: bg.split(x, [1, x.shape[1] - 1], axis=1)[1],
    "split evenly": lambda x: bg.split(bg.concat([x, -x]), x.shape[0])[1],
    "statistics": lambda x: x.mean((0, 1)) + x.var(1, correction=0.5) + x.max(),
    "argmax": lambda x: x.argmax() + x.argmin(1),
    "masked_mean": lambda x: bg.masked_mean(x, x[:, :1] > 0, axis=(0, 1)),
    "topk": lambda x: bg.topk(x, bg.minimum(x.shape[1], 2), axis=1)[0],
    "gathers": lambda x: x[bg.arange(x.shape[0])[:, None], x.argmax(1)] + bg.take(x, [-1], axis=1),
    "embedding": lambda x: bg.embedding(labels(x), TABLE),
    "updates": lambda x: bg.index_add(bg.slice_scatter(x, -x[:, 1:], axis=1, end=-1), 1, [-1], x[:, :1]),
    "products": lambda x: bg.linear(x @ x.mT @ x, TABLE, TABLE[:, 0]),
    "norms": lambda x: bg.layer_norm(x, x.shape[1:]) + bg.group_norm(x.mT, 2).mT + bg.normalize(x),
    "batch_norm_train": lambda x: bg.batch_norm_train(x.mT, TABLE[0], TABLE[1])[2],
    "softmax": lambda x: bg.softmax(x, axis=1, mask=x > -1),
    "cross_entropy": lambda x: bg.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
    "segments": lambda x: bg.segment_softmax_stats(x.flatten(), bg.arange(x.shape[0] + 1) * 3)[2],
    "attention": lambda x: bg.scaled_dot_product_attention(x, x, x, is_causal=True, kv_len=x.shape[1] - 1),
    "attention over features": lambda x: bg.scaled_dot_product_attention(x.mT, x.mT, x.mT),
    "grouped attention": lambda x: bg.scaled_dot_product_attention(bg.concat([x, -x]), x, x, enable_gqa=True),
    "packed attention": lambda x: bg.scaled_dot_product_attention(x, x, x, cu_seqlens_q=bg.arange(2) * x.shape[1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program_serves_every_length(name):
    program = symbolic(FUNCTIONS[name], ("batch", "seq", 4))
    for shape in [(1, 1, 4), (3, 2, 4), (2, 7, 4)]:
        x = draw(shape)
        expected = FUNCTIONS[name](bg.asarray(x))
        assert_matches(program(x), expected.numpy(), expected.dtype.name)


@pytest.mark.parametrize(
    "name", ["position table", "flip, repeat, stack", "embedding", "products", "softmax", "attention"]
)
def test_a_length_may_be_zero(name):
    x = draw((2, 0, 4))
    assert symbolic(FUNCTIONS[name], ("batch", "seq", 4))(x).shape == FUNCTIONS[name](bg.asarray(x)).shape


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: TABLE[: x.shape[0]], 8, 9, "indexing: the slice bound n .* n = 9"),
        (lambda x: TABLE[-x.shape[0] :], 1, 0, "indexing: .* n = 0"),
        (lambda x: x[:3], 3, 2, "indexing: .* n = 2"),
        (lambda x: x[2], 3, 2, "indexing: index 2 .* n = 2"),
        (lambda x: x + TABLE, 4, 1, "add: .* n = 1"),
        (lambda x: x.max(), 1, 0, "max: .* n = 0"),
        (lambda x: x.reshape(-1, 2), 4, 5, "reshape: .* n = 5"),
        (lambda x: x.squeeze(0), 1, 2, "squeeze: .* n = 2"),
        (bg.swiglu, 4, 5, "swiglu: .* n = 5"),
        (lambda x: bg.topk(x, 3), 3, 2, "topk: .* n = 2"),
        (lambda x: bg.linear(x, TABLE), 4, 5, "linear: .* n = 5"),
        (lambda x: bg.ones(2, dtype="int8") * x.shape[0], 127, 128, "multiply: .* n = 128"),
    ],
)
def test_what_an_op_needs_of_a_length_is_checked_at_each_call(function, good, bad, message):
    program = symbolic(function, ("n",))
    program(draw((good,)))
    with pytest.raises(ValueError, match=message):
        program(draw((bad,)))


def test_two_names_broadcast_only_when_equal():
    program = symbolic(bg.add, ("a",), ("b",))
    x = draw((3,))
    assert_matches(program(x, x), 2 * x, "float32")
    with pytest.raises(ValueError, match=r"add: .* a = 3, b = 1"):
        program(x, x[:1])


def test_what_needs_a_known_length_is_refused():
    with pytest.raises(TypeError, match="known length"):
        symbolic(list, ("n",))
    with pytest.raises(ValueError, match="split: the number of pieces"):
        symbolic(lambda x: bg.split(x, 2), ("n",))


def test_the_extremes_of_known_lengths_are_ints():
    assert (bg.minimum(3, 5), bg.maximum(3, 5)) == (3, 5)
    assert type(bg.minimum(3, 5)) is int
