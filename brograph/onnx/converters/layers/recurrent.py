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


class _Directions(NamedTuple):
    """What a cell needs for the directions that it runs together. They are the first axis of its tensors."""

    numbers: slice
    weight: Tensor
    bias: Tensor | None
    activations: Sequence[Activation]
    clipped: Activation

    def project(self, hidden: Tensor, rows: slice = slice(None)) -> Tensor:
        return _linear(hidden, self.weight[:, rows], None if self.bias is None else self.bias[:, rows])


def _linear(rows: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    if weights.shape[0] == 1:
        return bg.linear(rows, weights[0], None if biases is None else biases[0])
    return rows @ weights.mT if biases is None else rows @ weights.mT + biases[:, None]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[functools.partial[Tensor]]:
    """Each function that has parameters takes the next of those given."""
    left = {"alpha": list(alphas), "beta": list(betas)}

    def activation(name: str) -> functools.partial[Tensor]:
        if name not in _OPS and name not in _WITHOUT_OP:
            raise ValueError(f"the activation {name!r} is unknown")
        converter = CONVERTERS[_OPS[name]] if name in _OPS else Converter(_WITHOUT_OP[name])
        given = {key: left[key].pop(0) for key in converter.parameters[1:] if left[key]}
        return functools.partial(converter.function, **given)

    return [activation(name.lower()) for name in names]


def _layer(
    cell: Callable[[_Directions, Tensor, list[Tensor]], list[Tensor]],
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
    steps, batch, width = x.shape

    def run(numbers: slice) -> list[Tensor]:
        count = len(backward[numbers])
        input_bias, hidden_bias = (
            (None, None) if biases is None else bg.split(biases[numbers], weights.shape[1], axis=1)
        )
        own = functions[numbers.start * len(defaults) :]
        ways = _Directions(numbers, recurrences[numbers], hidden_bias, own, lambda z: bg.clip(z, clip and -clip, clip))

        def ordered(tensors: Sequence[Tensor], axis: int) -> Tensor:
            pairs = zip(tensors, backward[numbers], strict=True)
            return bg.stack([bg.flip(each, axis=0) if is_backward else each for each, is_backward in pairs], axis=axis)

        def step(state: list[Tensor], row: Any) -> tuple[list[Tensor], Tensor]:
            gates, is_active = row
            new = cell(ways, gates, state)
            if is_active is None:
                return new, new[0]
            return [bg.where(is_active, a, b) for a, b in zip(new, state, strict=True)], bg.where(is_active, new[0], 0)

        zeros = bg.zeros((count, batch, recurrences.shape[-1]), dtype=x.dtype)
        state = [zeros if each is None else time_first(each)[numbers] for each in initial]
        rows = ordered([x] * count, 0).reshape((count, steps * batch, width))
        gates = (
            from_input(numbers.start, rows, input_bias) if from_input else _linear(rows, weights[numbers], input_bias)
        )
        gates = bg.moveaxis(gates.reshape((count, steps, batch, weights.shape[1])), 0, 1)
        active = None if lengths is None else ordered([bg.arange(steps)[:, None] < lengths] * count, 1)[..., None]
        state, outputs = bg.scan(step, state, (gates, active))
        if lengths is not None or not isinstance(steps, int) or not steps:
            # An empty sequence ends in zeros, not in its initial state, as in ONNX Runtime.
            taken = bg.asarray(steps) if lengths is None else lengths[:, None]
            state = [bg.where(taken == 0, 0, each) for each in state]
        return [ordered([outputs[:, number] for number in range(count)], 1), *state]

    # In one loop, each direction can have threads of its own, and they wait for each other half as often.
    kinds = [(each.func, each.keywords) for each in functions]
    if from_input is None and kinds[: len(defaults)] * len(backward) == kinds:
        y, *states = run(slice(0, len(backward)))
    else:
        outputs, *parts = zip(*(run(slice(n, n + 1)) for n in range(len(backward))), strict=True)
        y, states = bg.concat(outputs, axis=1), list(map(bg.concat, parts))
    return bg.moveaxis(y, 2, 0) if layout else y, *map(time_first, states)


@converts("RNN")
def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, hidden: Any = None, **attributes: Any
) -> tuple[Tensor, ...]:
    def cell(ways: _Directions, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [ways.activations[0](ways.clipped(gates + ways.project(state[0])))]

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

    def cell(ways: _Directions, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h,), (f, g, *_) = state, ways.activations
        update, reset = bg.split(f(ways.clipped(gates[..., gating] + ways.project(h, gating))), size, axis=-1)
        recalled = reset * ways.project(h, proposing) if linear_before_reset else ways.project(reset * h, proposing)
        return [(1 - update) * g(ways.clipped(gates[..., proposing] + recalled)) + update * h]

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

    def cell(ways: _Directions, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h, c), (f, g, squash, *_) = state, ways.activations
        # The order is ONNX's: input, output, forget, cell.
        recalled = from_state(ways.numbers.start, h, ways.bias) if from_state else ways.project(h)
        sums = bg.split(gates + recalled, size, axis=-1)

        def gate(number: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return f(ways.clipped(sums[number]))
            return f(ways.clipped(sums[number] + peepholes[ways.numbers].reshape((-1, 3, 1, size))[:, number] * seen))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(ways.clipped(sums[3]))
        return [gate(1, c) * squash(c), c]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, initial, from_input, **attributes)
