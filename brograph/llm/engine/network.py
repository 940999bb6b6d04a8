"""A decoder, compiled over a cache in pages. One program takes any number of sequences, tokens and pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.llm.engine.cache import Held
from brograph.llm.families.decoder import Batch, Decoder

_INTEGER = bg.Spec((), "int64")


class Network:
    def __init__(self, decoder: Decoder, pages: int, page_length: int, int8_activations: bool) -> None:
        self._decoder = decoder
        # Beside the error of quantised weights, that of 16 bits is nothing, and long contexts are limited by the cache.
        is_rounded = int8_activations and any(isinstance(each, bg.QuantizedTensor) for each in decoder.weights.values())
        shape = pages, decoder.kv_heads, page_length, decoder.head_size
        self._pools = [
            bg.State(bg.zeros(shape, dtype=bg.float16 if is_rounded else bg.float32), name=f"{kind}{layer}")
            for layer in range(decoder.layers)
            for kind in ("keys", "values")
        ]
        by_sequence = [bg.Spec(("sequences", *rest), "int64") for rest in (["tokens"], [], [], ["pages"])]
        with bg.options(int8_activations=int8_activations):
            self.program = bg.compile(self._read, *by_sequence, bg.Spec(("wanted",), "int64"))
        self._copier = bg.compile(self._copy, _INTEGER, _INTEGER, bg.Spec(("tokens",), "int64"))

    def read(
        self, ids: Sequence[Sequence[int]], sequences: Sequence[Held], wanted: Sequence[int]
    ) -> tuple[np.ndarray, list[int]]:
        """Adds equally many tokens to each sequence. Gives the logits after the `wanted` ones, and their peaks."""
        table = np.zeros((len(sequences), max(len(each.pages) for each in sequences)), np.int64)
        for row, held in zip(table, sequences, strict=True):
            row[: len(held.pages)] = [page.number for page in held.pages]
        lengths, regimes = np.array(
            [[each.length for each in sequences], [each.regime for each in sequences]], np.int64
        )
        logits, likeliest = self.program(np.array(ids, np.int64), lengths, regimes, table, np.array(wanted, np.int64))
        return logits.numpy(), likeliest.tolist()

    def copy(self, source: int, page: int, tokens: int) -> None:
        self._copier(np.array(source, np.int64), np.array(page, np.int64), np.arange(tokens, dtype=np.int64))

    def clear(self) -> None:
        """Gives the cache's memory back. It also has a value again, if a call failed while writing it."""
        for pool in self._pools:
            pool.value = bg.zeros(pool.shape, dtype=pool.dtype)

    def _read(
        self, ids: Tensor, lengths: Tensor, regimes: Tensor, table: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        sequences, count = ids.shape

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            pools = self._pools[2 * layer : 2 * layer + 2]
            for pool, new in zip(pools, (k, v), strict=True):
                pool.value = bg.kv_cache_update(pool.value, new.astype(pool.dtype), lengths, page_table=table)
            keys, values = (pool.value.astype(q.dtype) for pool in pools)
            return bg.scaled_dot_product_attention(
                q, keys, values, is_causal=True, enable_gqa=True, kv_len=lengths + count, page_table=table, **options
            )

        states = self._decoder.hidden_states(Batch(ids, lengths[:, None] + bg.arange(count), regimes, attend))
        logits = self._decoder.logits(states.reshape(sequences * count, self._decoder.width)[wanted])
        return logits, logits.argmax(axis=-1)

    def _copy(self, source: Tensor, page: Tensor, places: Tensor) -> list[Tensor]:
        """The rows are results, so that they are stored before the pool that they came from is written in place."""
        copies = [pool.value[source][:, places] for pool in self._pools]
        for pool, rows in zip(self._pools, copies, strict=True):
            pool.value = bg.kv_cache_update(pool.value, rows, 0, page_table=page[None])
        return copies
