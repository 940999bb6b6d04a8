"""What a call that generates returns: an iterator, which also says how far it has got and why it ended."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, Self, TypeVar

from brograph.llm.engine.request import Request
from brograph.llm.engine.sampler import Logprob
from brograph.llm.text.tokens import Piece
from brograph.llm.text.tools import CallReader, ToolCall

Item = TypeVar("Item", int, str)


class Usage(NamedTuple):
    prompt_tokens: int
    # Those of the prompt that were in the cache, and were not read again.
    cached_tokens: int
    # Without the end token.
    completion_tokens: int


class Generation(Generic[Item]):
    """An iterator of text or token ids. It computes as it is read, together with the model's other generations."""

    def __init__(
        self,
        request: Request,
        pieces: Iterator[Piece],
        items_of: Callable[[Piece], Iterable[Item]],
        calls: CallReader | None = None,
    ) -> None:
        self._request, self._pieces, self._calls = request, pieces, calls
        self._items_of: Callable[[Piece], Iterable[Item]] = items_of
        self._ready: collections.deque[Item] = collections.deque()
        self._shown = 0
        # "stop", "length", "tool_calls" or "cancelled", once it has ended.
        self.finish_reason: str | None = None
        # With the option `logprobs`, one for each token so far.
        self.logprobs: list[Logprob] = []
        # With `tool_choice`, once it has ended.
        self.tool_calls: list[ToolCall] = []

    @property
    def usage(self) -> Usage:
        return Usage(self._request.prompt_length, self._request.cached or 0, self._request.taken)

    def close(self) -> None:
        """Ends it, and frees its place. Any thread may call this, and dropping it does the same."""
        self._request.ending = "cancelled"
        self._request.bell.put(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        while not self._ready:
            if self.finish_reason is not None:
                raise StopIteration
            self._advance()
        return self._ready.popleft()

    def _advance(self) -> None:
        request, piece = self._request, next(self._pieces, None)
        if piece is not None:
            if request.sampling.logprobs is not None:
                self.logprobs += [request.logprobs.pop(self._shown + n) for n in range(len(piece.ids))]
            self._shown += len(piece.ids)
            self._ready.extend(
                self._items_of(piece._replace(text=self._calls.text(piece.text)) if self._calls else piece)
            )
            if piece.ids:
                return
        # A last piece without ids ends at a string in `stop`.
        reason = "stop" if piece is not None else request.ending or "cancelled"
        request.end("cancelled")
        if self._calls:
            rest, self.tool_calls = self._calls.finish()
            self._ready.extend(self._items_of(Piece([], rest)))
        self.finish_reason = "tool_calls" if self.tool_calls and reason == "stop" else reason
