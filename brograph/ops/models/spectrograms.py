"""The short-time Fourier transform and its inverse."""

from typing import NamedTuple

from brograph.ir import build, dtypes
from brograph.ir.lengths import Length, product
from brograph.ir.node import Float, Node, full
from brograph.ir.primitives.convolutions.windows import Windows, overlap_add, windows
from brograph.ir.primitives.fourier import ACROSS, ALONG, Fourier
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import span
from brograph.ops.array.fourier import as_transform_length, transformed, with_conjugates
from brograph.ops.support.arguments import LengthLike, as_int, as_length, require_choice
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, require_rank
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor

# Below this, the windows have left nothing of a sample to recover.
_MIN_ENVELOPE = 1e-10


class _Framing(NamedTuple):
    size: int
    hop: int
    # Padded to `size`. None is all ones.
    window: Node | None

    def windowed(self, frames: Node) -> Node:
        return frames if self.window is None else frames * build.reshape(self.window, (1, 1, self.size))

    @property
    def view(self) -> Windows:
        """The frames of `(signals, samples)`."""
        return Windows(1, self.size, self.hop, 1)


def _framing(op: str, n_fft: int, hop_length: int | None, win_length: int | None, window: TensorLike) -> _Framing:
    size = as_transform_length(op, "n_fft", as_length(op, "n_fft", n_fft))
    hop = size // 4 if hop_length is None else as_int(op, "hop_length", hop_length)
    require_at_most(1, hop, f"{op}: hop_length, by default n_fft // 4, must be at least 1, but got {hop}")
    weights = None if window is None else as_node(op, window)
    if weights is not None and weights.dtype == dtypes.complex64:
        raise TypeError(f"{op}: window must be real, but got complex64")
    if weights is not None and weights.ndim != 1:
        raise ValueError(f"{op}: window must be 1-d, but got shape {weights.shape}")
    default = size if weights is None else weights.size
    width = default if win_length is None else as_length(op, "win_length", win_length)
    for small, large in ((1, width), (width, size)):
        require_at_most(small, large, f"{op}: win_length must be from 1 to n_fft = {size}, but got {width}")
    if weights is None and width == size:
        return _Framing(size, hop, None)
    weights = full(1, (width,), dtypes.float32) if weights is None else shaped_as(op, "window", weights, (width,))
    before = (size - width) // 2
    return _Framing(size, hop, build.pad(build.convert(weights, dtypes.float32), 0, before, size - width - before))


def _reflected(signals: Node, margin: int) -> Node:
    """Only the margins are gathered, so the transform reads the rest in place, and its gradient scatters little."""
    length = signals.shape[1]
    require_at_most(
        margin + 1, length, f"stft: reflection needs more than n_fft // 2 = {margin} samples, but got {length}"
    )
    steps = build.positions((margin,), 0)
    return build.concat([select(signals, margin - steps, 1), signals, select(signals, -steps + (length - 2), 1)], 1)


def stft(
    x: TensorLike,
    n_fft: int,
    *,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TensorLike = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
) -> Tensor:
    """The short-time Fourier transform of real signals: `(..., samples)` to complex `(..., n_fft // 2 + 1, frames)`.

    Frame `f` is the `n_fft` samples from `f * hop_length` on, times the window, through `fft.rfft`. Only whole frames
    count. `hop_length` defaults to `n_fft // 4`. `window` has `win_length` values, by default all ones, and is padded
    on both sides with zeros to `n_fft`. With `center`, `x` is first padded by `n_fft // 2` on both sides, by
    `pad_mode` `"reflect"` or `"constant"`. `normalized` divides the result by `sqrt(n_fft)`.
    """
    node = as_node("stft", x)
    require_rank("stft", "x", node, 1)
    require_choice("stft", "pad_mode", pad_mode, ("reflect", "constant"))
    framing = _framing("stft", n_fft, hop_length, win_length, window)
    size, leading = framing.size, node.shape[:-1]
    signals = build.reshape(build.convert(node, dtypes.float32), (product(leading), node.shape[-1]))
    if center:
        margin = size // 2
        signals = _reflected(signals, margin) if pad_mode == "reflect" else build.pad(signals, 1, margin, margin)
    padded = signals.shape[1]
    require_at_most(
        size, padded, f"stft: a frame needs n_fft = {size} samples, but with any padding there are {padded}"
    )
    frames = framing.windowed(windows.make((signals,), framing.view))
    bins = transformed(frames, Fourier(size, True, False, Float(size**-0.5 if normalized else 1), ALONG, ACROSS))
    return Tensor(build.reshape(bins, (*leading, *bins.shape[1:])))


def istft(
    x: TensorLike,
    n_fft: int,
    *,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TensorLike = None,
    center: bool = True,
    normalized: bool = False,
    length: LengthLike | None = None,
) -> Tensor:
    """The inverse of `stft`, with the same options: complex `(..., n_fft // 2 + 1, frames)` to `(..., length)`.

    Each frame goes through `fft.irfft` and the window. The frames are added up where they overlap, and each sample is
    divided by the sum of the squared windows there. Where that is at most 1e-10, the sample is 0. With `center`,
    `n_fft // 2` samples are dropped from each end. A `length` moves the far end instead, and pads with zeros.
    """
    node = as_node("istft", x)
    if node.dtype != dtypes.complex64:
        raise TypeError(f"istft: x must be a complex tensor, but got {node.dtype}")
    require_rank("istft", "x", node, 2)
    framing = _framing("istft", n_fft, hop_length, win_length, window)
    size, leading, count = framing.size, node.shape[:-2], node.shape[-1]
    node = shaped_as("istft", "x", node, (*leading, size // 2 + 1, count))
    require_at_most(1, count, f"istft: needs at least one frame, but got shape {node.shape}")
    covered, margin = size + framing.hop * (count - 1), size // 2 if center else 0
    kept: Length = covered - 2 * margin if length is None else as_length("istft", "length", length)
    require_at_most(1, kept, f"istft: the result's length must be at least 1, but it is {kept}")

    def added_up(frames: Node) -> Node:
        return span(overlap_add(framing.windowed(frames), framing.view, covered), 1, margin, kept)

    bins = with_conjugates(build.reshape(node, (product(leading), *node.shape[-2:])), ACROSS, size)
    samples = added_up(
        transformed(bins, Fourier(size, True, True, Float(size ** (-0.5 if normalized else -1)), ACROSS, ALONG))
    )
    envelope = added_up(build.broadcast(framing.windowed(full(1, (1, 1, size), dtypes.float32)), (1, count, size)))
    is_lost = envelope <= _MIN_ENVELOPE
    signals = build.where(is_lost, 0, samples / build.where(is_lost, 1, envelope))
    return Tensor(build.reshape(signals, (*leading, kept)))
