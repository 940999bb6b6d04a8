"""Gemma 2: GELU, norms after each branch too, a window in every other layer, and capped scores and logits."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.llm.families.decoder import ATTENTION, Batch, Decoder, Fields, Shapes, gguf_windows, switched_biases
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight


@dataclass(frozen=True, kw_only=True, eq=False)
class Gemma2(Decoder):
    model_type, class_name, architecture = "gemma2", "Gemma2", "gemma2"
    absent = {
        **{"eos_token_id": 1, "tie_word_embeddings": True, "num_attention_heads": 8, "num_key_value_heads": 4},
        **{"head_dim": 256, "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    }
    harmless = "hidden_act sliding_window_size"
    names = {
        **Decoder.names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    # The last layer of each period has no window.
    period: ClassVar[int] = 2
    # A GGUF file does not say by what scores are divided. llama.cpp knows the one exception by its number of layers.
    layers_of_27b: ClassVar[int] = 46

    query_pre_attn_scalar: float
    score_cap: float | None
    logit_cap: float | None

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        return super().from_folder(settings) | {
            "query_pre_attn_scalar": settings.number("query_pre_attn_scalar", 256),
            "score_cap": settings.number("attn_logit_softcapping", None),
            "logit_cap": settings.number("final_logit_softcapping", None),
        }

    @classmethod
    def require_activation(cls, settings: Settings) -> None:
        if settings.get("hidden_activation", str, "gelu_new") not in ("gelu_pytorch_tanh", "gelu_new"):
            settings.refuse("hidden_activation", "which is not GELU in its tanh form")

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        return settings.count("sliding_window", None), range(0, layers, 2)

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        return switched_biases(settings, attention_bias=ATTENTION)

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields = super().from_gguf(settings, tensors)
        is_27b, layers = fields["layers"] == cls.layers_of_27b, fields["layers"]
        return fields | {
            "query_pre_attn_scalar": fields["width"] // fields["heads"] if is_27b else fields["head_size"],
            "windows": gguf_windows(settings, layers, cls.absent["sliding_window"], cls.period),
            "score_cap": settings.number("attn_logit_softcapping", cls.absent.get("attn_logit_softcapping")),
            "logit_cap": settings.number("final_logit_softcapping", cls.absent.get("final_logit_softcapping")),
        }

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().to_gguf()
        caps = {"attn_logit_softcapping": self.score_cap, "final_logit_softcapping": self.logit_cap}
        return {"attention.sliding_window": 0} | keys | {key: float(cap) for key, cap in caps.items() if cap}, tensors

    @classmethod
    def converted(cls, name: str, weight: Tensor) -> Tensor:
        return weight.astype(bg.float32) + 1 if name.endswith("norm.weight") else weight

    def layer_shapes(self, layer: int) -> Shapes:
        after = ["post_attention_norm.weight", "post_ffw_norm.weight"]
        return super().layer_shapes(layer) | dict.fromkeys(after, (self.width,))

    def embedded(self, batch: Batch) -> Tensor:
        return super().embedded(batch) * self.width**0.5

    def added(self, x: Tensor, change: Tensor, layer: int, branch: str) -> Tensor:
        return x + self.norm(change, f"blk.{layer}.post_{branch}_norm")

    def scoring(self, layer: int) -> dict[str, Any]:
        return {"scale": self.query_pre_attn_scalar**-0.5, "softcap": self.score_cap}

    def activation(self, x: Tensor) -> Tensor:
        return bg.gelu(x, approximate="tanh")

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = super().logits(hidden_states)
        return bg.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits
