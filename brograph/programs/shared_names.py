"""Traces a function whose specs may give one name to axes of different lengths, as ONNX files do."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeVar

from brograph.ir.namesakes import AllTied, Namesakes, watching
from brograph.ir.primitives.products import is_product
from brograph.programs.signature import Signature
from brograph.tensor import trees
from brograph.tensor.capture import unique_name
from brograph.tensor.spec import Spec, Symbol, is_expression, symbols_in
from brograph.transforms.tracing import Traced


class _HasGraph(Protocol):
    @property
    def traced(self) -> Traced: ...


Result = TypeVar("Result", bound=_HasGraph)
# An input's number, and one of its axes.
Axis = tuple[int, int]

# So many inputs that differ only by a number in their names are the layers of a cache.
_LAYERS = 4


def traced_apart(signature: Signature, trace: Callable[[Signature], Result]) -> Result:
    """What `trace` gives once only those axes share a symbol that the function itself makes equal."""
    specs = signature.inputs
    symbols = _own_symbols(specs)
    while True:
        names = {symbol: str(specs[number].shape[axis]) for (number, axis), symbol in symbols.items()}
        if len(set(names.values())) == len(names):
            break
        inputs = {symbol: {number for (number, _), each in symbols.items() if each == symbol} for symbol in names}
        namesakes = Namesakes(names, inputs)
        try:
            with watching(namesakes), contextlib.suppress(AllTied):
                result = trace(_renamed(signature, symbols))
                # A network is not slowed for the sake of lengths that the names say are equal.
                for pair in namesakes.stretched if any(map(is_product, result.traced.graph.nodes)) else ():
                    namesakes.tie(*pair)
                if len(set(namesakes.leaders.values())) == len(names):
                    return result
        except (ValueError, TypeError, IndexError):
            # The function may need to know that the axes are equal. If it fails anyway, that error is the one to show.
            break
        symbols = {axis: namesakes.leaders[symbol] for axis, symbol in symbols.items()}
    return trace(signature)


def _own_symbols(specs: Sequence[Spec]) -> dict[Axis, str]:
    """A symbol for each named axis. The first with a name keeps it, and a cache's layers share theirs.

    Layers seldom meet, and with symbols of their own no two would have a length in common.
    """
    roles = [(re.sub(r"\d+", "", str(spec.name)), spec.shape) for spec in specs]
    counts, taken = Counter(roles), set(symbols_in(specs))
    by_group: dict[Hashable, str] = {}
    symbols: dict[Axis, str] = {}
    for number, spec in enumerate(specs):
        owner = roles[number] if counts[roles[number]] >= _LAYERS and len(spec.shape) > 2 else number
        for axis, name in enumerate(spec.shape):
            if isinstance(name, str) and not is_expression(name):
                if (owner, axis) not in by_group:
                    is_first = name not in by_group.values()
                    by_group[owner, axis] = str(name) if is_first else unique_name(f"{spec.name}_{axis}", taken)
                symbols[number, axis] = by_group[owner, axis]
    return symbols


def _renamed(signature: Signature, symbols: dict[Axis, str]) -> Signature:
    def length(given: int | str, symbol: str | None) -> int | str:
        if symbol is None:
            return given
        known = vars(given) if isinstance(given, Symbol) else {}
        return Symbol(symbol, **known)

    specs = (
        Spec([length(each, symbols.get((number, axis))) for axis, each in enumerate(spec.shape)], spec.dtype, spec.name)
        for number, spec in enumerate(signature.inputs)
    )
    return Signature(trees.filled(signature.parameters, specs.__next__))
