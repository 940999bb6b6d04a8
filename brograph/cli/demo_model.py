"""The demo's model: a small transformer encoder with random weights, written with the public API alone."""

import brograph as bg
from brograph import nn

LAYERS, WIDTH, HEADS, HIDDEN = 4, 256, 4, 1024
VOCABULARY, MAX_LENGTH = 1000, 128


class Layer(nn.Module):
    def __init__(self) -> None:
        self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.attention_norm, self.output_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: bg.Tensor) -> bg.Tensor:
        batch, seq, _ = x.shape
        queries, keys, values = (
            bg.permute_dims(bg.reshape(project(x), (batch, seq, HEADS, WIDTH // HEADS)), (0, 2, 1, 3))
            for project in (self.query, self.key, self.value)
        )
        heads = bg.scaled_dot_product_attention(queries, keys, values)
        x = self.attention_norm(x + self.merge(bg.reshape(bg.permute_dims(heads, (0, 2, 1, 3)), x.shape)))
        return self.output_norm(x + self.down(bg.gelu(self.up(x))))


class Encoder(nn.Module):
    def __init__(self) -> None:
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, ids: bg.Tensor) -> bg.Tensor:
        return self.layers(self.norm(self.words(ids) + self.positions.weight.value[: ids.shape[1]]))


def product_flops(batch: int, seq: int) -> int:
    """The multiplications and additions in the matrix products and attention of one call."""
    return 2 * batch * seq * LAYERS * WIDTH * (4 * WIDTH + 2 * HIDDEN + 2 * seq)
