"""A graph's placeholders as a program's inputs, and how a call's tensors become arrays and lengths."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Node

import brograph as bg
from brograph.ir import lengths as ir_lengths
from brograph.tensor.dim import unwrap_length, wrap_length
from brograph.torch import memory
from brograph.torch.errors import UnsupportedError
from brograph.torch.interpreter import Frame
from brograph.torch.lengths import Lengths, bounds, hint
from brograph.transforms.tracing import placeholder

_NOTHING = np.empty((0, 0), np.uint8)


class Signature:
    """The program takes an empty tensor for each symbol, a key, the other tensors and floats, then the `weights`."""

    def __init__(self, nodes: Sequence[Node], weights: Collection[int]) -> None:
        self._nodes, self._fakes = nodes, [node.meta.get("val") for node in nodes]
        self._sources = _symbol_sources(self._fakes)
        # By the name that it has for us, each symbol and the sign with which it is not negative.
        self._halves: dict[str, tuple[sympy.Symbol, int]] = {}
        self._ranges: dict[sympy.Symbol, tuple[int | None, int | None]] = {}
        self.typical: dict[str, int] = {}
        for symbol, (_, example, shape_env) in self._sources.items():
            low, _ = self._ranges[symbol] = bounds(shape_env.var_to_range[symbol])
            for name, sign in [(symbol.name, 1), *([(f"{symbol.name}_below", -1)] if low is None or low < 0 else [])]:
                self._halves[name], self.typical[name] = (symbol, sign), max(example * sign, 1)
        passed = [n for n, fake in enumerate(self._fakes) if isinstance(fake, torch.Tensor | torch.SymFloat)]
        self.arguments, self.weights = [n for n in passed if n not in weights], [n for n in passed if n in weights]
        self.first_argument = len(self._halves) + 1
        self._orders: dict[int, tuple[int, ...]] = {}
        self._dense: dict[int, Callable[[Any], torch.Tensor]] = {}
        for number in passed:
            if isinstance(fake := self._fakes[number], torch.Tensor):
                memory.require_supported(fake)
                self._orders[number] = memory.memory_order(fake) or tuple(range(fake.ndim))
            self._dense[number] = _densifier(fake, self._orders.get(number, ()))
        self._leading = [_NOTHING] * len(self._halves)

    def placeholders(self, lengths: Lengths) -> list[Any]:
        for symbol in self._sources:
            halves = ((name, sign) for name, (own, sign) in self._halves.items() if own == symbol)
            lengths.give(symbol, wrap_length(ir_lengths.total(sign * ir_lengths.symbol(name) for name, sign in halves)))
        inputs = [placeholder(name, (0, ir_lengths.symbol(name)), bg.uint8) for name in self._halves]
        inputs.append(placeholder("key", (), bg.int64))
        for number in self.arguments + self.weights:
            fake, name = self._fakes[number], self._nodes[number].name
            shape = tuple(unwrap_length(lengths.of(fake.shape[axis])) for axis in self._orders.get(number, ()))
            inputs.append(placeholder(name, shape, memory.DTYPES[getattr(fake, "dtype", torch.float64)]))
        return inputs

    def give(self, frame: Frame, inputs: Sequence[bg.Tensor]) -> None:
        """While tracing, gives the frame's placeholders their values."""
        lengths = frame.lengths
        for symbol, (low, high) in self._ranges.items():
            # Dynamo's guards hold these already, but they let lengths be compared.
            ends = [*([symbol - low] if low else []), *([] if high is None else [high - symbol])]
            for margin in ends:
                lengths.evaluate(margin).require_at_least(0, f"{symbol} is outside the range that it was traced for")
        for number, tensor in zip(self.arguments + self.weights, inputs[self.first_argument :], strict=True):
            lengths.learn(self._fakes[number], tensor)
            frame.give(self._nodes[number], bg.permute_dims(tensor, memory.inverse(self._orders.get(number, ()))))
        for node, fake in zip(self._nodes, self._fakes, strict=True):
            if node not in frame.values:
                if not isinstance(fake, int | float | torch.SymInt | None):
                    raise UnsupportedError(f"brograph cannot take a {type(fake).__name__}")
                frame.give(node, lengths.of(fake))

    def in_memory_order(self, number: int, value: bg.Tensor) -> bg.Tensor:
        return bg.permute_dims(value, self._orders[number])

    def as_given(self, number: int, dense: torch.Tensor) -> torch.Tensor:
        return dense.permute(memory.inverse(self._orders[number]))

    def symbols(self, values: Sequence[Any]) -> tuple[tuple[str, int], ...]:
        if not self._halves:
            return ()
        found: dict[sympy.Symbol, int] = {}
        for symbol, (read, _, _) in self._sources.items():
            found[symbol] = read(values, found)
        return tuple([(name, max(found[symbol] * sign, 0)) for name, (symbol, sign) in self._halves.items()])

    def dense(self, values: Sequence[Any], numbers: Sequence[int]) -> list[torch.Tensor]:
        """Those arguments, contiguous and in memory's order. Most are that already."""
        dense = self._dense
        return [dense[number](values[number]) for number in numbers]

    def leading(self, draws: bool) -> list[Any]:
        """The arrays before the arguments. A key comes from PyTorch's generator, and so follows its seed."""
        key = torch.empty((), dtype=torch.int64, device="cpu").random_().item() if draws else 0
        return [*self._leading, np.array(key, np.int64)]


