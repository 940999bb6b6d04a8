"""Fourier transforms and mel filters. A signal's last axis holds a real number, or a complex one's parts."""

from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.registry import Call, Count, DeclinedError, Number, Scalar, ValueNeededError, converts
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import along, is_int, require_at_least, require_true


def _numbers(signal: Tensor) -> Tensor:
    if signal.ndim < 2 or signal.shape[-1] not in (1, 2):
        raise ValueError(f"the signal needs a last axis of length 1 or 2 after its own, but has shape {signal.shape}")
    if signal.dtype == bg.float64:
        raise DeclinedError("signals of float64")
    return signal[..., 0] if signal.shape[-1] == 1 else bg.complex(signal[..., 0], signal[..., 1])


def _parts(numbers: Tensor, like: Tensor) -> Tensor:
    parts = [bg.real(numbers), bg.imag(numbers)] if numbers.dtype == bg.complex64 else [numbers]
    return bg.stack(parts, axis=-1).astype(like.dtype)


def _spectrum(numbers: Tensor, like: Tensor) -> Tensor:
    """Its parts, with a tiny positive number in place of an exact zero.

    Exporters write a phase as `Atan(imag / real)`, and pick its quadrant by `imag > 0`. They count on rounding to leave
    no exact zeros, as in ONNX Runtime. With these two numbers that phase is `atan2`'s: 0 for an empty bin, and pi for a
    negative real one. Their squares are 0.
    """
    return _parts(bg.complex(bg.real(numbers) + 2.0**-96, bg.imag(numbers) + 2.0**-120), like)


def _forward(x: Tensor, length: int, axis: int, onesided: int) -> Tensor:
    if onesided and x.dtype != bg.complex64:
        return bg.fft.rfft(x, n=length, axis=axis)
    spectrum = bg.fft.fft(x, n=length, axis=axis)
    return spectrum[along(axis, slice(length // 2 + 1))] if onesided else spectrum


@converts("DFT")
def dft(
    signal: Tensor, length: Number = None, axis: Number = None, *, inverse: int = 0, onesided: int = 0, call: Call
) -> Tensor:
    x = _numbers(signal)
    if axis is None:
        axis = 1 if call.node.opset < 20 else -2
    if axis == -1 or not -signal.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is not a signal's axis in shape {signal.shape}")
    axis %= signal.ndim
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    if isinstance(length, bg.Dim):
        raise DeclinedError("a symbolic length")
    limits.require_count(length, limits.MAX_TABLE_ELEMENTS, "points")
    if inverse:
        return _parts((bg.fft.irfft if onesided else bg.fft.ifft)(x, n=length, axis=axis), signal)
    return _spectrum(_forward(x, length, axis, onesided), signal)


@converts("STFT")
def stft(
    signal: Tensor, step: Count, window: Tensor | None = None, length: Scalar = None, *, onesided: int = 1
) -> Tensor:
    # ONNX Runtime also takes a batch of real signals with no axis for the parts.
    x = _numbers(signal[..., None] if signal.ndim == 2 else signal)
    if isinstance(length, Tensor):
        if window is None:
            raise ValueNeededError("the length of its frames must be a constant, or be that of a window")
        require_true(length == window.size, "the window must be as long as a frame")
        length = None
    if length is None or is_int(length, 0):
        length = x.shape[1] if window is None else window.size
    if isinstance(length, bg.Dim):
        raise DeclinedError("frames of a symbolic length")
    require_at_least(step, 1, f"the step must be positive, but got {step}")
    limits.require_count(length, limits.MAX_TABLE_ELEMENTS, "points")
    if onesided and x.dtype != bg.complex64 and isinstance(step, int):
        return _spectrum(bg.stft(x, length, hop_length=step, window=window, center=False).mT, signal)
    starts = bg.arange((x.shape[1] - length) // step + 1) * step
    frames = bg.take(x, starts[:, None] + bg.arange(length), axis=1)
    return _spectrum(_forward(frames if window is None else frames * window, length, 2, onesided), signal)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Count, length: Count, rate: Scalar, lowest: Scalar, highest: Scalar, *, output_datatype: int = 1
) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    given, bins = (bands, length, rate, lowest, highest), length // 2 + 1
    xp: Any = np if all(isinstance(each, int | float) for each in given) else bg
    count, size, hertz, low, high = (xp.asarray(each, dtype="float64") for each in given)
    fits = (count >= 1) & (size >= 1) & (hertz >= 1) & (low >= 0) & (low <= high) & (high <= hertz / 2)
    require_true(bg.asarray(fits), "cannot fit its bands: it needs some, and edges in order from 0 to half the rate")
    if xp is np:
        limits.require_count(bins * bands, limits.MAX_TABLE_ELEMENTS, "weights")
    # Mels are a multiple of log(1 + hertz / 700). As in ONNX, the last corner is one step short of the top.
    first, last = xp.log1p(low / 700), xp.log1p(high / 700)
    pitches = xp.arange(bands + 2, dtype="float64") * ((last - first) / (count + 2)) + first
    corners = (size + 1) * 700 * xp.expm1(pitches) // hertz
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = xp.arange(bins, dtype="float64")[:, None] - peak
    slopes = abs(offsets) / xp.maximum(xp.where(offsets < 0, peak - left, right - peak), 1)
    return bg.asarray(xp.maximum(1 - slopes, 0), dtype=dtype_of(output_datatype))
