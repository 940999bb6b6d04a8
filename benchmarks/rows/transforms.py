"""Per-example gradients and Jacobians, against `jax.jit` and `torch.func`. Each side writes the same function."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.row import OURS, Row, Run, Setup

EXAMPLES, WIDTH = 64, 256


def _draw(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        for name, shape in shapes.items()
    }


def _images() -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    weights = _draw(
        first=(16, 1, 3, 3), first_bias=(16,), second=(32, 16, 3, 3), second_bias=(32,), last=(10, 32 * 7 * 7)
    )
    return weights, _draw(images=(EXAMPLES, 1, 28, 28))["images"] * 28, np.arange(EXAMPLES) % 10


def _layers() -> tuple[dict[str, np.ndarray], np.ndarray]:
    weights = _draw(first=(WIDTH, WIDTH), second=(WIDTH, WIDTH), third=(WIDTH, WIDTH), x=(WIDTH,))
    return weights, weights.pop("x")


def _loss(convolve: Any, pool: Any, relu: Any, log_softmax: Any, weights: Any, image: Any, label: Any) -> Any:
    """Of two convolutions, each with a ReLU and a pool, and a linear layer."""
    x = image[None]
    for name in ("first", "second"):
        x = pool(relu(convolve(x, weights[name]) + weights[f"{name}_bias"][:, None, None]))
    return -log_softmax(weights["last"] @ x.reshape(-1))[label[None]].sum()


def _perceptron(tanh: Any, weights: Any, x: Any) -> Any:
    return weights["third"] @ tanh(weights["second"] @ tanh(weights["first"] @ x))


def _brograph(work: str, threads: int) -> Run:
    import brograph as bg

    if work == "per-example":
        layers = partial(bg.conv2d, padding=1), partial(bg.max_pool2d, kernel_size=2), bg.relu, bg.log_softmax
        function, inputs = (
            bg.jit(bg.vmap(bg.grad(partial(_loss, *layers)), (None, 0, 0))),
            bg.tree_map(bg.asarray, _images()),
        )
        return lambda: function(*inputs)["second"].numpy()
    function, inputs = bg.jit(getattr(bg, work)(partial(_perceptron, bg.tanh), 1)), bg.tree_map(bg.asarray, _layers())
    return lambda: function(*inputs).numpy()


def _jax(work: str, threads: int) -> Run:
    # It has a thread for each CPU that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import jax

    if work == "per-example":

        def pool(x: Any) -> Any:
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")

        layers = partial(jax.lax.conv, window_strides=(1, 1), padding="SAME"), pool, jax.nn.relu, jax.nn.log_softmax
        function, inputs = jax.jit(jax.vmap(jax.grad(partial(_loss, *layers)), (None, 0, 0))), jax.device_put(_images())
        return lambda: np.asarray(jax.block_until_ready(function(*inputs))["second"])
    function, inputs = jax.jit(getattr(jax, work)(partial(_perceptron, jax.numpy.tanh), 1)), jax.device_put(_layers())
    return lambda: np.asarray(function(*inputs))


def _torch(work: str, threads: int) -> Run:
    import torch
    from torch import func
    from torch.nn import functional
    from torch.utils._pytree import tree_map

    torch.set_num_threads(threads)
    if work == "per-example":
        convolve, pool = partial(functional.conv2d, padding=1), partial(functional.max_pool2d, kernel_size=2)
        loss = partial(_loss, convolve, pool, torch.relu, partial(torch.log_softmax, dim=-1))
        function, inputs = func.vmap(func.grad(loss), (None, 0, 0)), tree_map(torch.from_numpy, _images())
        return lambda: function(*inputs)["second"].numpy()
    function, inputs = getattr(func, work)(partial(_perceptron, torch.tanh), 1), tree_map(torch.from_numpy, _layers())
    return lambda: function(*inputs).numpy()


_SIDES: dict[str, Callable[[str, int], Run]] = {OURS: _brograph, "jax.jit": _jax, "torch.func": _torch}


def _sides(work: str) -> dict[str, Setup]:
    return {name: partial(setup, work) for name, setup in _SIDES.items()}


ROWS = [Row(f"transform/{work}", partial(_sides, work), goal=1.2) for work in ("per-example", "jacrev", "jacfwd")]
