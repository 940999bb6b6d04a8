"""Runs all of a model's requests in shared steps.

It has no thread. A reader that finds no token waiting runs steps, for everyone, or else waits while another does. So
nothing is computed far ahead of its reader, and a reader that stops holds nobody up.
"""

import collections
import contextlib
import queue
import threading
import weakref
from collections.abc import Iterator

from brograph import Tensor
from brograph.llm.engine.cache import Cache
from brograph.llm.engine.network import Network
from brograph.llm.engine.request import Request
from brograph.llm.engine.sampler import Sampler
from brograph.llm.families.decoder import Decoder
from brograph.system.forks import repair_in_child
from brograph.system.heap import release_freed_memory

# A prompt is read this many tokens at a time, which bounds the memory for activations and the wait of the others.
PROMPT_CHUNK = 128
# One block of attention's keys.
PAGE_LENGTH = 256
# A request sits out while so many of its tokens wait for their reader.
_LOOKAHEAD = 4
# Only for a reader whose wake-up was lost to an interrupt.
_PATIENCE_SECONDS = 0.5


class Scheduler:
    def __init__(self, decoder: Decoder, context: int, parallel: int, int8_activations: bool) -> None:
        self.decoder, self.parallel, self._int8_activations = decoder, parallel, int8_activations
        self._page_length = min(PAGE_LENGTH, context)
        # A sequence that is about to copy a page holds one more than it fills.
        self._most_pages = -(-context // self._page_length) + 1
        self._compiled: tuple[Network, Sampler] | None = None
        self._cache: Cache | None = None
        self._turn = threading.Lock()
        self._arrivals: collections.deque[Request] = collections.deque()
        # In the order of their arrival. The list is replaced and never changed, since readers look through it.
        self._requests: list[Request] = []
        self._has_just_read = False
        # Work so far: calls of the network, and the tokens that went through it.
        self.steps = self.tokens_read = 0
        _schedulers.add(self)

    def tokens(self, request: Request) -> Iterator[int]:
        """It joins the others when the first is asked for, and leaves when the iterator is closed or dropped."""
        try:
            self._arrivals.append(request)
            while True:
                self._wait_for(request)
                if request.error is not None:
                    raise request.error
                if request.taken == request.made or request.ending == "cancelled":
                    return
                request.taken += 1
                yield request.tokens[request.prompt_length + request.taken - 1]
        finally:
            request.end("cancelled")

    def _wait_for(self, request: Request) -> None:
        try:
            request.is_awaited = True
            while not request.has_news:
                if self._turn.locked():
                    with contextlib.suppress(queue.Empty):
                        request.bell.get(timeout=_PATIENCE_SECONDS)
                    continue
                with self._turn:
                    while not request.has_news:
                        self._step_or_forget()
        finally:
            request.is_awaited = False
            self._pass_the_turn()

    def _pass_the_turn(self) -> None:
        if not self._turn.locked():
            others = (*self._arrivals.copy(), *self._requests)
            if waiting := next((each for each in others if each.is_awaited and not each.has_news), None):
                waiting.bell.put(None)

    def _step_or_forget(self) -> None:
        # Without its record of the pages, the next step starts afresh. So an error or Ctrl-C may come anywhere.
        cache, self._cache = self._cache, None
        pages = (self.parallel + 1) * self._most_pages
        if self._compiled is None:
            network = Network(self.decoder, pages, self._page_length, self._int8_activations)
            self._compiled = network, Sampler(self.decoder.vocabulary)
            release_freed_memory()
        network, sampler = self._compiled
        if cache is None:
            network.clear()
            for request in self._requests:
                request.held = None
            # A whole context is kept for later prompts, and the last pages of several conversations.
            cache = Cache(pages, self._page_length, self._most_pages + self.parallel, network.copy)
        self._step(cache, network, sampler)
        self._cache = cache

    def _step(self, cache: Cache, network: Network, sampler: Sampler) -> None:
        """Steps take turns: a token for each request that is writing, or a chunk of the oldest prompt."""
        writing, reading = self._running(cache)
        self._has_just_read = reading is not None and not (writing and self._has_just_read)
        batch, count = ([reading], self._admit(reading, cache)) if reading and self._has_just_read else (writing, 1)
        if not batch:
            return
        ids, sequences = [], []
        for request in batch:
            held = request.held
            assert held is not None
            cache.reserve(held, count)
            ids.append(request.tokens[held.length : held.length + count])
            sequences.append(held)
        # All of a batch get to their last token, or none does.
        first, is_last = batch[0], batch[0].unread == count
        wanted = range(count) if first.logits is not None else range(count - 1, count * len(batch) * is_last, count)
        logits, likeliest = network.read(ids, sequences, wanted)
        self.steps, self.tokens_read = self.steps + 1, self.tokens_read + count * len(batch)
        for row, request in enumerate(batch):
            cache.record(held := sequences[row], ids[row])
            if request.logits is not None:
                request.logits[held.length - count : held.length] = logits.numpy()
                request.scored = max(request.scored, held.length)
            elif is_last:
                _make_token(request, sampler, logits, row, likeliest[row])
            request.end_if_done()

    def _running(self, cache: Cache) -> tuple[list[Request], Request | None]:
        """Of the first `parallel` that are wanted, those that are writing and the oldest that has more to read."""
        while self._arrivals:
            self._requests = [*dict.fromkeys([*self._requests, self._arrivals[0]])]
            self._arrivals.popleft()
        writing: list[Request] = []
        reading: list[Request] = []
        going_on, resting = [], []
        for request in self._requests:
            request.end_if_done()
            has_ended = request.ending is not None
            if request.held and (has_ended or request.held.regime != self.decoder.regime(len(request.tokens))):
                _release(request, cache)
            if has_ended:
                continue
            going_on.append(request)
            if request.made - request.taken >= _LOOKAHEAD or len(writing) + len(reading) == self.parallel:
                resting.append(request)
            else:
                (writing if request.held and request.unread == 1 and request.logits is None else reading).append(
                    request
                )
        self._requests = going_on
        # Those that sit out keep their pages only while there are enough.
        while resting and cache.available < self._most_pages + self.parallel:
            _release(resting.pop(), cache)
        return writing, reading[0] if reading else None

    def _admit(self, request: Request, cache: Cache) -> int:
        """Gives it what the cache has of its tokens, and says how many to read now."""
        if request.held is None:
            known = request.tokens[: -1 if request.logits is None else request.scored]
            request.held = cache.longest_prefix(known, self.decoder.regime(len(request.tokens)))
            request.cached = request.held.length if request.cached is None else request.cached
        return min(request.unread, PROMPT_CHUNK)

    def _recover_from_fork(self) -> None:
        """The other threads are not in this process, and one may have been in the middle of a step."""
        if self._turn.locked():
            self._turn, self._cache = threading.Lock(), None


def _release(request: Request, cache: Cache) -> None:
    if request.held is not None:
        cache.release(request.held)
        request.held = None


def _make_token(request: Request, sampler: Sampler, logits: Tensor, row: int, likeliest: int) -> None:
    sampling, tokens, made = request.sampling, request.tokens, request.made
    try:
        allowed = request.constraint.allowed(tokens[request.prompt_length :]) if request.constraint else None
    except ValueError as error:
        # A grammar has run into a limit, which concerns this request alone.
        request.error = error
        request.end("cancelled")
        return
    is_plain = sampling.is_greedy and allowed is None
    token = likeliest if is_plain else sampler.choose(logits.numpy()[row], sampling, tokens, made, allowed)
    if token in request.ends:
        request.end("stop")
        return
    if sampling.logprobs is not None:
        request.logprobs[made] = sampler.score(logits.numpy()[row], token, sampling.logprobs)
    tokens.append(token)
    if request.is_awaited:
        request.bell.put(None)


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _recover_from_fork() -> None:
    for scheduler in _schedulers:
        scheduler._recover_from_fork()


repair_in_child("models", _recover_from_fork)
