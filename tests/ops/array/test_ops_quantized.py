"""Quantised tensors, against the `gguf` package's decoders and float64 products of the decoded values."""

import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest

import brograph as bg
from brograph.ir.quantized import packing

BLOCK_FORMATS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl"]
FORMATS = ["int8", "fp8_e4m3", *BLOCK_FORMATS]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(format, *shape):
    size = gguf.quant_shape_to_byte_shape(shape, ggml_type(format))
    return np.random.default_rng(1).integers(0, 256, size, np.uint8)


def values_of(q):
    """Decoded without the code under test."""
    if q.format in BLOCK_FORMATS:
        return gguf.dequantize(bg.to_blocks(q).numpy(), ggml_type(q.format)).astype(np.float64)
    codes, scales = (each.numpy() for each in bg.to_codes(q))
    levels = codes if q.format == "int8" else codes.view(ml_dtypes.float8_e4m3fn)
    return (levels.astype(np.float32).T * scales).T.astype(np.float64)


def assert_close(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    np.testing.assert_allclose(got.numpy().astype(np.float64), want, rtol=0, atol=tolerance * np.abs(want).max())


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(packing, "_SLICE_VALUES", 1)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_any_bytes_come_back_and_decode_as_the_gguf_package_does(format, small_slices):
    raw = random_blocks(format, 3, 23, 512)
    q = bg.from_blocks(raw, format, (3, 23, 512))
    assert (q.shape, q.format) == ((3, 23, 512), format)
    np.testing.assert_array_equal(bg.to_blocks(q), raw)
    with np.errstate(all="ignore"):
        want = gguf.dequantize(raw, ggml_type(format))
    for eager in (False, True):
        with bg.options(eager=eager):
            got = bg.dequantize(q).numpy()
        np.testing.assert_array_equal(got, want)
        numbers = ~np.isnan(want)
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]))


@pytest.mark.parametrize("format", BLOCK_FORMATS[:5])
def test_blocks_of_32_are_encoded_as_the_gguf_package_does(format, small_slices):
    w = normal(37, 96)
    w[3], w[4, :32] = 0, [127, 0.5, -0.5, 1.5, 2.5, -2.5, np.nextafter(np.float32(0.5), 0), *range(25)]
    np.testing.assert_array_equal(bg.to_blocks(bg.quantize(w, format)), gguf.quantize(w, ggml_type(format)))


@pytest.mark.parametrize(
    ("format", "limit"), [("q2_k", 0.34), ("q3_k", 0.17), ("q4_k", 0.085), ("q5_k", 0.042), ("q6_k", 0.021)]
)
def test_the_error_of_the_other_encoders(format, limit):
    w = normal(64, 1024)
    assert np.sqrt(np.mean((values_of(bg.quantize(w, format)) - w) ** 2)) <= limit
    for value in (0, 3, -3):
        flat = np.full((1, 256), value, np.float32)
        np.testing.assert_allclose(values_of(bg.quantize(flat, format)), flat, rtol=2e-3)


def test_rows_round_to_even_and_keep_the_sign_of_a_float_zero():
    codes, scales = bg.to_codes(bg.quantize([[127, 0.5, 1.5, -2.5], [0, -0.0, 0, 0]], "int8"))
    assert (codes.tolist(), scales.tolist()) == ([[127, 0, 2, -2], [0] * 4], [1, 0])
    codes, scales = bg.to_codes(bg.quantize([[-896, 34, 38, -1e-9], [0, -0.0, 0, 0]], "fp8_e4m3"))
    assert (codes.tolist(), scales.tolist()) == ([[0xFE, 0x58, 0x5A, 0x80], [0] * 4], [2, 0])


@pytest.mark.parametrize(("format", "dtype"), [("int8", np.int8), ("fp8_e4m3", np.uint8)])
def test_every_code_comes_back(format, dtype, small_slices):
    codes, scales = np.arange(35 * 3 * 5).astype(dtype).reshape(35, 3, 5), normal(35)
    q = bg.from_codes(codes, scales, format)
    np.testing.assert_array_equal(bg.to_codes(q)[0], codes)
    np.testing.assert_array_equal(bg.to_codes(q)[1], scales)
    np.testing.assert_array_equal(bg.dequantize(q), values_of(q))


@pytest.mark.parametrize("format", FORMATS)
def test_linear_and_embedding(format):
    depth = 256 if format in BLOCK_FORMATS else 45
    q, x, bias, ids = bg.quantize(normal(70, depth), format), normal(2, 3, depth, seed=1), normal(70), [[69, 0], [5, 5]]
    before = bg.stats().eager_ops
    assert_close(bg.linear(x, q, bias), x @ values_of(q).T + bias)
    assert_close(bg.embedding(ids, q), values_of(q)[ids], 0)
    with bg.options(int8_activations=True):
        rounded = bg.linear(x, q, bias)
    assert_close(rounded, x @ values_of(q).T + bias, 0.02)
    assert bg.stats().eager_ops == before


def test_products_take_the_dtype_of_the_activation(eager):
    for shape in [(32, 32), (2, 32, 32), (32,)]:
        q = bg.quantize(normal(*shape), "q8_0")
        for dtype, tolerance in [(np.float16, 1e-3), (np.float32, 1e-5), (np.float64, 1e-12)]:
            for x in (normal(*lengths, seed=2).astype(dtype) for lengths in [(32,), (32, 32), (2, 32, 32)]):
                for got, want in [(q @ x, values_of(q) @ x), (x @ q, x @ values_of(q))]:
                    assert got.dtype == dtype
                    assert_close(got, np.asarray(want), tolerance)
                assert len(shape) != 2 or bg.linear(x, q).dtype == dtype