def _densifier(fake: Any, order: tuple[int, ...]) -> Callable[[Any], torch.Tensor]:
    if not isinstance(fake, torch.Tensor):
        return lambda value: torch.tensor(value, dtype=torch.float64, device="cpu")
    if list(map(str, fake.shape)) == ["0"]:
        # The tokens that order effects are traced as this, and passed as None.
        return lambda _: torch.empty(0, dtype=fake.dtype, device="cpu")
    if order == tuple(range(fake.ndim)) and not fake.is_conj() and not fake.is_neg():
        return torch.Tensor.contiguous
    return lambda tensor: tensor.resolve_conj().resolve_neg().permute(order).contiguous()


def _symbol_sources(fakes: Sequence[Any]) -> dict[sympy.Symbol, tuple[Callable[..., int], int, Any]]:
    """For each symbol, in an order that they can be found in: how a call gives it, its example, and its `ShapeEnv`."""
    given: list[tuple[Any, Callable[..., int]]] = []
    for number, fake in enumerate(fakes):
        if isinstance(fake, torch.SymInt):
            given.append((fake, lambda values, _, number=number: values[number]))
        for axis, length in enumerate(fake.shape if isinstance(fake, torch.Tensor) else ()):
            if isinstance(length, torch.SymInt):
                given.append((length, lambda values, _, number=number, axis=axis: values[number].shape[axis]))
    sources: dict[sympy.Symbol, tuple[Callable[..., int], int, Any]] = {}
    for length, read in sorted(
        given, key=lambda each: len(each[0].node.expr.free_symbols) + (not each[0].node.expr.is_Symbol)
    ):
        expression, shape_env = length.node.expr, length.node.shape_env
        unknown = expression.free_symbols - sources.keys()
        if expression.is_Symbol and unknown:
            sources[expression] = read, hint(length), shape_env
        elif len(unknown) == 1:
            with contextlib.suppress(NotImplementedError, ValueError):
                [solution] = sympy.solve(expression - (whole := sympy.Dummy()), symbol := unknown.pop())

                def solved(
                    values: Any, found: Any, read: Any = read, solution: Any = solution, whole: Any = whole
                ) -> int:
                    return int(solution.xreplace({**found, whole: read(values, found)}))

                examples = {each: source[1] for each, source in sources.items()}
                sources[symbol] = solved, int(solution.xreplace(examples | {whole: hint(length)})), shape_env
    return sources
