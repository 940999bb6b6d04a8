"""One training step of a GPT (forward, backward and AdamW): its speed, its memory and the time to compile it.

Every side starts from the same weights, takes the same batches as NumPy arrays, and gives the loss.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.row import OURS, Metric, Row, Run, Setup, Work

LEARNING_RATE = 3e-4
# Enough that the model cannot learn them by heart while it is timed, which would fill its gradients with subnormals.
BATCHES = 64


class Size(NamedTuple):
    words: int
    context: int
    layers: int
    width: int
    heads: int
    batch: int

    @property
    def name(self) -> str:
        return f"gpt-{self.layers}x{self.width}"


SMALL = Size(words=256, context=64, layers=2, width=128, heads=4, batch=8)
MAIN = Size(words=4096, context=128, layers=4, width=256, heads=4, batch=8)
LARGE = Size(words=8192, context=256, layers=6, width=512, heads=8, batch=4)


def _first_value(name: str, shape: tuple[int, ...]) -> np.ndarray:
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32) * 0.02
    return noise + 1 if name.endswith("norm.weight") else noise


def _batches(size: Size) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    texts = np.random.default_rng(0).integers(size.words, size=(BATCHES, size.batch, size.context + 1))
    return itertools.cycle([(text[:, :-1].copy(), text[:, 1:].copy()) for text in texts])


def _work(size: Size) -> Work:
    weights = size.layers * 12 * size.width**2 + size.words * size.width
    # Two products, each over the half of the keys that a query sees on average.
    attention = size.layers * size.context * size.width
    # Each product of the forward pass has two in the backward pass.
    return Work(flops=3 * 2 * size.batch * size.context * (weights + attention), weight_bytes=4 * weights)


def _brograph(size: Size, threads: int) -> Run:
    import brograph as bg
    from examples.gpt import GPT, training_step

    model = GPT(size.words, size.context, size.layers, size.width, size.heads)
    for name, state in model.parameters().items():
        state.value = _first_value(name, state.shape)
    step, batches = training_step(model, bg.optim.AdamW(model.parameters(), LEARNING_RATE)), _batches(size)
    return lambda: step(*next(batches)).numpy()


def _torch(compiled: bool, size: Size, threads: int) -> Run:
    import torch

    from benchmarks.torch_gpt import GPT, training_step

    torch.set_num_threads(threads)
    model = GPT(size.words, size.context, size.layers, size.width, size.heads)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.from_numpy(_first_value(name, tuple(parameter.shape))))
    step = training_step(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), compiled)
    batches = _batches(size)
    return lambda: step(*map(torch.from_numpy, next(batches))).numpy()


SIDES: dict[str, Callable[[Size, int], Run]] = {
    OURS: _brograph,
    "torch": partial(_torch, False),
    "torch.compile": partial(_torch, True),
}


def _after_three_steps(setup: Setup, threads: int) -> Run:
    """So that the loss on which the sides must agree depends on their gradients and updates."""
    run = setup(threads)
    for _ in range(3):
        run()
    return run


def speed_sides(size: Size) -> dict[str, Setup]:
    return {name: partial(_after_three_steps, setup) for name, setup in _sides(size, *SIDES).items()}


def _sides(size: Size, *names: str) -> dict[str, Setup]:
    return {name: partial(SIDES[name], size) for name in names}


ROWS = [
    *(
        Row(f"train/{size.name}", partial(speed_sides, size), goal=1.25, work=_work(size))
        for size in [MAIN, SMALL, LARGE]
    ),
    # Of PyTorch's two ways, the eager one peaks lower, since it loads no compiler.
    Row(f"memory/train-{MAIN.name}", partial(_sides, MAIN, OURS, "torch"), metric=Metric.PEAK_MEMORY),
    Row(f"compile/train-{MAIN.name}", partial(_sides, MAIN, OURS, "torch.compile"), goal=5, metric=Metric.FIRST_CALL),
]
