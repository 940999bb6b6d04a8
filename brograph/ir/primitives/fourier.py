"""The discrete Fourier transform, of lengths that fit a core's cache. `ops.fourier` composes longer ones from it."""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Array, Backward, Float, Kind, Node, Primitive
from brograph.ir.primitives.rules import as_more_rows, each_operand, expect, expect_dtype
from brograph.system.interrupts import uninterrupted

# The kernel holds so many complex points for each vector lane: half a megabyte with 16 lanes.
MAX_POINTS = 4096
ODD_RADICES = (3, 5, 7, 11, 13)
# The operand and the result are each `(outer, length, lines)` or `(outer, lines, length)`, by the transform's axis.
ACROSS, ALONG = 1, 2


class Fourier(NamedTuple):
    """`y[k] = scale * sum(x[j] * exp(-2 pi i j k / length))`, with the other sign if `inverse`.

    If `real`, the length is even. The transform then takes reals and gives the bins up to `length / 2`. Its inverse
    takes those bins and gives the real part of their sum, with none counted twice, so each is the other's gradient.
    """

    length: int
    real: bool
    inverse: bool
    scale: Float
    axis: int
    result_axis: int

    @property
    def points(self) -> int:
        """The length of the complex transform that does the work. Reals go through it in pairs."""
        return self.length // 2 if self.real else self.length

    @property
    def takes(self) -> tuple[int, DType]:
        if not self.real:
            return self.length, dtypes.complex64
        return (self.points + 1, dtypes.complex64) if self.inverse else (self.length, dtypes.float32)

    @property
    def gives(self) -> tuple[int, DType]:
        return self.adjoint().takes

    def adjoint(self) -> "Fourier":
        return self._replace(inverse=not self.inverse, axis=self.result_axis, result_axis=self.axis)


def has_small_factors(points: int) -> bool:
    for radix in (2, *ODD_RADICES):
        while points % radix == 0:
            points //= radix
    return points == 1


def convolution_points(points: int) -> int:
    """A quick length for the circular convolution that Bluestein's algorithm makes of a transform."""
    return min(odd << (-(-(2 * points - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))


def fits_kernel(points: int) -> bool:
    return (points if has_small_factors(points) else convolution_points(points)) <= MAX_POINTS


def roots_of_unity(powers: Array, order: int, inverse: bool) -> Array:
    """`exp(-2 pi i * powers / order)` or its conjugate, as `complex128`."""
    return np.exp((powers % order) * ((2j if inverse else -2j) * np.pi / order))


@functools.cache
@uninterrupted()
def _numpy_fft() -> ModuleType:
    """NumPy imports it when it is first named."""
    return np.fft


def bluestein(points: int, inverse: bool) -> tuple[Array, Array]:
    """A transform is `chirp * (the convolution of x * chirp with a filter)`. Gives the chirp and the filter's spectrum.

    The filter is symmetric, so its spectrum is the same in both directions. It has been divided by its length.
    """
    chirp = roots_of_unity(np.arange(points) ** 2, 2 * points, inverse)
    taps = np.zeros(convolution_points(points), np.complex128)
    taps[:points] = taps[-np.arange(points)] = chirp.conj()
    return chirp, _numpy_fft().fft(taps, norm="forward")


def _fourier_type(attributes: Fourier, x: Node) -> tuple[Shape, DType]:
    length, real, _, _, axis, result_axis = attributes
    is_possible = length >= 1 and not (real and length % 2) and fits_kernel(attributes.points)
    expect(is_possible and {axis, result_axis} <= {ACROSS, ALONG}, "fourier", f"cannot take {attributes}", x)
    (taken, taken_dtype), (given, dtype) = attributes.takes, attributes.gives
    expect_dtype("fourier", [taken_dtype], x)
    expect(x.ndim == 3 and x.shape[axis] == taken, "fourier", f"needs three axes, and {taken} along axis {axis}", x)
    lines = x.shape[ACROSS + ALONG - axis]
    return (x.shape[0], lines, given) if result_axis == ALONG else (x.shape[0], given, lines), dtype


def _fourier(attributes: Fourier, x: Array) -> Array:
    length, real, inverse, scale, axis, result_axis = attributes
    wide = np.moveaxis(x, axis, -1).astype(np.complex128)
    if inverse and real:
        wide.imag[..., [0, -1]] = 0
    whole = _numpy_fft().ifft(wide, length, norm="forward") if inverse else _numpy_fft().fft(wide)
    kept = whole if not real else whole.real if inverse else whole[..., : length // 2 + 1]
    return np.moveaxis(kept * scale, -1, result_axis)


def _gradient(step: Backward) -> Node:
    return fourier.make((step.cotangent,), step.attributes.adjoint())


def _samples(draw: Any) -> list[Node]:
    transforms = [
        Fourier(34, True, False, Float(0.25), ALONG, ACROSS),
        Fourier(12, True, True, Float(1), ACROSS, ALONG),
        Fourier(20, False, False, Float(0.5), ALONG, ALONG),
    ]

    def operand(transform: Fourier) -> Node:
        count, dtype = transform.takes
        return draw((2, 19, count) if transform.axis == ALONG else (2, count, 19), dtype)

    return [fourier.make((operand(each),), each) for each in transforms]


def _flops(node: Node) -> Length:
    """The customary `5 n log2(n)` for each complex transform, whatever its factors are."""
    points = node.attributes.points
    return round(5 * points * math.log2(points)) * (node.size // node.attributes.gives[0])


fourier: Primitive = Primitive(
    "fourier",
    Kind.KERNEL,
    _fourier_type,
    _fourier,
    Fourier,
    _samples,
    gradient=each_operand(_gradient),
    batch=as_more_rows(),
    flops=_flops,
    computes_operands=True,
)
