"""A model as a file describes it, whatever the file's format. Weights go by the names that GGUF gives them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph import limits
from brograph.llm.text import Text

_REQUIRED: Any = object()


class Settings:
    """A file's named values. One that is missing or makes no sense raises `ValueError`."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self._values.get(self._prefix + key)
        if value is None and default is _REQUIRED:
            raise ValueError(f"lacks the setting {self._prefix}{key}")
        # JSON's integers have no limit, and one that has too many digits is not even a float.
        if value is not None and (not isinstance(value, kind) or (isinstance(value, int) and abs(value) >= 2**63)):
            raise ValueError(f"the setting {self._prefix}{key} cannot be {value!r:.60}")
        return default if value is None else value

    def count(self, key: str, default: Any = _REQUIRED, most: int = limits.MAX_ELEMENTS) -> Any:
        count = self._positive(key, self.get(key, int, default))
        if count is None:
            return None
        if count > most:
            raise ValueError(f"the setting {self._prefix}{key} is {count}, but the limit is {most:,}")
        return int(count)

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._positive(key, self.get(key, int | float, default))

    def _positive(self, key: str, value: Any) -> Any:
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"the setting {self._prefix}{key} must be positive, but is {value}")
        return value


class Rope(NamedTuple):
    # Radians for each position, for each pair of features.
    frequencies: np.ndarray
    # Of the cosines and sines.
    magnitude: float = 1.0


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    # The most tokens that the model was trained on.
    context: int
    eps: float
    rope: Rope
    interleaved_rope: bool
    has_head_norms: bool
    # For each layer that has a limit, how many of the last tokens it attends to.
    windows: Mapping[int, int]


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, Any]
    end_tokens: frozenset[int]
    # Called only if text is wanted: a model can work on token ids without a tokenizer.
    read_text: Callable[[], Text]

    def __post_init__(self) -> None:
        config, unused = self.config, dict(self.weights)
        if config.heads % config.kv_heads:
            raise ValueError(f"its {config.heads} heads cannot share {config.kv_heads} key and value heads")
        if not np.all(np.abs([*config.rope.frequencies, config.rope.magnitude]) <= np.finfo(np.float32).max):
            raise ValueError("its RoPE settings give frequencies that are not finite")

        def take(name: str, *shape: int, required: bool = True) -> None:
            weight = unused.pop(name, None)
            if weight is None and required:
                raise ValueError(f"lacks the tensor {name}")
            if weight is not None and weight.shape != shape:
                raise ValueError(f"the tensor {name} must have shape {shape}, but has {weight.shape}")
            is_float = isinstance(weight, bg.Tensor) and bg.isdtype(weight.dtype, "real floating")
            if weight is not None and not is_float and (isinstance(weight, bg.Tensor) or len(shape) == 1):
                kind = weight.dtype if isinstance(weight, bg.Tensor) else weight.format
                raise ValueError(f"the tensor {name} must be of floats, but is {kind}")

        width, queries, keys = config.width, config.heads * config.head_size, config.kv_heads * config.head_size
        vocabulary = next(iter(np.shape(unused.get("token_embd.weight", 0))), 0)
        take("token_embd.weight", vocabulary, width)
        take("output.weight", vocabulary, width, required=False)
        take("output_norm.weight", width)
        norms = {"attn_norm": width, "ffn_norm": width}
        norms |= {"attn_q_norm": config.head_size, "attn_k_norm": config.head_size} if config.has_head_norms else {}
        matrices = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        matrices |= {"attn_output": (width, queries), "ffn_down": (width, config.hidden)}
        matrices |= {"ffn_gate": (config.hidden, width), "ffn_up": (config.hidden, width)}
        for layer in range(config.layers):
            for name, size in norms.items():
                take(f"blk.{layer}.{name}.weight", size)
            for name, shape in matrices.items():
                take(f"blk.{layer}.{name}.weight", *shape)
                take(f"blk.{layer}.{name}.bias", shape[0], required=False)
        # To ignore one would be to compute some other model.
        if unused:
            raise ValueError(f"has the tensor {min(unused)}, which is no part of its architecture")
