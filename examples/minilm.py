"""A BERT sentence encoder, such as all-MiniLM-L6-v2, written with brograph's public ops."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import brograph as bg

# The lengths are symbolic, so one compiled program serves every batch size and sentence length.
TOKENS = bg.Spec(("batch", "seq"), "int64")


@dataclass(frozen=True)
class Bert:
    config: dict[str, Any]
    weights: dict[str, bg.Tensor]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads `config.json` and `model.safetensors`, as transformers saves them."""
        path = folder / "config.json"
        try:
            config = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        if not isinstance(config, dict) or (config.get("model_type"), config.get("hidden_act")) != ("bert", "gelu"):
            raise ValueError(f'{path} must have the model_type "bert" and the hidden_act "gelu"')
        return cls(config, bg.load_weights(folder / "model.safetensors"))

    def embed(self, ids: bg.Tensor, mask: bg.Tensor, token_types: bg.Tensor) -> bg.Tensor:
        """A unit vector for each sentence: the direction of the mean of its tokens."""
        tokens = self.hidden_states(ids, mask, token_types)
        return bg.normalize(bg.masked_mean(tokens, (mask != 0)[..., None], axis=1))

    def hidden_states(self, ids: bg.Tensor, mask: bg.Tensor, token_types: bg.Tensor) -> bg.Tensor:
        """A vector for each token. The inputs are `(batch, seq)`, and `mask` is 0 at padding."""
        x = (
            bg.embedding(ids, self.weights["embeddings.word_embeddings.weight"])
            + bg.embedding(token_types, self.weights["embeddings.token_type_embeddings.weight"])
            + self.weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
        )
        x = self._norm(x, "embeddings.LayerNorm")
        visible = (mask != 0)[:, None, None, :]
        for index in range(self.config["num_hidden_layers"]):
            x = self._attention(x, visible, f"encoder.layer.{index}.attention")
            x = self._feed_forward(x, f"encoder.layer.{index}")
        return x

    def _attention(self, x: bg.Tensor, visible: bg.Tensor, name: str) -> bg.Tensor:
        q = self._split_heads(self._linear(x, f"{name}.self.query"))
        k = self._split_heads(self._linear(x, f"{name}.self.key"))
        v = self._split_heads(self._linear(x, f"{name}.self.value"))
        heads = bg.scaled_dot_product_attention(q, k, v, visible)
        merged = bg.reshape(bg.permute_dims(heads, (0, 2, 1, 3)), x.shape)
        return self._norm(x + self._linear(merged, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def _feed_forward(self, x: bg.Tensor, name: str) -> bg.Tensor:
        inner = bg.gelu(self._linear(x, f"{name}.intermediate.dense"))
        return self._norm(x + self._linear(inner, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def _split_heads(self, x: bg.Tensor) -> bg.Tensor:
        batch, seq, width = x.shape
        heads = self.config["num_attention_heads"]
        return bg.permute_dims(bg.reshape(x, (batch, seq, heads, width // heads)), (0, 2, 1, 3))

    def _linear(self, x: bg.Tensor, name: str) -> bg.Tensor:
        return bg.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def _norm(self, x: bg.Tensor, name: str) -> bg.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return bg.layer_norm(x, x.shape[-1], weight, bias, eps=self.config["layer_norm_eps"])
