"""Discrete Fourier transforms, as in the Array API. They take every length, and compute in `float32`."""

from brograph.ops.array.fourier import fft, ifft, irfft, rfft
from brograph.ops.array.spectra import fftfreq, fftn, fftshift, hfft, ifftn, ifftshift, ihfft, irfftn, rfftfreq, rfftn
from brograph.system.names import publish as _publish

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]
_publish(__name__, map(globals().get, __all__))
