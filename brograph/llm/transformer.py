"""The network itself, and its cache of keys and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import brograph as bg
from brograph.llm.checkpoint import Config


class Transformer:
    def __init__(self, config: Config, weights: Mapping[str, Any], context: int, may_round: bool) -> None:
        self._config, self._weights = config, weights
        self._frequencies = bg.asarray(config.rope.frequencies, dtype=bg.float32)
        # Beside the error of quantised weights, that of 16 bits is nothing, and long contexts are limited by the cache.
        is_rounded = may_round and any(isinstance(weight, bg.QuantizedTensor) for weight in weights.values())
        shape, dtype = (config.kv_heads, context, config.head_size), np.float16 if is_rounded else np.float32
        # A state is copied when it is first written. Until then they can all be one array that takes no memory.
        self._blank = bg.asarray(np.zeros(shape, dtype), copy=False)
        self._keys = [bg.State(self._blank, name=f"keys{layer}") for layer in range(config.layers)]
        self._values = [bg.State(self._blank, name=f"values{layer}") for layer in range(config.layers)]

    def release_cache(self) -> None:
        for state in (*self._keys, *self._values):
            state.value = self._blank

    def hidden_states(self, ids: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        """For tokens that follow the first `position` in the cache, and are added to it."""
        positions = (position + bg.arange(ids.shape[0])).astype(bg.float32)
        angles, magnitude = positions[:, None] * self._frequencies, self._config.rope.magnitude
        turn = bg.cos(angles) * magnitude, bg.sin(angles) * magnitude
        x = bg.embedding(ids, self._weights["token_embd.weight"]).astype(bg.float32)
        for layer in range(self._config.layers):
            x = x + self._attend(layer, self._norm(x, f"blk.{layer}.attn_norm"), position, turn)
            x = x + self._feed_forward(layer, self._norm(x, f"blk.{layer}.ffn_norm"))
        return x

    def logits(self, hidden_states: bg.Tensor) -> bg.Tensor:
        matrix = "output" if "output.weight" in self._weights else "token_embd"
        normed = self._norm(hidden_states, "output_norm")
        return bg.linear(normed, self._weights[f"{matrix}.weight"], self._weights.get("output.bias"))

    def _attend(self, layer: int, x: bg.Tensor, position: bg.Tensor, turn: tuple[bg.Tensor, bg.Tensor]) -> bg.Tensor:
        config, count = self._config, x.shape[0]

        def heads(name: str, number: int) -> bg.Tensor:
            y = self._linear(x, f"blk.{layer}.attn_{name}").reshape(count, number, config.head_size)
            if config.has_head_norms and name != "v":
                y = self._norm(y, f"blk.{layer}.attn_{name}_norm")
            y = bg.permute_dims(y, (1, 0, 2))
            return y if name == "v" else bg.apply_rope(y, *turn, interleaved=config.interleaved_rope)

        q, k, v = heads("q", config.heads), heads("k", config.kv_heads), heads("v", config.kv_heads)
        keys, values = self._keys[layer], self._values[layer]
        keys.value = bg.kv_cache_update(keys.value, k.astype(keys.dtype), position)
        values.value = bg.kv_cache_update(values.value, v.astype(values.dtype), position)
        k, v = keys.value.astype(q.dtype), values.value.astype(q.dtype)
        window = (config.windows.get(layer, 0) - 1, -1)
        y = bg.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True, kv_len=position + count, window_size=window
        )
        merged = bg.permute_dims(y, (1, 0, 2)).reshape(count, config.heads * config.head_size)
        return self._linear(merged, f"blk.{layer}.attn_output")

    def _feed_forward(self, layer: int, x: bg.Tensor) -> bg.Tensor:
        gated = bg.silu(self._linear(x, f"blk.{layer}.ffn_gate")) * self._linear(x, f"blk.{layer}.ffn_up")
        return self._linear(gated, f"blk.{layer}.ffn_down")

    def _linear(self, x: bg.Tensor, name: str) -> bg.Tensor:
        return bg.linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _norm(self, x: bg.Tensor, name: str) -> bg.Tensor:
        return bg.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"].astype(bg.float32), eps=self._config.eps)
