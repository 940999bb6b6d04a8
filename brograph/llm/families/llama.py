"""Llama, and the many models that keep its network, such as SmolLM2."""

from collections.abc import Collection

from brograph.llm.families.decoder import ATTENTION, FEED_FORWARD, Decoder, switched_biases
from brograph.llm.settings import Settings


class Llama(Decoder):
    model_type, class_name, architecture = "llama", "Llama", "llama"
    is_like_llama_in_gguf = True
    absent = {"eos_token_id": 2}

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        return switched_biases(settings, attention_bias=ATTENTION, mlp_bias=FEED_FORWARD)
