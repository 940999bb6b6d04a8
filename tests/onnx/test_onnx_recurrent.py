"""Recurrent layers that run both ways."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_close, one_node, random

import brograph as bg
from brograph.onnx import load

HIDDEN = 16


def layer(op, gates, ways=slice(2), lengths=None, direction="bidirectional", **attributes):
    weights = [random(2, gates * HIDDEN, *rest)[ways] / 3 for rest in ((5,), (HIDDEN,))]
    inputs = [random(7, 3, 5), *weights, random(2, 2 * gates * HIDDEN)[ways], lengths, random(2, 3, HIDDEN)[ways]]
    return one_node(op, inputs, 2, symbolic=[0], hidden_size=HIDDEN, direction=direction, **attributes)


@pytest.mark.parametrize(("op", "gates", "attributes"), [("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1})])
def test_a_step_of_both_directions_is_one_product_kernel(op, gates, attributes):
    proto, x = layer(op, gates, **attributes)
    program = load(proto).compile()
    kernels = bg.dump(program, "kernels")
    assert (kernels.count(": loop"), kernels.count(": matmul kernel")) == (1, 2)
    ways = [layer(op, gates, slice(n, n + 1), direction="forward", **attributes)[0] for n in range(2)]
    (y, h), (y_back, h_back) = (
        ReferenceEvaluator(way).run(None, {"x0": each}) for way, each in zip(ways, (x, x[::-1]), strict=True)
    )
    assert_close(program(x), [np.hstack([y, y_back[::-1]]), np.vstack([h, h_back])])


@pytest.mark.parametrize("activations", [["Tanh", "Tanh"], ["Tanh", "Relu"]])
def test_each_direction_has_its_own_activation_and_skips_the_padding(activations):
    lengths = np.int32([7, 2, 0])
    proto, x = layer("RNN", 1, lengths=lengths, activations=activations)
    (y, h), (y_back, h_back) = (
        load(layer("RNN", 1, slice(n, n + 1), lengths, direction, activations=[activations[n]])[0])(x)
        for n, direction in enumerate(("forward", "reverse"))
    )
    assert_close(load(proto)(x), [np.hstack([y, y_back]), np.vstack([h, h_back])])
    assert not np.asarray(y_back)[2:, :, 1].any()
