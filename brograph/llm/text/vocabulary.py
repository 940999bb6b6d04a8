"""Builds a tokenizer from the vocabulary in a GGUF file. Settings are those under `tokenizer.`."""

from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from brograph.llm import known_keys
from brograph.llm.settings import Settings
from brograph.llm.text.tokens import END_NAMES, SPACE, Text

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# Code models write these between files.
_FILE_END_NAMES = {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"}
_FILE_END_NAMES |= {"<|file_sep|>"}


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
TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
_GPT4O += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
SPLITTINGS = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": _Splitting((_GPT2,)),
    **dict.fromkeys(["smollm", "refact", "starcoder"], _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _Splitting((_LLAMA3,))),
    **dict.fromkeys(["llama-bpe", "llama-v3", "llama3"], _Splitting((_LLAMA3,), whole_words=True, adds_start=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting((_QWEN2,), composes_accents=True)),
    "tekken": _Splitting((TEKKEN,), whole_words=True, adds_start=True),
    "gpt-4o": _Splitting((_GPT4O,)),
}


def end_tokens(settings: Settings) -> frozenset[int]:
    names = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    ends = {number for name in names for number in settings.token_ids(f"ggml.{name}_token_id")}
    if "ggml.eos_token_id" not in settings and settings.get("ggml.model", str, None) == "llama":
        ends.add(2)
    tokens, known = _strings(settings, "ggml.tokens"), END_NAMES | _FILE_END_NAMES
    named = {number for number, token in enumerate(tokens) if token in known}
    # In a byte-level vocabulary, `</s>` can be a piece of HTML that merges make.
    if settings.get("ggml.model", str, None) == "gpt2":
        kinds = settings.get("ggml.token_type", np.ndarray, ())
        named -= {each for each in named if tokens[each] == "</s>" and each < len(kinds) and kinds[each] == NORMAL}
    return frozenset(ends | named)


def read_text(settings: Settings, model_name: str = "") -> Text:
    model, tokens = settings.get("ggml.model", str, "none"), _strings(settings, "ggml.tokens")
    if model not in ("gpt2", "llama") or not tokens:
        raise ValueError(f"its tokenizer is {model!r} with {len(tokens)} tokens, but text needs 'gpt2' or 'llama'")
    kinds, ends = _for_each_token(settings, "ggml.token_type", tokens, NORMAL), end_tokens(settings)
    # Older files give some end tokens the wrong type.
    for number in ends:
        if 0 <= number < len(tokens) and tokens[number] in END_NAMES | _FILE_END_NAMES:
            kinds[number] = CONTROL
    tokenizer, adds_start = _byte_level(settings, tokens) if model == "gpt2" else _pieces(settings, tokens, kinds)
    # Phi-3's tokens take the white space after them. Only the model's name says so, and llama.cpp goes by that.
    strips = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    keep_space = ("<unk>", "<s>", "<|endoftext|>")
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != USER_DEFINED, rstrip=strips and token not in keep_space)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    # A file may leave out the ids that SentencePiece uses by default.
    usual = {"bos": 1, "eos": 2} if model == "llama" else {}
    ids = {name: settings.get(f"ggml.{name}_token_id", int, usual.get(name, -1)) for name in ("bos", "eos")}
    named = {f"{name}_token": tokens[number] for name, number in ids.items() if 0 <= number < len(tokens)}
    start, end = (
        [ids[name]] if settings.get(f"ggml.add_{name}_token", bool, default) and f"{name}_token" in named else []
        for name, default in (("bos", adds_start), ("eos", False))
    )
    keys = [key for key in settings if key.partition(".")[0] == "chat_template"]
    templates = {key.partition(".")[2] or "default": settings.get(key, str) for key in keys}
    settings.refuse_unread(known_keys.GGUF_TOKENIZER, known_keys.NEUTRAL_GGUF_TOKENIZER)
    return Text(tokenizer, templates, named, ends, start, end)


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
    name = settings.get("ggml.pre", str, "") or "default"
    if name not in SPLITTINGS:
        raise ValueError(f"its pre-tokenizer, {name!r}, is not one of {', '.join(SPLITTINGS)}")
    splitting = SPLITTINGS[name]
    merges = [tuple(merge.split(" ")) for merge in _strings(settings, "ggml.merges")]
    tokenizer = _merging(tokens, merges, ignore_merges=splitting.whole_words)
    if settings.get("ggml.normalizer.nfc", bool, splitting.composes_accents):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_splitter(*splitting.patterns), decoders.ByteLevel()
    return tokenizer, splitting.adds_start


def byte_splitter(*patterns: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _pieces(settings: Settings, tokens: list[str], kinds: list[int]) -> tuple[Tokenizer, bool]:
    """As `_byte_level`, for SentencePiece, which joins first the two neighbours whose union has the best score."""
    scores = _for_each_token(settings, "ggml.scores", tokens, 0)
    pieces = {token: score for token, score, kind in zip(tokens, scores, kinds, strict=True) if kind == NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = {"unk_token": tokens[kinds.index(UNKNOWN)]} if UNKNOWN in kinds else {}
    tokenizer = _merging(tokens, merges, byte_fallback=True, fuse_unk=True, **unknown)
    adds_space = settings.get("ggml.add_space_prefix", bool, True)
    prefix = [normalizers.Prepend(SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(" ", SPACE), *prefix])
    tokenizer.decoder = piece_decoder(adds_space)
    return tokenizer, True


def piece_decoder(adds_space: bool) -> decoders.Decoder:
    """SentencePiece's, for a tokenizer that does or does not put a space before the text."""
    strip = [decoders.Strip(" ", left=1)] if adds_space else []
    return decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
