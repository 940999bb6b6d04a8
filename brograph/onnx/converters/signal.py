"""The short-time Fourier transform, as a product of the frames with a matrix. Frames are short, so that is fast."""

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import DeclinedError, Number, converts
from brograph.onnx.values import widened

_LONGEST_FRAME = 4096


@converts("STFT")
def stft(
    signal: Tensor, step: Number, window: Tensor | None = None, length: Number = None, *, onesided: int = 1
) -> Tensor:
    length = length or (signal.shape[1] if window is None else window.size)
    if signal.shape[-1] != 1 or length > _LONGEST_FRAME:
        raise DeclinedError(f"complex signals or frames of more than {_LONGEST_FRAME}")
    starts = bg.arange((signal.shape[1] - length) // step + 1) * step
    frames = bg.take(widened(signal)[..., 0], starts[:, None] + bg.arange(length), axis=1)
    bins = length // 2 + 1 if onesided else length
    angles = np.outer(np.arange(length), np.arange(bins)) % length * (-2 * np.pi / length)
    basis = bg.asarray(np.stack([np.cos(angles), np.sin(angles)], -1).reshape(length, -1), dtype=frames.dtype)
    spectra = (frames if window is None else frames * window) @ basis
    return spectra.reshape((*frames.shape[:2], bins, 2)).astype(signal.dtype)
