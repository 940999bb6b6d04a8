"""The bodies of answers, whole and in chunks."""

import json
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from brograph.llm.engine.sampler import Logprob
from brograph.llm.generation import Generation
from brograph.llm.model import Model
from brograph.llm.server.requests import Asking, ChatAsking, TextAsking

Json = dict[str, Any]
# JSON has no infinity, and the protocol takes this for a token that cannot come.
_NEVER = -9999.0


class Answer:
    """To one request. `logprobs` are always those of the tokens of `text`."""

    kinds: tuple[str, str]
    id_start: str

    def __init__(self, model: Model, name: str, asking: Asking, generations: Sequence[Generation[str]]) -> None:
        self._model, self._asking, self._generations = model, asking, generations
        self._head = {"id": self.id_start + secrets.token_hex(12), "created": int(time.time()), "model": name}

    def whole(self, texts: Sequence[str]) -> Json:
        choices = [
            self._choice(index, self._content(index, text), each.logprobs, each.finish_reason)
            for index, (text, each) in enumerate(zip(texts, self._generations, strict=True))
        ]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self.usage()}

    def first_chunk(self, index: int) -> Json | None:
        raise NotImplementedError

    def chunk(self, index: int, text: str, logprobs: Sequence[Logprob], is_last: bool) -> Json:
        reason = self._generations[index].finish_reason if is_last else None
        return self._chunk_of(self._choice(index, self._delta(index, text, is_last), logprobs, reason))

    def last_chunk(self) -> Json | None:
        return self._chunk_of() | {"usage": self.usage()} if self._asking.stream_options.include_usage else None

    def usage(self) -> Json:
        # The choices of one prompt pay for it once.
        prompts = [each.usage for each in self._generations[:: self._asking.n]]
        read, made = (
            sum(each.prompt_tokens for each in prompts),
            sum(each.usage.completion_tokens for each in self._generations),
        )
        details = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": details,
        }

    def _chunk_of(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._asking.stream_options.include_usage else {}
        return {**self._head, "object": self.kinds[1], "choices": list(choices), **usage}

    def _choice(self, index: int, content: Json, logprobs: Sequence[Logprob], reason: str | None) -> Json:
        return {"index": index, **content, "logprobs": self._logprobs(index, logprobs), "finish_reason": reason}

    def _content(self, index: int, text: str) -> Json:
        raise NotImplementedError

    def _delta(self, index: int, text: str, is_last: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json | None:
        raise NotImplementedError


class ChatAnswer(Answer):
    kinds, id_start = ("chat.completion", "chat.completion.chunk"), "chatcmpl-"
    _asking: ChatAsking

    def first_chunk(self, index: int) -> Json:
        delta = {"role": "assistant", "content": ""}
        return self._chunk_of({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})

    def _content(self, index: int, text: str) -> Json:
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        calls = self._calls(index)
        return {"message": message | ({"content": text or None, "tool_calls": calls} if calls else {})}

    def _delta(self, index: int, text: str, is_last: bool) -> Json:
        calls = [{"index": number, **call} for number, call in enumerate(self._calls(index) if is_last else ())]
        return {"delta": ({"content": text} if text else {}) | ({"tool_calls": calls} if calls else {})}

    def _calls(self, index: int) -> list[Json]:
        return [
            {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for id, name, arguments in self._generations[index].tool_calls
        ]

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            raw = self._model.token_bytes(token)
            return {"token": raw.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(raw)}

        content = [entry(token, own) | {"top_logprobs": [entry(*each) for each in top]} for token, own, top in logprobs]
        return {"content": content, "refusal": None} if self._asking.logprobs else None


class TextAnswer(Answer):
    kinds, id_start = ("text_completion", "text_completion"), "cmpl-"
    _asking: TextAsking

    def __init__(self, model: Model, name: str, asking: TextAsking, generations: Sequence[Generation[str]]) -> None:
        super().__init__(model, name, asking, generations)
        texts = [each if isinstance(each, str) else model.decode(each) for each in asking.prompts]
        self._prompts = [text for text in texts for _ in range(asking.n)]
        # Where the next token starts, in the characters of the prompt and its continuation.
        self._offsets = list(map(len, self._prompts))

    def first_chunk(self, index: int) -> Json | None:
        return self.chunk(index, self._prompts[index], (), is_last=False) if self._asking.echo else None

    def _content(self, index: int, text: str) -> Json:
        return {"text": self._prompts[index] * self._asking.echo + text}

    def _delta(self, index: int, text: str, is_last: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json | None:
        if self._asking.logprobs is None:
            return None
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[index])
            # Each character has one byte that does not continue another.
            self._offsets[index] += sum(byte >> 6 != 0b10 for byte in self._model.token_bytes(each.token))
        return {
            "tokens": [self._token_text(each.token) for each in logprobs],
            "token_logprobs": [_finite(each.logprob) for each in logprobs],
            "top_logprobs": [
                {self._token_text(token): _finite(logprob) for token, logprob in (*each.top, each[:2])}
                for each in logprobs
            ],
            "text_offset": offsets,
        }

    def _token_text(self, token: int) -> str:
        raw = self._model.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _NEVER
