"""Convolutions of dequantised codes are done in integers, exactly, and their results stay bytes."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
from guards import guarded, guarded_runtime
from onnx_models import one_node, parse

import brograph as bg
import brograph.onnx
from brograph.codegen.kernels.products import dots
from brograph.codegen.target import parse_target
from brograph.compiler import driver
from brograph.compiler.listing import kernel_summaries
from brograph.ir import dtypes


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng([2, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def exactly(x, weight, x_zero=0, weight_zero=0, pads=None, strides=None, dilations=None, group=1):
    """`ConvInteger`, a tap at a time."""
    rank = x.ndim - 2
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    x = np.pad(x.astype(np.int64) - x_zero, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    weight = weight.astype(np.int64) - np.reshape(weight_zero, (-1, *[1] * (rank + 1)))
    spans = [n - (k - 1) * d for n, k, d in zip(x.shape[2:], weight.shape[2:], dilations, strict=True)]
    total = 0
    for tap in np.ndindex(weight.shape[2:]):
        window = (slice(t * d, t * d + n, s) for t, d, n, s in zip(tap, dilations, spans, strides, strict=True))
        met, factors = x[(..., *window)], weight[(..., *tap)].reshape(group, -1, weight.shape[1])
        total += np.einsum("ngc...,goc->ngo...", met.reshape(len(x), group, -1, *met.shape[2:]), factors)
    return total.reshape(len(x), -1, *total.shape[3:]).astype(np.int32)


def operations(program):
    return [name for kernel in kernel_summaries(program.graph) for name in kernel.operations]


CASES = {
    "three channels": (np.uint8, np.int8, (2, 3, 11, 9), (19, 3, 5, 4), {"pads": [2, 1, 0, 3], "strides": [2, 1]}),
    "pointwise": (np.int8, np.int8, (1, 24, 5, 7), (70, 24, 1, 1), {}),
    "grouped": (np.int8, np.uint8, (2, 30, 6, 5), (36, 10, 2, 3), {"group": 3, "pads": [1] * 4, "dilations": [2, 2]}),
    "long": (np.uint8, np.uint8, (1, 200, 37), (33, 200, 3), {"pads": [1, 1]}),
    "volume": (np.uint8, np.int8, (1, 4, 3, 4, 5), (5, 4, 2, 2, 2), {"strides": [1, 2, 2]}),
}


@pytest.mark.parametrize("case", CASES)
def test_any_zero_points_at_any_size(case):
    image_dtype, weight_dtype, shape, weight_shape, attributes = CASES[case]
    x, weight = codes(image_dtype, *shape), codes(weight_dtype, *weight_shape)
    zeros = codes(image_dtype), codes(weight_dtype, len(weight))
    model, _ = one_node("ConvInteger", [x, weight, *zeros], symbolic=(0, 2), **attributes)
    program = brograph.onnx.load(model).compile()
    assert "byte_matmul" in operations(program)
    for image in (x, codes(image_dtype, 3, shape[1], 9, *shape[3:])):
        with guarded_runtime():
            result = program(guarded(image))[0].numpy()
        np.testing.assert_array_equal(result, exactly(image, weight, *zeros, **attributes), strict=True)


HOST = parse_target("host")
TARGETS = {
    name: target for name in ("x86-64-v2", "x86-64-v3", "x86-64-v4") if (target := parse_target(name)).runs_here()
}
TARGETS |= {"host": HOST, "signed": dataclasses.replace(HOST, vector_bytes=8, registers=32)}
# Any CPU runs this as `vpdpbusd` would, with the tiles of AVX-512.
TARGETS["vnni"] = dataclasses.replace(HOST, vector_bytes=64, registers=32)


@pytest.mark.parametrize("name", TARGETS)
def test_no_sum_saturates(name, monkeypatch):
    monkeypatch.setattr(driver, "parse_target", lambda _: TARGETS[name])
    if name == "vnni":
        monkeypatch.setattr(dots, "DOTS", (dots.Dot("plain", dtypes.int8, dtypes.uint8, dtypes.int32, 4),))
    # Every quad of these, each in one column of its own, so that it alone decides the pairing.
    quads = np.int8(list(itertools.product([-128, -65, -64, 0, 64, 65, 127], repeat=4)))
    weight = np.zeros((70, len(quads), 4), np.int8)
    weight[np.arange(len(quads)) % 70, np.arange(len(quads))] = quads
    weight = weight.reshape(70, -1, 1)
    x = codes(np.uint8, 1, weight.shape[1], 11)
    x[..., :4] = 255
    weights = bg.asarray(weight)
    program = bg.compile(lambda x: bg.conv1d(x.astype(bg.float64), weights.astype(bg.float64)).astype(bg.int32), x)
    assert "byte_matmul" in operations(program)
    np.testing.assert_array_equal(program(x), exactly(x, weight))


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 7), (np.int8, -128), (np.int8, 5)])
def test_results_are_rounded_to_even_and_clipped(dtype, zero):
    x, weight = np.arange(256, dtype=np.uint8).reshape(1, 1, 256), np.int8([1, -1, 3, 127, -128]).reshape(5, 1, 1)
    scales = np.float32([0.5, 0.5, 0.25, 2**40, 2**40])
    inputs = [x, np.float32(1), np.uint8(0), weight, scales, np.int8(0), np.float32(1), dtype(zero)]
    (result,) = brograph.onnx.load(one_node("QLinearConv", inputs)[0]).compile()(x)
    steps = np.round(exactly(x, weight) * scales[:, None].astype(float)) + zero
    np.testing.assert_array_equal(result, steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


def test_a_zero_point_that_each_call_computes_pads_the_image():
    weight = codes(np.uint8, 20, 6, 3)
    model = parse(
        """g (float[1, 6, n] x) => (int32[1, 20, n] y, uint8[1, 6, n] q, uint8 zero) {
            q, scale, zero = DynamicQuantizeLinear(x)
            y = ConvInteger<pads = [1, 1]>(q, weight, zero, weight_zero)
        }""",
        weight=weight,
        weight_zero=np.uint8(131),
    )
    program = brograph.onnx.load(model).compile()
    assert "byte_matmul" in operations(program)
    y, q, zero = (each.numpy() for each in program(codes(np.int8, 1, 6, 21).astype(np.float32) + 30))
    np.testing.assert_array_equal(y, exactly(q, weight, zero, 131, pads=[1, 1]))


NOT_INTEGER = {
    "scaled by channel": lambda x, weight: (x * np.float32([1, 2, 3, 4])[:, None], weight),
    "weight scaled along the depth": lambda x, weight: (x, weight * np.float32([1, 2, 3])),
    "fractional zero": lambda x, weight: (x - 0.5, weight),
    "zero that is no code": lambda x, weight: (x - -3, weight),
}


@pytest.mark.parametrize("form", NOT_INTEGER)
def test_other_arithmetic_stays_in_floats(form):
    x, weight = codes(np.uint8, 1, 4, 9), bg.asarray(codes(np.int8, 9, 4, 3))

    def convolved(x):
        return bg.conv1d(*NOT_INTEGER[form](x.astype(bg.float32), weight.astype(bg.float32)), padding=1)

    program = bg.compile(convolved, x)
    assert "byte_matmul" not in operations(program)
    with bg.options(eager=True):
        np.testing.assert_array_equal(program(x), convolved(bg.asarray(x)))


def network(x, dtype):
    """Layers as quantisers write them. The scales are powers of two, so that nothing depends on a last bit."""
    lowest = np.iinfo(dtype).min

    def rounded(y, scale, zero):
        held = bg.clip(bg.round(y / scale) + (zero + lowest), lowest, lowest + 255).astype(dtype)
        return (held.astype(bg.float32) - (zero + lowest)) * scale

    def convolved(y, *shape, **options):
        scales = 2.0 ** -(8 + np.arange(shape[0], dtype=np.float32) % 2).reshape(-1, 1, 1, 1)
        weight = bg.asarray(codes(np.int8, *shape)).astype(bg.float32) * scales
        return bg.conv2d(y, weight, codes(np.int8, shape[0]) / np.float32(64), **options)

    y = rounded(bg.relu(convolved(rounded(x, 2**-5, 127), 32, 3, 3, 3)), 2**-4, 0)
    y = rounded(bg.max_pool2d(y, 3, stride=2, padding=1), 2**-4, 0)
    inner = rounded(convolved(y, 32, 1, 3, 3, padding=1, groups=32), 2**-4, 131)
    gate = rounded(bg.clip(rounded(inner + 3, 2**-4, 90), 0, 6), 2**-5, 0)
    inner = rounded(convolved(rounded(inner * gate, 2**-2, 9), 32, 32, 1, 1), 2**-1, 128)
    joined = bg.concat([rounded(y + inner, 2**-1, 100), y], axis=1)
    return convolved(rounded(joined, 2**-1, 100), 5, 64, 1, 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_only_bytes_are_stored_between_layers(dtype):
    x = codes(np.int8, 2, 3, 12, 15) / np.float32(32)
    program = bg.compile(lambda x: bg.moveaxis(network(x, dtype), 1, -1), bg.Spec(("n", 3, "h", "w"), "float32"))
    with bg.options(eager=True):
        expected = bg.moveaxis(network(bg.asarray(x), dtype), 1, -1).numpy()
    np.testing.assert_array_equal(program(x), expected)
    listing = str(bg.dump(program, "kernels"))
    assert set(re.findall(r": (\w+)\[.*# stored in slot", listing)) == {"uint8"}
    assert "gather" in listing and listing.count(" = divide(") <= 4
