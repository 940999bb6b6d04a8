"""Reads a model from a Hugging Face folder: its settings and its safetensors."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import brograph as bg
from brograph import limits
from brograph.llm import known_keys
from brograph.llm.checkpoint import Checkpoint, Config, Generation, Rope
from brograph.llm.folder_text import read_text
from brograph.llm.rope import scaled_rope
from brograph.llm.settings import Settings, blamed_on, read_json

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# What transformers takes for a key that is absent, where that is not what it takes for null.
_ABSENT: dict[str, dict[str, Any]] = {
    "llama": {"eos_token_id": 2},
    "mistral": {"eos_token_id": 2, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"sliding_window": 4096, "num_key_value_heads": 32},
    "qwen3": {"sliding_window": 4096, "num_key_value_heads": 32, "head_dim": 128},
}
# Older models have their settings for generation in `config.json`.
_GENERATION_KEYS = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_GENERATION_KEYS |= {"max_length", "max_new_tokens", "early_stopping", "length_penalty", "remove_invalid_values"}
_GENERATION_KEYS |= {"return_dict_in_generate", *known_keys.NEUTRAL_GENERATION}
# transformers' default, which it used to write into every file.
_UNSET_MAX_LENGTH = 20
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def read_folder(folder: Path, ignore: Collection[str]) -> Checkpoint:
    config, settings = read_config(folder, ignore)
    generation = _generation(folder, settings)
    weights: dict[str, Any] = {}
    for name, weight in bg.load_weights(folder).items():
        if gguf_name(name) in weights:
            raise ValueError(f"has the tensor {name!r} under two names")
        # Old checkpoints also hold the frequencies that their settings give.
        if not re.search(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$", name):
            # Copied, since to read one from the mapping would bring back the pages of the matrices around it.
            weights[gguf_name(name)] = bg.asarray(weight.numpy()) if weight.ndim == 1 else weight
    if settings.get("tie_word_embeddings", bool, False):
        if "token_embd.weight" not in weights and "output.weight" in weights:
            weights["token_embd.weight"] = weights.pop("output.weight")
    elif "output.weight" not in weights:
        raise ValueError("lacks the tensor lm_head.weight, and tie_word_embeddings is not set")
    text = functools.partial(read_text, folder, config.architecture, ignore)
    checkpoint = Checkpoint(config, weights, generation, text, (folder / "tokenizer.json").exists())
    _require_biases(settings, config.layers, weights)
    return checkpoint


def read_config(folder: Path, ignore: Collection[str]) -> tuple[Config, Settings]:
    values = read_json(folder / "config.json")
    architecture = Settings(values).get("model_type", str)
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture, {architecture!r}, is not one of {', '.join(ARCHITECTURES)}")
    settings = Settings(_ABSENT[architecture] | values, ignore=ignore)
    if (activation := settings.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise ValueError(f"its activation, {activation!r}, is not silu")
    if values.get("quantization_config") or values.get("quantization"):
        raise ValueError("its weights are quantised by another library: use the plain model, or a GGUF file")
    for name in settings.get("architectures", list, []):
        if not re.fullmatch(rf"({'|'.join(ARCHITECTURES)})(ForCausalLM|Model)", str(name), re.IGNORECASE):
            settings.refuse("architectures", "which is no plain causal language model")
    if "AutoModelForCausalLM" in settings.get("auto_map", dict, {}):
        settings.refuse("auto_map", "so it is meant to run with code of its own")
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size, context = settings.count("head_dim", width // heads), settings.count("max_position_embeddings")
    layers, rope = settings.count("num_hidden_layers", most=limits.MAX_LAYERS), _rope(settings, head_size, context)
    kv_heads = settings.count("num_key_value_heads", heads)
    config = Config(
        architecture=architecture,
        layers=layers,
        width=width,
        hidden=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads if "num_key_value_heads" in values else min(kv_heads, heads),
        head_size=head_size,
        context=max(context, rope.context),
        eps=settings.number("rms_norm_eps", 1e-6),
        rope=rope,
        interleaved_rope=False,
        has_head_norms=architecture == "qwen3",
        windows=_windows(settings, architecture, layers),
    )
    read_elsewhere = " ".join(["model_type tie_word_embeddings attention_bias mlp_bias", *_GENERATION_KEYS])
    settings.refuse_unread(known_keys.CONFIG + read_elsewhere, known_keys.NEUTRAL_CONFIG)
    return config, settings


def _rope(settings: Settings, head_size: int, context: int) -> Rope:
    # Before version 5, transformers had the base among the other settings, and two names for the kind of scaling.
    old, new = settings.get("rope_scaling", dict, {}), settings.get("rope_parameters", dict, {})
    values = {"rope_theta": settings.number("rope_theta", None), **(old or new)}
    values.setdefault("rope_type", values.pop("type", None))
    if original := settings.count("original_max_position_embeddings", None):
        values["original_max_position_embeddings"] = original
    scaling = Settings(values, ignore=settings.ignore)
    rope = scaled_rope(scaling, head_size, head_size, context)
    scaling.refuse_unread(known_keys.ROPE, known_keys.NEUTRAL_ROPE)
    return rope


def _windows(settings: Settings, architecture: str, layers: int) -> dict[int, int]:
    is_qwen = architecture.startswith("qwen")
    slides = settings.get("use_sliding_window", bool, False) if is_qwen else architecture == "mistral"
    window = settings.count("sliding_window", None) if slides else None
    kinds = settings.get("layer_types", list, None)
    if kinds is None:
        first = max(settings.get("max_window_layers", int, 28), 0) if is_qwen else 0
        return dict.fromkeys(range(first, layers), window) if window else {}
    allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if len(kinds) != layers or not all(kind in allowed for kind in kinds):
        settings.refuse("layer_types", f"but needs {' or '.join(allowed)} for each of {layers} layers")
    return {layer: window for layer, kind in enumerate(kinds) if window and kind == "sliding_attention"}


def _require_biases(settings: Settings, layers: int, weights: Collection[str]) -> None:
    """transformers would drop a bias that the settings do not ask for, and make up one that is missing."""
    architecture = settings.get("model_type", str)
    parts = ["attn_q", "attn_k", "attn_v"] if architecture == "qwen2" else []
    if architecture in ("llama", "qwen3") and settings.get("attention_bias", bool, False):
        parts += ["attn_q", "attn_k", "attn_v", "attn_output"]
    if architecture == "llama" and settings.get("mlp_bias", bool, False):
        parts += ["ffn_gate", "ffn_up", "ffn_down"]
    wanted = {f"blk.{layer}.{part}.bias" for layer in range(layers) for part in parts}
    if odd := wanted ^ {name for name in weights if name.endswith(".bias")}:
        verb = "lacks" if min(odd) in wanted else "has"
        raise ValueError(
            f"{verb} the tensor {min(odd)}, against what its architecture, attention_bias and mlp_bias say"
        )


def _generation(folder: Path, config: Settings) -> Generation:
    file = folder / "generation_config.json"
    inline = {key: config.get(key, object, None) for key in _GENERATION_KEYS}
    settings = Settings(read_json(file) if file.exists() else inline, ignore=config.ignore)
    ends = config.token_ids("eos_token_id")
    with blamed_on(file if file.exists() else folder):
        strings = settings.get("stop_strings", str | list, [])
        strings = [strings] if isinstance(strings, str) else strings
        if not all(isinstance(each, str) and each for each in strings):
            settings.refuse("stop_strings", "but needs strings that are not empty")
        top_k, max_length = settings.number_or_off("top_k"), settings.count("max_length", None)
        generation = Generation(
            end_tokens=frozenset(settings.token_ids("eos_token_id") or ends),
            top_k=top_k and max(int(top_k), 1),
            top_p=settings.number_or_off("top_p", 1),
            min_p=settings.number_or_off("min_p", 1),
            repetition_penalty=settings.number("repetition_penalty", None),
            suppressed=settings.token_ids("suppress_tokens"),
            stop_strings=strings,
            max_tokens=settings.count("max_new_tokens", None),
            max_length=None if max_length == _UNSET_MAX_LENGTH else max_length,
        )
        settings.refuse_unread(known_keys.GENERATION, known_keys.NEUTRAL_GENERATION)
    return generation


def gguf_name(name: str) -> str:
    found = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
    if found is None or found[2] not in _GGUF_NAMES:
        return name
    return (f"blk.{found[1]}." if found[1] else "") + f"{_GGUF_NAMES[found[2]]}.{found[3]}"
