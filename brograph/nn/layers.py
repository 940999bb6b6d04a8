"""The basic layers. Each starts from the distribution that PyTorch's does."""

from brograph.nn.module import Module
from brograph.nn.parameters import as_size, normal, parameter, uniform, value_of
from brograph.nn.randomness import dropped
from brograph.ops.array.elementwise import equal, stop_gradient, where
from brograph.ops.array.gather import embedding
from brograph.ops.array.products import linear
from brograph.ops.layers.dropout import as_probability
from brograph.ops.support.arguments import DTypeLike, as_int
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.tensor import Tensor


class Linear(Module):
    """`x @ weight.mT + bias`, with a `weight` of `(out_features, in_features)`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: DTypeLike | None = None
    ) -> None:
        self.in_features = as_size("Linear", "in_features", in_features)
        self.out_features = as_size("Linear", "out_features", out_features)
        bound = self.in_features**-0.5
        self.weight = parameter("Linear", uniform((out_features, in_features), bound), dtype)
        self.bias = parameter("Linear", uniform((out_features,), bound), dtype) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return linear(x, self.weight.value, value_of(self.bias))


class Embedding(Module):
    """Looks up rows of `weight`. The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: DTypeLike | None = None
    ) -> None:
        self.num_embeddings = as_size("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = as_size("Embedding", "embedding_dim", embedding_dim)
        table = normal((num_embeddings, embedding_dim))
        if padding_idx is not None:
            if not -num_embeddings <= as_int("Embedding", "padding_idx", padding_idx) < num_embeddings:
                raise ValueError(
                    f"Embedding: padding_idx must name one of {num_embeddings} rows, but got {padding_idx}"
                )
            padding_idx %= num_embeddings
            table[padding_idx] = 0
        self.padding_idx = padding_idx
        self.weight = parameter("Embedding", table, dtype)

    def forward(self, indices: TensorLike) -> Tensor:
        rows = embedding(indices, self.weight.value)
        if self.padding_idx is None:
            return rows
        return where(equal(indices, self.padding_idx)[..., None], stop_gradient(rows), rows)


class Dropout(Module):
    """While training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.

    `inplace` has no effect, since tensors are immutable.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = as_probability("Dropout", "p", p)

    def forward(self, x: TensorLike) -> Tensor:
        x, p = Tensor(float_node("Dropout", "x", x)), as_probability("Dropout", "p", self.p)
        return dropped(x, p) if p and self.training else x
