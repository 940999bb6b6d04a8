"""One function that needs every template. A new template needs a result here, or `test_targets.py` fails."""

import functools

import numpy as np

import brograph as bg
from brograph.ir.primitives.shorts import short_product


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


INPUTS = {
    "x": normal(2, 19, 37),
    "index": np.array([1, 0, 1]),
    "heads": normal(1, 2, 21, 64),
    "image": normal(1, 64, 17, 18),
    "rows": normal(9, 256),
    # Every 8-bit rounding of these is exact, so the integer products can be held to the same tolerance.
    "levels": np.tile([127, -127, *range(-75, 75, 5)], (9, 8)).astype(np.float32),
}


def loops(x, index):
    whole, wide = (x * 8).astype("int32"), x.astype("float64")
    return {
        "softmax": bg.softmax(bg.take(x, index, axis=1)),
        "column_sums": bg.sin(x).sum(axis=1),
        "exponentials": bg.tanh(x) + bg.sigmoid(x) + bg.expm1(x) + bg.erf(x) + bg.cos(x),
        "logarithms": bg.log(abs(x)) + bg.log1p(x * x) + abs(x) ** x,
        "float64": bg.gelu(wide) + bg.sigmoid(wide) + bg.tan(wide / 8),
        "float_division": x // 0.75 + x % 0.75 + bg.maximum(x, 0.5),
        "integers": whole // (whole % 5 - 2) + (whole << 2) + whole**2,
        "pool": bg.max_pool2d(x, 3, stride=2, padding=1),
        "turned": x.mT + 1,
        "interleaved": bg.repeat(x[..., ::2], 3, axis=2),
        "float16": x.astype("float16"),
        "bfloat16": x.astype("bfloat16"),
        "random": bg.random.uniform(index[0], (5, 13)),
        "top": bg.topk(x, 3)[1],
        "sorted": bg.sort(x),
        "running": bg.cumulative_sum(x, axis=1),
        "fourier": abs(bg.fft.rfft(x, n=34, norm="ortho")),
        "fourier_across": bg.fft.irfft(bg.complex(x, -x), n=24, axis=1),
        "scatter": bg.index_add(x, 0, index, bg.ones((3, 19, 37))),
        "scan": bg.scan(lambda total, row: (total + row, total), x[0, 0], x[1])[1],
    }


def products(x, heads, image):
    wide, attend = x[0].astype("float64"), bg.scaled_dot_product_attention
    return {
        **{f"joined{n}": bg.gelu(bg.linear(x, normal(n, 37))) for n in (50, 51)},
        "halves": bg.linear(x, bg.asarray(normal(20, 37).astype(np.float16)).astype("float32")),
        "staged": (lines := image.reshape(17, -1)[:, :70]).mT @ lines,
        "streamed": x[0, :3, :19] @ x[1],
        "strided": wide[:, ::2] @ wide[:, ::2],
        "attention": attend(heads, heads, heads, is_causal=True, softcap=3.0),
        "one_query": attend(heads[:, :, :1], heads, heads),
        "attention_gradient": bg.grad(lambda q: (attend(q, heads, q) * heads).sum())(heads / 4),
        "convolution": bg.conv2d(image, normal(8, 64, 3, 3), stride=2),
        "winograd": bg.conv2d(image, normal(64, 64, 3, 3), padding=1),
        "planar": bg.conv2d(image[:, :3], normal(2, 3, 3, 3), stride=2, padding=1),
        "stencil": bg.conv2d(image[:, :3], normal(3, 1, 3, 3), stride=2, padding=1, groups=3),
        "planar_tiles": bg.conv1d(image.reshape(1, 16, -1), normal(16, 16, 7), padding=3),
        "planar_transposed": bg.conv_transpose2d(image[:, :3], normal(3, 1, 2, 2), stride=2),
        "depthwise": bg.conv2d(image, normal(64, 1, 3, 3), padding=1, groups=64),
    }


def transforms(rows):
    spectrum = bg.fft.rfft(rows[:, :120])
    return {
        "rfft": abs(spectrum),
        "irfft": bg.fft.irfft(spectrum),
        "fft_of_columns": bg.imag(bg.fft.fft(spectrum[:7], axis=0)),
    }


@functools.cache
def quantized_weights():
    # Symmetric, offset, in several pieces of bits, and floating.
    with bg.options(eager=True):
        return {name: bg.quantize(normal(40, 256), name) for name in ("int8", "q8_0", "q4_k", "q6_k", "fp8_e4m3")}


def quantized(rows, levels, index):
    results = {}
    for name, weight in quantized_weights().items():
        results[name] = bg.linear(rows, weight)
        results[f"{name}_rows"] = bg.embedding(index, weight)
        with bg.options(int8_activations=True):
            results[f"{name}_integer"] = bg.linear(levels, weight)
            results[f"{name}_integer_vector"] = bg.linear(levels[:1], weight)
    return results


def convolved_codes(image):
    """The sums are exact. Trained weights are about as large."""
    codes = (image > 0).astype("uint8") * 200

    def convolved(*shape, **options):
        weight = bg.asarray((normal(*shape) * 30).clip(-128, 127).astype(np.int8))
        return bg.conv2d(codes.astype("float32") - 3, weight.astype("float32"), padding=1, **options)

    return {"integer_convolution": convolved(40, 64, 3, 3), "integer_depthwise": convolved(64, 1, 3, 3, groups=64)}


def in_shorts(levels):
    """The squares of these sum exactly, so that every target finds the same scales."""
    return {"shorts": bg.Tensor(short_product(levels._node, levels.mT._node, 16))}


def every_kind(x, index, heads, image, rows, levels):
    floats = loops(x, index) | products(x, heads, image) | transforms(rows)
    return floats | quantized(rows, levels, index) | convolved_codes(image) | in_shorts(levels)


def compiled(**options):
    quantized_weights()
    with bg.options(**options):
        return bg.compile(every_kind, *INPUTS.values())
