"""Recurrent layers, as scans. Dynamo brings an LSTM as oneDNN's layers, and `torch.export` all kinds whole."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import pulled_back, widened
from brograph.torch.registry import Call, converts

# Takes the input's share of the gates, the state's share and the state, and gives the new state.
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm_cell(given: Tensor, recalled: Tensor, state: list[Tensor]) -> list[Tensor]:
    admit, keep, candidate, emit = bg.split(given + recalled, state[1].shape[-1], axis=-1)
    memory = bg.sigmoid(keep) * state[1] + bg.sigmoid(admit) * bg.tanh(candidate)
    return [bg.sigmoid(emit) * bg.tanh(memory), memory]


def _gru_cell(given: Tensor, recalled: Tensor, state: list[Tensor]) -> list[Tensor]:
    new, old = (bg.split(each, state[0].shape[-1], axis=-1) for each in (given, recalled))
    candidate = bg.tanh(new[2] + bg.sigmoid(new[0] + old[0]) * old[2])
    return [candidate + bg.sigmoid(new[1] + old[1]) * (state[0] - candidate)]


def _one_way(cell: Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool, reverse: bool) -> Any:
    """The outputs and the last state. After the two matrices come any biases, and then any projection."""
    from_input, from_state, *rest = weights
    biases, projection = (rest[:2], rest[2:]) if biased else ([None, None], rest)

    def step(state: list[Tensor], given: Tensor) -> tuple[list[Tensor], Tensor]:
        hidden, *others = cell(given, bg.linear(state[0], from_state, biases[1]), state)
        hidden = bg.linear(hidden, *projection) if projection else hidden
        return [hidden, *others], hidden

    x = widened(bg.flip(x, axis=0) if reverse else x)
    state, y = bg.scan(step, list(map(widened, state)), bg.linear(x, from_input, biases[0]))
    return bg.flip(y, axis=0) if reverse else y, state


def _stacked(cell: Cell, x: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    biased, layers, dropout, training, both_ways, batch_first = settings
    if dropout and training and layers > 1:
        raise NotImplementedError("it has dropout")
    x, ways, finals = bg.moveaxis(x, 0, 1) if batch_first else x, 1 + both_ways, []
    count = len(weights) // (layers * ways)
    for layer in range(layers):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            state = [each[number] for each in (first if isinstance(first, list | tuple) else [first])]
            y, state = _one_way(cell, x, state, weights[number * count :][:count], biased, number % ways == 1)
            outputs.append(y)
            finals.append(state)
        x = bg.concat(outputs, axis=-1)
    return [bg.moveaxis(x, 0, 1) if batch_first else x, *map(bg.stack, zip(*finals, strict=True))]


converts("lstm.input")(partial(_stacked, _lstm_cell))
converts("gru.input")(partial(_stacked, _gru_cell))
converts("rnn_tanh.input")(partial(_stacked, lambda given, recalled, _: [bg.tanh(given + recalled)]))
converts("rnn_relu.input")(partial(_stacked, lambda given, recalled, _: [bg.relu(given + recalled)]))


def _layer(reverse: bool, biased: bool, x: Tensor, *others: Tensor) -> list[Tensor]:
    *weights, hidden, memory = others
    state = [each.reshape(each.shape[-2:]) for each in (hidden, memory)]
    y, state = _one_way(_lstm_cell, x, state, weights[: 4 if biased else 2], biased, reverse)
    return [y, state[0].reshape(hidden.shape), state[1].reshape(memory.shape)]


@converts("mkldnn_rnn_layer")
def lstm_layer(*arguments: Any, call: Call) -> list[Any]:
    tensors, reverse, biased = arguments[:7], arguments[7], arguments[12]
    workspace = None if call.fake[3] is None else bg.zeros(call.shape_of(call.fake[3]), dtype=bg.uint8)
    return [*_layer(reverse, biased, *tensors), workspace]


@converts("mkldnn_rnn_layer_backward")
def lstm_layer_backward(*arguments: Any, call: Call) -> list[Tensor]:
    tensors, given, reverse, biased = arguments[:7], arguments[10:13], arguments[13], arguments[17]
    cotangents = [None if each is None else widened(each) for each in given]
    found = pulled_back(partial(_layer, reverse, biased), cotangents, *map(widened, tensors))
    # Without biases, it is given matrices of zeros in their place.
    shapes = map(call.shape_of, call.fake)
    return [
        each if biased or n not in (3, 4) else bg.zeros(shape)
        for n, (each, shape) in enumerate(zip(found, shapes, strict=True))
    ]
