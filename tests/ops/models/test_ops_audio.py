"""Fourier transforms, spectrograms and the codec quantisers, against NumPy and their formulas."""

from functools import partial

import numpy as np
import pytest
from complex_harness import assert_gradients, assert_near, double, draw_complex
from guards import guarded, guarded_runtime
from op_harness import draw

import brograph as bg

TRANSFORMS = ["fft", "ifft", "rfft", "irfft"]


def operand(name, shape):
    return draw(shape) if name == "rfft" else draw_complex(shape)


def check_transform(name, shape, **options):
    x = operand(name, shape)
    assert_near(getattr(bg.fft, name)(x, **options), getattr(np.fft, name)(double(x), **options), 4e-7)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        # Every radix, and lines that do not fill their last group.
        ("fft", (19, 1001), {}),
        ("ifft", (5, 240), {"norm": "ortho"}),
        ("rfft", (37, 1024), {"norm": "forward"}),
        ("irfft", (19, 201), {}),
        # Lines that are shorter than a vector.
        ("fft", (17, 1), {}),
        ("rfft", (17, 2), {}),
        ("irfft", (3, 9), {"n": 6}),
        # Primes, alone and as half of a real length.
        ("ifft", (7, 1009), {}),
        ("rfft", (7, 30), {"n": 34}),
        ("irfft", (7, 19), {"n": 37}),
        # Other axes, with many lines side by side and with few.
        ("rfft", (2, 12, 19), {"axis": 1}),
        ("irfft", (7, 35), {"axis": 0}),
        ("fft", (9, 6, 2), {"axis": -2}),
        # Too long for one kernel, and a prime that is.
        ("rfft", (9000,), {}),
        ("fft", (2, 2053), {"norm": "ortho"}),
        ("fft", (0, 5), {}),
        ("irfft", (3, 4, 0), {"axis": 1}),
    ],
)
def test_compiled_transforms_are_as_accurate_as_float32_allows(name, shape, options):
    check_transform(name, shape, **options)


