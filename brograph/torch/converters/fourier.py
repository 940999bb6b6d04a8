"""Fourier transforms over any axes."""

import math
from collections.abc import Sequence
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.registry import converts


def _normalised(y: Tensor, lengths: Sequence[Any], normalisation: int) -> Tensor:
    """It divides by nothing, by the root of the size, or by the size."""
    return y * math.prod(lengths) ** (-normalisation / 2) if normalisation else y


def _along_each(x: Tensor, dims: Sequence[int], forward: bool) -> Tensor:
    for dim in dims:
        x = bg.fft.fft(x, axis=dim) if forward else bg.fft.ifft(x, axis=dim, norm="forward")
    return x


@converts("_fft_c2c")
def complex_to_complex(x: Tensor, dims: Sequence[int], normalisation: int, forward: bool) -> Tensor:
    return _normalised(_along_each(x, dims, forward), [x.shape[dim] for dim in dims], normalisation)


@converts("_fft_r2c")
def real_to_complex(x: Tensor, dims: Sequence[int], normalisation: int, onesided: bool) -> Tensor:
    y = (bg.fft.rfft if onesided else bg.fft.fft)(x, axis=dims[-1])
    return _normalised(_along_each(y, dims[:-1], True), [x.shape[dim] for dim in dims], normalisation)


@converts("_fft_c2r")
def complex_to_real(x: Tensor, dims: Sequence[int], normalisation: int, length: Any) -> Tensor:
    y = bg.fft.irfft(_along_each(x, dims[:-1], False), n=length, axis=dims[-1], norm="forward")
    return _normalised(y, [y.shape[dim] for dim in dims], normalisation)
