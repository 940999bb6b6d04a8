"""Qwen3 with experts, which have a size of their own and may leave some layers dense."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from brograph.llm.families.decoder import Fields
from brograph.llm.families.experts import Experts
from brograph.llm.families.qwen3 import Qwen3
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight


class Qwen3Moe(Experts, Qwen3):
    model_type, class_name, architecture = "qwen3_moe", "Qwen3Moe", "qwen3moe"
    absent = {"sliding_window": 4096, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        fields = super().from_folder(settings)
        step, listed = settings.count("decoder_sparse_step", 1), settings.get("mlp_only_layers", list, [])
        return fields | {
            "expert_hidden": settings.count("moe_intermediate_size", 768),
            "shares_add_to_one": settings.get("norm_topk_prob", bool, False),
            "dense_layers": frozenset(n for n in range(fields["layers"]) if n in listed or (n + 1) % step),
        }

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        return super().usual_windows(settings, layers)[0], range(layers)

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields = super().from_gguf(settings, tensors)
        share = fields["hidden"] // fields["chosen"]
        return fields | {"expert_hidden": settings.count("expert_feed_forward_length", share)}

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().to_gguf()
        return keys | {"expert_feed_forward_length": self.expert_hidden}, tensors
