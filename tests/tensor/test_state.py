import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import brograph as bg
from brograph.compiler import driver
from brograph.runtime.executable import Outcome, followed

X = np.float32([1, 2, 3, 4])


def adder(state):
    def add(x):
        state.value += x
        return state.value

    return add


def test_assignment_keeps_the_type():
    state = bg.State(X, name="total")
    state.value = state.value + 1
    assert (state.value.tolist(), state.shape, state.dtype) == ([2, 3, 4, 5], (4,), np.float32)
    for assign in (lambda value: setattr(state, "value", value), bg.jit(lambda value: setattr(state, "value", value))):
        with pytest.raises(ValueError, match=r"'total'.*float32\[3\]"):
            assign(X[:3])
        with pytest.raises(TypeError, match=r"'total'.*float64\[4\]"):
            assign(X.astype(np.float64))
    rate = bg.State(np.float64(0))
    rate.value = 0.1
    assert rate.value.item() == 0.1


def test_a_jitted_function_finds_and_updates_its_states():
    state = bg.State(X)
    step = bg.jit(adder(state))
    results = [step(X) for _ in range(3)]
    assert [result.tolist() for result in results] == [(X * count).tolist() for count in (2, 3, 4)]
    state.value = bg.asarray(X) - 1
    assert step(X).tolist() == state.value.tolist() == [1, 3, 5, 7]


def test_an_update_is_in_place():
    state = bg.State(X)
    step = bg.jit(adder(state))
    step(X)
    memory = state._tensor._value
    step(X)
    assert np.shares_memory(state.value.numpy(), memory)


def test_what_was_read_or_given_keeps_its_value():
    source = X.copy()
    given = bg.asarray(source, copy=False)
    state, twin = bg.State(given), bg.State(given)
    step = bg.jit(adder(state))
    step(X)
    old = state.value
    step(X)
    view, pending = state.value.numpy(), state.value + 1
    step(X)
    step(state.value)
    assert source.tolist() == given.tolist() == twin.value.tolist() == [1, 2, 3, 4]
    assert (old.tolist(), view.tolist(), pending.tolist()) == ([2, 4, 6, 8], [3, 6, 9, 12], [4, 7, 10, 13])
    assert state.value.tolist() == [8, 16, 24, 32]


@pytest.mark.parametrize("length", [4, 2**21])
def test_a_state_assigned_itself_shifted(length):
    expected = np.arange(1, length + 1, dtype=np.float32)
    state = bg.State(expected)

    @bg.jit
    def shift():
        state.value = bg.concat([state.value[:1], state.value[:-1]])

    for _ in range(2):
        shift()
        expected = np.concatenate([expected[:1], expected[:-1]])
    assert_array_equal(state.value.numpy(), expected)


def test_states_can_be_swapped_and_old_values_returned():
    first, second = bg.State(X), bg.State(-X)

    @bg.jit
    def swap():
        first.value, second.value = second.value, first.value
        return second.value

    assert [swap().tolist()[0] for _ in range(3)] == [1, -1, 1]
    assert (first.value.tolist(), second.value.tolist()) == ((-X).tolist(), X.tolist())


def test_a_state_assigned_an_argument_does_not_borrow_it():
    state, source = bg.State(-X), X.copy()
    bg.jit(lambda x: setattr(state, "value", x))(source)
    source[:] = 0
    assert state.value.tolist() == [1, 2, 3, 4]


def test_a_reader_follows_every_kind_of_write():
    weight = bg.State(np.eye(4, dtype=np.float32))
    read, step = bg.jit(lambda x: x @ weight.value), bg.jit(adder(weight))
    assert read(X).tolist() == [1, 2, 3, 4]
    weight.value = weight.value * 2
    assert read(X).tolist() == [2, 4, 6, 8]
    for count in (3, 4):
        step(np.eye(4, dtype=np.float32))
        assert read(X).tolist() == (bg.asarray(X) @ weight.value).tolist() == (X * count).tolist()


def test_tracing_leaves_states_alone():
    state = bg.State(X)
    bg.compile(adder(state), X)
    with pytest.raises(ZeroDivisionError):
        bg.jit(lambda x: (adder(state)(x), 1 / 0))(X)
    assert state.value.tolist() == [1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="cannot be made while"):
        bg.jit(lambda x: bg.State(x).value)(X)


def test_a_refused_call_changes_nothing():
    state, table = bg.State(X), bg.asarray(X)
    step = bg.jit(lambda position: adder(state)(table[position]))
    step(np.array(0))
    with pytest.raises(IndexError):
        step(np.array(4))
    assert step(np.array(0)).tolist() == [3, 4, 5, 6]


def test_a_failure_part_way_poisons_the_written_states_until_they_are_assigned(monkeypatch):
    class FailsPartWay:
        def bind(self, symbols):
            return self

        def run(self, arrays, threads):
            arrays[-1][0] = -1
            followed[id(arrays[-1])].outcome = Outcome.DAMAGED
            raise MemoryError("no room")

    state, only_read = bg.State(X, name="cache"), bg.State(X)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "build", lambda *_: FailsPartWay())
        failing = bg.compile(lambda: adder(state)(only_read.value))
    step, read = bg.jit(adder(state)), bg.jit(lambda: state.value + 1)
    for assign in (lambda x: setattr(state, "value", x), bg.jit(lambda x: setattr(state, "value", x))):
        with pytest.raises(MemoryError, match="no room"):
            failing()
        for use in (lambda: state.value, lambda: step(X), read):
            with pytest.raises(RuntimeError, match=r"'cache'.*no room"):
                use()
        assert only_read.value.tolist() == [1, 2, 3, 4]
        assign(X)
        assert (read().tolist(), step(X).tolist()) == ([2, 3, 4, 5], [2, 4, 6, 8])


def test_a_program_names_its_states():
    states = [bg.State(X), bg.State(X, name="w"), bg.State(X, name="w"), bg.State(X)]
    program = bg.compile(lambda: [state.value for state in states])
    assert program.state == dict(zip(["state0", "w", "w_1", "state1"], states, strict=True))


def test_reset_and_clone():
    total, scale = bg.State(bg.zeros((4,)), name="total"), bg.State(1.0, name="scale")
    program = bg.compile(lambda x: adder(total)(x * scale.value), X)
    program(X)
    clone = program.clone()
    clone.state["scale"].value = 2.0
    assert (program(X).tolist(), clone(X).tolist(), program(X).tolist()) == tuple((X * n).tolist() for n in (2, 3, 3))
    for _ in range(2):
        clone.reset()
        assert (clone(X).tolist(), total.value.tolist()) == (X.tolist(), (X * 3).tolist())
    program.reset()
    assert total.value.tolist() == [0, 0, 0, 0]


def test_nested_calls_see_each_others_writes():
    state = bg.State(X)
    jitted, program = bg.jit(adder(state)), bg.compile(adder(state), X)
    step = bg.jit(lambda x: (jitted(x), program(x), program(x)))
    assert [result.tolist()[0] for result in step(X) + step(X)] == [2, 3, 4, 5, 6, 7]


def test_a_state_pickles():
    state = pickle.loads(pickle.dumps(bg.State(X, name="w")))
    assert (state.name, state.value.tolist()) == ("w", [1, 2, 3, 4])
