"""Programs whose size is a parameter, for finding what grows faster than they do."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import brograph as bg
from examples.minilm import Bert

WIDTH, TOKENS = 128, 32


class Workload(NamedTuple):
    function: Callable[..., bg.Tensor]
    inputs: tuple[np.ndarray, ...]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))


def chain(count: int) -> Workload:
    """Elementwise steps, all of which could fuse."""

    def function(x: bg.Tensor) -> bg.Tensor:
        for step in range(count):
            x = abs(x * 0.5 - step)
        return x

    return Workload(function, (_normal(64, WIDTH),))


def branches(count: int) -> Workload:
    """Independent reductions of one input, whose results all live until the end."""

    def function(x: bg.Tensor) -> bg.Tensor:
        return bg.stack([(x - step).max(axis=step % 2) for step in range(count)])

    return Workload(function, (_normal(WIDTH, WIDTH),))


def training(layers: int) -> Workload:
    """A step of gradient descent, in place, on a residual network."""
    weights = [bg.State(_normal(WIDTH, WIDTH)) for _ in range(layers)]

    def loss(values: list[bg.Tensor], x: bg.Tensor) -> bg.Tensor:
        for weight in values:
            x = bg.layer_norm(x + bg.tanh(x @ weight), WIDTH)
        return (x[:, 0] ** 2).mean()

    def function(x: bg.Tensor) -> bg.Tensor:
        value, gradients = bg.value_and_grad(loss)([weight.value for weight in weights], x)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.value -= 1e-4 * gradient
        return value

    return Workload(function, (_normal(64, WIDTH),))


def decoder(layers: int) -> Workload:
    """One token through attention layers, each of which writes its cache in place at an index that is checked."""
    caches = [bg.State(np.zeros((1, TOKENS, WIDTH), np.float32)) for _ in range(layers)]
    weights = [bg.asarray(_normal(WIDTH, WIDTH)) for _ in range(layers)]

    def function(x: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        for cache, weight in zip(caches, weights, strict=True):
            cache.value = bg.index_copy(cache.value, 1, position, x @ weight)
            x = bg.rms_norm(x + bg.scaled_dot_product_attention(x, cache.value, cache.value), WIDTH)
        return x

    return Workload(function, (_normal(1, 1, WIDTH), np.array([3])))


def encoder(layers: int, batch: int = 1) -> Workload:
    """A narrow BERT."""
    shapes = {f"embeddings.{table}_embeddings": (TOKENS, WIDTH) for table in ("word", "token_type", "position")}
    shapes["embeddings.LayerNorm"] = (WIDTH,)
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            shapes[f"{layer}.attention.{part}"] = (WIDTH, WIDTH)
        shapes |= {f"{layer}.intermediate.dense": (4 * WIDTH, WIDTH), f"{layer}.output.dense": (WIDTH, 4 * WIDTH)}
        shapes |= {f"{layer}.{part}.LayerNorm": (WIDTH,) for part in ("attention.output", "output")}
    weights = {f"{name}.weight": bg.asarray(_normal(*shape)) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": bg.asarray(_normal(shape[0])) for name, shape in shapes.items()}
    model = Bert({"num_hidden_layers": layers, "num_attention_heads": 4, "layer_norm_eps": 1e-12}, weights)
    return Workload(model.embed, (np.ones((batch, TOKENS), np.int64),) * 3)