def test_a_convolution_means_what_it_would_on_the_decoded_weight():
    q, x = bg.quantize(normal(6, 3, 3, 3), "int8"), normal(2, 3, 7, 7)
    assert_close(bg.conv2d(x, q, padding=1), bg.conv2d(x, values_of(q).astype(np.float32), padding=1).numpy())


def test_gradients_reach_the_activation_and_not_what_was_quantised():
    w, x = normal(5, 32), normal(3, 32)
    to_x, to_w = bg.grad(lambda x, w: bg.linear(x, bg.quantize(w, "int8")).sum(), (0, 1))(bg.asarray(x), bg.asarray(w))
    assert_close(to_x, np.ones((3, 5)) @ values_of(bg.quantize(w, "int8")))
    assert not to_w.numpy().any()


@pytest.mark.parametrize("format", ["int8", "q8_0"])
def test_a_jitted_function_takes_other_weights_without_tracing_again(format):
    layer, x = bg.jit(lambda x, weights: bg.linear(x, weights["w"])), normal(3, 64)
    before = bg.stats().traces
    for seed in range(3):
        q = bg.quantize(normal(20, 64, seed=seed), format)
        assert_close(layer(x, {"w": q}), x @ values_of(q).T)
    assert bg.stats().traces == before + 1
    narrower = bg.quantize(normal(19, 64), format)
    assert_close(layer(x, {"w": narrower}), x @ values_of(narrower).T)


def test_an_artifact_holds_a_tied_weight_once_and_compressed(tmp_path):
    q, ids = bg.quantize(normal(4096, 512), "q4_k"), np.array([7, 4095])
    bg.compile(lambda ids: bg.linear(bg.embedding(ids, q), q), bg.Spec(("n",), "int64")).save(tmp_path / "tied.bgx")
    assert (tmp_path / "tied.bgx").stat().st_size < 1.2 * bg.to_blocks(q).size
    assert_close(bg.load(tmp_path / "tied.bgx", compile=False)(ids), values_of(q)[ids] @ values_of(q).T)
    np.testing.assert_array_equal(bg.to_blocks(pickle.loads(pickle.dumps(q))), bg.to_blocks(q))


@pytest.mark.parametrize("format", ["int8", "q8_0"])
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (3, 32)])
def test_empty_axes(format, shape):
    q = bg.quantize(np.zeros(shape, np.float32), format)
    assert bg.dequantize(q).numpy().shape == (bg.to_codes(q)[0].shape if format == "int8" else shape) == shape
    for rows in (0, 2):
        np.testing.assert_array_equal(bg.linear(bg.ones((rows, shape[1])), q), np.zeros((rows, shape[0])))
    assert bg.embedding(np.zeros(0, np.int64), q).numpy().shape == (0, shape[1])
    with pytest.raises(IndexError, match="index 3 is out of range"):
        bg.embedding([3], q).numpy()


ROWS, BLOCKS = bg.quantize(normal(4, 32), "int8"), bg.quantize(normal(32, 32), "q8_0")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bg.quantize(normal(4, 32), "q7"), ValueError, "format must be"),
        (lambda: bg.quantize(normal(32), "int8"), ValueError, "at least two axes"),
        (lambda: bg.quantize(normal(4, 32), "q4_k"), ValueError, "multiple of 256"),
        (lambda: bg.quantize(np.ones((4, 32), int), "int8"), TypeError, "must be a float"),
        (lambda: bg.dequantize(normal(4)), TypeError, "needs a QuantizedTensor"),
        (lambda: bg.dequantize(ROWS, dtype="int8"), TypeError, "must be a float"),
        (lambda: bg.from_codes(np.ones((2, 2), np.uint8), normal(2), "int8"), TypeError, "codes must be int8"),
        (lambda: bg.from_codes(np.ones((2, 2), np.int8), normal(3), "int8"), ValueError, "scales must have shape"),
        (lambda: bg.from_codes(np.ones((2, 2), np.int8), normal(2), "q8_0"), ValueError, "format must be"),
        (lambda: bg.from_blocks(np.ones(33, np.uint8), "q8_0", (1, 32)), ValueError, "needs 34 bytes, but got 33"),
        (lambda: bg.from_blocks(np.ones(34, np.uint8), "q8_0", (-1, -32)), ValueError, "negative"),
        (lambda: bg.from_blocks(np.ones(34, np.uint8), "int8", (1, 32)), ValueError, "format must be"),
        (lambda: bg.to_codes(BLOCKS), ValueError, "use to_blocks"),
        (lambda: bg.to_blocks(ROWS), ValueError, "use to_codes"),
        (lambda: bg.linear(normal(31), ROWS), ValueError, r"got shapes \(31,\) and \(4, 32\)"),
        (lambda: ROWS @ BLOCKS, TypeError, "only one operand"),
        (lambda: bg.linear(ROWS, normal(4, 32)), TypeError, "call dequantize first"),
        (lambda: bg.ones(32) + ROWS, TypeError, "call dequantize first"),
        (lambda: bg.ones(32) == ROWS, TypeError, "call dequantize first"),
        (lambda: bg.take(ROWS, [0], axis=0), TypeError, "call dequantize first"),
        (lambda: bg.concat([ROWS, ROWS]), TypeError, "call dequantize first"),
        (lambda: bg.State(ROWS), TypeError, "call dequantize first"),
        (lambda: bg.conv_transpose1d(normal(1, 4, 9), bg.quantize(normal(4, 2, 3), "int8")), TypeError, "dequantize"),
        (lambda: bg.grad(lambda w: bg.linear(normal(32), w).sum())(ROWS), TypeError, "Quantized"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
