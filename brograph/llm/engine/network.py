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
        # Keys lie transposed. A token then has the same logits whether it is read alone or with others, and so a seed
        # gives the same text whatever was in the cache.
        pages_of = {"keys": (decoder.head_size, page_length), "values": (page_length, decoder.head_size)}
        dtype = bg.float16 if is_rounded else bg.float32
        self._pools = [
            bg.State(bg.zeros((pages, decoder.kv_heads, *page), dtype=dtype), name=f"{kind}{layer}")
            for layer in range(decoder.layers)
            for kind, page in pages_of.items()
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
            self._write(layer, k, v, lengths, table)
            keys, values = (pool.astype(q.dtype) for pool in self._layer(layer))
            return bg.scaled_dot_product_attention(
                q, keys, values, is_causal=True, enable_gqa=True, kv_len=lengths + count, page_table=table, **options
            )

        states = self._decoder.hidden_states(Batch(ids, lengths[:, None] + bg.arange(count), regimes, attend))
        logits = self._decoder.logits(states.reshape(sequences * count, self._decoder.width)[wanted])
        return logits, logits.argmax(axis=-1)

    def _copy(self, source: Tensor, page: Tensor, places: Tensor) -> list[Tensor]:
        """The rows are results, so that they are stored before the pool that they came from is written in place."""
        copies = []
        for layer in range(self._decoder.layers):
            k, v = (pool[source][:, places] for pool in self._layer(layer))
            self._write(layer, k, v, 0, page[None])
            copies += [k, v]
        return copies

    def _layer(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._pools[2 * layer].value.mT, self._pools[2 * layer + 1].value

    def _write(self, layer: int, k: Tensor, v: Tensor, offsets: Tensor | int, table: Tensor) -> None:
        pairs = zip(self._layer(layer), (k, v), strict=True)
        keys, values = (
            bg.kv_cache_update(pool, new.astype(pool.dtype), offsets, page_table=table) for pool, new in pairs
        )
        self._pools[2 * layer].value, self._pools[2 * layer + 1].value = keys.mT, values
