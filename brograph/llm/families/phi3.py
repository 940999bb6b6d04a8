"""Phi-3 and Phi-4: stacked matrices, and a second RoPE for sequences that outgrow the original context."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.llm.families.decoder import Batch, Decoder, Fields, Stacks, turn_of
from brograph.llm.rope import Rope, folder_parameters, folder_rope, gguf_rope
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight

_KINDS = ("short", "long")
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True, eq=False)
class Phi3(Decoder):
    model_type, class_name, architecture = "phi3", "Phi3", "phi3"
    absent = {"eos_token_id": 32000, "rms_norm_eps": 1e-5, _ORIGINAL: 4096}
    # Its folders still name the code that transformers has since taken in.
    harmless = "auto_map full_attn_mod interpolate_factor lm_head_bias"
    names = {**Decoder.names, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    is_saved_stacked = True

    # For a sequence of more than `short_context` tokens, at all its positions.
    long_rope: Rope | None = None
    short_context: int = 0

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        fields, scaling = super().from_folder(settings), Settings(folder_parameters(settings))
        if not _is_long(scaling):
            return fields
        original = scaling.count(_ORIGINAL)
        factor = scaling.number("factor", fields["context"] / original)
        usual = math.sqrt(1 + math.log(factor) / math.log(max(original, 2))) if factor > 1 else 1
        plain = fields["rope"]._replace(magnitude=scaling.number("attention_factor", usual))
        lists = {kind: scaling.get(f"{kind}_factor", list) for kind in _KINDS}
        if not all(isinstance(each, int | float) for factors in lists.values() for each in factors):
            raise ValueError("its short_factor and long_factor must hold numbers")
        short, long = (plain.slowed(factors, f"the setting {kind}_factor") for kind, factors in lists.items())
        return fields | {"rope": short, "long_rope": long, "short_context": original}

    @classmethod
    def folder_rope(cls, settings: Settings, head_size: int, context: int) -> Rope:
        values = folder_parameters(settings)
        scaling = Settings(values)
        share = scaling.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
        own = ["partial_rotary_factor"]
        own += ["type", "rope_type", "short_factor", "long_factor", "attention_factor"] if _is_long(scaling) else []
        others = {key: value for key, value in values.items() if key not in own}
        return folder_rope(others, settings, head_size, int(head_size * min(share, 2)), context)

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        return settings.count("sliding_window", None), range(layers)

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields, names = super().from_gguf(settings, tensors), [f"rope_factors_{kind}.weight" for kind in _KINDS]
        if not all(name in tensors for name in names):
            return fields
        short, long = (fields["rope"].slowed(tensors.pop(name), f"the tensor {name}") for name in names)
        original = settings.count("rope.scaling.original_context_length")
        return fields | {"rope": short, "long_rope": long, "short_context": original}

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().to_gguf()
        if self.rope is None or self.long_rope is None:
            return keys, tensors
        plain = gguf_rope(Settings(keys), {}, self.head_size, self.context)
        ropes = zip(_KINDS, (self.rope, self.long_rope), strict=True)
        tensors = {f"rope_factors_{kind}.weight": rope.divisors(plain) for kind, rope in ropes}
        return keys | {"rope.scaling.original_context_length": self.short_context}, tensors

    @property
    def stacks(self) -> Stacks:
        return super().stacks | {"ffn_up": {"ffn_gate": self.hidden, "ffn_up": self.hidden}}

    def regime(self, length: int) -> int:
        return int(self.long_rope is not None and length > self.short_context)

    def turns(self, batch: Batch) -> list[tuple[Tensor, Tensor] | None]:
        if self.rope is None or self.long_rope is None:
            return super().turns(batch)
        short, long = (rope.frequencies.astype(np.float32) for rope in (self.rope, self.long_rope))
        frequencies = bg.where(batch.regimes[:, None, None, None] > 0, long, short)
        return [turn_of(batch, frequencies, self.rope.magnitude)] * self.layers


def _is_long(scaling: Settings) -> bool:
    """Early folders gave LongRoPE two other names."""
    return scaling.get("rope_type", str, scaling.get("type", str, "")) in ("longrope", "su", "yarn")
