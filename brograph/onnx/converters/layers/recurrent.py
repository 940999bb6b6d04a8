"""Recurrent layers: one product for all the inputs, and then a `scan` over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.elementwise import ACTIVATIONS
from brograph.onnx.converters.indexing import checked_lengths
from brograph.onnx.registry import CONVERTERS, Converter, converts
from brograph.onnx.values import require_choice

Activation = Callable[[Tensor], Tensor]
# Takes the number of a direction, rows and a bias, and gives the rows times that direction's weight, plus the bias.
Product = Callable[[int, Tensor, Tensor | None], Tensor]

_OPS = {name.lower(): name for name in ACTIVATIONS}
_WITHOUT_OP: dict[str, Callable[..., Tensor]] = {
    "affine": lambda x, *, alpha=1.0, beta=0: x * alpha + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1: alpha * bg.tanh(x * beta),
}


class _Direction(NamedTuple):
    """What a cell needs to run one way through the sequence."""

    number: int
    weight: Tensor
    bias: Tensor | None
    activations: Sequence[Activation]
    clipped: Activation

    def project(self, hidden: Tensor, rows: slice = slice(None)) -> Tensor:
        return bg.linear(hidden, self.weight[rows], None if self.bias is None else self.bias[rows])


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function that has parameters takes the next of those given."""
    left = {"alpha": list(alphas), "beta": list(betas)}

    def activation(name: str) -> Activation:
        if name not in _OPS and name not in _WITHOUT_OP:
            raise ValueError(f"the activation {name!r} is unknown")
        converter = CONVERTERS[_OPS[name]] if name in _OPS else Converter(_WITHOUT_OP[name])
        given = {key: left[key].pop(0) for key in converter.parameters[1:] if left[key]}
        return functools.partial(converter.function, **given)

    return [activation(name.lower()) for name in names]


def _layer(
    cell: Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]],
    defaults: list[str],
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    from_input: Product | None = None,
    /,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    def time_first(tensor: Tensor) -> Tensor:
        return bg.moveaxis(tensor, 0, 1) if layout else tensor

    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    x = time_first(x)
    if lengths is not None:
        lengths = checked_lengths(lengths, x.shape[0])
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = _activations(activations or defaults * len(backward), activation_alpha, activation_beta)
    zeros = bg.zeros((x.shape[1], recurrences.shape[-1]), dtype=x.dtype)
    active = None if lengths is None else (bg.arange(x.shape[0])[:, None] < lengths)[..., None]

    def one_way(number: int) -> list[Tensor]:
        input_bias, hidden_bias = (None, None) if biases is None else bg.split(biases[number], weights.shape[1])
        own = functions[number * len(defaults) :]
        way = _Direction(number, recurrences[number], hidden_bias, own, lambda z: bg.clip(z, clip and -clip, clip))

        def ordered(tensor: Any) -> Any:
            return bg.flip(tensor, axis=0) if backward[number] and tensor is not None else tensor

        def step(state: list[Tensor], row: Any) -> tuple[list[Tensor], Tensor]:
            gates, is_active = row
            new = cell(way, gates, state)
            if is_active is None:
                return new, new[0]
            return [bg.where(is_active, a, b) for a, b in zip(new, state, strict=True)], bg.where(is_active, new[0], 0)

        state = [zeros if each is None else time_first(each)[number] for each in initial]
        gates = from_input(number, x, input_bias) if from_input else bg.linear(x, weights[number], input_bias)
        state, outputs = bg.scan(step, state, (ordered(gates), ordered(active)))
        if lengths is not None or not isinstance(x.shape[0], int) or not x.shape[0]:
            # An empty sequence ends in zeros, not in its initial state, as in ONNX Runtime.
            steps = bg.asarray(x.shape[0]) if lengths is None else lengths[:, None]
            state = [bg.where(steps == 0, 0, each) for each in state]
        return [ordered(outputs), *state]

    outputs, *states = zip(*map(one_way, range(len(backward))), strict=True)
    y = bg.stack(outputs, axis=1)
    return bg.moveaxis(y, 2, 0) if layout else y, *(time_first(bg.stack(each)) for each in states)


@converts("RNN")
def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, hidden: Any = None, **attributes: Any
) -> tuple[Tensor, ...]:
    def cell(way: _Direction, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [way.activations[0](way.clipped(gates + way.project(state[0])))]

    return _layer(cell, ["Tanh"], x, w, r, b, lengths, [hidden], **attributes)


@converts("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    size = r.shape[-1]
    gating, proposing = slice(2 * size), slice(2 * size, None)

    def cell(way: _Direction, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h,), (f, g, *_) = state, way.activations
        update, reset = bg.split(f(way.clipped(gates[:, gating] + way.project(h, gating))), size, axis=1)
        recalled = reset * way.project(h, proposing) if linear_before_reset else way.project(reset * h, proposing)
        return [(1 - update) * g(way.clipped(gates[:, proposing] + recalled)) + update * h]

    return _layer(cell, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [hidden], **attributes)


@converts("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    memory: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return long_short_term(x, w, r, b, lengths, [hidden, memory], peepholes, input_forget=input_forget, **attributes)


def long_short_term(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    from_input: Product | None = None,
    from_state: Product | None = None,
    /,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The two products, where they are given, take the place of those with `w` and `r`."""
    size = r.shape[-1]

    def cell(way: _Direction, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h, c), (f, g, squash, *_) = state, way.activations
        # The order is ONNX's: input, output, forget, cell.
        sums = bg.split(gates + (from_state(way.number, h, way.bias) if from_state else way.project(h)), size, axis=1)

        def gate(number: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return f(way.clipped(sums[number]))
            return f(way.clipped(sums[number] + peepholes[way.number].reshape((3, size))[number] * seen))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(way.clipped(sums[3]))
        return [gate(1, c) * squash(c), c]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, initial, from_input, **attributes)
