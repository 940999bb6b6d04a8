"""Convolutional layers. Each starts from the distribution that PyTorch's does."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from brograph.ir.sliding import Slide
from brograph.nn.module import Module
from brograph.nn.parameters import as_size, parameter, uniform, value_of
from brograph.ops.layers.convolutions import conv_slides, conv_transpose1d, conv_transpose2d, convolved
from brograph.ops.layers.spatial import pad
from brograph.ops.support.arguments import DTypeLike, require_choice
from brograph.ops.support.images import PerAxis, batched, ints_per_axis
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.dim import wrap_length
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor


def _channels(layer: str, inputs: int, outputs: int, groups: int) -> tuple[int, int, int]:
    sizes = (
        as_size(layer, "in_channels", inputs),
        as_size(layer, "out_channels", outputs),
        as_size(layer, "groups", groups),
    )
    if inputs % groups or outputs % groups:
        raise ValueError(f"{layer}: groups must divide {inputs} and {outputs} channels, but got {groups}")
    return sizes


def _parameters(
    layer: str, shape: tuple[int, ...], biases: int | None, dtype: DTypeLike | None
) -> tuple[State, State | None]:
    bound = math.prod(shape[1:]) ** -0.5
    weight = parameter(layer, uniform(shape, bound), dtype)
    return weight, None if biases is None else parameter(layer, uniform((biases,), bound), dtype)


class _Convolution(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = f"Conv{self._rank}d"
        self.in_channels, self.out_channels, self.groups = _channels(name, in_channels, out_channels, groups)
        require_choice(name, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        self.padding_mode = padding_mode
        self.kernel_size = tuple(ints_per_axis(name, "kernel_size", kernel_size, self._rank))
        slides = conv_slides(name, self.kernel_size, stride, padding, dilation)
        self.stride = tuple(slide.stride for slide in slides)
        self.dilation = tuple(slide.dilation for slide in slides)
        self.padding = (
            padding if isinstance(padding, str) else tuple(ints_per_axis(name, "padding", padding, self._rank, least=0))
        )
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = _parameters(name, shape, out_channels if bias else None, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        name = f"Conv{self._rank}d"
        node = float_node(name, "x", x)
        slides = conv_slides(name, self.kernel_size, self.stride, self.padding, self.dilation)
        if self.padding_mode != "zeros":
            batched(name, node, self._rank)
            widths = [wrap_length(width) for slide in reversed(slides) for width in (slide.before, slide.after)]
            node = pad(Tensor(node), widths, mode=self.padding_mode)._node
            slides = [Slide(slide.size, slide.stride, slide.dilation) for slide in slides]
        return convolved(name, node, self.weight.value._node, value_of(self.bias), slides, self.groups)


class Conv1d(_Convolution):
    """`conv1d` with a `weight` of `(out_channels, in_channels / groups, k)`."""

    _rank = 1


class Conv2d(_Convolution):
    """`conv2d` with a `weight` of `(out_channels, in_channels / groups, kh, kw)`."""

    _rank = 2


class _Transposed(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        name, rank = f"ConvTranspose{self._rank}d", self._rank
        self.in_channels, self.out_channels, self.groups = _channels(name, in_channels, out_channels, groups)
        require_choice(name, "padding_mode", padding_mode, ("zeros",))
        self.kernel_size = tuple(ints_per_axis(name, "kernel_size", kernel_size, rank))
        self.stride = tuple(ints_per_axis(name, "stride", stride, rank))
        self.dilation = tuple(ints_per_axis(name, "dilation", dilation, rank))
        self.padding = tuple(ints_per_axis(name, "padding", padding, rank, least=0))
        self.output_padding = tuple(ints_per_axis(name, "output_padding", output_padding, rank, least=0))
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self.weight, self.bias = _parameters(name, shape, out_channels if bias else None, dtype)

    def forward(self, x: TensorLike, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, the spatial lengths or the whole shape, takes the place of `output_padding`."""
        x = Tensor(float_node(f"ConvTranspose{self._rank}d", "x", x))
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        options: Any = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }
        op = conv_transpose1d if self._rank == 1 else conv_transpose2d
        return op(x, self.weight.value, value_of(self.bias), output_padding=extra, **options)

    def _padding_for(self, x: Tensor, output_size: Sequence[int]) -> list[int]:
        axes = zip(x.shape[-self._rank :], self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        least = [(n - 1) * stride - 2 * edge + dilation * (size - 1) + 1 for n, size, stride, edge, dilation in axes]
        extra = [wanted - each for wanted, each in zip(output_size[-self._rank :], least, strict=False)]
        fits = len(output_size) in (self._rank, x.ndim)
        if not fits or not all(0 <= each < stride for each, stride in zip(extra, self.stride, strict=True)):
            rule = f"output_size must be {least}, or less than a stride more"
            raise ValueError(f"ConvTranspose{self._rank}d: {rule}, but got {output_size}")
        return extra


class ConvTranspose1d(_Transposed):
    """`conv_transpose1d` with a `weight` of `(in_channels, out_channels / groups, k)`."""

    _rank = 1


class ConvTranspose2d(_Transposed):
    """`conv_transpose2d` with a `weight` of `(in_channels, out_channels / groups, kh, kw)`."""

    _rank = 2
