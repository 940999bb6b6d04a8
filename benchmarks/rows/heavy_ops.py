"""The catalogue's heavy ops against eager PyTorch: each forward, and with the gradients of all its operands.

The forward rows hold the weights fixed, as inference does. The backward rows take them as arguments, and compute the
result too. Images have their channels last on both sides where that is PyTorch's faster layout.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Row, Run, Setup
from benchmarks.rows.kernels import Shape

TAPS = np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype(np.float32) / 64


class Op(NamedTuple):
    name: str
    # The input's, then the weights'.
    shapes: list[Shape]
    # Each takes its library's module, and then the operands.
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    channels_last: bool = False


def _functional(name: str, shapes: list[Shape], op: str, *args: Any, last: bool = True, **options: Any) -> Op:
    """An op that `torch.nn.functional` spells as we do. `args` come between the input and the weights."""
    return Op(
        name,
        shapes,
        lambda bg, x, *weights: getattr(bg, op)(x, *args, *weights, **options),
        lambda torch, x, *weights: getattr(torch.nn.functional, op)(x, *args, *weights, **options),
        last,
    )


def _torch_lstm(torch: Any, x: Any, *weights: Any) -> Any:
    zeros = torch.zeros(1, x.shape[1], weights[1].shape[1])
    return torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]


def _torch_modulated(torch: Any, x: Any, weight: Any, styles: Any) -> Any:
    """Scales the images and not the filters, which on a CPU is faster than a group for each sample."""
    y = torch.nn.functional.conv2d(x * styles[:, :, None, None], weight, padding=1)
    squares = styles.square() @ weight.square().sum((2, 3)).T
    return y * torch.rsqrt(squares + 1e-8)[:, :, None, None]


def _torch_upfirdn(up: int, torch: Any, x: Any) -> Any:
    """As one strided depthwise convolution, with no zeros written out. The taps are symmetric."""
    channels, functional = x.shape[1], torch.nn.functional
    convolve = functional.conv_transpose2d if up > 1 else functional.conv2d
    return convolve(x, torch.from_numpy(TAPS).expand(channels, 1, 4, 4), stride=2, padding=1, groups=channels)


def _lstm(steps: int, batch: int, width: int) -> Op:
    shapes = [(steps, batch, width), (4 * width, width), (4 * width, width), (4 * width,), (4 * width,)]
    return Op("lstm", shapes, lambda bg, *operands: bg.lstm(*operands)[0], _torch_lstm)


OPS = [
    _lstm(128, 16, 256),
    _lstm(200, 1, 512),
    _functional("conv-3d", [(2, 32, 16, 28, 28), (64, 32, 3, 3, 3), (64,)], "conv3d", padding=1),
    _functional(
        "conv-transposed", [(4, 256, 16, 16), (256, 128, 4, 4), (128,)], "conv_transpose2d", stride=2, padding=1
    ),
    _functional("group-norm", [(2, 320, 64, 64), (320,), (320,)], "group_norm", 32, last=False),
    _functional("bilinear", [(2, 128, 56, 56)], "interpolate", scale_factor=2, mode="bilinear"),
    _functional("nearest", [(2, 128, 56, 56)], "interpolate", scale_factor=2, mode="nearest"),
    _functional("max-pool", [(4, 64, 112, 112)], "max_pool2d", 3, stride=2, padding=1),
    _functional("average-pool", [(4, 128, 56, 56)], "avg_pool2d", 2),
    Op("sort", [(64, 4096)], lambda bg, x: bg.sort(x), lambda torch, x: torch.sort(x).values),
    Op("top-k", [(32, 50257)], lambda bg, x: bg.topk(x, 50)[0], lambda torch, x: torch.topk(x, 50).values),
    Op(
        "modulated-conv",
        [(4, 128, 32, 32), (128, 128, 3, 3), (4, 128)],
        lambda bg, *operands: bg.modulated_conv2d(*operands, padding=1),
        _torch_modulated,
        channels_last=True,
    ),
    Op(
        "upfirdn-up",
        [(2, 128, 64, 64)],
        lambda bg, x: bg.upfirdn2d(x, TAPS, up=2, padding=(2, 1, 2, 1)),
        partial(_torch_upfirdn, 2),
        channels_last=True,
    ),
    Op(
        "upfirdn-down",
        [(2, 128, 128, 128)],
        lambda bg, x: bg.upfirdn2d(x, TAPS, down=2, padding=1),
        partial(_torch_upfirdn, 1),
        channels_last=True,
    ),
]


def _operands(op: Op) -> list[np.ndarray]:
    """No two elements of the input are equal, so that both sides send each gradient to the same place."""
    rng, (shape, *others) = np.random.default_rng(0), op.shapes
    size = math.prod(shape)
    x = (rng.permutation(size) * (4 / size) - 2).astype(np.float32).reshape(shape)
    return [x, *(rng.standard_normal(each, np.float32) / math.sqrt(math.prod(each[1:])) for each in others)]


def _cotangent(shape: Shape) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _brograph(number: int, backward: bool, threads: int) -> Run:
    import brograph as bg

    op = OPS[number]
    channels = -1 if op.channels_last else 1
    first, *others = _operands(op)
    x, *weights = map(bg.asarray, (np.moveaxis(first, 1, channels).copy(), *others))

    def apply(x: bg.Tensor, *weights: bg.Tensor) -> bg.Tensor:
        return bg.moveaxis(op.ours(bg, bg.moveaxis(x, channels, 1), *weights), 1, channels)

    def with_gradients(cotangent: bg.Tensor, *operands: bg.Tensor) -> tuple[bg.Tensor, ...]:
        y, pull_back = bg.vjp(apply, *operands)
        return *pull_back(cotangent), y

    if not backward:
        return partial(bg.compile(lambda x: apply(x, *weights), bg.Spec(x.shape, "float32")), x)
    arguments = [bg.asarray(_cotangent(apply(x, *weights).shape)), x, *weights]
    program = bg.compile(with_gradients, *(bg.Spec(each.shape, "float32") for each in arguments))
    return lambda: program(*arguments)[0]


def _torch(number: int, backward: bool, threads: int) -> Run:
    op, torch = OPS[number], peers.torch_for_inference(threads)
    torch.set_grad_enabled(backward)
    channels = -1 if op.channels_last else 1

    def laid_out(array: np.ndarray) -> Any:
        tensor = torch.tensor(array)
        return tensor.movedim(1, channels).contiguous().movedim(channels, 1) if tensor.ndim > 2 else tensor

    operands = [laid_out(each).requires_grad_(backward) for each in _operands(op)]

    def forward() -> Any:
        return op.theirs(torch, *operands).movedim(1, channels)

    if not backward:
        return forward
    cotangent = torch.tensor(_cotangent(forward().shape))
    return lambda: torch.autograd.grad(forward(), operands, cotangent)[0].movedim(1, channels)


def _row(number: int, backward: bool) -> Row:
    op = OPS[number]
    sides: dict[str, Setup] = {OURS: partial(_brograph, number, backward), "torch": partial(_torch, number, backward)}
    name = f"op/{op.name}{'-backward' if backward else ''}/{'x'.join(map(str, op.shapes[0]))}"
    return Row(name, lambda: sides)


ROWS = [_row(number, backward) for number in range(len(OPS)) for backward in (False, True)]
