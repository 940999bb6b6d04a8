"""Chooses a token from a row of logits. Every setting is an input of one program, so that none compiles anything."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

import brograph as bg
from brograph import Tensor

MOST_LOGPROBS = 20
# Most draws fall among so many of the likeliest tokens, and the others sort the whole row.
_LEADERS = 128
_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int = 0
    repetition_penalty: float = 1.0
    # How many of the last tokens get that, if not all.
    penalty_window: int | None = None
    # These two count only the tokens that were made.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # Added to logits. -inf rules a token out.
    logit_bias: Mapping[int, float] = {}
    # How many of the likeliest tokens to report with each one, if it is to have a log probability.
    logprobs: int | None = None

    @property
    def is_greedy(self) -> bool:
        """Whether it takes the token with the highest logit as the model gives it."""
        changes = self.presence_penalty or self.frequency_penalty or self.logit_bias or self.repetition_penalty != 1
        return not (self.temperature or changes)


class Logprob(NamedTuple):
    """Under the model's own distribution, before any penalty, temperature, filter or grammar."""

    token: int
    logprob: float
    # The likeliest tokens at its place, each with its own.
    top: tuple[tuple[int, float], ...]


class Constraint(Protocol):
    def allowed(self, made: Sequence[int]) -> np.ndarray | None:
        """A bit for each token that may follow, in `int32` words, or None for all. `made` only ever grows."""


class Sampler:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._ones, self._zeros = np.ones(vocabulary, np.float32), np.zeros(vocabulary, np.float32)
        self._all = np.full(-(-vocabulary // 32), -1, np.int32)
        row, settings = self._zeros, (bg.Spec((3,), dtype) for dtype in ("int64", "float32"))
        self._draw = bg.compile(_drawn, row, row, row, self._all, *settings)
        self._score = bg.compile(_scored, row, bg.Spec((), "int64"))

    def choose(
        self,
        logits: np.ndarray,
        sampling: Sampling,
        tokens: Sequence[int],
        made: int,
        allowed: np.ndarray | None,
    ) -> int:
        """The token after `tokens`, of which the last `made` were chosen here."""
        divisors, terms = self._divisors(sampling, tokens), self._terms(sampling, tokens[len(tokens) - made :])
        top_k = min(sampling.top_k or self._vocabulary, self._vocabulary) if sampling.temperature else 1
        integers = np.array([sampling.seed % 2**64, made, top_k], np.uint64).view(np.int64)
        temperature = min(max(sampling.temperature or 1, _LEAST), _MOST)
        least = math.log(sampling.min_p) if sampling.min_p else -math.inf
        floats = np.array([temperature, 1 if sampling.top_p is None else sampling.top_p, least], np.float32)
        return self._draw(logits, divisors, terms, self._all if allowed is None else allowed, integers, floats).item()

    def score(self, logits: np.ndarray, token: int, count: int) -> Logprob:
        own, best, tokens = self._score(logits, np.array(token, np.int64))
        return Logprob(token, own.item(), tuple(zip(tokens.tolist()[:count], best.tolist(), strict=False)))

    def _divisors(self, sampling: Sampling, tokens: Sequence[int]) -> np.ndarray:
        if sampling.repetition_penalty == 1:
            return self._ones
        divisors = self._ones.copy()
        divisors[tokens[-(sampling.penalty_window or len(tokens)) :]] = min(
            max(sampling.repetition_penalty, _LEAST), _MOST
        )
        return divisors

    def _terms(self, sampling: Sampling, made: Sequence[int]) -> np.ndarray:
        has_penalties = sampling.presence_penalty or sampling.frequency_penalty
        if not has_penalties and not sampling.logit_bias:
            return self._zeros
        terms, counts = self._zeros.copy(), collections.Counter(made if has_penalties else ())
        terms[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        terms[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * np.array(list(counts.values()))
        return terms


def _drawn(
    logits: Tensor, divisors: Tensor, terms: Tensor, allowed: Tensor, integers: Tensor, floats: Tensor
) -> Tensor:
    """As `sample_logits`, with `min_p` as the last filter. `least` is its logarithm."""
    (key, counter, top_k), (temperature, top_p, least), vocabulary = integers, floats, logits.shape[0]
    is_allowed = ((allowed[:, None] >> bg.arange(32, dtype=bg.int32)) & 1).reshape(-1)[:vocabulary] > 0
    x = bg.clip(bg.where(logits < 0, logits * divisors, logits / divisors), -_MOST, _MOST)
    x = bg.where(is_allowed, x + terms, -math.inf)
    x = (x - x.max()) / temperature
    everything, likely = bg.exp(x).sum(), bg.where(x >= least, bg.exp(x), 0).sum()
    u = bg.random.uniform(key, (), counter=counter)

    def among(count: int) -> tuple[Tensor, Tensor]:
        """The draw among the `count` likeliest, and whether the others could not have changed it."""
        values, tokens = bg.topk(x, count)
        mass, places = bg.cumulative_sum(bg.exp(values)), bg.arange(count)
        whole = bg.where(top_k <= count, bg.where(places < top_k, mass, 0).max(), everything)
        kept = bg.where((mass >= whole * top_p) & (top_p < 1), mass, whole).min()
        kept = bg.minimum(bg.minimum(kept, whole), likely)
        # However the sums were rounded, no token is taken that a filter has ruled out.
        last = ((places < top_k) & (values >= least) & (bg.exp(values) > 0)).sum() - 1
        place = bg.minimum((mass <= u * kept).sum(), last)
        knows_kept = (top_k == vocabulary) & ((top_p >= 1) | (mass[-1] >= bg.minimum(whole * top_p, likely)))
        return tokens[bg.clip(place, 0, count - 1)], (top_k <= count) | (knows_kept & (place < count - 1))

    token, is_settled = among(min(_LEADERS, vocabulary))
    return token if vocabulary <= _LEADERS else bg.cond(is_settled, lambda: token, lambda: among(vocabulary)[0])


def _scored(logits: Tensor, token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logprobs = bg.log_softmax(logits)
    return logprobs[token], *bg.topk(logprobs, min(MOST_LOGPROBS, logits.shape[0]))
