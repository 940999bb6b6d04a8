"""The frequencies of rotary position embedding, and the ways in which models rescale them for a longer context."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph import limits
from brograph.llm import known_keys
from brograph.llm.settings import Settings

# For each of Hugging Face's names, the key under `{architecture}.rope.`.
_GGUF_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
}


class Rope(NamedTuple):
    # Radians for each position, for each pair of features.
    frequencies: np.ndarray
    # Those of its settings that a GGUF file can hold, by Hugging Face's names.
    settings: Mapping[str, Any]
    # Of the cosines and sines.
    magnitude: float = 1.0
    # The context that the scaling is meant for, if it says.
    context: int = 0

    def slowed(self, divisors: Any, name: str) -> "Rope":
        """With a divisor for each pair, as Llama 3's and Phi-3's scalings are stored."""
        if isinstance(divisors, bg.QuantizedTensor) or np.shape(divisors) != self.frequencies.shape:
            raise ValueError(f"{name} must be {len(self.frequencies)} floats")
        with np.errstate(all="ignore"):
            return self._replace(frequencies=self.frequencies / np.asarray(divisors, np.float64))

    def divisors(self, of: "Rope") -> np.ndarray:
        return (of.frequencies / self.frequencies).astype(np.float32)

    def turns_as(self, other: "Rope") -> bool:
        mine, theirs = ([*each.frequencies, each.magnitude] for each in (self, other))
        return len(mine) == len(theirs) and np.allclose(mine, theirs, rtol=1e-6, atol=0)

    def gguf_settings(self) -> dict[str, Any]:
        found = {f"rope.{_GGUF_KEYS[name]}": value for name, value in self.settings.items()}
        features = 2 * len(self.frequencies)
        implied = scaled_rope(Settings(self.settings), features, features, 1).magnitude
        found |= {} if implied == self.magnitude else {"rope.scaling.attn_factor": self.magnitude / implied}
        return found | {"rope.dimension_count": features}


def folder_parameters(settings: Settings) -> dict[str, Any]:
    """Before version 5, transformers had the base among the other settings, and two names for the kind of scaling."""
    old, new = settings.get("rope_scaling", dict, {}), settings.get("rope_parameters", dict, {})
    values = {"rope_theta": settings.number("rope_theta", None), **(old or new)}
    if original := settings.count("original_max_position_embeddings", None):
        values["original_max_position_embeddings"] = original
    return values


def folder_rope(values: Mapping[str, Any], settings: Settings, head_size: int, features: int, context: int) -> Rope:
    """From `rope_parameters`, in which any key that is not known is refused."""
    values = dict(values)
    values.setdefault("rope_type", values.pop("type", None))
    scaling = Settings(values, ignore=settings.ignore)
    rope = scaled_rope(scaling, head_size, features, context)
    scaling.refuse_unread(known_keys.ROPE, known_keys.NEUTRAL_ROPE)
    return rope


def gguf_rope(settings: Settings, tensors: dict[str, Any], head_size: int, context: int) -> Rope:
    """Takes its tensor, if any, out of `tensors`."""
    values = {name: settings.get(f"rope.{key}", object, None) for name, key in _GGUF_KEYS.items()}
    # As in llama.cpp, a factor alone scales linearly. It has an older name, and 0 stands for none.
    older_factor = settings.number_or_off("rope.scale_linear")
    values["factor"] = settings.number_or_off("rope.scaling.factor") or older_factor or 1
    values["original_max_position_embeddings"] = values["original_max_position_embeddings"] or None
    values["rope_type"] = settings.get("rope.scaling.type", str, "linear")
    rope = scaled_rope(Settings(values), head_size, settings.count("rope.dimension_count", head_size), context)
    if "rope_freqs.weight" in tensors:
        rope = rope.slowed(tensors.pop("rope_freqs.weight"), "the tensor rope_freqs.weight")
    return rope._replace(magnitude=rope.magnitude * settings.number("rope.scaling.attn_factor", 1))


def scaled_rope(settings: Settings, head_size: int, features: int, context: int) -> Rope:
    """`settings` has the names of Hugging Face's `rope_parameters`. Only the first `features` of a head turn."""
    limits.require_count(head_size, limits.MAX_HEAD_SIZE, "features in a head")
    if features % 2 or not 0 < features <= head_size:
        raise ValueError(f"RoPE cannot turn {features} features of a head that has {head_size}")
    base, kind = settings.number("rope_theta", 10000.0), settings.get("rope_type", str, "default")
    plain = float(base) ** -(np.arange(0, features, 2) / features)
    kept: dict[str, Any] = {"rope_theta": float(base)}
    # Dynamic scaling starts only beyond the context that the model was trained on.
    if kind in ("default", "none", "dynamic"):
        return Rope(plain, kept)
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"its RoPE scaling, {kind!r}, is not linear, llama3 or yarn")
    original = settings.count("original_max_position_embeddings", context)
    factor, magnitude = settings.number("factor", context / original), 1.0
    # How much of the scaling each pair gets. Those that turn many times within the original context need none.
    share = np.ones_like(plain)
    if kind == "llama3":
        turns = original * plain / (2 * math.pi)
        share = 1 - _ramp(turns, settings.number("low_freq_factor"), settings.number("high_freq_factor"))
    elif kind == "yarn":
        share, magnitude = _yarn_share(settings, features, base, original), _yarn_magnitude(settings, factor)
        kept |= {
            name: float(settings.number(name)) for name in ("beta_fast", "beta_slow") if settings.number(name, None)
        }
        kept |= {} if settings.get("truncate", bool, True) else {"truncate": False}
        kept["original_max_position_embeddings"] = original
    if kind != "llama3" and (kind, factor) != ("linear", 1):
        kept |= {"rope_type": kind, "factor": float(factor)}
    # A YaRN model's own context is often left as it was before the scaling.
    longest = int(min(original * factor, limits.MAX_ELEMENTS)) if kind == "yarn" else 0
    return Rope(plain * (1 - share + share / factor), kept, magnitude, longest)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


def _yarn_share(settings: Settings, features: int, base: float, original: int) -> np.ndarray:
    if base <= 1:
        raise ValueError(f"YaRN needs a RoPE base above 1, but it is {base}")
    low, high = (
        features / 2 * (math.log(original / (2 * math.pi)) - math.log(turns)) / math.log(base)
        for turns in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(features // 2), max(low, 0), min(high, features - 1))


def _yarn_magnitude(settings: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    own, common = (settings.get(key, int | float, 0) and settings.number(key) for key in ("mscale", "mscale_all_dim"))
    return settings.number(
        "attention_factor", (1 + own * growth) / (1 + common * growth) if own and common else 1 + growth
    )
