"""Fourier transforms against eager PyTorch, whose are MKL's: each forward, and with the gradient of its input.

The backward rows compute the result too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Row, Run, Setup
from benchmarks.rows.kernels import Shape

HALF_A_MINUTE = (1, 30 * 16000)


class Transform(NamedTuple):
    name: str
    shape: Shape
    is_complex: bool
    # It takes its library's module, and then the input.
    apply: Callable[[Any, Any], Any]


def _draw(shape: Shape, is_complex: bool, seed: int) -> np.ndarray:
    re, im = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    return re + 1j * im if is_complex else re


def _along_rows(name: str, shape: Shape) -> Transform:
    return Transform(name, shape, name != "rfft", lambda library, x: getattr(library.fft, name)(x))


def _stft(n_fft: int, hop_length: int) -> Transform:
    window = np.hanning(n_fft + 1)[:-1].astype(np.float32)

    def apply(library: Any, x: Any) -> Any:
        options = {"return_complex": True} if library.__name__ == "torch" else {}
        return library.stft(x, n_fft, hop_length=hop_length, window=library.asarray(window), **options)

    return Transform(f"stft-{n_fft}", HALF_A_MINUTE, False, apply)


TRANSFORMS = [
    _along_rows("rfft", (256, 1024)),
    _along_rows("irfft", (256, 513)),
    _along_rows("fft", (64, 4096)),
    # A prime length, and one too long for a single kernel.
    _along_rows("fft", (256, 1009)),
    _along_rows("fft", (4, 65536)),
    # From Whisper and HiFi-GAN.
    _stft(400, 160),
    _stft(1024, 256),
]


def _brograph(number: int, backward: bool, threads: int) -> Run:
    import brograph as bg

    transform = TRANSFORMS[number]
    x, apply = bg.asarray(_draw(transform.shape, transform.is_complex, 0)), partial(transform.apply, bg)
    if not backward:
        return partial(bg.compile(apply, x), x)

    def with_gradient(x: bg.Tensor, cotangent: bg.Tensor) -> tuple[bg.Tensor, ...]:
        y, pull_back = bg.vjp(apply, x)
        return *pull_back(cotangent), y

    y = apply(x)
    cotangent = bg.asarray(_draw(y.shape, y.dtype == bg.complex64, 1))
    program = bg.compile(with_gradient, x, cotangent)
    return lambda: program(x, cotangent)[0]


def _torch(number: int, backward: bool, threads: int) -> Run:
    transform, torch = TRANSFORMS[number], peers.torch_for_inference(threads)
    torch.set_grad_enabled(backward)
    x = torch.tensor(_draw(transform.shape, transform.is_complex, 0), requires_grad=backward)
    forward = partial(transform.apply, torch, x)
    if not backward:
        return forward
    y = forward()
    # In the layout of the result, which for its `stft` is transposed.
    cotangent = torch.empty_like(y).copy_(torch.tensor(_draw(y.shape, y.is_complex(), 1)))
    return lambda: torch.autograd.grad(forward(), x, cotangent)[0]


def _row(number: int, backward: bool) -> Row:
    transform = TRANSFORMS[number]
    sides: dict[str, Setup] = {OURS: partial(_brograph, number, backward), "torch": partial(_torch, number, backward)}
    name = f"op/{transform.name}{'-backward' if backward else ''}/{'x'.join(map(str, transform.shape))}"
    return Row(name, lambda: sides)


ROWS = [_row(number, backward) for number in range(len(TRANSFORMS)) for backward in (False, True)]
