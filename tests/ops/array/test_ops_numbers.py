"""Values that optimising compilers get wrong. These run compiled, at lengths below, across and far above a vector."""

import numpy as np
import pytest
from op_harness import assert_matches, check, draw, log_softmax, softmax

import brograph as bg

every_length = pytest.mark.parametrize("length", [1, 17, 100_000])


def cycled(values, length, dtype="float32"):
    return np.resize(np.array(values, dtype), length)


def rows(values, length):
    return np.tile(np.float32(values), (length, 1))


@every_length
def test_a_product_with_zero_keeps_nan_and_the_sign(length):
    result = (bg.asarray(cycled([-3, np.nan, np.inf], length)) * 0).numpy()
    np.testing.assert_array_equal(result, cycled([0, np.nan, np.nan], length))
    assert np.signbit(result[::3]).all()


@every_length
def test_signed_zeros_survive(length):
    x, two = bg.asarray(cycled([-0.25], length)), bg.asarray(cycled([2], length))
    results = bg.realize(1 / (bg.ceil(x) + 0.0), 1 / (two * 0.0), 1 / (two * -0.0))
    for result, expected in zip(results, [np.inf, np.inf, -np.inf], strict=True):
        assert_matches(result, cycled([expected], length), "float32")


@every_length
def test_softmax_of_a_product_leaves_no_residue(length):
    result = bg.softmax(0.7 * bg.asarray(rows([3e10, 1e10, 2e10], length)))
    np.testing.assert_array_equal(result.numpy(), rows([1, 0, 0], length))


@every_length
def test_every_cast_happens(length):
    x = bg.asarray(cycled([-0.5, 0.75, 1.5], length))
    assert_matches(x.astype("int32").astype("bool"), cycled([False, False, True], length, bool), "bool")
    assert ((x * 0 + 2049).astype("float16").astype("float32").numpy() == 2048).all()


@every_length
def test_padding_takes_part_in_a_maximum(length):
    zeros = bg.zeros((length, 1))
    padded = bg.concat([zeros, rows([-4, -2], length), zeros], axis=1)
    assert_matches(padded.reshape(length, 2, 2).max(-1), rows([0, 0], length), "float32")
    pooled = bg.max_pool2d(bg.pad(rows([-4, -2], length)[None], (1, 1)), (1, 2))
    assert_matches(pooled, rows([0, 0], length)[None], "float32")


