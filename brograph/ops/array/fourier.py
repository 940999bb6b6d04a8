"""Discrete Fourier transforms of any length. What the kernel cannot hold is composed from shorter transforms."""

import functools
import math

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.buffer import Buffer
from brograph.ir.lengths import Length, product
from brograph.ir.node import Array, Float, Node, elementwise
from brograph.ir.primitives.complex import complex_, parts
from brograph.ir.primitives.complex_functions import multiply
from brograph.ir.primitives.elementwise import copy
from brograph.ir.primitives.fourier import (
    ACROSS,
    ALONG,
    Fourier,
    bluestein,
    fits_kernel,
    fourier,
    has_small_factors,
    roots_of_unity,
)
from brograph.ir.primitives.views import replace_axis
from brograph.ir.sliding import span
from brograph.ops.support.arguments import LengthLike, as_axis, as_length, require_choice
from brograph.ops.support.operands import TensorLike, as_node
from brograph.tensor.tensor import Tensor, constant_node

# The kernel has a line in each vector lane. With fewer lines than this, a long one is better cut into many.
_FEW_LINES = 4
_MIN_SPLIT_LENGTH = 1024
# The power of the length that a forward transform is divided by. The inverse is divided by the rest.
_FORWARD_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
NORMS = tuple(_FORWARD_POWERS)


