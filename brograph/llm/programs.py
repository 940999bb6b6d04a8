"""A transformer's compiled programs. Each takes any number of tokens, so one serves a prompt and what follows."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph.llm.transformer import Transformer

_IDS, _INTEGER = bg.Spec(("tokens",), "int64"), bg.Spec((), "int64")
_MAX_PROGRAMS = 8
_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0


class Programs:
    """They share the transformer's cache. Each call's `ids` follow the first `position` tokens in it."""

    def __init__(self, transformer: Transformer, int8_activations: bool) -> None:
        self._transformer, self._int8_activations = transformer, int8_activations
        self._compiled: dict[Hashable, bg.Program] = {}

    def logits(self, ids: Sequence[int], position: int) -> np.ndarray:
        return self._call("logits", self._all_logits, ids, position).numpy()

    def next_token(self, ids: Sequence[int], position: int, sampling: Sampling, counter: int) -> int:
        if sampling.temperature == 0:
            return self._call("greedy", self._likeliest, ids, position).item()
        filters = sampling.top_k, sampling.top_p
        key = np.array(sampling.seed % 2**64, np.uint64).view(np.int64)
        temperature = np.array(min(max(sampling.temperature, _LEAST), _MOST), np.float32)
        draw = functools.partial(self._drawn, *filters)
        return self._call(filters, draw, ids, position, key, np.array(counter, np.int64), temperature).item()

    def _all_logits(self, ids: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        return self._transformer.logits(self._transformer.hidden_states(ids, position))

    def _last_logits(self, ids: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        return self._transformer.logits(self._transformer.hidden_states(ids, position)[-1])

    def _likeliest(self, ids: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        return self._last_logits(ids, position).argmax()

    def _drawn(
        self,
        top_k: int | None,
        top_p: float | None,
        ids: bg.Tensor,
        position: bg.Tensor,
        key: bg.Tensor,
        counter: bg.Tensor,
        temperature: bg.Tensor,
    ) -> bg.Tensor:
        logits = self._last_logits(ids, position)
        # Divided here, the temperature is an input, and another one needs no other program.
        return bg.sample_logits((logits - logits.max()) / temperature, key, counter=counter, top_k=top_k, top_p=top_p)

    def _call(
        self, name: Hashable, function: Callable[..., Any], ids: Sequence[int], position: int, *scalars: np.ndarray
    ) -> bg.Tensor:
        if is_new := name not in self._compiled:
            self._compile(name, function, scalars)
        try:
            result = self._compiled[name](np.array(ids, np.int64), np.array(position, np.int64), *scalars)
        except BaseException:
            # A call that was interrupted may have left the cache without a value.
            self._transformer.release_cache()
            raise
        # glibc would keep what the tokenizer, compiling and the first call have freed, which is megabytes.
        if is_new and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        return result

    def _compile(self, name: Hashable, function: Callable[..., Any], scalars: Sequence[np.ndarray]) -> None:
        """Empties the cache. That does no harm, since a program is new only to a caller that starts at position 0."""
        # A program keeps the values that its states had when it was compiled, which would hold the cache twice.
        self._transformer.release_cache()
        with bg.options(int8_activations=self._int8_activations):
            self._compiled[name] = bg.compile(function, _IDS, _INTEGER, *scalars)
        if len(self._compiled) > _MAX_PROGRAMS:
            del self._compiled[next(iter(self._compiled))]
