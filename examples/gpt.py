"""A GPT-2 style language model, and one training step for it."""

from collections.abc import Callable

import brograph as bg
from brograph import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: bg.Tensor) -> bg.Tensor:
        x = x + self.dropout(self.merge(self._attend(self.attention_norm(x))))
        return x + self.dropout(self.down(bg.gelu(self.up(self.feed_forward_norm(x)))))

    def _attend(self, x: bg.Tensor) -> bg.Tensor:
        batch, seq, width = x.shape
        q, k, v = (
            bg.permute_dims(part.reshape(batch, seq, self.heads, width // self.heads), (0, 2, 1, 3))
            for part in bg.split(self.qkv(x), width, axis=-1)
        )
        heads = bg.scaled_dot_product_attention(q, k, v, is_causal=True)
        return bg.permute_dims(heads, (0, 2, 1, 3)).reshape(batch, seq, width)


class GPT(nn.Module):
    def __init__(self, words: int, context: int, layers: int, width: int, heads: int, dropout: float = 0.0) -> None:
        if width % heads:
            raise ValueError(f"the number of heads ({heads}) must divide the width ({width})")
        self.tokens = nn.Embedding(words, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, ids: bg.Tensor) -> bg.Tensor:
        """For each position of `(batch, seq)` tokens, the logits of the next."""
        x = self.tokens(ids) + self.positions.weight.value[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def loss(self, ids: bg.Tensor, targets: bg.Tensor) -> bg.Tensor:
        return bg.cross_entropy(self(ids), targets, axis=-1)


def training_step(model: GPT, optimiser: bg.optim.AdamW) -> Callable[..., bg.Tensor]:
    """A function from a batch to its loss. The forward pass, the backward pass and the update are one native call."""

    @bg.jit
    def step(ids: bg.Tensor, targets: bg.Tensor) -> bg.Tensor:
        loss, grads = nn.value_and_grad(model, model.loss)(ids, targets)
        optimiser.step(grads)
        return loss

    return step
