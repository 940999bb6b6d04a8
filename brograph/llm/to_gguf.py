"""Writes a model as a GGUF file, with its weights as they are."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

import brograph as bg
from brograph.llm import families
from brograph.llm.checkpoint import Defaults
from brograph.llm.families.decoder import Decoder
from brograph.llm.rope import Rope
from brograph.llm.settings import Settings
from brograph.llm.text.tokens import Text
from brograph.llm.text.vocabulary_keys import keys_of
from brograph.llm.weights import Weight, is_kept_exact, rearranged, with_pairs_together
from brograph.system.files import misnamed, replacing
from brograph.system.interrupts import uninterrupted

_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def write_gguf(
    path: str | os.PathLike[str], decoder: Decoder, defaults: Defaults, text: Text | None, ends: Collection[int]
) -> None:
    with uninterrupted():
        import gguf

    if problem := misnamed(path, ".gguf"):
        raise ValueError(problem)
    if decoder.additions:
        raise ValueError(
            "its adapter lies beside quantised weights: load the float model with the adapter and quantize"
        )
    network, extra = decoder.to_gguf()
    _require_same_network(decoder, network, extra)
    keys = {f"{decoder.architecture}.{key}": value for key, value in network.items()} | _generation_keys(defaults)
    vocabulary = {"ggml.model": "none"} if text is None else keys_of(text, decoder.vocabulary, ends)
    keys |= {f"tokenizer.{key}": value for key, value in vocabulary.items()}
    if text and any(token.rstrip for token in text.tokenizer.get_added_tokens_decoder().values()):
        # Only this name tells llama.cpp that tokens take the white space after them.
        keys |= {"general.name": "Phi3"} if decoder.architecture == "phi3" else {}
    plans = list(_tensors(decoder, extra))
    with replacing(path) as draft, bg.options(eager=True):
        writer = gguf.GGUFWriter(draft, decoder.architecture)
        try:
            for key, value in (keys | {"general.quantization_version": gguf.GGML_QUANT_VERSION}).items():
                _add_key(gguf, writer, key, value)
            for name, parts in plans:
                kind = gguf.GGMLQuantizationType[_type_of(name, parts)]
                shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
                block, size = gguf.GGML_QUANT_SIZES[kind]
                writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // block * size, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, parts in plans:
                writer.write_tensor_data(_bytes(decoder, name, parts))
        finally:
            writer.close()


def _require_same_network(decoder: Decoder, keys: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Reads back what is about to be written, since the format lacks keys for some settings."""
    family = families.for_gguf(decoder.architecture, "expert_count" in keys)
    read = family(**family.from_gguf(Settings(keys), {name: bg.asarray(each) for name, each in tensors.items()}))
    for name in (
        each.name for each in dataclasses.fields(decoder) if each.name not in ("weights", "has_pairs_together")
    ):
        own, other = getattr(decoder, name), getattr(read, name)
        if not (own.turns_as(other) if isinstance(own, Rope) and other else own == other):
            raise ValueError(f"a GGUF file of the architecture {decoder.architecture} cannot hold this model's {name}")


def _generation_keys(defaults: Defaults) -> dict[str, Any]:
    filters = {"top_p": defaults.top_p, "min_p": defaults.min_p, "penalty_repeat": defaults.repetition_penalty}
    keys: dict[str, Any] = {key: float(value) for key, value in filters.items() if value}
    keys |= {"top_k": np.int32(min(defaults.top_k, 2**31 - 1))} if defaults.top_k else {}
    keys |= {"penalty_last_n": np.int32(defaults.penalty_window or -1)} if defaults.repetition_penalty else {}
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    return keys | ({"tokenizer.ggml.suppress_tokens": list(defaults.suppressed)} if defaults.suppressed else {})


def _add_key(gguf: Any, writer: Any, key: str, value: Any) -> None:
    """llama.cpp takes a number only in the type that it expects."""
    kinds = gguf.GGUFValueType
    if isinstance(value, np.ndarray | list):
        writer.add_array(key, value if isinstance(value, list) else value.tolist())
    elif isinstance(value, np.int32):
        writer.add_int32(key, int(value))
    else:
        writer.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))


def _tensors(decoder: Decoder, extra: dict[str, np.ndarray]) -> Iterator[tuple[str, list[Weight]]]:
    """Each tensor of the file, and the weights that it stacks."""
    left = decoder.weights | {name: bg.asarray(values) for name, values in extra.items()}
    for layer in range(decoder.layers if decoder.is_saved_stacked else 0):
        for whole, parts in decoder.stacks.items():
            for kind in ("weight", "bias"):
                if all(f"blk.{layer}.{part}.{kind}" in left for part in parts):
                    yield f"blk.{layer}.{whole}.{kind}", [left.pop(f"blk.{layer}.{part}.{kind}") for part in parts]
    yield from ((name, [weight]) for name, weight in left.items())


def _type_of(name: str, parts: list[Weight]) -> str:
    if isinstance(first := parts[0], bg.QuantizedTensor):
        if first.format in ("int8", "fp8_e4m3"):
            raise ValueError(f"a GGUF file cannot hold {first.format}: load the model with a format such as q8_0")
        return first.format.upper()
    kinds = {_FLOATS.get(bg.asarray(part).dtype.name, "F32") for part in parts}
    return "F32" if len(kinds) > 1 or first.ndim == 1 or is_kept_exact(name) else kinds.pop()


def _bytes(decoder: Decoder, name: str, parts: list[Weight]) -> np.ndarray:
    kind = _type_of(name, parts)
    if kind == "F32":
        parts = [bg.asarray(part).astype(bg.float32) for part in parts]
    weight = parts[0] if len(parts) == 1 else rearranged(parts, bg.concat)
    if decoder.is_like_llama_in_gguf and not decoder.has_pairs_together and name.split(".")[-2] in ("attn_q", "attn_k"):
        weight = with_pairs_together(weight, decoder.head_size)
    stored = bg.to_blocks(weight) if isinstance(weight, bg.QuantizedTensor) else weight
    return stored.numpy().view(np.uint8)
