"""The pooling layers. One over a line is that over an image one row high."""

from collections.abc import Sequence
from typing import Any, ClassVar

from brograph.nn.module import Module
from brograph.ops.layers.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from brograph.ops.support.arguments import refusing_as
from brograph.ops.support.images import PerAxis, batched, each_axis
from brograph.ops.support.operands import TensorLike, as_node
from brograph.tensor import trees
from brograph.tensor.tensor import Tensor


class _Pool(Module):
    _rank: ClassVar[int]

    def forward(self, x: TensorLike) -> Any:
        name = type(self).__name__
        x = Tensor(as_node(name, x))
        batched(name, x._node, self._rank)
        with refusing_as(name):
            if self._rank == 2:
                return self._pooled(x)
            return trees.map_with_paths(lambda _, y: y[..., 0, :], self._pooled(x[..., None, :]))

    def _both(self, name: str, for_one_row: int) -> Any:
        """An attribute, for two axes."""
        value = getattr(self, name)
        return value if self._rank == 2 else (for_one_row, *each_axis(type(self).__name__, name, value, 1))

    def _pooled(self, images: Tensor) -> Any:
        raise NotImplementedError


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.return_indices, self.ceil_mode = padding, dilation, return_indices, ceil_mode

    def _pooled(self, images: Tensor) -> Any:
        return max_pool2d(
            images,
            self._both("kernel_size", 1),
            stride=self._both("stride", 1),
            padding=self._both("padding", 0),
            dilation=self._both("dilation", 1),
            ceil_mode=self.ceil_mode,
            return_indices=self.return_indices,
        )


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad

    def _pooled(self, images: Tensor) -> Tensor:
        return avg_pool2d(
            images,
            self._both("kernel_size", 1),
            stride=self._both("stride", 1),
            padding=self._both("padding", 0),
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
        )


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        self.output_size = output_size

    def _pooled(self, images: Tensor) -> Tensor:
        return adaptive_avg_pool2d(images, self._both("output_size", 1))


class MaxPool1d(_MaxPool):
    """The largest element of each window of `(N, C, L)` or `(C, L)`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d`."""

    _rank = 2


class AvgPool1d(_AvgPool):
    """The mean of each window of `(N, C, L)` or `(C, L)`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d`."""

    _rank = 2


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """The means of `output_size` windows that cover `(N, C, L)` or `(C, L)`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d`."""

    _rank = 2
