"""Granite 3: Llama with constant factors on its embedding, branches, scores and logits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from brograph import Tensor
from brograph.llm.families.decoder import ATTENTION, FEED_FORWARD, Batch, Decoder, Fields, switched_biases
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight

# The key of each field in a folder, which is its own name, and in a GGUF file.
_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Granite(Decoder):
    model_type, class_name, architecture = "granite", "Granite", "granite"
    is_like_llama_in_gguf = True
    absent = {"eos_token_id": 2}

    embedding_multiplier: float
    residual_multiplier: float
    attention_multiplier: float
    # A divisor.
    logits_scaling: float

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        return super().from_folder(settings) | {name: settings.number(name, 1.0) for name in _FACTORS}

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        return switched_biases(settings, attention_bias=ATTENTION, mlp_bias=FEED_FORWARD)

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields = super().from_gguf(settings, tensors)
        if not settings.get("rope.scaling.finetuned", bool, True):
            settings.refuse("rope.scaling.finetuned", "which in this family switches RoPE off")
        usual = dict.fromkeys(_FACTORS, 1.0) | {"attention_multiplier": fields["head_size"] ** -0.5}
        return fields | {name: settings.number_or_off(key) or usual[name] for name, key in _FACTORS.items()}

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().to_gguf()
        return keys | {key: float(getattr(self, name)) for name, key in _FACTORS.items()}, tensors

    def embedded(self, batch: Batch) -> Tensor:
        return super().embedded(batch) * self.embedding_multiplier

    def added(self, x: Tensor, change: Tensor, layer: int, branch: str) -> Tensor:
        return x + change * self.residual_multiplier

    def scoring(self, layer: int) -> dict[str, Any]:
        return {"scale": self.attention_multiplier}

    def logits(self, hidden_states: Tensor) -> Tensor:
        return super().logits(hidden_states) / self.logits_scaling
