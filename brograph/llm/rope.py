"""The frequencies of rotary position embedding, and the ways in which models rescale them for a longer context."""

import math

import numpy as np

from brograph import limits
from brograph.llm.checkpoint import Rope
from brograph.llm.settings import Settings


def scaled_rope(settings: Settings, head_size: int, features: int, context: int) -> Rope:
    """`settings` has the names of Hugging Face's `rope_parameters`. Only the first `features` of a head turn."""
    limits.require_count(head_size, limits.MAX_HEAD_SIZE, "features in a head")
    if features % 2 or not 0 < features <= head_size:
        raise ValueError(f"RoPE cannot turn {features} features of a head that has {head_size}")
    base, kind = settings.number("rope_theta", 10000.0), settings.get("rope_type", str, "default")
    plain = float(base) ** -(np.arange(0, features, 2) / features)
    # Dynamic scaling starts only beyond the context that the model was trained on.
    if kind in ("default", "none", "dynamic"):
        return Rope(plain)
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
    # A YaRN model's own context is often left as it was before the scaling.
    longest = int(min(original * factor, limits.MAX_ELEMENTS)) if kind == "yarn" else 0
    return Rope(plain * (1 - share + share / factor), magnitude, longest)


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
