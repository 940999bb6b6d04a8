"""Reads a model from a Hugging Face folder: `config.json`, safetensors and `tokenizer.json`."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import brograph as bg
from brograph import limits
from brograph.llm.checkpoint import Checkpoint, Config, Settings
from brograph.llm.rope import scaled_rope
from brograph.llm.text import Text

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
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


def read_folder(folder: Path) -> Checkpoint:
    config, settings = read_config(folder), Settings(_json(folder / "config.json"))
    # Old checkpoints also hold the frequencies that their settings give.
    weights = {_gguf_name(name): each for name, each in bg.load_weights(folder).items() if "rotary_emb" not in name}
    # Copied, since to read one from the mapping would bring back the pages of the matrices around it.
    weights |= {name: bg.asarray(each.numpy()) for name, each in weights.items() if each.ndim == 1}
    if "output.weight" not in weights and not settings.get("tie_word_embeddings", bool, False):
        raise ValueError("lacks the tensor lm_head.weight, and tie_word_embeddings is not set")
    ends = settings.get("eos_token_id", int | list, [])
    ends = Settings(_json(folder / "generation_config.json")).get("eos_token_id", int | list, ends)
    end_tokens = frozenset(each for each in ([ends] if isinstance(ends, int) else ends) if isinstance(each, int))
    return Checkpoint(config, weights, end_tokens, functools.partial(_read_text, folder))


def read_config(folder: Path) -> Config:
    values = _json(folder / "config.json")
    settings = Settings(values)
    architecture = settings.get("model_type", str)
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture, {architecture!r}, is not one of {', '.join(ARCHITECTURES)}")
    if (activation := settings.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise ValueError(f"its activation, {activation!r}, is not silu")
    if values.get("quantization_config"):
        raise ValueError("its weights are quantised by another library: use the plain model, or a GGUF file")
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size, context = settings.count("head_dim", width // heads), settings.count("max_position_embeddings")
    # Before version 5, transformers had the base among the other settings, and two names for the kind of scaling.
    scaling = settings.get("rope_scaling", dict, None) or settings.get("rope_parameters", dict, {})
    rope = Settings({"rope_theta": values.get("rope_theta"), "rope_type": scaling.get("type"), **scaling})
    layers = settings.count("num_hidden_layers", most=limits.MAX_LAYERS)
    return Config(
        layers=layers,
        width=width,
        hidden=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        context=context,
        eps=settings.number("rms_norm_eps", 1e-6),
        rope=scaled_rope(rope, head_size, head_size, context),
        interleaved_rope=False,
        has_head_norms=architecture == "qwen3",
        windows=_windows(settings, architecture, layers),
    )


def _windows(settings: Settings, architecture: str, layers: int) -> dict[int, int]:
    if architecture == "mistral":
        sliding = list(range(layers))
    elif not settings.get("use_sliding_window", bool, False):
        return {}
    elif kinds := settings.get("layer_types", list, None):
        sliding = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    else:
        sliding = list(range(max(settings.get("max_window_layers", int), 0), layers))
    window = settings.count("sliding_window", None)
    return dict.fromkeys(sliding, window) if window else {}


def _gguf_name(name: str) -> str:
    found = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
    if found is None or found[2] not in _GGUF_NAMES:
        return name
    return (f"blk.{found[1]}." if found[1] else "") + f"{_GGUF_NAMES[found[2]]}.{found[3]}"


def _json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(limits.text_bytes(file)) if file.exists() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file.name} must hold a JSON object")
    return content


def _read_text(folder: Path) -> Text:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # The library raises no narrower kind.
    except Exception as error:
        raise ValueError(f"text needs its tokenizer.json, which cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    values = _json(folder / "tokenizer_config.json")
    template = Settings(values).get("chat_template", str | list, None)
    if (file := folder / "chat_template.jinja").exists():
        template = file.read_text("utf-8")
    elif isinstance(template, list):
        listed = [Settings(each) for each in template if isinstance(each, dict) and each.get("name") == "default"]
        template = listed[0].get("template", str) if listed else None
    named = {
        key: value.get("content", "") if isinstance(value, dict) else value
        for key, value in values.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    return Text(tokenizer, template, named)
