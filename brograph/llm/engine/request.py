"""One sequence on its way through the scheduler."""

import queue
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from brograph.llm.engine.cache import Held
from brograph.llm.engine.sampler import Constraint, Logprob, Sampling


@dataclass(eq=False)
class Request:
    """A token is made by the one `append` to `tokens`, so that a step may be interrupted anywhere and done again."""

    # The prompt, and then the tokens that are made.
    tokens: list[int]
    # The most to make.
    limit: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    ends: Collection[int] = ()
    constraint: Constraint | None = None
    # If given, it makes no token, and the logits after each one of the prompt are written here.
    logits: np.ndarray | None = None

    # By the number of the token that was made.
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    # "stop", "length" or "cancelled", from when the scheduler has no more to do for it.
    ending: str | None = None
    error: Exception | None = None
    # How many tokens of the prompt were in the cache when it first ran, and how many rows of `logits` are written.
    cached: int | None = None
    scored: int = 0
    held: Held | None = None
    # The reader's side: how many tokens it has, whether it is waiting for more, and what wakes it.
    taken: int = 0
    is_awaited: bool = False
    bell: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def made(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unread(self) -> int:
        """How many of its tokens are not in the cache yet."""
        return len(self.tokens) - (self.held.length if self.held else 0)

    @property
    def has_news(self) -> bool:
        return self.ending is not None or self.made > self.taken

    def end_if_done(self) -> None:
        if self.made >= self.limit if self.logits is None else self.scored == len(self.tokens):
            self.end("length")

    def end(self, why: str) -> None:
        """May be called from any thread, and by the collector."""
        if self.ending is None:
            self.ending = why
            self.bell.put(None)
