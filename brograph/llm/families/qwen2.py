"""Qwen2 and Qwen2.5: biases for queries, keys and values, and perhaps a window in the later layers."""

from collections.abc import Collection, Iterable

from brograph.llm.families.decoder import Decoder
from brograph.llm.settings import Settings


class Qwen2(Decoder):
    model_type, class_name, architecture = "qwen2", "Qwen2", "qwen2"
    absent = {"sliding_window": 4096, "num_key_value_heads": 32}

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        window = settings.count("sliding_window", None) if settings.get("use_sliding_window", bool, False) else None
        return window, range(max(settings.get("max_window_layers", int, 28), 0), layers)

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        return "attn_q", "attn_k", "attn_v"
