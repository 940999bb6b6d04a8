"""A model as a file describes it, whatever the file's format. Weights go by the names that GGUF gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph.llm.text import Text


class Rope(NamedTuple):
    # Radians for each position, for each pair of features.
    frequencies: np.ndarray
    # Of the cosines and sines.
    magnitude: float = 1.0
    # The context that the scaling is meant for, if it says.
    context: int = 0


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    # The most tokens that the model is meant for.
    context: int
    eps: float
    rope: Rope
    interleaved_rope: bool
    has_head_norms: bool
    # For each layer that has a limit, how many of the last tokens it attends to.
    windows: Mapping[int, int]


class Generation(NamedTuple):
    """What a model's files say of generating, for calls that do not."""

    end_tokens: frozenset[int]
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    # How many of the last tokens are penalised, if not all.
    penalty_window: int | None = None
    suppressed: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    max_tokens: int | None = None
    # With the prompt.
    max_length: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, Any]
    generation: Generation
    # Called only if text is wanted: a model can work on token ids without a tokenizer.
    read_text: Callable[[], Text]
    # Whether the tokenizer may know of end tokens that `generation` lacks.
    text_has_ends: bool = False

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
        take("output.bias", vocabulary, required=False)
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
