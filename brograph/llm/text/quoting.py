"""Keeps the text of a special token plain when it is in a message, though the template's own are read as tokens."""

import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Some models mark turns with tokens of this form, and yet do not call them special.
_MARKER = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")
_DIGITS = 7


class Quoting:
    """`quote` replaces the first character of such a text by a number that nobody can guess, and `encode` restores it.

    Digits pass unchanged through whatever a template does to a message, such as `tojson` or `upper`.
    """

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._specials = {
            number: token
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or number in end_tokens or _MARKER.fullmatch(token.content)
        }
        self._ids = {token.content: number for number, token in self._specials.items()}
        self._starts = tuple({text[:length] for text in self._ids for length in range(1, len(text))})
        self._special = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._before_special = re.compile(f"(?={self._special.pattern}).", re.DOTALL)
        self._quote, self._alias = (str(secrets.randbits(96)) for _ in range(2))
        self._aliased: tuple[Tokenizer, dict[Any, int]] | None = None

    def quote(self, text: str) -> str:
        text = self._before_special.sub(lambda found: self._quoted(found[0]), text)
        # The start of one could be completed by the next part of the message.
        if (trimmed := text.rstrip()).endswith(self._starts):
            at = len(trimmed) - max(len(start) for start in self._starts if trimmed.endswith(start))
            return text[:at] + self._quoted(text[at]) + text[at + 1 :]
        return text

    def unquote(self, text: str) -> str:
        return re.sub(rf"{self._quote}(\d{{{_DIGITS}}})", lambda found: chr(int(found[1])), text)

    def encode(self, text: str) -> list[int]:
        if self._quote not in text:
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        # The text is encoded in one piece, since a tokenizer treats the start of a text and a token's sides apart.
        tokenizer, originals = self._aliased = self._aliased or self._with_aliases()
        text = self.unquote(self._special.sub(lambda found: self._alias_of(self._ids[found[0]]), text))
        return [originals.get(each, each) for each in tokenizer.encode(text, add_special_tokens=False).ids]

    def _quoted(self, character: str) -> str:
        return f"{self._quote}{ord(character):0{_DIGITS}}"

    def _alias_of(self, number: int) -> str:
        return f"{self._alias}{number:0{_DIGITS}}"

    def _with_aliases(self) -> tuple[Tokenizer, dict[Any, int]]:
        """A tokenizer that knows the special tokens only by their aliases, and the true id for that of each alias."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        unmarked = [token.content for token in self._specials.values() if not token.special]
        tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in unmarked])
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        tokenizer.add_tokens(
            [
                AddedToken(self._alias_of(number), **{flag: getattr(token, flag) for flag in flags})
                for number, token in self._specials.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._alias_of(number)): number for number in self._specials}
