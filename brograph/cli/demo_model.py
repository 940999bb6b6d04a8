"""The demo's model: a small transformer encoder with random weights, written with the public API alone."""

import numpy as np

import brograph as bg

LAYERS, WIDTH, HEADS, HIDDEN = 4, 256, 4, 1024
VOCABULARY, MAX_LENGTH = 1000, 128


class Linear:
    def __init__(self, random: np.random.Generator, inputs: int, outputs: int) -> None:
        self.weight = _normal(random, (outputs, inputs), inputs**-0.5)
        self.bias = _normal(random, (outputs,), 0.1)

    def __call__(self, x: bg.Tensor) -> bg.Tensor:
        return bg.linear(x, self.weight, self.bias)


class LayerNorm:
    def __init__(self, random: np.random.Generator) -> None:
        self.weight = _normal(random, (WIDTH,), 0.1, mean=1.0)
        self.bias = _normal(random, (WIDTH,), 0.1)

    def __call__(self, x: bg.Tensor) -> bg.Tensor:
        return bg.layer_norm(x, WIDTH, self.weight, self.bias)


class Layer:
    def __init__(self, random: np.random.Generator) -> None:
        self.query, self.key, self.value, self.merge = (Linear(random, WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = Linear(random, WIDTH, HIDDEN), Linear(random, HIDDEN, WIDTH)
        self.attention_norm, self.output_norm = LayerNorm(random), LayerNorm(random)

    def __call__(self, x: bg.Tensor) -> bg.Tensor:
        batch, seq, _ = x.shape
        queries, keys, values = (
            bg.permute_dims(bg.reshape(project(x), (batch, seq, HEADS, WIDTH // HEADS)), (0, 2, 1, 3))
            for project in (self.query, self.key, self.value)
        )
        heads = bg.scaled_dot_product_attention(queries, keys, values)
        x = self.attention_norm(x + self.merge(bg.reshape(bg.permute_dims(heads, (0, 2, 1, 3)), x.shape)))
        return self.output_norm(x + self.down(bg.gelu(self.up(x))))


class Encoder:
    def __init__(self, random: np.random.Generator) -> None:
        self.words = _normal(random, (VOCABULARY, WIDTH), 1.0)
        self.positions = _normal(random, (MAX_LENGTH, WIDTH), 1.0)
        self.norm = LayerNorm(random)
        self.layers = [Layer(random) for _ in range(LAYERS)]

    def __call__(self, ids: bg.Tensor) -> bg.Tensor:
        x = self.norm(bg.embedding(ids, self.words) + self.positions[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x)
        return x


def product_flops(batch: int, seq: int) -> int:
    """The multiplications and additions in the matrix products and attention of one call."""
    return 2 * batch * seq * LAYERS * WIDTH * (4 * WIDTH + 2 * HIDDEN + 2 * seq)


def _normal(random: np.random.Generator, shape: tuple[int, ...], spread: float, mean: float = 0.0) -> bg.Tensor:
    return bg.asarray(random.standard_normal(shape, np.float32) * spread + mean)
