"""Reads the tokenizer and the chat templates in a Hugging Face folder, as transformers puts them together."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from brograph.llm import known_keys
from brograph.llm.settings import Settings, blamed_on, read_file, read_json
from brograph.llm.text.tokens import END_NAMES, SPACE, Text
from brograph.llm.text.vocabulary import TEKKEN, byte_splitter, piece_decoder

# For each `tokenizer_class`, the tokens that need not be named.
_USUAL_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad")},
}
# For a folder that names no class, by how its `model_type` starts.
_USUAL_CLASSES = {"qwen": "Qwen2Tokenizer", "gpt2": "GPT2Tokenizer", "gemma": "GemmaTokenizer"}
_MISTRAL = ("mistral", "mixtral")
# For these, transformers takes `tokenizer.json` as it is, whichever class is named.
_TAKEN_AS_THEY_ARE = (*_MISTRAL, "phi3", "granite", "granitemoe")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_text(folder: Path, architecture: str, ignore: Collection[str]) -> Text:
    tokenizer = _tokenizer(folder / "tokenizer.json")
    values = read_json(folder / "tokenizer_config.json")
    # The older files count only where the newer setting is absent.
    is_old = "added_tokens_decoder" not in values
    values |= read_json(folder / "special_tokens_map.json") if is_old else {}
    listed = read_json(folder / "added_tokens.json") if is_old else {}
    with blamed_on(folder / "tokenizer_config.json"):
        settings = Settings(values, ignore=ignore)
        usual = next((name for start, name in _USUAL_CLASSES.items() if architecture.startswith(start)), "")
        kind = settings.get("tokenizer_class", str, usual)
        kind = "" if architecture in _TAKEN_AS_THEY_ARE else kind.removesuffix("Fast")
        _apply_splitting(tokenizer, settings, kind, architecture)
        named = _add_tokens(tokenizer, settings, kind, Settings(listed))
        templates = _templates(folder, settings)
        settings.refuse_unread(known_keys.TOKENIZER, known_keys.NEUTRAL_TOKENIZER)
    added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
    ends = {name for name in END_NAMES if name in templates.get("default", "")}
    ends |= {named[key] for key in ("eos_token", "eot_token") if key in named}
    return Text(tokenizer, templates, named, frozenset(added[name] for name in ends if name in added))


def _tokenizer(file: Path) -> Tokenizer:
    if not file.exists():
        raise ValueError("text needs its tokenizer.json, which is missing")
    content = read_file(file)
    try:
        tokenizer = Tokenizer.from_str(content)
    # The library raises no narrower kind.
    except Exception as error:
        raise ValueError(f"text needs its tokenizer.json, which cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _apply_splitting(tokenizer: Tokenizer, settings: Settings, kind: str, architecture: str) -> None:
    """The settings that take the place of what `tokenizer.json` says of spaces and words."""
    if architecture in _MISTRAL:
        if settings.get("fix_mistral_regex", bool, False) and not getattr(tokenizer.model, "byte_fallback", True):
            tokenizer.pre_tokenizer = byte_splitter(TEKKEN)
    elif kind == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        adds_space = settings.get("add_prefix_space", bool, True)
        where = "never" if not adds_space else "always" if settings.get("legacy", bool, False) else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=where, split=False)
        tokenizer.decoder = piece_decoder(adds_space)
    elif kind in ("Qwen2Tokenizer", "GPT2Tokenizer") and settings.get("add_prefix_space", bool, False):
        steps: Any = tokenizer.pre_tokenizer
        for step in steps if hasattr(steps, "__getitem__") else [steps]:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = True


def _add_tokens(tokenizer: Tokenizer, settings: Settings, kind: str, listed: Settings) -> dict[str, str]:
    """Adds the tokens that only the settings know, and gives the text of those that have a name."""
    usual = _USUAL_TOKENS.get(kind, {}).items()
    named = {key: text for key, text in usual if key not in settings and tokenizer.token_to_id(text) is not None}
    keys = [key for key in settings if key.endswith("_token") and not key.startswith("add_")]
    named |= {key: value for key in keys if (value := settings.get(key, str | dict, None))}
    others = settings.get("additional_special_tokens", list, [])
    extra = settings.get("extra_special_tokens", list | dict, [])
    named, others = (named | extra, others) if isinstance(extra, dict) else (named, extra or others)
    specials = {token.content: token for token in (_token(each, True) for each in [*named.values(), *others])}

    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    numbered = {listed.get(text, int): _token(text, text in specials) for text in listed if text not in known}
    numbered |= {int(key): _token(each, False) for key, each in settings.get("added_tokens_decoder", dict, {}).items()}
    known |= {token.content for token in numbered.values()}
    tokenizer.add_tokens([numbered[number] for number in sorted(numbered)])
    tokenizer.add_tokens([token for text, token in specials.items() if text not in known])
    return {key: _token(value, True).content for key, value in named.items()}


def _token(value: Any, is_special: bool) -> AddedToken:
    if not isinstance(value, str | dict):
        raise ValueError(f"a token must be a string or an object, but one is {value!r:.60}")
    described = Settings({"content": value} if isinstance(value, str) else value)
    flags = {flag: described.get(flag, bool, False) for flag in _FLAGS if flag in described}
    flags["special"] = is_special or flags.get("special", False)
    return AddedToken(described.get("content", str), **{"normalized": not flags["special"], **flags})


def _templates(folder: Path, settings: Settings) -> dict[str, str]:
    inline = settings.get("chat_template", str | list | dict, {})
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (usual := folder / "chat_template.jinja").exists():
        files["default"] = usual
    if files:
        return {name: read_file(file) for name, file in files.items()}
    if isinstance(inline, list):
        entries = [Settings(each) for each in inline if isinstance(each, dict)]
        return {each.get("name", str): each.get("template", str) for each in entries}
    by_name = Settings({"default": inline} if isinstance(inline, str) else inline)
    return {name: by_name.get(name, str) for name in by_name}
