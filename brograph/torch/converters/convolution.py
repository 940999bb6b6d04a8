"""Convolutions, and the resampling of images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import per_axis, pulled_back, wanted, widened
from brograph.torch.registry import Call, converts

Ints = Sequence[int]


@converts("convolution", "_convolution.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: bool,
) -> Tensor:
    rank = weight.ndim - 2
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    steps |= {"output_padding": output_padding} if transposed else {}
    convolve = getattr(bg, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    return convolve(x, weight, bias, groups=groups, **{name: per_axis(each, rank) for name, each in steps.items()})


@converts("convolution_backward")
def convolution_backward(g: Tensor, x: Tensor, weight: Tensor, _bias_shape: Any, *settings: Any) -> list[Any]:
    *settings, mask = settings  # type: ignore[assignment]
    gradients = pulled_back(lambda x, weight: convolution(x, weight, None, *settings), *map(widened, (g, x, weight)))
    return wanted([*gradients, widened(g).sum(axis=(0, *range(2, g.ndim)))], mask)


def _resampled(mode: str, x: Tensor, shape: Sequence[Any], corners: bool, scales: Sequence[Any]) -> Tensor:
    size = tuple(shape[2:])
    if corners or not any(scales):
        return bg.interpolate(x, size, mode=mode, align_corners=corners)
    y = bg.interpolate(x, scale_factor=tuple(scales), mode=mode)
    # PyTorch takes the step from the factor even where the lengths agree, and where they do not follow from it.
    kept = any(str(old) == str(new) and scale != 1 for old, new, scale in zip(x.shape[2:], size, scales, strict=True))
    if kept or any(isinstance(a, int) and a != b for a, b in zip(y.shape[2:], size, strict=True)):
        raise NotImplementedError("its size and its scale disagree")
    return y


def _settings(mode: str, given: Sequence[Any]) -> tuple[bool, Sequence[Any]]:
    corners, *scales = (False, *given) if mode.startswith("nearest") else given
    return corners, scales[0] or () if isinstance(scales[0], list | None) and len(scales) == 1 else scales


def _upsample(mode: str, x: Tensor, _size: Any, *given: Any, call: Call) -> Tensor:
    return _resampled(mode, x, call.shape, *_settings(mode, given))


def _upsample_backward(mode: str, g: Tensor, _size: Any, shape: Sequence[Any], *given: Any) -> Tensor:
    g = widened(g)
    return pulled_back(
        lambda x: _resampled(mode, x, g.shape, *_settings(mode, given)), g, bg.zeros(shape, dtype=g.dtype)
    )[0]


_MODES = {f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)}
_MODES |= {f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)}
_MODES |= {f"upsample_{name}": name[:-2] for name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")}
for _name, _mode in _MODES.items():
    converts(_name)(partial(_upsample, _mode))
    converts(f"{_name}_backward")(partial(_upsample_backward, _mode))


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return bg.grid_sample(x, grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=corners)


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(g: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, _: Any) -> Any:
    return pulled_back(lambda x, grid: grid_sample(x, grid, mode, padding, corners), *map(widened, (g, x, grid)))
