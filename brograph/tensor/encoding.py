"""The values' side of the option `quantize`: encodes the weights that a rewritten graph asks for."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from brograph.compiler import driver
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.ir.interpret import interpret
from brograph.ir.node import Array
from brograph.ir.quantized import encoders, packing
from brograph.ir.quantized.storage import SCHEMES
from brograph.runtime.executable import Allocator, Bound, Executable
from brograph.system.interrupts import uninterrupted
from brograph.system.mapping import reading

if TYPE_CHECKING:
    from brograph.ir.quantized.rewriting import Encoding, Rewritten

# The largest values of matrices whose blocks have ordinary `float16` scales.
_USUAL = 2.0**-10, 2.0**14


class _Encoded(NamedTuple):
    """An `Executable` that is given floats, and runs on their codes."""

    rewritten: "Rewritten"
    inner: Executable

    def bind(self, symbols: Mapping[str, int], allocate: Allocator | None = None) -> Bound:
        return self.inner.bind(symbols, allocate)

    def with_weights(self, weights: Sequence[Buffer]) -> "_Encoded":
        return self._replace(inner=self.inner.with_weights(weights_for(self.rewritten, weights)))


def build(graph: Graph, weights: Sequence[Buffer], specialise: bool = False) -> Executable:
    """As `driver.build`, for a graph that may have been made under `quantize`."""
    rewritten = rewrite(graph)
    if rewritten is None:
        return driver.build(graph, weights, specialise)
    return _Encoded(rewritten, driver.build(rewritten.graph, weights_for(rewritten, weights), specialise))


def rewrite(graph: Graph) -> "Rewritten | None":
    """None if there is nothing to encode."""
    if not graph.quantize:
        return None
    with uninterrupted():
        from brograph.ir.quantized.rewriting import with_encoded_weights

    rewritten = with_encoded_weights(graph)
    return rewritten if rewritten.encodings else None


def weights_for(rewritten: "Rewritten", weights: Sequence[Buffer]) -> list[Buffer]:
    pairs = [_kept_with_source(each, weights) for each in rewritten.encodings]
    return [*(weights[number] for number in rewritten.kept), *(buffer for pair in pairs for buffer in pair)]


def _kept_with_source(encoding: "Encoding", weights: Sequence[Buffer]) -> list[Buffer]:
    (graph, numbers), format = encoding
    first, *others = sources = [weights[number] for number in numbers]
    keys = [(graph.structure, format, part, *others) for part in ("codes", "scales")]
    found = [buffer for key in keys if (buffer := first.derived.get(key)) is not None]
    if len(found) < len(keys):
        arrays = [source.borrow() for source in sources]
        with reading(*arrays), np.errstate(all="ignore"):
            (values,), _ = interpret(graph, arrays, {})
            found = [Buffer(each, reusable=True) for each in _encode(values, format)]
        first.derived.update(zip(keys, found, strict=True))
    return found


def _encode(values: Array, format: str) -> tuple[Array, Array]:
    if format not in SCHEMES:
        codes, scales = encoders.encode_filters(values.reshape(-1, *values.shape[-2:]).T.astype(np.float32, order="C"))
        return np.ascontiguousarray(codes.T).reshape(values.shape), scales
    peak = float(max(values.max(), -values.min()))
    is_usual = format in encoders.ROW_LIMITS or _USUAL[0] <= peak <= _USUAL[1] or not 0 < peak < np.inf
    scale = np.array(1 if is_usual else 2 ** np.floor(np.log2(peak)), np.float32)
    packed, by_row = packing.encoded(values if is_usual else values / scale, format, driver.spread_empty)
    return packed, scale if by_row is None else by_row
