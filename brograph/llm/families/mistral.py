"""Mistral: Llama with a sliding window."""

from collections.abc import Iterable

from brograph.llm.families.decoder import Decoder
from brograph.llm.settings import Settings


class Mistral(Decoder):
    model_type, class_name, architecture = "mistral", "Mistral", "llama"
    is_like_llama_in_gguf = True
    absent = {"eos_token_id": 2, "sliding_window": 4096, "num_key_value_heads": 8}

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        return settings.count("sliding_window", None), range(layers)
