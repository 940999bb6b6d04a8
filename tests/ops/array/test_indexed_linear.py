"""Products whose matrix an index chooses."""

import numpy as np
import pytest

import brograph as bg

RANDOM = np.random.default_rng(0)


def expected(x, stack, indices):
    return np.einsum("...i,...oi->...o", x.astype(np.float64), np.asarray(stack, np.float64)[indices])


@pytest.mark.parametrize(
    ("format", "out", "rounds"),
    [
        *[(None, 40, False), ("float16", 64, False), ("q8_0", 128, False), ("q4_0", 24, False), ("int8", 64, False)],
        *[("q8_0", 128, True), ("q4_k", 64, True), ("q6_k", 64, True)],
    ],
)
def test_any_number_of_rows_in_any_order(format, out, rounds):
    stacks = [RANDOM.standard_normal((6, out, 256), np.float32) / 16 for _ in range(2)]
    if format in (None, "float16"):
        stacks = values = [bg.asarray(each.astype(format or "float32")) for each in stacks]
    else:
        stacks = [bg.quantize(each, format) for each in stacks]
        values = list(map(bg.dequantize, stacks))

    def gated(x, indices):
        return bg.indexed_linear(x, stacks[0], indices) * bg.indexed_linear(x, stacks[1], indices)

    with bg.options(int8_activations=rounds):
        program = bg.compile(gated, bg.Spec(("rows", 256), "float32"), bg.Spec(("rows",), "int32"))
    assert bg.dump(program, "kernels").count("matmul kernel") == 1
    for rows in (0, 1, 3, 4, 9, 300):
        x, indices = RANDOM.standard_normal((rows, 256), np.float32), RANDOM.integers(0, 6, rows, np.int32)
        for order in (indices, np.sort(indices)):
            want = expected(x, values[0], order) * expected(x, values[1], order)
            np.testing.assert_allclose(program(x, order), want, atol=0.15 if rounds else 1e-4)


def test_products_with_other_indices_share_no_tiles():
    x, stack = RANDOM.standard_normal((2, 5, 8), np.float32), RANDOM.standard_normal((3, 4, 8), np.float32)
    first, second = np.array([[0], [2]]), np.array([1, -1, 0, 0, 2])
    both = bg.indexed_linear(x, stack, first) + bg.indexed_linear(x, stack, second)
    np.testing.assert_allclose(both, expected(x, stack, first) + expected(x, stack, second), atol=1e-5)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_gradient_passes_through_a_quantised_stack(rounds):
    stack = bg.quantize(RANDOM.standard_normal((3, 64, 32), np.float32), "q8_0")
    x, indices = RANDOM.standard_normal((5, 32), np.float32), np.array([2, 0, 0, 1, 2])
    with bg.options(int8_activations=rounds):
        gradient = bg.grad(lambda x: bg.indexed_linear(x, stack, indices).sum())(x)
    np.testing.assert_allclose(gradient, bg.dequantize(stack).numpy().sum(1)[indices], atol=1e-4)


def test_refusals():
    x, stack = np.ones((2, 8), np.float32), np.ones((3, 4, 8), np.float32)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        bg.indexed_linear(x, stack, [0, 3]).realize()
    with pytest.raises(ValueError, match=r"weight \(count, out, in\)"):
        bg.indexed_linear(x, stack[0], [0, 0])
    with pytest.raises(ValueError, match="indices must broadcast"):
        bg.indexed_linear(x, stack, [0, 0, 0])