def transformed(x: Node, transform: Fourier) -> Node:
    """What the primitive would give if it took every length, odd ones of real transforms too."""
    length, real, inverse, _, axis, result_axis = transform
    lines = x.shape[ACROSS + ALONG - axis]
    if ACROSS in (axis, result_axis) and _are_few(lines) and x.shape[0] != 1:
        # The outer axis has to fill the lanes.
        rows = build.reshape(build.move_axis(x, axis, -1), (1, x.shape[0] * lines, x.shape[axis]))
        result = transformed(rows, transform._replace(axis=ALONG, result_axis=ALONG))
        return build.move_axis(build.reshape(result, (x.shape[0], lines, result.shape[-1])), -1, result_axis)
    fits = not (real and length % 2) and fits_kernel(transform.points)
    if fits and not (_are_few(lines) and length >= _MIN_SPLIT_LENGTH and has_small_factors(length)):
        return fourier.make((x,), transform)
    if real and inverse:
        return parts(transformed(span(x, axis, 0, length), transform._replace(real=False)))[0]
    if real:
        bins = transformed(build.convert(x, dtypes.complex64), transform._replace(real=False))
        return build.narrow(bins, result_axis, 0, length // 2 + 1)
    rows = build.reshape(build.move_axis(x, axis, -1), (x.shape[0] * lines, length))
    factor = _first_factor(length)
    result = _as_convolution(rows, transform) if factor is None else _in_two_steps(rows, factor, transform)
    return build.move_axis(build.reshape(result, (x.shape[0], lines, length)), -1, result_axis)


def _are_few(lines: Length) -> bool:
    return lengths.at_most(lines, _FEW_LINES)


def _first_factor(length: int) -> int | None:
    """The most even way to split `length` so that the kernel takes the one factor and can get through the other."""
    for factor in range(math.isqrt(length), 1, -1):
        rest, left = divmod(length, factor)
        if not left and fits_kernel(factor) and (fits_kernel(rest) or has_small_factors(rest)):
            return factor
    return None


def _in_two_steps(rows: Node, first: int, transform: Fourier) -> Node:
    """Cooley and Tukey's split: each row is a matrix, whose columns are transformed and then its rows."""
    second = transform.length // first
    columns = transform._replace(length=first, scale=Float(1), axis=ACROSS, result_axis=ACROSS)
    half_done = transformed(build.reshape(rows, (rows.shape[0], first, second)), columns)
    turned = _times(half_done, _twiddles(first, second, transform.inverse))
    return transformed(turned, transform._replace(length=second, axis=ALONG, result_axis=ACROSS))


def _as_convolution(rows: Node, transform: Fourier) -> Node:
    """Bluestein's algorithm, for a length with a large prime factor."""
    chirp, spectrum = _chirp_and_spectrum(transform.length, transform.inverse)
    forward = Fourier(spectrum.shape[0], False, False, Float(1), ALONG, ALONG)
    padded = span(_times(build.reshape(rows, (1, *rows.shape)), chirp), ALONG, 0, forward.length)
    filtered = _times(transformed(padded, forward), spectrum)
    convolved = transformed(filtered, forward._replace(inverse=True, scale=transform.scale))
    return _times(build.narrow(convolved, ALONG, 0, transform.length), chirp)


def _times(z: Node, table: Buffer) -> Node:
    return multiply(z, build.broadcast(constant_node(table), z.shape))


def _table(values: Array) -> Buffer:
    return Buffer(values.astype(dtypes.complex64))


# Equal transforms share their tables, in one program and from one call to the next.
@functools.lru_cache(maxsize=8)
def _twiddles(first: int, second: int, inverse: bool) -> Buffer:
    return _table(roots_of_unity(np.outer(np.arange(first), np.arange(second)), first * second, inverse))


@functools.lru_cache(maxsize=4)
def _chirp_and_spectrum(length: int, inverse: bool) -> tuple[Buffer, ...]:
    return tuple(map(_table, bluestein(length, inverse)))


def with_conjugates(bins: Node, axis: int, length: int) -> Node:
    """Doubles each bin of a real signal that also stands for its conjugate. The others lose their imaginary parts."""
    re, im = parts(bins)
    number = build.positions(bins.shape, axis)
    is_alone = elementwise("equal", number, 0) | elementwise("equal", number + number, length)
    # A stored line, since comparing 64-bit positions for each bin would take a third of the transform's time.
    counts = build.broadcast(copy(2 - build.convert(is_alone, dtypes.float32)), bins.shape)
    return complex_(re * counts, build.where(counts < 2, 0, im + im))


def as_transform_length(op: str, name: str, length: Length) -> int:
    if not isinstance(length, int):
        raise ValueError(f"{op}: {name} must be known when compiling, but it is the symbolic length {length}")
    if length < 1:
        raise ValueError(f"{op}: {name} must be at least 1, but got {length}")
    return length


def _fft(op: str, x: TensorLike, n: LengthLike | None, axis: int, norm: str, real: bool, inverse: bool) -> Tensor:
    node = as_node(op, x)
    axis = as_axis(op, axis, node.ndim)
    require_choice(op, "norm", norm, NORMS)
    takes_bins = real and inverse
    default = 2 * (node.shape[axis] - 1) if takes_bins else node.shape[axis]
    length = as_transform_length(op, "the length n", default if n is None else as_length(op, "n", n))
    scale = Float(length ** -(1 - _FORWARD_POWERS[norm] if inverse else _FORWARD_POWERS[norm]))
    before, after = product(node.shape[:axis]), product(node.shape[axis + 1 :])
    layout = ALONG if after == 1 else ACROSS
    transform = Fourier(length, real, inverse, scale, layout, layout)
    count, dtype = transform.takes
    fitted = span(build.convert(node, dtype), axis, 0, count)
    if takes_bins:
        fitted = with_conjugates(fitted, axis, length)
    lines = build.reshape(fitted, (1, before, count) if layout == ALONG else (before, count, after))
    return Tensor(build.reshape(transformed(lines, transform), replace_axis(node.shape, axis, transform.gives[0])))


def fft(x: TensorLike, /, *, n: LengthLike | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The discrete Fourier transform along `axis`: `y[k] = sum(x[j] * exp(-2 pi i j k / n))`, as `complex64`.

    `x` is real or complex. It is first cut, or padded with zeros at the end, to `n`, which defaults to its length and
    may be any number from 1 on, but not a symbolic one. `norm` says what is divided by `n`: the inverse
    (`"backward"`), this transform (`"forward"`), or both by `sqrt(n)` (`"ortho"`).
    """
    return _fft("fft.fft", x, n, axis, norm, real=False, inverse=False)


def ifft(x: TensorLike, /, *, n: LengthLike | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `fft`, with the same options: `y[j] = sum(x[k] * exp(2 pi i j k / n)) / n` by default."""
    return _fft("fft.ifft", x, n, axis, norm, real=False, inverse=True)


def rfft(x: TensorLike, /, *, n: LengthLike | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """Bins `0` to `n // 2` of the `fft` of a real `x`. The other bins are their conjugates."""
    return _fft("fft.rfft", x, n, axis, norm, real=True, inverse=False)


def irfft(x: TensorLike, /, *, n: LengthLike | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `rfft`: `n` values as `float32`, by default `2 * (bins - 1)`.

    `x` is first cut or padded to `n // 2 + 1` bins. The imaginary part of bin 0 is ignored, and so is that of bin
    `n / 2` for an even `n`.
    """
    return _fft("fft.irfft", x, n, axis, norm, real=True, inverse=True)
