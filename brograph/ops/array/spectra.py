"""The transforms along several axes and those of Hermitian signals, and the order and frequencies of bins."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from brograph.ir import build, dtypes
from brograph.ir.node import full
from brograph.ir.primitives import leaves
from brograph.ir.requirements import require_at_most
from brograph.ops.array.arranging import roll
from brograph.ops.array.complex import conj
from brograph.ops.array.fourier import NORMS, fft, ifft, irfft, rfft
from brograph.ops.support.arguments import (
    Axes,
    DTypeLike,
    LengthLike,
    as_axes,
    as_dtype,
    as_length,
    as_sequence,
    refusing_as,
    require_choice,
)
from brograph.ops.support.operands import TensorLike, as_node, parameter, rounded
from brograph.tensor.devices import require_cpu
from brograph.tensor.dim import wrap_length
from brograph.tensor.tensor import Tensor

_Lengths = Sequence[LengthLike] | None
_Step = Callable[..., Tensor]


def _along_each(op: str, x: TensorLike, s: _Lengths, axes: Axes, norm: str, others: _Step, last: _Step) -> Tensor:
    result = Tensor(as_node(op, x))
    require_choice(op, "norm", norm, NORMS)
    sizes: Any = None if s is None else as_sequence(s)
    chosen = as_axes(op, range(-len(sizes), 0) if axes is None and s is not None else axes, result.ndim)
    if sizes is not None and len(sizes) != len(chosen):
        raise ValueError(f"{op}: s and axes must be equally long, but got {s} and {axes}")
    if not chosen and last is not others:
        raise ValueError(f"{op}: needs an axis to transform")
    steps = []
    for axis, size in zip(chosen, sizes or [None] * len(chosen), strict=True):
        n = wrap_length(result._node.shape[axis]) if isinstance(size, int) and size == -1 else size
        steps.append(functools.partial(last if axis == chosen[-1] else others, n=n, axis=axis, norm=norm))
    with refusing_as(op):
        # A real signal is transformed first, and made last.
        for step in steps if last is irfft else steps[::-1]:
            result = step(result)
    return result if chosen else rounded(result._node, dtypes.complex64)


def fftn(x: TensorLike, /, *, s: _Lengths = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """`fft` along each of `axes`, with the lengths `s`, where -1 is the axis's own.

    By default the axes are the last `len(s)`, or else all.
    """
    return _along_each("fft.fftn", x, s, axes, norm, fft, fft)


def ifftn(x: TensorLike, /, *, s: _Lengths = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _along_each("fft.ifftn", x, s, axes, norm, ifft, ifft)


def rfftn(x: TensorLike, /, *, s: _Lengths = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """`fftn` of a real `x`, with half the bins of the last of `axes`, as in `rfft`."""
    return _along_each("fft.rfftn", x, s, axes, norm, fft, rfft)


def irfftn(x: TensorLike, /, *, s: _Lengths = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _along_each("fft.irfftn", x, s, axes, norm, ifft, irfft)


def _opposite(op: str, norm: str) -> str:
    require_choice(op, "norm", norm, NORMS)
    return {"backward": "forward", "forward": "backward"}.get(norm, norm)


def hfft(x: TensorLike, /, *, n: LengthLike | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The real `fft` of a signal of length `n` with Hermitian symmetry, of which `x` is the first half."""
    norm = _opposite("fft.hfft", norm)
    with refusing_as("fft.hfft"):
        return irfft(conj(x), n=n, axis=axis, norm=norm)


def ihfft(x: TensorLike, /, *, n: LengthLike | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `hfft`."""
    norm = _opposite("fft.ihfft", norm)
    with refusing_as("fft.ihfft"):
        return conj(rfft(x, n=n, axis=axis, norm=norm))


def _frequencies(
    op: str, n: LengthLike, d: float, dtype: DTypeLike | None, device: str | None, is_real: bool
) -> Tensor:
    require_cpu(op, device)
    length, chosen = as_length(op, "n", n), as_dtype(op, dtype, dtypes.float32)
    require_at_most(1, length, f"{op}: n must be at least 1, but got {length}")
    if chosen not in dtypes.FLOATS:
        raise TypeError(f"{op}: dtype must be a float, but got {chosen}")
    bins = leaves.iota(length=length // 2 + 1 if is_real else length)
    bins = bins if is_real else build.where(bins < (length + 1) // 2, bins, bins - length)
    duration = full(length, (), dtypes.float64) * parameter(op, "d", d, dtypes.float64)
    return rounded(build.convert(bins, dtypes.float64) / duration, chosen)


def fftfreq(n: LengthLike, /, *, d: float = 1.0, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """The frequency of each bin of an `fft` of `n` samples that lie `d` apart: 0, the positive, and the negative."""
    return _frequencies("fft.fftfreq", n, d, dtype, device, is_real=False)


def rfftfreq(n: LengthLike, /, *, d: float = 1.0, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """The frequency of each bin of an `rfft` of `n` samples that lie `d` apart."""
    return _frequencies("fft.rfftfreq", n, d, dtype, device, is_real=True)


def _shifted(op: str, x: TensorLike, axes: Axes, sign: int) -> Tensor:
    node = as_node(op, x)
    chosen = as_axes(op, axes, node.ndim)
    shifts = [wrap_length(sign * (node.shape[axis] // 2)) for axis in chosen]
    return roll(Tensor(node), shifts, axis=chosen) if chosen else Tensor(node)


def fftshift(x: TensorLike, /, *, axes: Axes = None) -> Tensor:
    """Rolls `axes`, by default all, so that the frequencies ascend, with 0 in the middle."""
    return _shifted("fft.fftshift", x, axes, 1)


def ifftshift(x: TensorLike, /, *, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("fft.ifftshift", x, axes, -1)
