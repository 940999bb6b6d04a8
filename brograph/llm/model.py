"""A language model as its users see it: logits, and streams of tokens or text."""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast

import numpy as np

import brograph as bg
from brograph.llm.checkpoint import Checkpoint
from brograph.llm.engine.request import Request
from brograph.llm.engine.scheduler import Scheduler
from brograph.llm.generation import Generation
from brograph.llm.options import NAMES, Options, most_tokens, sampling_of, stops_of, token_ids
from brograph.llm.settings import blamed_on
from brograph.llm.text.tokens import Piece, Text
from brograph.llm.text.tools import CallReader, Tools
from brograph.llm.to_gguf import write_gguf
from brograph.system.forks import repair_in_child
from brograph.system.interrupts import uninterrupted

if TYPE_CHECKING:
    from brograph.llm.text.grammar import Grammars

# Programs give these to every model, whether or not its template reads them.
_USUAL_VARIABLES = {"tools", "documents", "add_generation_prompt", "continue_final_message", "enable_thinking"}
_USUAL_VARIABLES |= {"tool_choice", "parallel_tool_calls"}


class Model:
    """What `load` returns. It compiles when it is first used. Generations from any threads run in shared steps."""

    def __init__(
        self, source: os.PathLike[str], checkpoint: Checkpoint, context: int, int8_activations: bool, parallel: int
    ) -> None:
        self._source, self._context, self._defaults = source, context, checkpoint.defaults
        self._decoder, self._vocabulary = checkpoint.decoder, checkpoint.decoder.vocabulary
        self._scheduler = Scheduler(checkpoint.decoder, context, parallel, int8_activations)
        self._read_text: Any = checkpoint.read_text
        self._has_tokenizer, self._text_has_ends = checkpoint.has_tokenizer, checkpoint.text_has_ends
        # These two are made when they are first wanted, under the lock.
        self._known_text: Text | None = None
        self._grammars: Grammars | None = None
        self._lock = threading.RLock()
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
        return self._encoded_chat(messages, variables)[0]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self._text.decode(token_ids("decode", ids, self._vocabulary))

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text in UTF-8, which may be part of a character."""
        return self._text.token_bytes(*token_ids("token_bytes", [token], self._vocabulary))

    def logits(self, ids: Iterable[int]) -> bg.Tensor:
        """`float32 (len(ids), vocabulary)`: row `i` scores the token that follows `ids[i]`."""
        tokens = self._prompt("logits", ids)
        result = np.empty((len(tokens), self._vocabulary), np.float32)
        list(self._scheduler.tokens(Request(tokens, logits=result)))
        return bg.asarray(result, copy=False)

    def generate_ids(self, ids: Iterable[int], **options: Unpack[Options]) -> Generation[int]:
        """Yields the tokens that follow `ids`, drawn as by `sample_logits`.

        It ends after `max_tokens`, when the context is full, before an end token, or before a string in `stop`. Ids in
        `stop`, or an empty `stop`, replace the model's end tokens. An option that is None is as the model's files say.
        """
        request, strings = self._request(ids, options)
        tokens = self._scheduler.tokens(request)
        pieces = self._text.pieces(tokens, request.tokens[:], strings) if strings else _one_by_one(tokens)
        return Generation(request, pieces, lambda piece: piece.ids)

    def generate(self, prompt: str | Iterable[int], **options: Unpack[Options]) -> Generation[str]:
        """Yields the text that continues `prompt`, in whole characters. The options are those of `generate_ids`."""
        return self._streamed(self.encode(prompt) if isinstance(prompt, str) else prompt, options, continues=True)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Generation[str]:
        """As `generate`, for the answer to `messages`: dicts with a `role` and its `content`.

        What is no option of `generate` is a variable for the template, as in `encode_chat`. With `tool_choice`, calls
        of the `tools` are held to their schemas, and go to the result's `tool_calls` instead of its text.
        """
        variables = {name: options.pop(name) for name in options.keys() - NAMES}
        for name in sorted(variables.keys() - _USUAL_VARIABLES):
            if not any(re.search(rf"\b{re.escape(name)}\b", each) for each in self._text.chat_templates.values()):
                known = ", ".join(sorted(NAMES))
                raise TypeError(f"chat: {name} is no variable of the model's template, nor one of the options {known}")
        continues = bool(variables.get("continue_final_message"))
        ids, tools = self._encoded_chat(messages, variables)
        return self._streamed(ids, cast(Options, options), continues, tools if tools and tools.functions else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a GGUF file of the model, as it is adapted and quantised. A failure leaves an existing file whole."""
        text = self._text if self._has_tokenizer else None
        try:
            write_gguf(path, self._decoder, self._defaults, text, self._end_tokens)
        except ValueError as error:
            raise ValueError(f"save: {error}") from None

    def __repr__(self) -> str:
        return f"<Model {self._source}, with a context of {self._context} tokens>"

    def _encoded_chat(self, messages: Any, variables: dict[str, Any]) -> tuple[list[int], Tools | None]:
        choice, is_parallel = variables.pop("tool_choice", None), variables.pop("parallel_tool_calls", None)
        tools = None
        if choice is not None:
            tools = Tools(self._text.chat_templates, variables.get("tools"), choice, is_parallel is not False)
            messages, variables["tools"] = tools.for_template(messages)
        return self._text.encode_chat(messages, **variables), tools

    def _streamed(self, ids: Any, options: Options, continues: bool, tools: Tools | None = None) -> Generation[str]:
        request, strings = self._request(ids, options, tools)
        pieces = self._text.pieces(self._scheduler.tokens(request), request.tokens[:] if continues else (), strings)
        calls = None if tools is None else CallReader(tools)
        return Generation(request, pieces, lambda piece: filter(None, [piece.text]), calls)

    def _request(self, ids: Any, options: Options, tools: Tools | None = None) -> tuple[Request, list[str]]:
        """It checks every argument at once. With it come the strings that stop it."""
        if unknown := options.keys() - NAMES:
            raise TypeError(f"generate: {min(unknown)} is not one of the options {', '.join(sorted(NAMES))}")
        if not (prompt := self._prompt("generate", ids)):
            raise ValueError("generate: the prompt must have at least one token")
        limit = most_tokens(options, self._defaults, len(prompt), self._context)
        sampling = sampling_of(options, self._defaults, self._vocabulary)
        ends, strings = stops_of(options, self._defaults, self._vocabulary)
        request = Request(prompt, limit, sampling, self._end_tokens if ends is None else ends)
        if tools is not None or options.get("response_format") is not None:
            self._constrain(request, options.get("response_format"), tools)
        return request, strings

    def _constrain(self, request: Request, response_format: Any, tools: Tools | None) -> None:
        with uninterrupted():
            from brograph.llm.text.grammar import Grammars, schema_of

        schema = None if response_format is None else schema_of(response_format)
        if schema is not None or tools is not None:
            with self._lock:
                self._grammars = self._grammars or Grammars(self._text, self._vocabulary, self._end_tokens)
            request.constraint = self._grammars.constraint(schema, tools)
            request.ends = {*request.ends, *self._grammars.ends}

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

    def _prompt(self, caller: str, ids: Iterable[int]) -> list[int]:
        tokens = token_ids(caller, ids, self._vocabulary)
        if len(tokens) > self._context:
            raise ValueError(f"{caller}: the prompt has {len(tokens)} tokens, but the context holds {self._context}")
        return tokens


def _one_by_one(tokens: Iterator[int]) -> Iterator[Piece]:
    return (Piece([token], "") for token in tokens)


_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _free_locks_after_fork() -> None:
    for model in _models:
        model._lock = threading.RLock()


repair_in_child("models", _free_locks_after_fork)
