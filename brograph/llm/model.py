"""A language model as its users see it: logits, and streams of tokens or text."""

import contextlib
import math
import numbers
import os
import re
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph.llm.checkpoint import Checkpoint
from brograph.llm.programs import Programs, Sampling
from brograph.llm.settings import blamed_on
from brograph.llm.text import Text
from brograph.llm.transformer import Transformer
from brograph.system.forks import repair_in_child

# A prompt is read this many tokens at a time, which bounds the memory for activations and the wait for Ctrl-C.
PROMPT_CHUNK = 128
_OPTIONS = {"max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop"}
# Programs give these to every model, whether or not its template reads them.
_USUAL_VARIABLES = {"tools", "documents", "add_generation_prompt", "continue_final_message", "enable_thinking"}


class Model:
    """What `load` returns. It compiles when it is first used. Generations may be interleaved, from any thread."""

    def __init__(self, source: os.PathLike[str], checkpoint: Checkpoint, context: int, int8_activations: bool) -> None:
        self._source, self._context, self._defaults = source, context, checkpoint.generation
        self._vocabulary = checkpoint.weights["token_embd.weight"].shape[0]
        self._transformer = Transformer(checkpoint.config, checkpoint.weights, context, may_round=int8_activations)
        self._programs = Programs(self._transformer, int8_activations)
        self._read_text: Any = checkpoint.read_text
        self._known_text: Text | None = None
        self._text_has_ends = checkpoint.text_has_ends
        self._lock = threading.RLock()
        # The history of the generation whose tokens are in the cache.
        self._cached: list[int] | None = None
        _models.add(self)

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        return self._context

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._text.chat_templates

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`, after the start token if the tokenizer adds one."""
        return self._text.encode(text)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The token ids that `chat` reads. `variables`, such as `tools`, go to the template.

        The text of a special token is plain text in a message.
        """
        return self._text.encode_chat(messages, **variables)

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
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[int | str] | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow `ids`, drawn as by `sample_logits`, starting from an empty cache.

        It ends after `max_tokens`, when the context is full, before an end token, or before a string in `stop`. Ids in
        `stop`, or an empty `stop`, replace the model's end tokens. An option that is None is as the model's files say.
        """
        prompt, defaults = self._prompt("generate", ids), self._defaults
        if not prompt:
            raise ValueError("generate: the prompt must have at least one token")
        count = self._context - len(prompt) + 1
        if max_tokens is not None:
            count = min(count, whole_number("generate", "max_tokens", max_tokens, 0))
        elif defaults.max_tokens:
            count = min(count, defaults.max_tokens)
        elif defaults.max_length and defaults.max_length > len(prompt):
            count = min(count, defaults.max_length - len(prompt))
        sampling = Sampling(
            _number("temperature", temperature, math.inf),
            defaults.top_k if top_k is None else whole_number("generate", "top_k", top_k, 1),
            defaults.top_p if top_p is None else _number("top_p", top_p, 1),
            secrets.randbits(64) if seed is None else whole_number("generate", "seed", seed, -math.inf),
            defaults.min_p if min_p is None else _number("min_p", min_p, 1),
        )
        penalty = defaults.repetition_penalty or 1
        if repetition_penalty is not None:
            penalty = _number("repetition_penalty", repetition_penalty, math.inf)
            if not penalty:
                raise ValueError("generate: repetition_penalty must be above 0. For none it is 1")
        ends, strings = self._stops(stop)
        # The arguments have been checked at once. Nothing is computed until a token is asked for.
        tokens = self._continue(list(prompt), count, sampling, penalty, ends)
        if not strings:
            return tokens
        return (each for piece in self._text.pieces(tokens, prompt, strings) for each in piece.ids)

    def generate(self, prompt: str, **options: Any) -> Iterator[str]:
        """Yields the text that continues `prompt`, in whole characters. The options are those of `generate_ids`."""
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"generate: {min(unknown)} is not one of the options {', '.join(sorted(_OPTIONS))}")
        ids = self.encode(prompt)
        return stream_text(self, ids, ids, options)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """As `generate`, for the answer to `messages`: dicts with a `role` and its `content`.

        What is no option of `generate` is a variable for the template, as in `encode_chat`.
        """
        variables = {name: options.pop(name) for name in options.keys() - _OPTIONS}
        for name in sorted(variables.keys() - _USUAL_VARIABLES):
            if not any(re.search(rf"\b{re.escape(name)}\b", each) for each in self._text.chat_templates.values()):
                known = ", ".join(sorted(_OPTIONS))
                raise TypeError(f"chat: {name} is no variable of the model's template, nor one of the options {known}")
        ids = self.encode_chat(messages, **variables)
        return stream_text(self, ids, ids if variables.get("continue_final_message") else (), options)

    def __repr__(self) -> str:
        return f"<Model {self._source}, with a context of {self._context} tokens>"

    def _stops(self, stop: Any) -> tuple[frozenset[int], Sequence[str]]:
        if stop is None:
            return self._end_tokens, self._defaults.stop_strings
        stop = stop.tolist() if hasattr(stop, "tolist") else stop
        if not isinstance(stop, Iterable) or isinstance(stop, bytes):
            raise TypeError(f"generate: stop must be a string, or a sequence of strings or ids, but got {stop!r:.60}")
        items = [stop] if isinstance(stop, str) else list(stop)
        strings = [each for each in items if isinstance(each, str)]
        ids = self._token_ids("generate: stop", [each for each in items if not isinstance(each, str)])
        if "" in strings:
            raise ValueError("generate: a string in stop cannot be empty")
        if strings and not ids:
            return self._end_tokens, [*strings, *self._defaults.stop_strings]
        return frozenset(ids), strings

    def _continue(
        self, history: list[int], count: int, sampling: Sampling, penalty: float, ends: frozenset[int]
    ) -> Iterator[int]:
        suppressed = [token for token in self._defaults.suppressed if 0 <= token < self._vocabulary]
        for number in range(count):
            if penalty != 1 or suppressed:
                penalties = np.ones(self._vocabulary, np.float32)
                penalties[history[-(self._defaults.penalty_window or len(history)) :]] = penalty
                penalties[suppressed] = math.inf
                sampling = sampling._replace(penalties=penalties)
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

    # Not a `cached_property`, whose lock a fork could leave held.
    @property
    def _text(self) -> Text:
        if self._known_text is None:
            with self._lock, blamed_on(self._source):
                self._known_text = self._known_text or self._read_text()
                # Lets go of the file's vocabulary.
                self._read_text = None
        return self._known_text

    @property
    def _end_tokens(self) -> frozenset[int]:
        if self._text_has_ends:
            # A tokenizer that cannot be read is an error only when text is wanted.
            with contextlib.suppress(bg.FormatError):
                return self._defaults.end_tokens | self._text.end_tokens
        return self._defaults.end_tokens

    def _recover_from_fork(self) -> None:
        """The thread that held the lock, and may have been writing the cache, is not in this process."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock, self._cached = threading.RLock(), None
        self._transformer.release_cache()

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


def stream_text(
    model: Model,
    ids: Sequence[int],
    after: Sequence[int],
    options: Mapping[str, Any],
    watch: Callable[[Iterator[int]], Iterator[int]] = iter,
) -> Iterator[str]:
    """The text of the tokens that follow `ids`, as it continues that of `after`. They pass through `watch` first."""
    ends, strings = model._stops(options.get("stop"))
    # A file may name an end token that its model cannot make.
    tokens = model.generate_ids(ids, **{**options, "stop": [end for end in ends if 0 <= end < model._vocabulary]})
    return model._text.stream(watch(tokens), after, strings)


_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _recover_from_fork() -> None:
    for model in _models:
        model._recover_from_fork()


repair_in_child("models", _recover_from_fork)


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