@every_length
def test_integer_division_never_traps(length):
    x, y = bg.asarray(cycled([-(2**31), 7], length, "int32")), cycled([-1, 0], length, "int32")
    quotient, remainder = bg.realize(x // y, x % y)
    assert_matches(quotient, cycled([-(2**31), 0], length, "int32"), "int32")
    assert_matches(remainder, np.zeros(length), "int32")


@every_length
def test_integer_division_rounds_down(length):
    assert_matches((bg.arange(length + 5) - 3) // 2, (np.arange(length + 5) - 3) // 2, "int64")


@every_length
def test_a_product_over_nothing_is_zero(length):
    assert_matches(bg.asarray(np.ones((2, 0), "float32")) @ bg.zeros((0, length)), np.zeros((2, length)), "float32")


@pytest.mark.parametrize("length", [1, 17, 37, 100_000])
def test_spare_lanes_stay_out_of_a_maximum(length):
    assert_matches(bg.max(cycled([-5], length, "int8")), -5, "int8")


@every_length
def test_the_call_after_a_bad_index_works(length):
    table = bg.asarray(draw((4, length)))
    with pytest.raises(IndexError, match="index 4"):
        bg.embedding([0, 4], table).realize()
    assert_matches(bg.embedding([0, 3], table), table.numpy()[[0, 3]], "float32")


@every_length
def test_a_large_mean_does_not_drown_the_variance(length):
    x = rows([50000, 50001, 50002, 50003], length)
    assert_matches(bg.layer_norm(x, 4), rows(np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25001), length), "float32")
    assert_matches(bg.var(x, axis=1), cycled([1.25], length), "float32")


@pytest.mark.parametrize("length", [1, 17, 2048, 100_000])
def test_attention_finds_the_only_visible_key(length):
    q, k, v = draw((3, 8)), draw((length, 8), seed=1), draw((length, 5), seed=2)
    result = bg.scaled_dot_product_attention(q, k, v, np.arange(length) == length - 1)
    assert_matches(result, rows(v[-1], 3), "float32")


@pytest.mark.parametrize("length", [1, 17, 100_000, 2**21])
def test_a_long_sum_stays_accurate(length):
    assert bg.sum(cycled([0.1], length)).item() == pytest.approx(length / 10, rel=1e-6)


@every_length
def test_the_gradient_of_a_saturated_sigmoid_is_zero(length):
    gradient = bg.grad(lambda x: bg.sigmoid(x).sum())(bg.asarray(cycled([-200], length)))
    np.testing.assert_array_equal(gradient.numpy(), cycled([0], length))


@every_length
def test_a_state_shifted_into_itself(length):
    values = np.arange(1, length + 1, dtype="float32")
    state = bg.State(values)

    @bg.jit
    def shift():
        state.value = bg.concat([state.value[:1], state.value[:-1]])

    shift()
    np.testing.assert_array_equal(state.value.numpy(), np.maximum(values - 1, 1))


@every_length
def test_an_update_in_place_spares_the_value_that_was_read(length):
    state = bg.State(cycled([1], length))

    @bg.jit
    def count():
        state.value += 1

    for value in (1, 2, 3):
        old = state.value
        count()
        np.testing.assert_array_equal([old.numpy(), state.value.numpy()], rows([value, value + 1], length).T)


@every_length
def test_results_outlive_later_calls_that_are_given_them(length):
    increment = bg.jit(lambda x: x + 1)
    first, second = increment(cycled([1], length)), increment(cycled([5], length))
    third = increment(first)
    np.testing.assert_array_equal([each.numpy() for each in (first, second, third)], rows([2, 6, 3], length).T)


@pytest.mark.parametrize("length", [17, 100_000])
def test_sixty_doublings(length):
    x = bg.asarray(cycled([1], length))
    for _ in range(60):
        x = x + x
    np.testing.assert_array_equal(x.numpy(), cycled([2**60], length))


SPECIAL = np.float32([[1, np.nan, 2], [-np.inf, -np.inf, -np.inf], [0, -np.inf, 1e4], [-1, 3, 3]])
COMPILED = {
    "relu": (bg.relu, lambda x: np.maximum(x, 0)),
    "clip": (lambda x: bg.clip(x, -1, 1), lambda x: np.clip(x, -1, 1)),
    "softplus": (bg.softplus, lambda x: np.logaddexp(0, x)),
    "max": (lambda x: x.max(1), lambda x: x.max(1)),
    "argmax": (lambda x: x.argmax(1).astype("float32"), lambda x: x.argmax(1)),
    "softmax": (bg.softmax, softmax),
    "log_softmax": (bg.log_softmax, log_softmax),
    "indexing": (lambda x: x[[3, 0], ::-1], lambda x: x[[3, 0], ::-1]),
    "topk": (lambda x: bg.topk(x, 2)[0], lambda x: np.sort(x)[:, :0:-1]),
}


@pytest.mark.parametrize("name", COMPILED)
def test_nan_and_infinities_propagate(name):
    check(*COMPILED[name], SPECIAL)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_classifier_from_logits_to_loss(dtype):
    def reference(x, weight):
        return -log_softmax(x @ weight.T)[np.arange(5), target].mean()

    target = draw((5,), "int64", 0, 18)
    x = draw((5, 7), "float64" if dtype == "float64" else "float32")
    check(lambda x, weight: bg.cross_entropy(bg.linear(x, weight), target), reference, x, draw((19, 7), dtype))
