"""The LSTM, as PyTorch lays it out."""

from brograph.ir.lengths import Length
from brograph.nn.module import Module
from brograph.nn.parameters import as_probability, as_size, parameter, uniform, value_of
from brograph.nn.randomness import dropped
from brograph.ops.array.shapes import concat, stack
from brograph.ops.layers.recurrent import lstm_layer
from brograph.ops.support.arguments import DTypeLike, as_int
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.tensor import Tensor

_LAYER = "LSTM"


class LSTM(Module):
    """Maps `x` and optionally `(h0, c0)` to `(y, (h, c))`.

    `x` is `(length, batch, input_size)`, with `batch_first` `(batch, length, input_size)`, or `(length, input_size)`.
    The states have a first axis with an entry for each layer and direction.
    """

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
        self.input_size = as_size(_LAYER, "input_size", input_size)
        self.hidden_size = hidden = as_size(_LAYER, "hidden_size", hidden_size)
        self.num_layers = as_size(_LAYER, "num_layers", num_layers)
        self.proj_size = as_int(_LAYER, "proj_size", proj_size)
        if not 0 <= proj_size < hidden:
            raise ValueError(f"{_LAYER}: proj_size must be in [0, hidden_size = {hidden}), but got {proj_size}")
        self.dropout = as_probability(_LAYER, "dropout", dropout)
        self.batch_first, self.bidirectional = batch_first, bool(bidirectional)
        width = proj_size or hidden
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (4 * hidden, width * len(suffixes) if layer else input_size),
                "weight_hh": (4 * hidden, width),
            }
            if bias:
                shapes |= {"bias_ih": (4 * hidden,), "bias_hh": (4 * hidden,)}
            if proj_size:
                shapes["weight_hr"] = (proj_size, hidden)
            for suffix in suffixes:
                for name, shape in shapes.items():
                    setattr(self, name + suffix, parameter(_LAYER, uniform(shape, hidden**-0.5), dtype))

    def forward(
        self, x: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y = Tensor(float_node(_LAYER, "x", x))
        if y.ndim not in (2, 3) or (isinstance(y.shape[-1], int) and y.shape[-1] != self.input_size):
            raise ValueError(f"{_LAYER}: x must be 2-d or 3-d with {self.input_size} features, but got shape {y.shape}")
        first = iter(self._first_states(hx, () if y.ndim == 2 else (y._node.shape[0 if self.batch_first else 1],)))
        p = as_probability(_LAYER, "dropout", self.dropout)
        results: list[tuple[Tensor, Tensor, Tensor]] = []
        for layer in range(self.num_layers):
            if layer and p and self.training:
                y = dropped(y, p)
            directions = [self._run(suffix, y, *next(first)) for suffix in self._suffixes(layer)]
            y = concat([each[0] for each in directions], axis=-1)
            results += directions
        _, hs, cs = zip(*results, strict=True)
        return y, (stack(hs), stack(cs))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _first_states(self, hx: object, batch: tuple[Length, ...]) -> list[tuple[Tensor | None, Tensor | None]]:
        count = self.num_layers * (1 + self.bidirectional)
        if hx is None:
            return [(None, None)] * count
        if not isinstance(hx, tuple | list) or len(hx) != 2:
            raise TypeError(f"{_LAYER}: hx must be a pair (h0, c0), but got a {type(hx).__name__}")
        widths = {"h0": self.proj_size or self.hidden_size, "c0": self.hidden_size}
        h0, c0 = (
            Tensor(shaped_as(_LAYER, name, float_node(_LAYER, name, value), (count, *batch, width)))
            for (name, width), value in zip(widths.items(), hx, strict=True)
        )
        return [(h0[number], c0[number]) for number in range(count)]

    def _run(self, suffix: str, x: Tensor, h0: Tensor | None, c0: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        weight_ih, weight_hh, bias_ih, bias_hh, projection = (
            value_of(getattr(self, name + suffix, None))
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
        )
        reverse = suffix.endswith("reverse")
        return lstm_layer(
            _LAYER, x, weight_ih, weight_hh, bias_ih, bias_hh, h0, c0, self.batch_first, reverse, projection
        )
