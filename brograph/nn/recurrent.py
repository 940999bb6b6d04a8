"""The LSTM and the GRU, as PyTorch lays them out."""

from collections.abc import Sequence
from typing import Any, ClassVar

from brograph.nn.module import Module
from brograph.nn.parameters import as_size, parameter, uniform, value_of
from brograph.nn.randomness import dropped
from brograph.ops.array.shapes import concat, stack
from brograph.ops.layers.dropout import as_probability
from brograph.ops.layers.recurrent import gru_layer, lstm_layer
from brograph.ops.support.arguments import DTypeLike, as_int
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.tensor import Tensor

_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrent(Module):
    _name: ClassVar[str]
    _gates: ClassVar[int]
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.input_size = as_size(self._name, "input_size", input_size)
        self.hidden_size = hidden = as_size(self._name, "hidden_size", hidden_size)
        self.num_layers = as_size(self._name, "num_layers", num_layers)
        self.dropout = as_probability(self._name, "dropout", dropout)
        self.batch_first, self.bidirectional = batch_first, bool(bidirectional)
        rows, width = self._gates * hidden, self.proj_size or hidden
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, width * len(suffixes) if layer else input_size),
                "weight_hh": (rows, width),
            }
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            if self.proj_size:
                shapes["weight_hr"] = (self.proj_size, hidden)
            for suffix in suffixes:
                for name, shape in shapes.items():
                    setattr(self, name + suffix, parameter(self._name, uniform(shape, hidden**-0.5), dtype))

    def _through_layers(
        self, x: TensorLike, given: Sequence[TensorLike] | None, widths: dict[str, int]
    ) -> list[Tensor]:
        """The last layer's outputs, and then each kind of state, of which `widths` has the names."""
        name, y = self._name, Tensor(float_node(self._name, "x", x))
        if y.ndim not in (2, 3) or (isinstance(y.shape[-1], int) and y.shape[-1] != self.input_size):
            raise ValueError(f"{name}: x must be 2-d or 3-d with {self.input_size} features, but got shape {y.shape}")
        batch = () if y.ndim == 2 else (y._node.shape[0 if self.batch_first else 1],)
        count = self.num_layers * (1 + self.bidirectional)
        first = [
            Tensor(shaped_as(name, kind, float_node(name, kind, value), (count, *batch, width)))
            for (kind, width), value in zip(widths.items(), given or (), strict=False)
        ]
        p = as_probability(name, "dropout", self.dropout)
        results: list[Sequence[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and p and self.training:
                y = dropped(y, p)
            for suffix in self._suffixes(layer):
                weights = [value_of(getattr(self, kind + suffix, None)) for kind in _KINDS]
                states = [each[len(results)] for each in first] if first else [None] * len(widths)
                results.append(self._run(y, weights, states, suffix.endswith("reverse")))
            y = concat([each[0] for each in results[-1 - self.bidirectional :]], axis=-1)
        _, *last = zip(*results, strict=True)
        return [y, *map(stack, last)]

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run(self, x: Tensor, weights: list[Any], states: Sequence[Any], reverse: bool) -> Sequence[Tensor]:
        raise NotImplementedError


class LSTM(_Recurrent):
    """Maps `x` and optionally `(h0, c0)` to `(y, (h, c))`.

    `x` is `(length, batch, input_size)`, with `batch_first` `(batch, length, input_size)`, or `(length, input_size)`.
    The states have a first axis with an entry for each layer and direction.
    """

    _name, _gates = "LSTM", 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.proj_size = as_int("LSTM", "proj_size", proj_size)
        if not 0 <= proj_size < as_size("LSTM", "hidden_size", hidden_size):
            raise ValueError(f"LSTM: proj_size must be in [0, hidden_size = {hidden_size}), but got {proj_size}")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)

    def forward(
        self, x: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is not None and (not isinstance(hx, tuple | list) or len(hx) != 2):
            raise TypeError(f"LSTM: hx must be a pair (h0, c0), but got a {type(hx).__name__}")
        y, h, c = self._through_layers(x, hx, {"h0": self.proj_size or self.hidden_size, "c0": self.hidden_size})
        return y, (h, c)

    def _run(self, x: Tensor, weights: list[Any], states: Sequence[Any], reverse: bool) -> Sequence[Tensor]:
        weight_ih, weight_hh, bias_ih, bias_hh, projection = weights
        h0, c0 = states
        return lstm_layer(
            "LSTM", x, weight_ih, weight_hh, bias_ih, bias_hh, h0, c0, self.batch_first, reverse, projection
        )


class GRU(_Recurrent):
    """Maps `x` and optionally `h0` to `(y, h)`, which are laid out as in `LSTM`."""

    _name, _gates = "GRU", 3

    def forward(self, x: TensorLike, hx: TensorLike = None) -> tuple[Tensor, Tensor]:
        y, h = self._through_layers(x, None if hx is None else [hx], {"h0": self.hidden_size})
        return y, h

    def _run(self, x: Tensor, weights: list[Any], states: Sequence[Any], reverse: bool) -> Sequence[Tensor]:
        return gru_layer("GRU", x, weights[:2], weights[2:4], states[0], self.batch_first, reverse)
