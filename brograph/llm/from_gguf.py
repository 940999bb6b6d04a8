"""Reads a model from a GGUF file."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph import limits
from brograph.formats.gguf_file import GGUFFile
from brograph.llm import known_keys
from brograph.llm.checkpoint import Checkpoint, Config, Generation
from brograph.llm.rope import scaled_rope
from brograph.llm.settings import Settings
from brograph.llm.vocabulary import end_tokens, read_text

ARCHITECTURES = ("llama", "qwen2", "qwen3")
# For each of Hugging Face's names, the key under `{architecture}.rope.`.
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
}


def read_gguf(path: Path, ignore: Collection[str]) -> Checkpoint:
    file = GGUFFile(path)
    general = Settings(file.metadata, ignore=ignore)
    if (kind := general.get("general.type", str, "model")) in ("adapter", "imatrix", "mmproj"):
        raise ValueError(f"is no language model: its general.type is {kind!r}")
    if (parts := general.get("split.count", int, 1)) > 1:
        raise ValueError(f"is one of {parts} parts: join them with llama.cpp's `llama-gguf-split --merge`")
    architecture = general.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture, {architecture!r}, is not one of {', '.join(ARCHITECTURES)}")
    # Of the keys outside the groups that are read here, llama.cpp acts only on these. The rest describe the file.
    for key in general:
        if key.startswith(("adapter.", "prism.hadamard.")):
            general.refuse(key, "which is not supported")
    config = _config(Settings(file.metadata, f"{architecture}.", ignore), architecture)
    tokenizer = Settings(file.metadata, "tokenizer.", ignore)
    generation = _generation(Settings(file.metadata, "general.sampling.", ignore), tokenizer)
    weights = file.tensors()
    _split_fused(weights, config)
    # Llama 3's scaling is stored as a divisor for each pair.
    if (divisors := weights.pop("rope_freqs.weight", None)) is not None:
        if not isinstance(divisors, bg.Tensor) or divisors.shape != config.rope.frequencies.shape:
            raise ValueError(f"the tensor rope_freqs.weight must be floats of shape {config.rope.frequencies.shape}")
        config.rope.frequencies[:] /= np.asarray(divisors, np.float64)
    text = functools.partial(read_text, tokenizer, general.get("general.name", str, ""))
    return Checkpoint(config, weights, generation, text)


def _config(settings: Settings, architecture: str) -> Config:
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size, context = settings.count("attention.key_length", width // heads), settings.count("context_length")
    rope = {name: settings.get(f"rope.{key}", object, None) for name, key in _ROPE_KEYS.items()}
    # As in llama.cpp, a factor alone scales linearly. It has an older name, and 0 stands for none.
    older_factor = settings.number_or_off("rope.scale_linear")
    rope["factor"] = settings.number_or_off("rope.scaling.factor") or older_factor or 1
    rope["original_max_position_embeddings"] = rope["original_max_position_embeddings"] or None
    rope["rope_type"] = settings.get("rope.scaling.type", str, "linear")
    scaled = scaled_rope(Settings(rope), head_size, settings.count("rope.dimension_count", head_size), context)
    if settings.count("attention.value_length", head_size) != head_size:
        settings.refuse("attention.value_length", f"but its keys have the length {head_size}")
    layers = settings.count("block_count", most=limits.MAX_LAYERS)
    config = Config(
        architecture=architecture,
        layers=layers,
        width=width,
        hidden=settings.count("feed_forward_length"),
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        context=max(context, scaled.context),
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        rope=scaled._replace(magnitude=scaled.magnitude * settings.number("rope.scaling.attn_factor", 1)),
        # The rows of a Llama's Q and K have been permuted so that each pair lies together.
        interleaved_rope=architecture == "llama",
        has_head_norms=architecture == "qwen3",
        windows=_windows(settings, layers),
    )
    settings.refuse_unread(known_keys.GGUF_NETWORK, known_keys.NEUTRAL_GGUF_NETWORK)
    return config


def _windows(settings: Settings, layers: int) -> dict[int, int]:
    # Either a flag for each layer, or a period whose last layer has no window.
    pattern = settings.get("attention.sliding_window_pattern", int | np.ndarray, 0)
    if not settings.get("attention.sliding_window", int, 0):
        return {}
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern != 0 for layer in range(layers)]
    if len(pattern) != layers:
        settings.refuse("attention.sliding_window_pattern", f"but has {layers} layers")
    return {layer: settings.count("attention.sliding_window") for layer in range(layers) if pattern[layer]}


def _generation(sampling: Settings, tokenizer: Settings) -> Generation:
    top_k, window = sampling.number_or_off("top_k"), sampling.get("penalty_last_n", int, 64)
    penalty = sampling.number("penalty_repeat", None)
    generation = Generation(
        end_tokens=end_tokens(tokenizer),
        top_k=top_k and max(int(top_k), 1),
        top_p=sampling.number_or_off("top_p", 1),
        min_p=sampling.number_or_off("min_p", 1),
        repetition_penalty=penalty if window else None,
        penalty_window=window if penalty and window > 0 else None,
        suppressed=tokenizer.token_ids("ggml.suppress_tokens"),
    )
    sampling.refuse_unread(known_keys.GGUF_SAMPLING, known_keys.NEUTRAL_GGUF_SAMPLING)
    return generation


def _split_fused(weights: dict[str, Any], config: Config) -> None:
    """Cuts each `attn_qkv` into the three that it stacks. One beside any of them is left, to be refused."""
    cuts = np.cumsum([config.heads, config.kv_heads, config.kv_heads]) * config.head_size
    for name in [name for name in weights if ".attn_qkv." in name]:
        fused, names = weights[name], [name.replace("qkv", part) for part in "qkv"]
        if fused.shape[:1] != (cuts[-1],):
            raise ValueError(f"the tensor {name} must have {cuts[-1]} rows, but has the shape {fused.shape}")
        if any(each in weights for each in names):
            continue
        is_plain = isinstance(weights.pop(name), bg.Tensor)
        rows = (fused if is_plain else bg.to_blocks(fused)).numpy()
        for each, part in zip(names, np.split(rows, cuts[:-1]), strict=True):
            shape = (len(part), *fused.shape[1:])
            weights[each] = bg.asarray(part) if is_plain else bg.from_blocks(part, fused.format, shape)
