"""The losses that PyTorch's decompositions would leave unchecked, or slow."""

from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import positions, widened
from brograph.torch.registry import Call, converts

_NONE, _MEAN = 0, 1


def _shares(x: Tensor, target: Tensor, weight: Tensor | None, ignored: Any, call: Call) -> tuple[Tensor, ...]:
    """With length 1 on the axis of the classes: each target, its weight, and whether it counts."""
    axis = int(x.ndim > 1)
    target = target.astype(bg.int64).reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    counts = target != ignored
    valid = ~counts | ((target >= 0) & (target < x.shape[axis]))
    target = bg.where(counts, call.checked(target, valid, "Target {value} is out of bounds."), 0)
    weights = bg.ones((), dtype=x.dtype) if weight is None else bg.take(widened(weight), target)
    return target, bg.where(counts, weights, 0), counts


@converts("nll_loss_forward", "nll_loss2d_forward")
def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any, *, call: Call
) -> tuple[Tensor, Tensor]:
    x, axis = widened(x), int(x.ndim > 1)
    target, weights, counts = _shares(x, target, weight, ignored, call)
    losses = bg.where(counts, -bg.take_along_axis(x, target, axis=axis) * weights, 0)
    if reduction == _NONE:
        return bg.squeeze(losses, axis), bg.zeros(()) if axis else weights.sum()
    return losses.sum() / weights.sum() if reduction == _MEAN else losses.sum(), weights.sum()


@converts("nll_loss_backward", "nll_loss2d_backward")
def negative_log_likelihood_backward(
    g: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any, total: Tensor, *, call: Call
) -> Tensor:
    """A comparison, unlike a scatter, fuses with the gradient of the softmax."""
    x, g, axis = widened(x), widened(g), int(x.ndim > 1)
    target, weights, counts = _shares(x, target, weight, ignored, call)
    g = g.reshape(target.shape) if reduction == _NONE else g / total if reduction == _MEAN else g
    return bg.where(positions(x, axis) == target, bg.where(counts, -g * weights, 0), 0)


@converts("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *, call: Call) -> Tensor:
    x, target = widened(x), widened(target)
    valid = bg.all((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    call.keep(call.checked(valid, valid, "all elements of input and target should be between 0 and 1"))
    losses = (target - 1) * bg.maximum(bg.log1p(-x), -100) - target * bg.maximum(bg.log(x), -100)
    losses = losses if weight is None else losses * weight
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
