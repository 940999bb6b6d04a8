"""Builds a tokenizer from the vocabulary in a GGUF file. Settings are those under `tokenizer.`."""

from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from brograph.llm.checkpoint import Settings
from brograph.llm.text import Text

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# A file has room for fewer end tokens than some models have, so these are known by name, as in llama.cpp.
_END_NAMES = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words. A file gives only the name."""

    patterns: tuple[str, ...]
    # Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    whole_words: bool = False
    adds_start: bool = False
    composes_accents: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS, _BLANKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
_SPLITTINGS = {
    **dict.fromkeys(["default", "gpt-2"], _Splitting((_GPT2,))),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    **dict.fromkeys(["llama-bpe", "llama-v3", "llama3"], _Splitting((_LLAMA3,), whole_words=True, adds_start=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting((_QWEN2,), composes_accents=True)),
    "tekken": _Splitting((_TEKKEN,), whole_words=True, adds_start=True),
}


def end_tokens(settings: Settings) -> frozenset[int]:
    listed = [settings.get(f"ggml.{name}_token_id", int, None) for name in ("eos", "eot", "eom")]
    named = [number for number, token in enumerate(_strings(settings, "ggml.tokens")) if token in _END_NAMES]
    return frozenset(number for number in listed + named if number is not None)


def read_text(settings: Settings) -> Text:
    model, tokens = settings.get("ggml.model", str, "none"), _strings(settings, "ggml.tokens")
    if model not in ("gpt2", "llama") or not tokens:
        raise ValueError(f"its tokenizer is {model!r} with {len(tokens)} tokens, but text needs 'gpt2' or 'llama'")
    kinds = _for_each_token(settings, "ggml.token_type", tokens, _NORMAL)
    tokenizer, adds_start = _byte_level(settings, tokens) if model == "gpt2" else _pieces(settings, tokens, kinds)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    # A file may leave out the ids that SentencePiece uses by default.
    usual = {"bos": 1, "eos": 2} if model == "llama" else {}
    ids = {name: settings.get(f"ggml.{name}_token_id", int, usual.get(name, -1)) for name in ("bos", "eos")}
    named = {f"{name}_token": tokens[number] for name, number in ids.items() if 0 <= number < len(tokens)}
    start = [ids["bos"]] if "bos_token" in named and settings.get("ggml.add_bos_token", bool, adds_start) else []
    return Text(tokenizer, settings.get("chat_template", str, None), named, start)


def _strings(settings: Settings, key: str) -> list[str]:
    strings = settings.get(key, list, [])
    if strings and not isinstance(strings[0], str):
        raise ValueError(f"the setting tokenizer.{key} must be a list of strings")
    return strings


def _for_each_token(settings: Settings, key: str, tokens: list[str], default: int) -> list[Any]:
    values = settings.get(key, np.ndarray, np.full(len(tokens), default))
    if len(values) != len(tokens):
        raise ValueError(f"the setting tokenizer.{key} has {len(values)} entries for {len(tokens)} tokens")
    return values.tolist()


def _merging(tokens: list[str], merges: list[Any], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges, **options))
    # The library raises no narrower kind.
    except Exception as error:
        raise ValueError(f"its tokenizer's merges do not fit its tokens: {error}") from None


def _byte_level(settings: Settings, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether text starts with a token unless the file says otherwise."""
    name = settings.get("ggml.pre", str, "default")
    if name not in _SPLITTINGS:
        raise ValueError(f"its pre-tokenizer, {name!r}, is not one of {', '.join(_SPLITTINGS)}")
    splitting = _SPLITTINGS[name]
    merges = [tuple(merge.split(" ")) for merge in _strings(settings, "ggml.merges")]
    tokenizer = _merging(tokens, merges, ignore_merges=splitting.whole_words)
    if splitting.composes_accents:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer, splitting.adds_start


def _pieces(settings: Settings, tokens: list[str], kinds: list[int]) -> tuple[Tokenizer, bool]:
    """As `_byte_level`, for SentencePiece, which joins first the two neighbours whose union has the best score."""
    scores = _for_each_token(settings, "ggml.scores", tokens, 0)
    pieces = {token: score for token, score, kind in zip(tokens, scores, kinds, strict=True) if kind == _NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = {"unk_token": tokens[kinds.index(_UNKNOWN)]} if _UNKNOWN in kinds else {}
    tokenizer = _merging(tokens, merges, byte_fallback=True, fuse_unk=True, **unknown)
    inwards: list[Any] = [normalizers.Replace(" ", _SPACE)]
    outwards: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("ggml.add_space_prefix", bool, True):
        inwards.append(normalizers.Prepend(_SPACE))
        outwards.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(inwards), decoders.Sequence(outwards)
    return tokenizer, True
