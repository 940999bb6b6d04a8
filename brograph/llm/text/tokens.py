"""Between text and token ids: a tokenizer, streaming, and conversations."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders

from brograph.llm.text.chat import plain_data, prompt_text
from brograph.llm.text.quoting import Quoting

# Files often name fewer end tokens than their models use, so these are known by their text, as in llama.cpp.
END_NAMES = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "</s>"}
    | {"<eos>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"}
    | {"<\N{FULLWIDTH VERTICAL LINE}end\u2581of\u2581sentence\N{FULLWIDTH VERTICAL LINE}>"}
)
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# The most tokens that one character is spread over.
_CHARACTER_TOKENS = 4
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# In a byte-level vocabulary a visible byte stands for itself, and the others for the characters from 256 on.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}


class Piece(NamedTuple):
    ids: list[int]
    text: str


@dataclass
class Text:
    tokenizer: Tokenizer
    # By name. The usual one is "default".
    chat_templates: Mapping[str, str]
    # What a template knows as `bos_token` and so on.
    named_tokens: Mapping[str, str]
    end_tokens: frozenset[int]
    # The ids that a prompt starts and ends with, besides any that the tokenizer adds.
    start: Sequence[int] = ()
    end: Sequence[int] = ()
    _quoting: Quoting | None = field(default=None, init=False)
    _added: frozenset[int] | None = field(default=None, init=False)

    def encode(self, text: str) -> list[int]:
        return [*self.start, *self.tokenizer.encode(_whole("encode", text)).ids, *self.end]

    def decode(self, ids: Sequence[int]) -> str:
        if not getattr(self.tokenizer.model, "byte_fallback", False) or self.tokenizer.decoder is None:
            return self.tokenizer.decode(ids, skip_special_tokens=False)
        # For one stray byte, the decoder would give up on every byte in a run of them. So the runs are mended first.
        tokens: list[str] = []
        known = filter(None, map(self.tokenizer.id_to_token, ids))
        for are_bytes, run in itertools.groupby(known, lambda token: bool(_BYTE_TOKEN.fullmatch(token))):
            if are_bytes:
                mended = bytes(int(token[3:5], 16) for token in run).decode(errors="replace").encode()
                tokens += [f"<0x{byte:02X}>" for byte in mended]
            else:
                tokens += run
        return self.tokenizer.decoder.decode(tokens)

    def token_bytes(self, number: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        token = self.tokenizer.id_to_token(number) or ""
        if number in self._added_ids():
            return token.encode()
        if getattr(self.tokenizer.model, "byte_fallback", False):
            return bytes([int(token[3:5], 16)]) if _BYTE_TOKEN.fullmatch(token) else token.replace(SPACE, " ").encode()
        if isinstance(self.tokenizer.decoder, decoders.ByteLevel) and all(each in _BYTES for each in token):
            return bytes(_BYTES[each] for each in token)
        return self.decode([number]).encode()

    def _added_ids(self) -> frozenset[int]:
        if self._added is None:
            self._added = frozenset(self.tokenizer.get_added_tokens_decoder())
        return self._added

    def pieces(self, ids: Iterable[int], after: Sequence[int] = (), stop: Sequence[str] = ()) -> Iterator[Piece]:
        """`ids` and their text, which continues that of `after`, up to the first of the strings in `stop`.

        A piece is held back while it may be the start of one. The last has no ids if one begins within it.
        """
        held: list[Piece] = []
        for piece in self._characters(ids, after):
            held.append(piece)
            text = "".join(each.text for each in held)
            found = [text.index(each) for each in stop if each in text]
            undecided = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in stop))
            free = min(found) if found else next(undecided, len(text))
            while held and len(held[0].text) <= free:
                free -= len(held[0].text)
                yield held.pop(0)
            if found:
                yield Piece([], held[0].text[:free])
                return
        yield from held

    def _characters(self, ids: Iterable[int], after: Sequence[int]) -> Iterator[Piece]:
        """A piece as soon as its characters are whole."""
        # What a token adds depends on what came before it, so each is decoded behind some that have been shown.
        shown = next(
            (after[-count:] for count in range(1, _CHARACTER_TOKENS + 1) if self._is_whole(after[-count:])), ()
        )
        waiting: list[int] = []

        def added() -> str:
            return self.decode([*shown, *waiting])[len(self.decode(shown)) :]

        for token in ids:
            waiting.append(token)
            if (text := added()) and not text.endswith(_INCOMPLETE):
                yield Piece(waiting, text)
                shown, waiting = waiting, []
        if waiting:
            yield Piece(waiting, added())

    def _is_whole(self, ids: Sequence[int]) -> bool:
        return _INCOMPLETE not in self.decode(ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> list[int]:
        """A conversation, up to where the assistant's answer starts."""
        require_messages(messages)
        quoting = self._quoting = self._quoting or Quoting(self.tokenizer, self.end_tokens)
        turns = plain_data(messages, quoting.quote)
        # A variable such as `bos_token` is meant as a token.
        given = {
            name: plain_data(each, str if name.endswith("_token") else quoting.quote)
            for name, each in variables.items()
        }
        try:
            text = prompt_text(self.chat_templates, turns, {**self.named_tokens, **given})
        except ValueError as error:
            raise ValueError(quoting.unquote(str(error))) from None
        ids = quoting.encode(_whole("chat", text))
        start = () if ids[: len(self.start)] == list(self.start) else self.start
        return [*start, *ids, *self.end]


def require_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not all(isinstance(each, Mapping) for each in messages):
        raise TypeError(f"chat: messages must be a list of dicts with a role and content, but got {messages!r:.80}")
    if not messages or not all("role" in each for each in messages):
        raise ValueError(f"chat: needs at least one message, each with a role, but got {messages!r:.80}")


def _whole(caller: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{caller}: needs a string, but got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{caller}: the text is not valid Unicode at character {error.start}") from None
    return text
