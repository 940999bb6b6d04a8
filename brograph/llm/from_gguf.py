"""Reads a model from a GGUF file."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph import limits
from brograph.frontend.gguf_file import GGUFFile
from brograph.llm.checkpoint import Checkpoint, Config, Settings
from brograph.llm.rope import scaled_rope
from brograph.llm.vocabulary import end_tokens, read_text

ARCHITECTURES = ("llama", "qwen2", "qwen3")
# For each of Hugging Face's names, the key under `{architecture}.rope.`.
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "attention_factor": "scaling.yarn_attn_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
}


def read_gguf(path: Path) -> Checkpoint:
    file = GGUFFile(path)
    general = Settings(file.metadata)
    if (parts := general.get("split.count", int, 1)) > 1:
        raise ValueError(f"is one of {parts} parts: join them with llama.cpp's `llama-gguf-split --merge`")
    architecture = general.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture, {architecture!r}, is not one of {', '.join(ARCHITECTURES)}")
    config = _config(file.metadata, architecture)
    weights = file.tensors()
    # Llama 3's scaling is stored as a divisor for each pair.
    if (divisors := weights.pop("rope_freqs.weight", None)) is not None:
        if not isinstance(divisors, bg.Tensor) or divisors.shape != config.rope.frequencies.shape:
            raise ValueError(f"the tensor rope_freqs.weight must be floats of shape {config.rope.frequencies.shape}")
        config.rope.frequencies[:] /= np.asarray(divisors, np.float64)
    tokenizer = Settings(file.metadata, "tokenizer.")
    return Checkpoint(config, weights, end_tokens(tokenizer), functools.partial(read_text, tokenizer))


def _config(metadata: dict[str, Any], architecture: str) -> Config:
    settings = Settings(metadata, f"{architecture}.")
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size, context = settings.count("attention.key_length", width // heads), settings.count("context_length")
    rope = {name: settings.get(f"rope.{key}", object, None) for name, key in _ROPE_KEYS.items()}
    # As in llama.cpp, a factor alone scales linearly. It has an older name, and 0 stands for none.
    rope["factor"] = settings.get("rope.scaling.factor", int | float, 0) or settings.get("rope.scale_linear", float, 0)
    rope["factor"] = rope["factor"] or 1
    rope["rope_type"] = settings.get("rope.scaling.type", str, "linear")
    return Config(
        layers=settings.count("block_count", most=limits.MAX_LAYERS),
        width=width,
        hidden=settings.count("feed_forward_length"),
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        context=context,
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        rope=scaled_rope(Settings(rope), head_size, settings.count("rope.dimension_count", head_size), context),
        # The rows of a Llama's Q and K have been permuted so that each pair lies together.
        interleaved_rope=architecture == "llama",
        has_head_norms=architecture == "qwen3",
        windows={},
    )
