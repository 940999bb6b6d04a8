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
    """A layer has one pool, since each state takes time in a call. Page `n` has its keys at `2 * n`, then its values.

    Keys lie transposed. A token then has the same logits whether it is read alone or with others, and so a seed gives
    the same text whatever was in the cache.
    """

    def __init__(self, decoder: Decoder, pages: int, page_length: int, int8_activations: bool) -> None:
        self._decoder = decoder
        # Beside the error of quantised weights, that of 16 bits is nothing, and long contexts are limited by the cache.
        is_rounded = int8_activations and any(isinstance(each, bg.QuantizedTensor) for each in decoder.weights.values())
        self._blank = bg.zeros(
            (2 * pages, decoder.kv_heads, page_length, decoder.head_size), dtype="float16" if is_rounded else "float32"
        )
        self._pools = [bg.State(self._blank, name=f"cache{layer}") for layer in range(decoder.layers)]
        specs = bg.Spec(("sequences", "tokens"), "int64"), bg.Spec(("sequences", "facts"), "int64")
        with bg.options(int8_activations=int8_activations):
            self.program = bg.compile(self._read, *specs, bg.Spec(("wanted",), "int64"))
        self._copier = bg.compile(self._copy, _INTEGER, _INTEGER, bg.Spec(("tokens",), "int64"))

    def read(
        self, ids: Sequence[Sequence[int]], sequences: Sequence[Held], wanted: Sequence[int]
    ) -> tuple[Tensor, list[int]]:
        """Adds equally many tokens to each sequence. Gives the logits after the `wanted` ones, and their peaks."""
        rows = [[held.length, held.regime, *(page.number for page in held.pages)] for held in sequences]
        width = max(map(len, rows))
        for row in rows:
            row += [0] * (width - len(row))
        logits, likeliest = self.program(np.array(ids, np.int64), np.array(rows, np.int64), np.array(wanted, np.int64))
        return logits, likeliest.tolist()

    def copy(self, source: int, page: int, tokens: int) -> None:
        self._copier(np.array(source, np.int64), np.array(page, np.int64), np.arange(tokens, dtype=np.int64))

    def clear(self) -> None:
        """Gives the cache's memory back. It also has a value again, if a call failed while writing it."""
        for pool in self._pools:
            pool.value = self._blank

    def _read(self, ids: Tensor, sequences: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """A row of `sequences` has the length in the cache, the regime, and then the pages."""
        (count, tokens), lengths, regimes, table = ids.shape, sequences[:, 0], sequences[:, 1], 2 * sequences[:, 2:]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            self._write(layer, k, v, lengths, table)
            pool = self._pools[layer].value.astype(q.dtype)
            options |= {"is_causal": True, "enable_gqa": True, "kv_len": lengths + tokens, "page_table": table}
            return bg.scaled_dot_product_attention(q, _as_keys(pool)[:-1], pool[1:], **options)

        states = self._decoder.hidden_states(Batch(ids, lengths[:, None] + bg.arange(tokens), regimes, attend))
        logits = self._decoder.logits(states.reshape(count * tokens, self._decoder.width)[wanted])
        return logits, logits.argmax(axis=-1)

    def _copy(self, source: Tensor, page: Tensor, places: Tensor) -> list[Tensor]:
        """The rows are results, so that they are stored before the pool that they came from is written in place."""
        copies = []
        for layer, pool in enumerate(self._pools):
            k, v = _as_keys(pool.value)[2 * source][:, places], pool.value[2 * source + 1][:, places]
            self._write(layer, k, v, 0, 2 * page[None])
            copies += [k, v]
        return copies

    def _write(self, layer: int, k: Tensor, v: Tensor, offsets: Tensor | int, table: Tensor) -> None:
        pool = self._pools[layer]
        # Values come first: they need no RoPE, and so are written in the step that applies it to the keys.
        whole = bg.kv_cache_update(pool.value, v.astype(pool.dtype), offsets, page_table=table + 1)
        keys = bg.kv_cache_update(_as_keys(whole), k.astype(pool.dtype), offsets, page_table=table)
        pool.value = keys.mT.reshape(pool.shape)


def _as_keys(pool: Tensor) -> Tensor:
    *leading, length, features = pool.shape
    return pool.reshape(*leading, features, length).mT
