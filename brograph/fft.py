"""Discrete Fourier transforms along one axis, as in the Array API. They take every length, and compute in `float32`."""

from brograph.ops.array.fourier import fft, ifft, irfft, rfft
from brograph.system.names import publish as _publish

__all__ = ["fft", "ifft", "irfft", "rfft"]
_publish(__name__, map(globals().get, __all__))
