"""Reads a model from a Hugging Face folder: its settings and its safetensors."""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path

import brograph as bg
from brograph.llm import families, known_keys
from brograph.llm.checkpoint import Checkpoint, Defaults
from brograph.llm.families.decoder import Decoder
from brograph.llm.settings import Settings, blamed_on, read_json
from brograph.llm.text.folder import read_text
from brograph.llm.weights import Weight

# Older models have their settings for generation in `config.json`.
_GENERATION_KEYS = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_GENERATION_KEYS |= {"max_length", "max_new_tokens", "early_stopping", "length_penalty", "remove_invalid_values"}
_GENERATION_KEYS |= {"return_dict_in_generate", *known_keys.NEUTRAL_GENERATION}
# transformers' default, which it used to write into every file.
_UNSET_MAX_LENGTH = 20


def read_folder(folder: Path, ignore: Collection[str]) -> Checkpoint:
    decoder, settings = read_config(folder, ignore)
    defaults = _defaults(folder, settings)
    weights: dict[str, Weight] = {}
    for stored, weight in bg.load_weights(folder).items():
        if (name := decoder.name_of(stored)) in weights:
            raise ValueError(f"has the tensor {stored!r} under two names")
        if not re.fullmatch(decoder.unused_tensors, stored):
            # Copied, since to read one from the mapping would bring back the pages of the matrices around it.
            weights[name] = decoder.converted(name, bg.asarray(weight.numpy()) if weight.ndim == 1 else weight)
    if settings.get("tie_word_embeddings", bool, False):
        if "token_embd.weight" not in weights and "output.weight" in weights:
            weights["token_embd.weight"] = weights.pop("output.weight")
    elif "output.weight" not in weights:
        raise ValueError("lacks the tensor lm_head.weight, and tie_word_embeddings is not set")
    decoder = dataclasses.replace(decoder, weights=decoder.separated(weights))
    text, has_tokenizer = (
        functools.partial(read_text, folder, decoder.model_type, ignore),
        (folder / "tokenizer.json").exists(),
    )
    checkpoint = Checkpoint(decoder, defaults, text, has_tokenizer, text_has_ends=has_tokenizer)
    _require_biases(decoder, settings)
    return checkpoint


def read_config(folder: Path, ignore: Collection[str]) -> tuple[Decoder, Settings]:
    """The network without its weights."""
    values = read_json(folder / "config.json")
    family = families.for_folder(Settings(values).get("model_type", str))
    if values.get("quantization_config") or values.get("quantization"):
        raise ValueError("its weights are quantised by another library: use the plain model, or a GGUF file")
    values = family.text_settings(values)
    settings = Settings({**family.absent, **values}, ignore=ignore)
    classes = "|".join(each.class_name for each in families.FAMILIES)
    for name in settings.get("architectures", list, []):
        if not re.fullmatch(rf"({classes})(ForCausalLM|LMHeadModel|Model)?", str(name), re.IGNORECASE):
            settings.refuse("architectures", "which is no plain causal language model")
    if "AutoModelForCausalLM" in settings.get("auto_map", dict, {}) and "auto_map" not in family.harmless:
        settings.refuse("auto_map", "so it is meant to run with code of its own")
    fields = family.from_folder(settings)
    if "num_key_value_heads" not in values:
        fields["kv_heads"] = min(fields["kv_heads"], fields["heads"])
    read_elsewhere = ["model_type tie_word_embeddings attention_bias mlp_bias", *_GENERATION_KEYS]
    settings.refuse_unread(" ".join([known_keys.CONFIG, family.harmless, *read_elsewhere]), known_keys.NEUTRAL_CONFIG)
    return family(**fields), settings


def _require_biases(decoder: Decoder, settings: Settings) -> None:
    """transformers would drop a bias that the settings do not ask for, and make up one that is missing."""
    parts = decoder.folder_biases(settings)
    wanted = {f"blk.{layer}.{part}.bias" for layer in range(decoder.layers) for part in parts}
    if odd := wanted ^ {name for name in decoder.weights if name.endswith(".bias") and "norm" not in name}:
        verb = "lacks" if min(odd) in wanted else "has"
        raise ValueError(
            f"{verb} the tensor {min(odd)}, against what its architecture, attention_bias and mlp_bias say"
        )


def _defaults(folder: Path, config: Settings) -> Defaults:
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
        defaults = Defaults(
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
    return defaults
