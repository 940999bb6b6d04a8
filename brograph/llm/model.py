"""A language model as its users see it: logits, and streams of tokens or text."""

import contextlib
import functools
import math
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph.llm.checkpoint import Checkpoint
from brograph.llm.programs import Programs, Sampling
from brograph.llm.text import Text
from brograph.llm.transformer import Transformer

# A prompt is read this many tokens at a time, which bounds the memory for activations and the wait for Ctrl-C.
PROMPT_CHUNK = 128


class Model:
    """What `load` returns. It compiles when it is first used. Generations may be interleaved, from any thread."""

    def __init__(self, source: os.PathLike[str], checkpoint: Checkpoint, context: int, int8_activations: bool) -> None:
        self._source, self._context, self._end_tokens = source, context, checkpoint.end_tokens
        self._vocabulary = checkpoint.weights["token_embd.weight"].shape[0]
        transformer = Transformer(checkpoint.config, checkpoint.weights, context, may_round=int8_activations)
        self._programs = Programs(transformer, int8_activations)
        self._read_text: Any = checkpoint.read_text
        self._lock = threading.RLock()
        # The history of the generation whose tokens are in the cache.
        self._cached: list[int] | None = None

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        return self._context

    @property
    def has_chat_template(self) -> bool:
        return self._text.chat_template is not None

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`, after the start token if the tokenizer adds one."""
        return self._text.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self._text.decode(self._token_ids("decode", ids))

    def logits(self, ids: Iterable[int]) -> bg.Tensor:
        """`float32 (len(ids), vocabulary)`: row `i` scores the token that follows `ids[i]`."""
        tokens = self._prompt("logits", ids)
        result = np.empty((len(tokens), self._vocabulary), np.float32)
        with self._lock:
            self._cached = None
            for start in range(0, len(tokens), PROMPT_CHUNK):
                chunk = slice(start, start + PROMPT_CHUNK)
                result[chunk] = self._programs.logits(tokens[chunk], start)
        return bg.asarray(result, copy=False)

    def generate_ids(
        self,
        ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow `ids`, drawn as by `sample_logits`, starting from an empty cache.

        It ends after `max_tokens`, when the context is full, or before a token in `stop`, which by default holds the
        model's end tokens.
        """
        history = self._prompt("generate", ids)
        if not history:
            raise ValueError("generate: the prompt must have at least one token")
        count = self._context - len(history) + 1
        if max_tokens is not None:
            count = min(count, whole_number("generate", "max_tokens", max_tokens, 0))
        sampling = Sampling(
            _number("temperature", temperature, math.inf),
            None if top_k is None else whole_number("generate", "top_k", top_k, 1),
            None if top_p is None else _number("top_p", top_p, 1),
            whole_number("generate", "seed", seed, -math.inf),
        )
        ends = self._end_tokens if stop is None else frozenset(self._token_ids("generate: stop", stop))
        return self._continue(history, count, sampling, ends)

    def generate(self, prompt: str, **options: Any) -> Iterator[str]:
        """Yields the text that continues `prompt`, in whole characters. The options are those of `generate_ids`."""
        ids = self.encode(prompt)
        return self._text.stream(self.generate_ids(ids, **options), after=ids)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """As `generate`, for the answer to `messages`: dicts with a `role` and its `content`."""
        return self._text.stream(self.generate_ids(self._text.encode_chat(messages), **options))

    def __repr__(self) -> str:
        return f"<Model {self._source}, with a context of {self._context} tokens>"

    def _continue(self, history: list[int], count: int, sampling: Sampling, ends: frozenset[int]) -> Iterator[int]:
        for number in range(count):
            with self._lock:
                # If something else has used the cache since the last token, it has to be filled again.
                known = len(history) - 1 if self._cached is history else 0
                self._cached = None
                for start in range(known, len(history), PROMPT_CHUNK):
                    token = self._programs.next_token(history[start : start + PROMPT_CHUNK], start, sampling, number)
                self._cached = history
            if token in ends:
                return
            history.append(token)
            yield token

    @functools.cached_property
    def _text(self) -> Text:
        with self._lock, blamed_on(self._source):
            text = self._read_text()
            # Lets go of the file's vocabulary.
            self._read_text = lambda: text
        return text

    def _prompt(self, caller: str, ids: Iterable[int]) -> list[int]:
        tokens = self._token_ids(caller, ids)
        if len(tokens) > self._context:
            raise ValueError(f"{caller}: the prompt has {len(tokens)} tokens, but the context holds {self._context}")
        return tokens

    def _token_ids(self, caller: str, ids: Any) -> list[int]:
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(values, Iterable) or isinstance(values, str):
            raise TypeError(f"{caller}: needs a sequence of token ids, but got {values!r:.60}")
        tokens = [whole_number(caller, "a token id", each, -math.inf) for each in values]
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise IndexError(f"{caller}: token id {token} is out of range for a vocabulary of {self._vocabulary}")
        return tokens


def whole_number(caller: str, name: str, value: Any, least: float) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{caller}: {name} must be an int, but got {value!r:.60}")
    if value < least:
        raise ValueError(f"{caller}: {name} must be at least {least}, but got {value}")
    return int(value)


def _number(name: str, value: Any, most: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"generate: {name} must be a number, but got {value!r:.60}")
    if not 0 <= float(value) <= most:
        raise ValueError(f"generate: {name} must be in [0, {most}], but got {value}")
    return float(value)


@contextlib.contextmanager
def blamed_on(source: object) -> Iterator[None]:
    """What reads a model says only what is wrong with it. This names the file."""
    try:
        yield
    except bg.FormatError:
        raise
    except ValueError as error:
        raise bg.FormatError(f"{source}: {error}") from None
