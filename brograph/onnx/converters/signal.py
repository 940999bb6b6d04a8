"""Fourier transforms and mel filters. A signal's last axis holds a real number, or a complex one's parts."""

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.registry import Call, DeclinedError, Number, converts
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import along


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
    signal: Tensor, step: Number, window: Tensor | None = None, length: Number = None, *, onesided: int = 1
) -> Tensor:
    # ONNX Runtime also takes a batch of real signals with no axis for the parts.
    x = _numbers(signal[..., None] if signal.ndim == 2 else signal)
    length = length or (x.shape[1] if window is None else window.size)
    if isinstance(length, bg.Dim) or isinstance(step, bg.Dim):
        raise DeclinedError("frames of a symbolic length or step")
    limits.require_count(length, limits.MAX_TABLE_ELEMENTS, "points")
    if onesided and x.dtype != bg.complex64:
        return _spectrum(bg.stft(x, length, hop_length=step, window=window, center=False).mT, signal)
    starts = bg.arange((x.shape[1] - length) // step + 1) * step
    frames = bg.take(x, starts[:, None] + bg.arange(length), axis=1)
    return _spectrum(_forward(frames if window is None else frames * window, length, 2, onesided), signal)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Number, length: Number, rate: Number, lowest: Number, highest: Number, *, output_datatype: int = 1
) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    bins = length // 2 + 1
    if min(bands, length, rate) < 1 or not 0 <= lowest <= highest <= rate / 2:
        raise ValueError(f"cannot fit {bands} bands from {lowest} to {highest} Hz to {bins} bins at {rate} Hz")
    limits.require_count(bins * bands, limits.MAX_TABLE_ELEMENTS, "weights")
    # Mels are a multiple of log(1 + hertz / 700). As in ONNX, the last corner is one step short of the top.
    pitches = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(pitches) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = np.arange(bins)[:, None] - peak
    slopes = np.abs(offsets) / np.maximum(np.where(offsets < 0, peak - left, right - peak), 1)
    return bg.asarray(np.maximum(1 - slopes, 0), dtype=dtype_of(output_datatype))
