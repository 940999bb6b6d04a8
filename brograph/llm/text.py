"""Between text and token ids: a tokenizer, streaming, and the chat template."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# The most tokens that one character is spread over.
_CHARACTER_TOKENS = 4


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    chat_template: str | None
    # What a template knows as `bos_token` and so on.
    named_tokens: Mapping[str, str]
    # The ids that plain text starts with, besides any that the tokenizer adds.
    start: Sequence[int] = ()

    def encode(self, text: str) -> list[int]:
        return [*self.start, *self.tokenizer.encode(_whole("encode", text)).ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids`, as soon as each character is whole. It continues the text of `after`."""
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
                yield text
                shown, waiting = waiting, []
        if text := added():
            yield text

    def _is_whole(self, ids: Sequence[int]) -> bool:
        return _INCOMPLETE not in self.decode(ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A conversation, up to where the assistant's answer starts."""
        if not isinstance(messages, list | tuple) or not all(isinstance(each, Mapping) for each in messages):
            raise TypeError(f"chat: messages must be a list of dicts with a role and content, but got {messages!r:.80}")
        if not messages or not all("role" in each for each in messages):
            raise ValueError(f"chat: needs at least one message, each with a role, but got {messages!r:.80}")
        if self.chat_template is None:
            raise ValueError("chat: the model has no chat template: use generate")
        # A template comes with a downloaded file. It gets what transformers gives it, and nothing else.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda format: time.strftime(format))
        try:
            template = sandbox.from_string(self.chat_template)
            text = template.render(self.named_tokens, messages=messages, tools=None, add_generation_prompt=True)
        # A template is a program, and can fail in any way.
        except Exception as error:
            raise ValueError(f"chat: the model's chat template failed: {error}") from None
        return self.tokenizer.encode(_whole("chat", text), add_special_tokens=False).ids


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _whole(caller: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{caller}: needs a string, but got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{caller}: the text is not valid Unicode at character {error.start}") from None
    return text