def test_an_empty_line_is_padded_with_zeros():
    assert bg.fft.rfft(draw((3, 0)), n=4).tolist() == [[0] * 3] * 3


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_way_to_compose_a_length(name, eager):
    for n in (1, 2, 3, 4, 1024, 2 * 2053, 3 * 4099, 17 * 19 * 23, 2**14):
        for shape, axis in (((2, 12), -1), ((12, 5), 0), ((2, n // 2 + 1, 2), 1)):
            check_transform(name, shape, n=n, axis=axis)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("n", [6, 9, 14, 1024, 2053])
def test_gradients_of_transforms(name, n, eager):
    options = {"n": n, "norm": "ortho", "axis": 1}
    ours, numpys = (partial(getattr(module, name), **options) for module in (bg.fft, np.fft))
    assert_gradients(ours, numpys, operand(name, (2, 7)))


def test_a_real_operand_of_fft_gets_a_real_gradient():
    assert_gradients(bg.fft.fft, np.fft.fft, draw((2, 5)))


@pytest.mark.parametrize("n", [6, 5])
def test_irfft_ignores_the_imaginary_parts_at_the_ends(n):
    bins = draw_complex((n // 2 + 1,))
    expected = np.fft.irfft(double(bins), n)
    bins.imag[[0] if n % 2 else [0, -1]] = np.nan
    assert_near(bg.fft.irfft(bins, n=n), expected)


def test_a_nan_stays_in_its_own_line():
    x = draw((5, 8))
    x[2, 3] = np.nan
    assert np.isnan(bg.fft.rfft(x).numpy()).any(axis=1).tolist() == [False, False, True, False, False]


def test_a_fixed_n_serves_symbolic_batches_and_lengths():
    program = bg.compile(lambda x: (bg.fft.rfft(x, n=12), bg.fft.fft(x, n=5, axis=0)), bg.Spec(("a", "b"), "float32"))
    for shape in ((1, 30), (35, 7), (3, 12)):
        x = draw(shape)
        rows, columns = program(x)
        assert_near(rows, np.fft.rfft(double(x), 12))
        assert_near(columns, np.fft.fft(double(x), 5, 0))
    assert [each.shape for each in program(draw((0, 0)))] == [(0, 7), (5, 0)]


@pytest.mark.parametrize("at_end", [True, False])
def test_no_layout_touches_memory_outside_its_buffers(at_end):
    def layouts(x):
        z = bg.stft(x, 6, hop_length=5, pad_mode="constant")
        return bg.fft.rfft(x, n=34), bg.fft.irfft(x, n=4, axis=0), bg.istft(z, 6, hop_length=5, length=x.shape[1] + 1)

    for shape in ((0, 0), (1, 1), (17, 83)):
        x = draw(shape)
        with guarded_runtime(at_end):
            results = bg.compile(layouts, bg.Spec(("a", "b"), "float32"))(guarded(x, at_end))
        with bg.options(eager=True):
            for result, expected in zip(results, layouts(x), strict=True):
                assert_near(result, expected.numpy())


def padded_window(n_fft, win_length, window):
    window = np.ones(win_length or n_fft) if window is None else window
    before = (n_fft - len(window)) // 2
    return np.pad(window, (before, n_fft - len(window) - before))


def stft(x, window=None, *, n_fft, hop_length, win_length=None, center=True, pad_mode="reflect", normalized=False):
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2 * center,) * 2], pad_mode)
    frames = np.lib.stride_tricks.sliding_window_view(x, n_fft, -1)[..., ::hop_length, :]
    return np.fft.rfft(frames * padded_window(n_fft, win_length, window), norm="ortho" if normalized else None).mT


def istft(z, window=None, *, n_fft, hop_length, win_length=None, center=True, normalized=False, length=None):
    window = padded_window(n_fft, win_length, window)
    frames = np.fft.irfft(z.mT, n_fft, norm="ortho" if normalized else None) * window
    covered, margin = n_fft + hop_length * (z.shape[-1] - 1), n_fft // 2 * center
    total, envelope = np.zeros((*z.shape[:-2], covered + (length or 0))), np.zeros(covered + (length or 0))
    for frame in range(z.shape[-1]):
        total[..., frame * hop_length :][..., :n_fft] += frames[..., frame, :]
        envelope[frame * hop_length :][:n_fft] += window**2
    signal = np.where(envelope > 1e-10, total / np.maximum(envelope, 1e-10), 0)
    return signal[..., margin:][..., : length or covered - 2 * margin]


def with_window(op, options):
    return lambda x, window=None: op(x, window=window, **options)


FRAMINGS = [
    ({"n_fft": 40, "hop_length": 16}, 40),
    ({"n_fft": 15, "hop_length": 4, "normalized": True}, 10),
    ({"n_fft": 8, "hop_length": 11, "center": False, "win_length": 5}, None),
    ({"n_fft": 18, "hop_length": 1}, None),
]


@pytest.mark.parametrize(("options", "width"), FRAMINGS)
def test_stft_and_istft_with_their_gradients(options, width):
    windows = [] if width is None else [draw((width,), low=0.5)]
    x = draw((2, 1, 301))
    for op, formula, given in ((bg.stft, stft, x), (bg.istft, istft, draw_complex(stft(x, **options).shape))):
        assert_near(with_window(op, options)(given, *windows), formula(*map(double, (given, *windows)), **options))
        with bg.options(eager=options is not FRAMINGS[0][0]):
            assert_gradients(with_window(op, options), partial(formula, **options), given, *windows)


@pytest.mark.parametrize("shape", [(9,), (0, 30), (7, 12)])
@pytest.mark.parametrize("pad_mode", ["reflect", "constant"])
def test_stft_of_short_signals_and_of_none(shape, pad_mode, eager):
    x = draw(shape)
    assert_near(bg.stft(x, 16, pad_mode=pad_mode), stft(double(x), n_fft=16, hop_length=4, pad_mode=pad_mode))
    assert_near(bg.stft(x, 1, hop_length=2, pad_mode=pad_mode), stft(double(x), n_fft=1, hop_length=2))


@pytest.mark.parametrize("length", [5, 90])
def test_istft_cuts_or_pads_to_a_length(length, eager):
    z = draw_complex((2, 9, 6))
    assert_near(bg.istft(z, 16, length=length), istft(double(z), n_fft=16, hop_length=4, length=length))


def test_one_program_goes_there_and_back_for_every_length():
    options = {"n_fft": 40, "hop_length": 16, "window": np.hamming(40).astype(np.float32)}

    def there_and_back(x):
        z = bg.stft(x, **options)
        return z, bg.istft(z, length=x.shape[1], **options)

    program = bg.compile(there_and_back, bg.Spec(("batch", "samples"), "float32"))
    for shape in ((1, 21), (3, 500), (0, 64)):
        x = draw(shape)
        z, back = program(x)
        assert_near(z, stft(double(x), **options))
        assert_near(back, x)
    with pytest.raises(ValueError, match="reflection needs more than"):
        program(draw((1, 20)))


def test_frames_are_never_stored_and_overlaps_divide_no_vector():
    window = bg.asarray(np.hanning(400).astype(np.float32))
    options = {"n_fft": 400, "hop_length": 160, "window": window}
    there = bg.compile(lambda x: bg.stft(x, pad_mode="constant", **options), bg.Spec(("batch", "samples"), "float32"))
    assert bg.dump(there, "kernels").count("# stored") == 1
    for code in (bg.dump(there, "llvm"), bg.dump(bg.istft(draw_complex((201, 51)), **options), "llvm")):
        assert "fmul contract" in code
        assert not any(word in code for word in ("udiv <", "urem <", "masked.gather"))


@pytest.mark.parametrize(("shape", "offset"), [((2, 19, 5), 0), ((5,), 0), ((0, 5), 0), ((19, 5), 3000)])
def test_vector_quantize_finds_the_nearest_row(shape, offset):
    x, codebook = draw(shape) + offset, np.tile(draw((37, 5), seed=1), (2, 1)) + offset
    quantized, indices = bg.realize(bg.vector_quantize(x, codebook))
    expected = np.square(double(x)[..., None, :] - codebook).sum(-1).argmin(-1)
    np.testing.assert_array_equal(indices.numpy(), expected, strict=True)
    np.testing.assert_array_equal(quantized.numpy(), codebook[expected], strict=True)


def test_finite_scalar_quantize_rounds_halves_up():
    x = np.array([[0, -0.5, 9], [-1e-9, 0.5, -0.76], [-3, np.nan, -0.75]], np.float32)
    quantized, indices = bg.finite_scalar_quantize(x, [2, 3, 5])
    np.testing.assert_array_equal(quantized, [[1, 0, 1], [-1, 1, -1], [-1, np.nan, -0.5]])
    assert indices.tolist() == [1 + 2 + 24, 4, 6]
    assert bg.finite_scalar_quantize(np.ones(2), [2, 2**62 - 1])[1].item() == 2**63 - 3


def test_quantisers_pass_gradients_straight_through_at_any_batch():
    def pulled_back(x, codebook):
        def both(x, codebook):
            return bg.vector_quantize(x, codebook)[0] + bg.finite_scalar_quantize(x, [3, 4])[0]

        return bg.vjp(both, x, codebook)[1](x)

    program = bg.compile(pulled_back, bg.Spec(("batch", 2), "float32"), bg.Spec(("rows", 2), "float32"))
    for batch in (0, 7):
        by_x, by_codebook = program(draw((batch, 2)), draw((3, 2)))
        assert (by_x.tolist(), by_codebook.tolist()) == ((2 * draw((batch, 2))).tolist(), [[0, 0]] * 3)


X, Z = draw((2, 20)), draw_complex((2, 5, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bg.fft.rfft(Z), TypeError, "fft.rfft: does not take complex64"),
        (lambda: bg.fft.fft(X, n=0), ValueError, "n must be at least 1"),
        (lambda: bg.fft.fft(X[:, :0]), ValueError, "n must be at least 1"),
        (lambda: bg.fft.irfft(Z[..., :1]), ValueError, "n must be at least 1"),
        (lambda: bg.fft.fft(X, n=2.0), TypeError, "n must be an int"),
        (lambda: bg.fft.ifft(X, axis=2), ValueError, "axis 2 is out of range"),
        (lambda: bg.fft.ifft(X, norm="none"), ValueError, "norm must be one of"),
        (lambda: bg.compile(bg.fft.fft, bg.Spec(("n",), "float32")), ValueError, "symbolic length n"),
        (lambda: bg.stft(Z, 2, hop_length=1), TypeError, "stft: does not take complex64"),
        (lambda: bg.stft(X, 8, hop_length=0), ValueError, "hop_length"),
        (lambda: bg.stft(X, 3), ValueError, "hop_length, by default n_fft // 4"),
        (lambda: bg.stft(X, 8, win_length=0), ValueError, "win_length must be from 1"),
        (lambda: bg.stft(X, 8, win_length=9), ValueError, "win_length must be from 1"),
        (lambda: bg.stft(X, 8, win_length=6, window=X[0, :5]), ValueError, "window"),
        (lambda: bg.stft(X, 8, window=X[:, :4]), ValueError, "window must be 1-d"),
        (lambda: bg.stft(X, 24, center=False), ValueError, "a frame needs n_fft = 24"),
        (lambda: bg.stft(X, 40), ValueError, "reflection needs more than"),
        (lambda: bg.stft(X, 8, pad_mode="circular"), ValueError, "pad_mode must be one of"),
        (lambda: bg.istft(Z.real, 8), TypeError, "x must be a complex tensor"),
        (lambda: bg.istft(Z, 8, window=Z[0, 0]), TypeError, "window must be real"),
        (lambda: bg.istft(Z, 12), ValueError, r"istft: x must have"),
        (lambda: bg.istft(Z[..., :0], 8), ValueError, "at least one frame"),
        (lambda: bg.istft(Z[..., :1], 8), ValueError, "length must be at least 1"),
        (lambda: bg.istft(Z, 8, length=0), ValueError, "length must be at least 1"),
        (lambda: bg.vector_quantize(X, X[:0]), ValueError, "codebook must have a row"),
        (lambda: bg.vector_quantize(X, X[0]), ValueError, "codebook must be 2-d"),
        (lambda: bg.vector_quantize(X, X[:, :3]), ValueError, "codebook must have"),
        (lambda: bg.finite_scalar_quantize(X.T, [2, 1]), ValueError, "each be at least 2"),
        (lambda: bg.finite_scalar_quantize(X.T, [2, 2**62]), ValueError, "product below"),
        (lambda: bg.finite_scalar_quantize(X.T, [2, 2, 2]), ValueError, "x must have"),
        (lambda: bg.finite_scalar_quantize(X.T, [2, 2.5]), TypeError, "must be an int"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
