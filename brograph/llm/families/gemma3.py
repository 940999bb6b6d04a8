"""Gemma 3's text model: Gemma 2 with norms for heads, more windows, and another RoPE within those."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from brograph import Tensor
from brograph.llm.families.decoder import Batch, Decoder, Fields, gguf_windows, turn_of
from brograph.llm.families.gemma2 import Gemma2
from brograph.llm.rope import Rope, folder_rope, scaled_rope
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight

_LOCAL_BASE = 10000.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Gemma3(Gemma2):
    model_type, class_name, architecture = "gemma3_text", "Gemma3(Text)?", "gemma3"
    absent = {
        **{key: value for key, value in Gemma2.absent.items() if not key.endswith("softcapping")},
        **{"max_position_embeddings": 131072, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    }
    has_head_norms, period, layers_of_27b = True, 6, 62

    local_rope: Rope

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        fields = super().from_folder(settings)
        if fields["score_cap"]:
            settings.refuse("attn_logit_softcapping", "which transformers ignores in this family")
        usual = {"rope_theta": settings.number("rope_local_base_freq", _LOCAL_BASE)}
        values, size = usual | _parameters(settings, "sliding_attention"), fields["head_size"]
        return fields | {"local_rope": folder_rope(values, settings, size, size, fields["context"])}

    @classmethod
    def folder_rope(cls, settings: Settings, head_size: int, context: int) -> Rope:
        values = {"rope_theta": settings.number("rope_theta", 1e6), **_parameters(settings, "full_attention")}
        return folder_rope(values | settings.get("rope_scaling", dict, {}), settings, head_size, head_size, context)

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        period = settings.count("sliding_window_pattern", cls.period)
        return settings.count("sliding_window", None), [layer for layer in range(layers) if (layer + 1) % period]

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields = super().from_gguf(settings, tensors)
        base, size = Settings({"rope_theta": settings.number("rope.freq_base_swa", _LOCAL_BASE)}), fields["head_size"]
        windows = gguf_windows(settings, fields["layers"], period=cls.period)
        return fields | {"windows": windows, "local_rope": scaled_rope(base, size, size, fields["context"])}

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().to_gguf()
        return keys | {"rope.freq_base_swa": self.local_rope.settings["rope_theta"]}, tensors

    def turns(self, batch: Batch) -> list[tuple[Tensor, Tensor] | None]:
        local = turn_of(batch, self.local_rope.frequencies, self.local_rope.magnitude)
        return [local if layer in self.windows else turn for layer, turn in enumerate(super().turns(batch))]


class Gemma3WithImages(Gemma3):
    """The larger models come with an image encoder, which is left out."""

    model_type, class_name = "gemma3", "Gemma3(ForConditionalGeneration)?"
    unused_tensors = rf"(model\.)?(vision_tower|multi_modal_projector)\..*|{Decoder.unused_tensors}"

    @classmethod
    def text_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        shared = {key: values[key] for key in ("eos_token_id", "tie_word_embeddings", "architectures") if key in values}
        return Settings(values).get("text_config", dict, {}) | shared


def _parameters(settings: Settings, kind: str) -> dict[str, Any]:
    by_kind = Settings(settings.get("rope_parameters", dict, {}), ignore=settings.ignore)
    by_kind.refuse_unread("full_attention sliding_attention", {})
    return by_kind.get(kind, dict, {})
