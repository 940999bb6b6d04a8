"""Discrete Fourier transforms along one axis, as in the Array API. They take every length, and compute in `float32`."""

from brograph.ops.array.fourier import fft, ifft, irfft, rfft

__all__ = ["fft", "ifft", "irfft", "rfft"]
