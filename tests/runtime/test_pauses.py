"""A program that pauses, and one that runs on the threads of an OpenMP runtime."""

import ctypes
import ctypes.util

import numpy as np
import pytest

import brograph as bg
from brograph.ir.primitives.custom import PAUSE, custom, result
from brograph.runtime.pauses import UNUSED
from brograph.runtime.runner import Lent
from brograph.tensor import encoding
from brograph.transforms.tracing import placeholder, trace

X = np.linspace(-1, 1, 300 * 300, dtype=np.float32).reshape(300, 300)


def built(function, *shapes, dtype=bg.float32):
    nodes = [placeholder(f"x{number}", shape, dtype) for number, shape in enumerate(shapes)]
    traced, _ = trace(lambda: function(*map(bg.Tensor, nodes)), nodes)
    return encoding.build(traced.graph, traced.constants, specialise=True)


def in_two_parts(x, y):
    kept = bg.tanh(x @ x)
    pause = custom(kept.sum(axis=0)._node, label="wait", function=PAUSE, results=(((300,), bg.float32),))
    return [(bg.Tensor(result(pause, position=0)) @ kept) + y]


@pytest.mark.parametrize("eager", [False, True])
def test_paused_runs_keep_their_own_values_and_can_go_on_twice(eager):
    with bg.options(eager=eager):
        executable = built(in_two_parts, (300, 300), (300,))
    assert eager or executable.late_inputs() == {1}
    bound, y = executable.bind({}), X[0]
    runs = {scale: bound.begin([X * scale, y], 2) for scale in (0.1, 0.2)}
    for scale, run in runs.items():
        kept = np.tanh((X * scale) @ (X * scale))
        np.testing.assert_allclose(run.values[0], kept.sum(axis=0), atol=1e-3)
        for given, again in ((X[1], True), (X[:, 2], False)):
            [found] = run.resume([UNUSED, y], [given], 2, again)
            np.testing.assert_allclose(found, given @ kept + y, atol=1e-3)


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GCC's OpenMP runtime")
@pytest.mark.parametrize("count", [2, 5])
def test_lent_threads_give_the_same_bits_and_the_same_errors(count):
    threads = Lent(count)
    threads.parallel = ctypes.cast(ctypes.CDLL(ctypes.util.find_library("gomp")).GOMP_parallel, ctypes.c_void_p).value
    bound = built(lambda x: [bg.take(bg.softmax(x @ x), x.astype(bg.int64), axis=0)[:, 0]], (300, 300)).bind({})
    np.testing.assert_array_equal(bound.run([X], threads), bound.run([X], 1))
    with pytest.raises(IndexError):
        bound.run([X * 1000], threads)
