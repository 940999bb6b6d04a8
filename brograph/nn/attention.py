"""Multi-head attention, as PyTorch lays it out."""

import math

import numpy as np

from brograph.ir import dtypes
from brograph.nn.layers import Linear
from brograph.nn.module import Module
from brograph.nn.parameters import as_size, float_tensor, normal, parameter, uniform
from brograph.nn.randomness import dropped
from brograph.ops.array.creation import full, zeros
from brograph.ops.array.elementwise import where
from brograph.ops.array.products import linear
from brograph.ops.array.shapes import broadcast_to, concat, permute_dims, split, triu
from brograph.ops.layers.attention import scaled_dot_product_attention
from brograph.ops.layers.dropout import as_probability
from brograph.ops.layers.losses import softmax
from brograph.ops.support.arguments import DTypeLike, as_shape
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, float_node
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, asarray

_LAYER = "MultiheadAttention"


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result.

    Inputs are `(length, batch, features)`, with `batch_first` `(batch, length, features)`, or `(length, features)`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.embed_dim = width = as_size(_LAYER, "embed_dim", embed_dim)
        self.num_heads = as_size(_LAYER, "num_heads", num_heads)
        if width % num_heads:
            raise ValueError(f"{_LAYER}: num_heads must divide embed_dim ({width}), but got {num_heads}")
        self.head_dim = width // num_heads
        self.kdim = width if kdim is None else as_size(_LAYER, "kdim", kdim)
        self.vdim = width if vdim is None else as_size(_LAYER, "vdim", vdim)
        self.dropout = as_probability(_LAYER, "dropout", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def xavier(rows: int, columns: int) -> State:
            return parameter(_LAYER, uniform((rows, columns), math.sqrt(6 / (rows + columns))), dtype)

        self.in_proj_weight = xavier(3 * width, width) if self.kdim == self.vdim == width else None
        if self.in_proj_weight is None:
            self.q_proj_weight = xavier(width, width)
            self.k_proj_weight = xavier(width, self.kdim)
            self.v_proj_weight = xavier(width, self.vdim)
        self.in_proj_bias = parameter(_LAYER, np.zeros(3 * width), dtype) if bias else None
        self.bias_k = parameter(_LAYER, normal((1, 1, width), width**-0.5), dtype) if add_bias_kv else None
        self.bias_v = parameter(_LAYER, normal((1, 1, width), width**-0.5), dtype) if add_bias_kv else None
        self.out_proj = Linear(width, width, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias.value = float_tensor(_LAYER, np.zeros(width), dtype)

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike = None,
        need_weights: bool = True,
        attn_mask: TensorLike = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result and the attention weights, which cost nothing unless they are used.

        In a bool mask, True *hides* a key; a float mask is added to the scores. `key_padding_mask` is `(batch, keys)`,
        and `attn_mask` `(queries, keys)` or `(batch * num_heads, queries, keys)`. `is_causal` needs no mask.
        """
        q, k, v = self._projected(query, key, value)
        batched = q.ndim == 3
        if not batched:
            q, k, v = q[None], k[None], v[None]
            key_padding_mask = None if key_padding_mask is None else asarray(key_padding_mask)[None]
        elif not self.batch_first:
            q, k, v = (permute_dims(x, (1, 0, 2)) for x in (q, k, v))

        scores_shape = (q.shape[0], self.num_heads, q.shape[1], k.shape[1])
        offsets = _offsets(scores_shape, key_padding_mask, attn_mask)
        future = triu(full(scores_shape[2:], -math.inf), k=1)
        all_offsets = _total(offsets, future if is_causal else None)
        for extra_key, extra_value in self._extra_keys(k):
            k, v = concat([k, extra_key], axis=1), concat([v, extra_value], axis=1)
            if all_offsets is not None:
                all_offsets = concat([all_offsets, zeros((*all_offsets.shape[:-1], 1))], axis=-1)
            # Every query sees these keys, although they come last.
            offsets, is_causal = all_offsets, False

        q, k, v = (
            permute_dims(x.reshape(*x.shape[:2], self.num_heads, self.head_dim), (0, 2, 1, 3)) for x in (q, k, v)
        )
        scores = (q * self.head_dim**-0.5) @ k.mT
        weights = softmax(scores if all_offsets is None else scores + all_offsets).astype(q.dtype)
        if self.dropout and self.training:
            weights = dropped(weights, as_probability(_LAYER, "dropout", self.dropout))
            heads = weights @ v
        else:
            heads = scaled_dot_product_attention(q, k, v, offsets, is_causal=is_causal)

        merged = permute_dims(heads, (2, 0, 1, 3) if batched and not self.batch_first else (0, 2, 1, 3))
        result = self.out_proj(merged.reshape(*merged.shape[:2], self.embed_dim))
        weights = weights.mean(1) if average_attn_weights else weights
        if not batched:
            result, weights = result[0], weights[0]
        return result, weights if need_weights else None

    def _projected(self, query: TensorLike, key: TensorLike, value: TensorLike) -> tuple[Tensor, ...]:
        named = {"query": query, "key": key, "value": value}
        inputs = [Tensor(float_node(_LAYER, name, x)) for name, x in named.items()]
        if {x.ndim for x in inputs} not in ({2}, {3}):
            shapes = ", ".join(str(x.shape) for x in inputs)
            raise ValueError(f"{_LAYER}: query, key and value must all be 2-d or all be 3-d, but got shapes {shapes}")
        bias = None if self.in_proj_bias is None else self.in_proj_bias.value
        matrices: tuple[Tensor, ...]
        if self.in_proj_weight is None:
            matrices = (self.q_proj_weight.value, self.k_proj_weight.value, self.v_proj_weight.value)
        elif query is key is value:
            return split(linear(inputs[0], self.in_proj_weight.value, bias), self.embed_dim, axis=-1)
        else:
            matrices = split(self.in_proj_weight.value, self.embed_dim)
        return tuple(map(linear, inputs, matrices, [None] * 3 if bias is None else split(bias, self.embed_dim)))

    def _extra_keys(self, k: Tensor) -> list[tuple[Tensor, Tensor]]:
        shape = (k.shape[0], 1, self.embed_dim)
        pairs = [] if self.bias_k is None or self.bias_v is None else [(self.bias_k.value, self.bias_v.value)]
        if self.add_zero_attn:
            pairs.append((zeros(()), zeros(())))
        return [
            (broadcast_to(key, shape).astype(k.dtype), broadcast_to(value, shape).astype(k.dtype))
            for key, value in pairs
        ]


def _offsets(scores: tuple[int, ...], key_padding_mask: TensorLike, attn_mask: TensorLike) -> Tensor | None:
    """What the masks add to scores of shape `(batch, heads, queries, keys)`."""
    batch, heads, queries, keys = scores
    padding = pairs = None
    if key_padding_mask is not None:
        padding = _additive("key_padding_mask", key_padding_mask, (batch, keys))[:, None, None]
    if attn_mask is not None and as_node(_LAYER, attn_mask).ndim == 3:
        pairs = _additive("attn_mask", attn_mask, (batch * heads, queries, keys)).reshape(scores)
    elif attn_mask is not None:
        pairs = _additive("attn_mask", attn_mask, (queries, keys))
    return _total(padding, pairs)


def _additive(name: str, mask: TensorLike, shape: tuple[int, ...]) -> Tensor:
    tensor = Tensor(shaped_as(_LAYER, name, as_node(_LAYER, mask), as_shape(_LAYER, shape)))
    if tensor.dtype in dtypes.INTEGERS:
        raise TypeError(f"{_LAYER}: {name} must be a bool or float tensor, but got {tensor.dtype}")
    return where(tensor, -math.inf, 0.0) if tensor.dtype == dtypes.bool_ else tensor.astype(dtypes.float32)


def _total(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second
