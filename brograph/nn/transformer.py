"""The layers of a transformer, as PyTorch lays them out. Masks are as in `MultiheadAttention`."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

from brograph.nn.attention import MultiheadAttention
from brograph.nn.layers import Dropout, Linear
from brograph.nn.module import Module
from brograph.nn.module_list import ModuleList
from brograph.nn.norms import LayerNorm
from brograph.nn.parameters import as_size
from brograph.ops.layers.activations import gelu, relu
from brograph.ops.support.arguments import DTypeLike, require_choice
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.tensor import Tensor

_ACTIVATIONS = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    # The attribute of each attention, in order.
    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not callable(activation):
            require_choice(type(self).__name__, "activation", activation, _ACTIVATIONS)
        for name in self._attentions:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype))
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        for number in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation: Any = activation if callable(activation) else _ACTIVATIONS[activation]

    def _through(self, x: TensorLike, *attended: tuple[TensorLike, TensorLike, TensorLike, bool]) -> Tensor:
        """For each attention: its keys if they are not its queries, its two masks, and whether it is causal."""
        result = Tensor(float_node(type(self).__name__, "x", x))
        for number in range(1, len(attended) + 2):
            norm, drop = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            y = norm(result) if self.norm_first else result
            if number > len(attended):
                y = self.linear2(self.dropout(self.activation(self.linear1(y))))
            else:
                memory, mask, padding, is_causal = attended[number - 1]
                keys = y if memory is None else memory
                y, _ = getattr(self, self._attentions[number - 1])(
                    y, keys, keys, padding, False, mask, is_causal=is_causal
                )
            result = result + drop(y) if self.norm_first else norm(result + drop(y))
        return result


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each with a residual connection and a norm."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._through(src, (None, src_mask, src_key_padding_mask, is_causal))


class TransformerDecoderLayer(_Layer):
    """As `TransformerEncoderLayer`, with attention to `memory` between its two parts."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike = None,
        memory_mask: TensorLike = None,
        tgt_key_padding_mask: TensorLike = None,
        memory_key_padding_mask: TensorLike = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        keys = Tensor(float_node(type(self).__name__, "memory", memory))
        return self._through(tgt, own, (keys, memory_mask, memory_key_padding_mask, memory_is_causal))


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer` in turn, and then `norm` if there is one."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.num_layers = as_size("TransformerEncoder", "num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        src: TensorLike,
        mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        result: Tensor = src if self.norm is None else self.norm(src)
        return result
