"""`debug_print`, and other Python functions inside loops and branches."""

import pickle

import numpy as np
import pytest

import brograph as bg


@pytest.fixture(params=[False, True], ids=["compiled", "eager"])
def lines(request, capsys):
    with bg.options(eager=request.param):
        yield lambda: capsys.readouterr().out.splitlines()


def test_a_jitted_function_prints_at_every_call_and_in_order(lines):
    @bg.jit
    def fn(x):
        bg.debug_print("{:.2f} of {n}", x.sum(), n=x.shape[0])
        bg.debug_print("{}", {"x": x}["x"])
        bg.debug_print("{{done}} {[0]}", ["text"])
        return x

    fn(np.float32([1, 2]))
    fn(np.float32([3, 4]))
    assert lines() == ["3.00 of 2", "[1. 2.]", "{done} text", "7.00 of 2", "[3. 4.]", "{done} text"]


@pytest.mark.parametrize("wrap", [lambda fn: fn, bg.jit])
def test_a_loop_prints_at_each_step_and_its_gradient_does_not(lines, wrap):
    def step(total, x):
        bg.cond(x > 1, lambda: bg.debug_print("{}", total), lambda: None)
        return total * x, None

    gradient = wrap(bg.grad(lambda xs: bg.scan(step, 1.0, xs)[0]))(np.float32([2, 1, 3]))
    assert (gradient.tolist(), lines()) == ([3, 6, 2], ["1.0", "2.0"])


@pytest.mark.parametrize("wrap", [lambda fn: fn, bg.jit])
def test_each_example_prints(lines, wrap):
    wrap(bg.vmap(lambda x: bg.debug_print("{}", x)))(np.array([5, 6]))
    bg.debug_print("now {}", bg.asarray(1) + 1)
    assert lines() == ["5", "6", "now 2"]


def test_a_custom_op_runs_in_nested_loops_beside_states(lines):
    halved, steps = bg.custom_op(lambda x: x // 2, lambda x: x), bg.State(0)

    def halve(x):
        steps.value += 1
        return halved(x)

    program = bg.compile(
        lambda xs: bg.scan(lambda c, x: (c, bg.while_loop(lambda x: x > 3, halve, x)), 0, xs)[1],
        bg.Spec(("n",), "int64"),
    )
    assert program(np.array([20, 1, 7])).tolist() == [2, 1, 3] and steps.value.item() == 4
    assert program(np.zeros(0, np.int64)).shape == (0,)
    with pytest.raises(ValueError, match="cannot save or pickle the custom op"):
        pickle.dumps(program)
