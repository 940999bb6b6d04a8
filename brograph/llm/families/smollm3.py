"""SmolLM3: Llama in which some layers have no RoPE."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from brograph import Tensor
from brograph.llm.families.decoder import Batch, Fields
from brograph.llm.families.llama import Llama
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight

_INTERVAL = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class SmolLM3(Llama):
    model_type, class_name, architecture = "smollm3", "SmolLM3", "smollm3"
    absent = {"eos_token_id": 128001, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}

    layers_without_rope: frozenset[int]

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        fields = super().from_folder(settings)
        return fields | {"layers_without_rope": _without_rope(settings, fields["layers"])}

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        window = settings.count("sliding_window", None) if settings.get("use_sliding_window", bool, False) else None
        return window, _without_rope(settings, layers)

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields = super().from_gguf(settings, tensors)
        flags = settings.get("attention.rope_pattern", np.ndarray, np.arange(1, fields["layers"] + 1) % _INTERVAL)
        if len(flags) != fields["layers"]:
            settings.refuse("attention.rope_pattern", f"but has {fields['layers']} layers")
        return fields | {"layers_without_rope": frozenset(np.flatnonzero(flags == 0).tolist())}

    def turns(self, batch: Batch) -> list[tuple[Tensor, Tensor] | None]:
        return [None if n in self.layers_without_rope else turn for n, turn in enumerate(super().turns(batch))]


def _without_rope(settings: Settings, layers: int) -> frozenset[int]:
    interval = settings.count("no_rope_layer_interval", _INTERVAL)
    # Against its name, it has 1 for a layer with RoPE.
    flags = settings.get("no_rope_layers", list, [(layer + 1) % interval for layer in range(layers)])
    if len(flags) < layers:
        settings.refuse("no_rope_layers", f"but has {layers} layers")
    return frozenset(layer for layer in range(layers) if not flags[layer])
