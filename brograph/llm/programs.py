"""A transformer's compiled programs. Each takes any number of tokens, so one serves a prompt and what follows."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph.llm.transformer import Transformer
from brograph.system.heap import release_freed_memory
from brograph.system.recent import Recent

_IDS, _INTEGER = bg.Spec(("tokens",), "int64"), bg.Spec((), "int64")
_MAX_PROGRAMS = 8
# Those after the ids and the position, by the names of the function's parameters.
_Inputs = dict[str, np.ndarray]
_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    min_p: float | None = None
    # For each token id, what a positive logit is divided by and a negative one multiplied by. Infinity rules it out.
    penalties: np.ndarray | None = None


class Programs:
    """They share the transformer's cache. Each call's `ids` follow the first `position` tokens in it."""

    def __init__(self, transformer: Transformer, int8_activations: bool) -> None:
        self._transformer, self._int8_activations = transformer, int8_activations
        self._compiled: Recent[bg.Program] = Recent(_MAX_PROGRAMS)

    def logits(self, ids: Sequence[int], position: int) -> np.ndarray:
        return self._call("logits", self._all_logits, ids, position, {}).numpy()

    def next_token(self, ids: Sequence[int], position: int, sampling: Sampling, counter: int) -> int:
        inputs = {} if sampling.penalties is None else {"penalties": sampling.penalties}
        if sampling.temperature == 0:
            return self._call(" ".join(["greedy", *inputs]), self._likeliest, ids, position, inputs).item()
        inputs["key"] = np.array(sampling.seed % 2**64, np.uint64).view(np.int64)
        inputs["counter"] = np.array(counter, np.int64)
        inputs["temperature"] = np.array(min(max(sampling.temperature, _LEAST), _MOST), np.float32)
        if sampling.min_p:
            inputs["least"] = np.array(math.log(sampling.min_p), np.float32)
        draw = functools.partial(self._drawn, top_k=sampling.top_k, top_p=sampling.top_p)
        return self._call((sampling.top_k, sampling.top_p, *inputs), draw, ids, position, inputs).item()

    def _all_logits(self, ids: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        return self._transformer.logits(self._transformer.hidden_states(ids, position))

    def _last_logits(self, ids: bg.Tensor, position: bg.Tensor, penalties: bg.Tensor | None) -> bg.Tensor:
        logits = self._transformer.logits(self._transformer.hidden_states(ids, position)[-1])
        if penalties is None:
            return logits
        return bg.where(penalties == math.inf, -math.inf, bg.where(logits < 0, logits * penalties, logits / penalties))

    def _likeliest(self, ids: bg.Tensor, position: bg.Tensor, penalties: bg.Tensor | None = None) -> bg.Tensor:
        return self._last_logits(ids, position, penalties).argmax()

    def _drawn(
        self,
        ids: bg.Tensor,
        position: bg.Tensor,
        *,
        top_k: int | None,
        top_p: float | None,
        key: bg.Tensor,
        counter: bg.Tensor,
        temperature: bg.Tensor,
        penalties: bg.Tensor | None = None,
        least: bg.Tensor | None = None,
    ) -> bg.Tensor:
        logits = self._last_logits(ids, position, penalties)
        # Divided here, the temperature is an input, and another one needs no other program.
        logits = (logits - logits.max()) / temperature
        if least is None:
            return bg.sample_logits(logits, key, counter=counter, top_k=top_k, top_p=top_p)
        if top_p is not None and top_p < 1:
            # `min_p` comes last, so the mass is that of the tokens before it has removed any.
            best = bg.topk(logits, min(top_k or logits.shape[0], logits.shape[0]))[0]
            shares = bg.softmax(best)
            least = bg.maximum(least, bg.where(bg.cumulative_sum(shares) - shares < top_p, best, 0).min())
        return bg.sample_logits(bg.where(logits < least, -math.inf, logits), key, counter=counter, top_k=top_k)

    def _call(
        self, name: Hashable, function: Callable[..., Any], ids: Sequence[int], position: int, inputs: _Inputs
    ) -> bg.Tensor:
        is_new = name not in self._compiled
        program = self._compiled.put(name, self._compile(function, inputs)) if is_new else self._compiled[name]
        try:
            result = program(np.array(ids, np.int64), np.array(position, np.int64), *inputs.values())
        except BaseException:
            # A call that was interrupted may have left the cache without a value.
            self._transformer.release_cache()
            raise
        if is_new:
            release_freed_memory()
        return result

    def _compile(self, function: Callable[..., Any], inputs: _Inputs) -> bg.Program:
        """Empties the cache. That does no harm, since a program is new only to a caller that starts at position 0."""

        def positional(ids: bg.Tensor, position: bg.Tensor, *others: bg.Tensor) -> bg.Tensor:
            return function(ids, position, **dict(zip(inputs, others, strict=True)))

        # A program keeps the values that its states had when it was compiled, which would hold the cache twice.
        self._transformer.release_cache()
        with bg.options(int8_activations=self._int8_activations):
            return bg.compile(positional, _IDS, _INTEGER, *inputs.values())
