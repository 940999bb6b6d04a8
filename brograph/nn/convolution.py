"""Convolutional layers. Each starts from the distribution that PyTorch's does."""

import math
from typing import ClassVar

from brograph.ir.sliding import Slide
from brograph.nn.module import Module
from brograph.nn.parameters import as_size, parameter, uniform, value_of
from brograph.ops.layers.convolutions import conv_slides, convolved
from brograph.ops.layers.spatial import pad
from brograph.ops.support.arguments import DTypeLike, require_choice
from brograph.ops.support.images import PerAxis, batched, ints_per_axis
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.dim import wrap_length
from brograph.tensor.tensor import Tensor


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
        self.in_channels = as_size(name, "in_channels", in_channels)
        self.out_channels = as_size(name, "out_channels", out_channels)
        self.groups = as_size(name, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: groups must divide {in_channels} and {out_channels} channels, but got {groups}")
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
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = parameter(name, uniform(shape, bound), dtype)
        self.bias = parameter(name, uniform((out_channels,), bound), dtype) if bias else None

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
