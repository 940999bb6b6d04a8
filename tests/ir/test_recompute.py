"""What a training step keeps between its forward and its backward pass."""

import numpy as np
import pytest

import brograph as bg
from brograph.debug.check import check
from brograph.ir.schedule import recompute
from brograph.ir.schedule.scheduler import schedule

ROWS, WIDTH, LAYERS = 512, 128, 6
RANDOM = np.random.default_rng(0)
INPUTS = [RANDOM.standard_normal((rows, WIDTH), np.float32) / 8 for rows in [ROWS] + [WIDTH] * LAYERS]


def gradients_of(activation):
    def loss(matrices, x):
        for matrix in matrices:
            x = activation(x @ matrix)
        return (x * bg.sin(x)).sum()

    return lambda x, *matrices: bg.grad(loss)(list(matrices), x)


def large_bytes(program):
    return max(schedule(program.graph).arena.slots[0])


def test_a_small_step_computes_nothing_twice():
    assert not schedule(bg.compile(gradients_of(bg.gelu), *INPUTS).graph).order.recomputed


@pytest.mark.parametrize("activation", [bg.gelu, lambda x: bg.rms_norm(x, (WIDTH,)) * 2 + 1], ids=["gelu", "norm"])
def test_a_layer_keeps_one_activation_and_gives_the_same_bits(activation, monkeypatch):
    kept = bg.compile(gradients_of(activation), *INPUTS)
    before = large_bytes(kept)
    monkeypatch.setattr(recompute, "_LEAST_PEAK_BYTES", 0)
    # One more output, so that no cache has its plan.
    again = bg.compile(lambda x, *matrices: [*gradients_of(activation)(x, *matrices), x[0] + 1], *INPUTS)
    assert large_bytes(again) <= before - (LAYERS - 2) * INPUTS[0].nbytes
    for got, expected in zip(again(*INPUTS), kept(*INPUTS), strict=False):
        np.testing.assert_array_equal(got, expected)
    assert check(again, *INPUTS).agrees


@pytest.mark.parametrize(("turns", "values"), [(False, 1), (True, 2)])
def test_a_map_overwrites_a_large_operand_only_if_it_reads_it_in_order(turns, values):
    square = RANDOM.standard_normal((512, 512), np.float32)

    def network(x):
        y = x @ x
        return (y - y.mean() + (y.T if turns else y)) @ x

    program = bg.compile(network, square)
    assert large_bytes(program) == values * square.nbytes
    np.testing.assert_allclose(program(square), network(square), atol=0.02)


def test_recomputing_reads_no_input_later_than_it_was_read(monkeypatch):
    monkeypatch.setattr(recompute, "_LEAST_PEAK_BYTES", 0)
    shift = RANDOM.standard_normal(WIDTH, np.float32)

    def gradients(shift, *inputs):
        return gradients_of(lambda x: bg.rms_norm(x, (WIDTH,)) + shift)(*inputs)

    program = bg.compile(gradients, shift, *INPUTS)
    order = schedule(program.graph).order
    readers = [n for n, step in enumerate(order.steps) if order.graph.inputs[0] in step[0].reads]
    of_input = [n for n in readers if order.owner(order.graph.inputs[0], n).name == "input"]
    assert len(readers) > len(of_input) == LAYERS + 1
    assert check(program, shift, *INPUTS).agrees and "computed again from it" in bg.dump(program, "kernels")
