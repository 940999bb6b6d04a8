"""Products with weights that are dequantised in pieces reach the integer and quantised kernels."""

import numpy as np
import pytest
from onnx_models import assert_close, one_node, random

import brograph as bg
import brograph.onnx
from brograph.compiler.listing import kernel_summaries

PRODUCTS = {"matmul", "quantized_matmul", "integer_matmul"}


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng([1, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def floats(array):
    return bg.asarray(array).astype(bg.float32)


def summaries(program):
    return kernel_summaries(program.graph)


def products(program):
    return [name for kernel in summaries(program) for name in kernel.operations if name in PRODUCTS]


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_a_product_of_integers_is_exact(left, right):
    a, b, a_zero, b_zero = codes(left, 2, 5, 1001), codes(right, 1001, 70), codes(left), codes(right, 70)
    # The largest sums that there can be.
    a[0, 0], b[:, 0], b_zero[0] = np.iinfo(left).max, np.iinfo(right).min, np.iinfo(right).max
    model, _ = one_node("MatMulInteger", [a, b, a_zero, b_zero], symbolic=(0, 1))
    program = brograph.onnx.load(model).compile()
    expected = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)
    np.testing.assert_array_equal(program(a)[0].numpy(), expected.astype(np.int32), strict=True)
    # The weight was packed beforehand: the kernels sum the rows, pad them and multiply.
    assert products(program) == ["integer_matmul"] and len(summaries(program)) == 3


W, X = codes(np.int8, 70, 96), codes(np.uint8, 5, 96)


def spread(parameter, times):
    return bg.repeat(floats(parameter), times, axis=1)


# What gives the left side, what gives the weight, and the product that they should reach.
FORMS = {
    "both for each row": (
        lambda x: (floats(x) - floats(codes(np.uint8, 5, 1))) * random(5, 1),
        lambda: random(70, 1) * (floats(W) - floats(codes(np.int8, 70, 1))),
        "integer_matmul",
    ),
    "left behind a view": (
        lambda x: ((floats(x) - 7) * 0.1).reshape(5, 3, 32).mT.reshape(5, 96),
        lambda: floats(W) * 0.3,
        "integer_matmul",
    ),
    "fractional zero": (lambda x: floats(x) - 0.5, lambda: floats(W) * random(70, 1), "quantized_matmul"),
    "left scaled along the depth": (lambda x: floats(x) * random(96), lambda: floats(W), "quantized_matmul"),
    "weight in blocks": (
        lambda x: floats(x),
        lambda: (floats(W) - spread(random(70, 3), 32)) * spread(random(70, 2), 64)[:, :96],
        "quantized_matmul",
    ),
    "small blocks": (lambda x: floats(x), lambda: floats(W) * spread(random(70, 6), 16), "matmul"),
    "shifted blocks": (lambda x: floats(x), lambda: floats(W) * spread(random(70, 4), 32)[:, 8:104], "matmul"),
    "tiled scales": (lambda x: floats(x), lambda: floats(W) * bg.tile(floats(random(70, 3)), (1, 32)), "matmul"),
    "weight scaled along the depth": (lambda x: floats(x), lambda: floats(W) * random(96), "matmul"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_kernel_depends_on_what_shares_a_scale(form):
    left, weight, expected_product = FORMS[form]
    program = bg.compile(lambda x: bg.linear(left(x), weight()), X)
    with bg.options(eager=True):
        expected = left(bg.asarray(X)).numpy() @ weight().numpy().T
    assert_close([program(X)], [expected])
    assert products(program) == [expected_product]


def test_codes_that_change_with_each_call_are_not_packed():
    assert products(bg.compile(lambda x, w: floats(x) @ floats(w).T, X, W)) == ["matmul"]


def n_bits_model(bits, depth, block, has_zeros, accuracy_level):
    """The model, its input, and the values of its weight."""
    blocks = -(-depth // block)
    levels = codes(np.uint8, 70, blocks * block) >> (8 - bits)
    zeros = codes(np.uint8, 70, 4) >> (8 - bits) if has_zeros else np.full((70, 4), 2 ** (bits - 1), np.uint8)
    scales = random(70, blocks)

    def packed(values):
        return (values.reshape(70, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    stored_zeros = packed(zeros)[:, : -(-blocks * bits // 8)] if has_zeros else None
    inputs = [random(2, 5, depth), packed(levels).reshape(70, blocks, -1), scales, stored_zeros]
    sizes = {"K": depth, "N": 70, "bits": bits, "block_size": block}
    model, x = one_node("com.microsoft.MatMulNBits", inputs, symbolic=(1,), accuracy_level=accuracy_level, **sizes)
    weight = (levels.reshape(70, blocks, block) - zeros[:, :blocks, None].astype(np.float32)) * scales[..., None]
    return brograph.onnx.load(model), x, weight.reshape(70, -1)[:, :depth]


@pytest.mark.parametrize(
    ("bits", "depth", "block", "has_zeros", "accuracy_level"),
    [
        *((4, 96, 32, True, 0), (4, 150, 64, False, 4), (8, 128, 64, True, 0), (2, 128, 32, True, 0)),
        *((4, 96, 32, True, 4), (4, 96, 32, False, 4)),
    ],
)
def test_weights_of_a_few_bits_stay_packed(bits, depth, block, has_zeros, accuracy_level):
    model, x, weight = n_bits_model(bits, depth, block, has_zeros, accuracy_level)
    program, rounds = model.compile(), accuracy_level == 4 and depth % 32 == 0
    if rounds:
        chunks = x.reshape(2, 5, -1, 32)
        steps = np.abs(chunks).max(-1, keepdims=True) / 127
        seen = (np.round(chunks / steps) * steps).reshape(x.shape)
    assert_close(program(x), [(seen if rounds else x) @ weight.T])
    assert products(program) == ["integer_matmul" if rounds else "quantized_matmul"]
    assert f'format="{"affine" if has_zeros else "centred"}{max(bits, 4)}"' in str(bg.dump(program, "kernels"))
    assert len(summaries(program)) <= (3 if rounds else 1)


def test_the_gradient_passes_through_rounded_activations():
    model, x, weight = n_bits_model(4, 96, 32, True, accuracy_level=4)
    gradient = bg.grad(lambda x: bg.sum(model(x)[0]))(bg.asarray(x))
    assert_close([gradient], [np.broadcast_to(weight.sum(0), x.shape)])
