"""The recurrent layers against NumPy loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import brograph as bg


def draw(*shapes):
    random = np.random.default_rng(0)
    return [(random.standard_normal(shape) / 2).astype(np.float32) for shape in shapes]


def numpy_lstm(x, weight_ih, weight_hh, bias_ih, bias_hh, h, c):
    y = np.empty((len(x), *h.shape), np.float32)
    for t in range(len(x)):
        gates = np.split(x[t] @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh, 4, -1)
        admit, keep, _, emit = (1 / (1 + np.exp(-gate)) for gate in gates)
        c = keep * c + admit * np.tanh(gates[2])
        y[t] = h = emit * np.tanh(c)
    return y, h, c


def numpy_delta_rule(q, k, v, g, beta, state):
    y, state = np.empty_like(v), state.copy()
    for head, t in np.ndindex(g.shape):
        decayed = state[head] * np.exp(g[head, t])
        state[head] = decayed + beta[head, t] * np.outer(k[head, t], v[head, t] - k[head, t] @ decayed)
        y[head, t] = q[head, t] @ state[head] / q.shape[-1] ** 0.5
    return y, state


def assert_close(got, expected):
    for first, second in zip(got, expected, strict=True):
        assert_allclose(first, second, 1e-5, 1e-5, strict=True)


def test_lstm_serves_every_length():
    x, *rest = draw((6, 2, 3), (20, 3), (20, 5), (20,), (20,), (2, 5), (2, 5))
    program = bg.compile(lambda x: bg.lstm(x, *rest), bg.Spec(("steps", 2, 3), bg.float32))
    for steps in (0, 1, 6):
        assert_close(program(x[:steps]), numpy_lstm(x[:steps], *rest))


def test_the_lstm_layer_runs_its_second_direction_backwards():
    bg.nn.seed(0)
    layer, (x,) = bg.nn.LSTM(3, 5, batch_first=True, bidirectional=True), draw((4, 2, 3))
    weights, zeros = [np.asarray(each) for each in layer.state_dict().values()], np.zeros((2, 5), np.float32)
    forward, backward = numpy_lstm(x, *weights[:4], zeros, zeros), numpy_lstm(x[::-1], *weights[4:], zeros, zeros)
    y, (h, c) = bg.realize(layer(x.swapaxes(0, 1)))
    assert_close([y], [np.concatenate([forward[0], backward[0][::-1]], -1).swapaxes(0, 1)])
    assert_close([h, c], [np.stack(pair) for pair in zip(forward[1:], backward[1:], strict=True)])


@pytest.mark.parametrize("length", [0, 1, 5])
def test_gated_delta_rule(length):
    q, k, v, g, beta, state = draw(*[(2, length, 4)] * 2, (2, length, 3), (2, length), (2, length), (2, 4, 3))
    arguments = q, k, v, -np.abs(g), beta, state
    assert_close(bg.realize(bg.gated_delta_rule(*arguments)), numpy_delta_rule(*arguments))


def test_operands_that_do_not_fit_are_refused():
    x, weight_ih, weight_hh, heads = draw((6, 2, 3), (20, 3), (20, 5), (2, 4, 3))
    with pytest.raises(ValueError, match=r"lstm: h0 must have shape \(2, 5\)"):
        bg.lstm(x, weight_ih, weight_hh, h0=weight_hh[:1])
    with pytest.raises(TypeError, match="lstm: weight_ih must be float32, but got float64"):
        bg.lstm(x, weight_ih.astype(np.float64), weight_hh)
    with pytest.raises(ValueError, match=r"gated_delta_rule: g must have shape \(2, 4\)"):
        bg.gated_delta_rule(heads, heads, heads, heads, heads[..., 0])
