"""The normalisation layers."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from brograph.ir import dtypes
from brograph.nn.module import Module
from brograph.nn.parameters import as_size, float_tensor, parameter, value_of
from brograph.ops.array.creation import zeros
from brograph.ops.array.elementwise import stop_gradient
from brograph.ops.layers.dropout import as_probability
from brograph.ops.layers.norms import batch_norm, batch_norm_train, group_norm, layer_norm, rms_norm
from brograph.ops.support.arguments import DTypeLike, as_float, as_sequence
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.stack import active_trace
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, realize


def _sizes(layer: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(as_size(layer, "each length of normalized_shape", length) for length in as_sequence(shape))


class LayerNorm(Module):
    """`layer_norm` over the trailing axes `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = _sizes("LayerNorm", normalized_shape)
        self.eps = as_float("LayerNorm", "eps", eps)
        self.weight = parameter("LayerNorm", np.ones(shape), dtype) if elementwise_affine else None
        self.bias = parameter("LayerNorm", np.zeros(shape), dtype) if elementwise_affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return layer_norm(x, self.normalized_shape, value_of(self.weight), value_of(self.bias), eps=self.eps)


class RMSNorm(Module):
    """`rms_norm` over the trailing axes `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = _sizes("RMSNorm", normalized_shape)
        self.eps = None if eps is None else as_float("RMSNorm", "eps", eps)
        self.weight = parameter("RMSNorm", np.ones(shape), dtype) if elementwise_affine else None

    def forward(self, x: TensorLike) -> Tensor:
        return rms_norm(x, self.normalized_shape, value_of(self.weight), eps=self.eps)


class GroupNorm(Module):
    """`group_norm` of `(N, num_channels, ...)`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_groups = as_size("GroupNorm", "num_groups", num_groups)
        self.num_channels = as_size("GroupNorm", "num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_groups must divide the {num_channels} channels, but got {num_groups}")
        self.eps = as_float("GroupNorm", "eps", eps)
        self.weight = parameter("GroupNorm", np.ones(num_channels), dtype) if affine else None
        self.bias = parameter("GroupNorm", np.zeros(num_channels), dtype) if affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return group_norm(x, self.num_groups, value_of(self.weight), value_of(self.bias), eps=self.eps)


class _BatchNorm(Module):
    _name: ClassVar[str]
    # The shapes that it takes, by their ranks.
    _shapes: ClassVar[dict[int, str]]
    running_mean: State
    running_var: State
    num_batches_tracked: State

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        layer = self._name
        self.num_features = as_size(layer, "num_features", num_features)
        self.eps = as_float(layer, "eps", eps)
        self.momentum = None if momentum is None else as_probability(layer, "momentum", momentum)
        self.track_running_stats = track_running_stats
        self.weight = parameter(layer, np.ones(num_features), dtype) if affine else None
        self.bias = parameter(layer, np.zeros(num_features), dtype) if affine and bias else None
        if track_running_stats:
            self.register_buffer("running_mean", float_tensor(layer, np.zeros(num_features), dtype))
            self.register_buffer("running_var", float_tensor(layer, np.ones(num_features), dtype))
            self.register_buffer("num_batches_tracked", 0)

    def forward(self, x: TensorLike) -> Tensor:
        x = Tensor(float_node(self._name, "x", x))
        if x.ndim not in self._shapes:
            raise ValueError(f"{self._name}: x must be {' or '.join(self._shapes.values())}, but got shape {x.shape}")
        affine = value_of(self.weight), value_of(self.bias)
        if self.track_running_stats and not self.training:
            return batch_norm(x, self.running_mean.value, self.running_var.value, *affine, eps=self.eps)
        # From zeros with a momentum of 1, the op gives the batch's own statistics.
        nothing = zeros(self.num_features, dtype=dtypes.computed_in(x.dtype))
        y, mean, variance = batch_norm_train(x, nothing, nothing, *affine, momentum=1.0, eps=self.eps)
        if self.track_running_stats:
            count = self.num_batches_tracked.value = self.num_batches_tracked.value + 1
            rate = 1 / count if self.momentum is None else self.momentum
            for state, current in ((self.running_mean, mean), (self.running_var, variance)):
                kept = state.value.astype(current.dtype) * (1 - rate)
                state.value = (kept + stop_gradient(current) * rate).astype(state.dtype)
            if active_trace() is None:
                # Training never reads these, so they would keep the graph of every batch.
                realize(y, count, self.running_mean.value, self.running_var.value)
        return y


class BatchNorm1d(_BatchNorm):
    """As `BatchNorm2d`, of `(N, C)` or `(N, C, L)`."""

    _name, _shapes = "BatchNorm1d", {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(_BatchNorm):
    """Normalises `(N, C, H, W)`: while training by the batch's statistics, and otherwise by their running averages.

    With `momentum=None`, every batch counts equally in those.
    """

    _name, _shapes = "BatchNorm2d", {4: "(N, C, H, W)"}
