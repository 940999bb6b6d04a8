"""Single convolutions, pooling and resampling against eager PyTorch.

Both sides take and give their channels last, which is PyTorch's fastest layout and the one that layers have between
them in a compiled network.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Row, Run, Setup
from benchmarks.rows.kernels import Formula, Shape


def _arrays(shapes: list[Shape]) -> list[np.ndarray]:
    """The input with its channels last, and weights scaled as a trained layer's are."""
    rng = np.random.default_rng(0)
    x, *weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return [np.moveaxis(x, 1, -1).copy(), *(weight / math.sqrt(math.prod(weight.shape[1:])) for weight in weights)]


def _single(op: str, options: dict[str, Any], ops: Any, *operands: Any) -> Any:
    return getattr(ops, op)(*operands, **options)


def _after_product(op: str, options: dict[str, Any], ops: Any, x: Any, weight: Any) -> Any:
    return _single(op, options, ops, ops.conv2d(x, weight))


def _brograph(formula: Formula, shapes: list[Shape], threads: int) -> Run:
    import brograph as bg

    x, *weights = map(bg.asarray, _arrays(shapes))

    def apply(x: bg.Tensor) -> bg.Tensor:
        return bg.moveaxis(formula(bg, bg.moveaxis(x, -1, 1), *weights), 1, -1)

    return partial(bg.compile(apply, bg.Spec(x.shape, "float32")), x)


def _torch(formula: Formula, shapes: list[Shape], threads: int) -> Run:
    torch = peers.torch_for_inference(threads)
    # Copied, so that they have the alignment of PyTorch's own allocator.
    x, *weights = map(torch.tensor, _arrays(shapes))
    # It has no channels-last layout for signals.
    layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
    operands = [
        each.contiguous(memory_format=layout) if each.ndim > 1 else each for each in (x.movedim(-1, 1), *weights)
    ]
    return lambda: formula(torch.nn.functional, *operands).movedim(1, -1)


def _row(name: str, op: str, shapes: list[Shape], form: Callable[..., Any] = _single, **options: Any) -> Row:
    formula = partial(form, op, options)
    sides: dict[str, Setup] = {OURS: partial(_brograph, formula, shapes), "torch": partial(_torch, formula, shapes)}
    return Row(f"{name}/{'x'.join(map(str, shapes[0]))}", lambda: sides)


def _convolution(name: str, shape: Shape, outputs: int, size: int, groups: int = 1, stride: int = 1) -> Row:
    rank = len(shape) - 2
    shapes = [shape, (outputs, shape[1] // groups, *(size,) * rank), (outputs,)]
    return _row(name, f"conv{rank}d", shapes, stride=stride, padding=size // 2, groups=groups)


def _transposed(shape: Shape, outputs: int, stride: int) -> Row:
    rank = len(shape) - 2
    shapes = [shape, (shape[1], outputs, *(2 * stride,) * rank), (outputs,)]
    return _row(f"conv-transposed-{rank}d", f"conv_transpose{rank}d", shapes, stride=stride, padding=stride // 2)


ROWS = [
    # From MobileNetV2, ConvNeXt and a Conformer.
    _convolution("conv-depthwise-3x3", (1, 144, 56, 56), 144, 3, groups=144),
    _convolution("conv-depthwise-3x3", (1, 960, 7, 7), 960, 3, groups=960),
    _convolution("conv-depthwise-3x3-stride-2", (1, 96, 112, 112), 96, 3, groups=96, stride=2),
    _convolution("conv-depthwise-7x7", (1, 96, 56, 56), 96, 7, groups=96),
    _convolution("conv-depthwise-7x7", (1, 384, 14, 14), 384, 7, groups=384),
    _convolution("conv-depthwise-31", (1, 256, 500), 256, 31, groups=256),
    # From ResNeXt.
    _convolution("conv-grouped", (1, 512, 14, 14), 512, 3, groups=32),
    _convolution("conv-grouped", (1, 128, 56, 56), 128, 3, groups=32),
    # From Whisper.
    _convolution("conv-1d", (1, 384, 3000), 384, 3, stride=2),
    # From HiFi-GAN and DCGAN.
    _transposed((1, 256, 400), 128, 8),
    _transposed((1, 256, 16, 16), 128, 2),
    _row("max-pool-3x3", "max_pool2d", [(1, 64, 112, 112)], kernel_size=3, stride=2, padding=1),
    _row("max-pool-2x2", "max_pool2d", [(1, 128, 112, 112)], kernel_size=2),
    _row("bilinear", "interpolate", [(1, 128, 56, 56)], scale_factor=2, mode="bilinear"),
    # Between kernels, the channels stay last only after a product, as here after a cheap 1 x 1 convolution.
    _row(
        "conv-bilinear",
        "interpolate",
        [(1, 8, 56, 56), (128, 8, 1, 1)],
        _after_product,
        scale_factor=2,
        mode="bilinear",
    ),
]
