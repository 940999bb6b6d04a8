"""The keys under `tokenizer.` from which `vocabulary.py`, and llama.cpp, build a given tokenizer again."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from brograph.llm.settings import Settings
from brograph.llm.text import vocabulary
from brograph.llm.text.tokens import SPACE, Text
from brograph.llm.text.vocabulary import BYTE, CONTROL, NORMAL, SPLITTINGS, UNKNOWN, UNUSED, USER_DEFINED

# A text that any two of the known ways to split words split differently.
_PROBE = "It's 1234567 km/h, I'LL say...\n\n  camelCase\t(x)/\r\n e\N{COMBINING ACUTE ACCENT} 東京 $5+=2 \n"


def keys_of(text: Text, size: int, ends: Collection[int]) -> dict[str, Any]:
    """For a model of `size` tokens. Raises `ValueError` if the format cannot describe the tokenizer."""
    tokenizer, model = text.tokenizer, json.loads(text.tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        raise ValueError(f"its tokenizer is of the kind {model['type']}, but a GGUF file needs BPE")
    known, added = [tokenizer.id_to_token(number) for number in range(size)], tokenizer.get_added_tokens_decoder()
    tokens = [f"[PAD{number}]" if token is None else token for number, token in enumerate(known)]
    kinds = np.array([UNUSED if token is None else NORMAL for token in known], np.int32)
    for number, token in added.items():
        kinds[number : number + 1] = CONTROL if token.special else USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    keys = _pieces(text, model, tokens, kinds, merges) if model["byte_fallback"] else _bytes(text, model, merges)
    keys |= {"tokens": tokens, "token_type": kinds, **_marks(text, tokens, ends)}
    keys = {f"ggml.{key}": value for key, value in keys.items()}
    keys |= {"chat_template" + f".{name}" * (name != "default"): each for name, each in text.chat_templates.items()}
    if others := sorted(text.chat_templates.keys() - {"default"}):
        keys["chat_templates"] = others
    if vocabulary.read_text(Settings(keys)).encode(_PROBE) != text.encode(_PROBE):
        raise ValueError("its tokenizer splits text in a way that a GGUF file cannot describe")
    return keys


def _bytes(text: Text, model: dict[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    def words(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    own, normalizer = words(text.tokenizer.pre_tokenizer), text.tokenizer.normalizer
    alike = [name for name, each in SPLITTINGS.items() if words(vocabulary.byte_splitter(*each.patterns)) == own]
    if not alike:
        raise ValueError("its tokenizer splits words in a way that a GGUF file has no name for")
    name = min(alike, key=lambda name: SPLITTINGS[name].whole_words != model["ignore_merges"])
    keys: dict[str, Any] = {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}
    composes = normalizer is not None and normalizer.normalize_str(_PROBE) != _PROBE
    return keys | ({} if composes == SPLITTINGS[name].composes_accents else {"normalizer.nfc": composes})


def _pieces(
    text: Text, model: dict[str, Any], tokens: list[str], kinds: np.ndarray, merges: list[list[str]]
) -> dict[str, Any]:
    """The earlier a merge, the higher the score of the piece that it makes."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    scores = np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    kinds[[number for number, token in enumerate(tokens) if token in byte_tokens]] = BYTE
    kinds[[number for number, token in enumerate(tokens) if token == model["unk_token"]]] = UNKNOWN
    adds_space = text.tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
    unknown = {"unknown_token_id": tokens.index(model["unk_token"])} if model["unk_token"] in tokens else {}
    return {"model": "llama", "scores": scores, "add_space_prefix": adds_space, **unknown}


def _marks(text: Text, tokens: list[str], ends: Collection[int]) -> dict[str, Any]:
    """The tokens that start and end a text."""
    bare, whole = text.tokenizer.encode("a", add_special_tokens=False).ids, text.encode("a")
    adds_start, adds_end = whole[0] != bare[0], whole[-1] != bare[-1]
    ids = {name: text.tokenizer.token_to_id(text.named_tokens.get(f"{name}_token", "")) for name in ("bos", "eos")}
    ids |= ({"bos": whole[0]} if adds_start else {}) | ({"eos": whole[-1]} if adds_end else {})
    others = [end for end in sorted(ends) if 0 <= end < len(tokens) and end != ids["eos"]]
    # Beside `eos`, a reader needs to be told only of those that it does not know by their text.
    known = vocabulary.end_tokens(Settings({"ggml.tokens": tokens}))
    others = [end for end in others if end not in known] or others[: ids["eos"] is None]
    ids["padding"] = text.tokenizer.token_to_id(text.named_tokens.get("pad_token", ""))
    ids |= dict(zip(("eos", "eot", "eom")[ids["eos"] is not None :], others, strict=False))
    keys: dict[str, Any] = {f"{name}_token_id": number for name, number in ids.items() if number is not None}
    return keys | {"add_bos_token": adds_start, "add_eos_token": adds_end}
