"""Qwen3: a norm for each head of the queries and keys."""

from collections.abc import Collection

from brograph.llm.families.decoder import ATTENTION, switched_biases
from brograph.llm.families.qwen2 import Qwen2
from brograph.llm.settings import Settings


class Qwen3(Qwen2):
    model_type, class_name, architecture = "qwen3", "Qwen3", "qwen3"
    absent = {**Qwen2.absent, "head_dim": 128}
    has_head_norms = True

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        return switched_biases(settings, attention_bias=ATTENTION)
