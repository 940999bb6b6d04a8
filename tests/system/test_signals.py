"""A signal's handler may run at any moment of a step, and finds the states of one whole step."""

import contextlib
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest
from systems import SPARE_SIGNAL, after_working

import brograph as bg
from brograph import nn
from brograph.system.interrupts import uninterrupted
from brograph.tensor.state import read_together

# A state of this many `int32` is written in place even if a custom op needs its new value.
LARGE = 2**18 + 1
KINDS = ["compiled", "eager", "custom op first", "custom op between the writes"]


@contextlib.contextmanager
def handling(handler, number=signal.SIGTERM):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


def signalled_at(moment, function):
    """Calls it, with SIGTERM at the given one of the points where Python looks for signals. Says if there was one."""
    moments = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            signal.raise_signal(signal.SIGTERM)

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def moments_of(function, at_most=500):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    function()
    sys.setprofile(None)
    count = events.count("call") + events.count("c_return")
    # The states are assigned at the end.
    return sorted({*range(0, count, 1 + count // at_most), *range(max(count - at_most // 4, 0), count)})


def same(x):
    return bg.custom_op(lambda x: x, lambda spec: spec)(x)


class Counting:
    """Three states that each count the steps."""

    def __init__(self, kind):
        self.states = [bg.State(np.zeros(size, np.int32)) for size in (LARGE if "between" in kind else 3, 1, 2)]

        def step():
            first, second, third = self.states
            first.value += same(bg.ones((), dtype="int32")) if "first" in kind else 1
            second.value = same(first.value)[:1] if "between" in kind else second.value + 1
            third.value += 1
            return third.value[0]

        with bg.options(eager=kind == "eager"):
            self.step = bg.compile(step)
            self.look = bg.compile(lambda: [state.value for state in self.states])
        self.step()

    def count(self):
        """Leaves the states unshared, so that the next step overwrites them."""
        return self.step().item()


def whole(tensors):
    (count,) = {end for tensor in tensors for end in (tensor.numpy().min(), tensor.numpy().max())}
    return count


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("by", ["checkpoint", "value", "program"])
def test_a_handler_reads_one_whole_step(kind, by):
    counting, seen, ahead = Counting(kind), [], set()
    read = {
        "checkpoint": lambda: read_together(counting.states),
        "value": lambda: [state.value for state in counting.states],
        "program": counting.look,
    }[by]
    with handling(lambda: seen.append(read())):
        for moment in moments_of(counting.step):
            before = counting.count()
            if signalled_at(moment, counting.step):
                assert counting.count() == before + 2
                ahead.add(whole(seen.pop()) - before)  # Nor have later steps changed what it read.
    assert ahead == {0, 1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("reads", [False, True])
def test_a_handler_that_raises_leaves_one_whole_step_and_no_lock(kind, error, reads):
    counting, ahead = Counting(kind), set()

    def handler():
        if reads:
            whole(read_together(counting.states))
        raise error

    with handling(handler):
        for moment in moments_of(counting.step):
            before = counting.count()
            with contextlib.suppress(error):
                signalled_at(moment, counting.step)
            ahead.add(whole(state.value for state in counting.states) - before)
            assert not any(state._lock._is_owned() for state in counting.states)
    assert ahead == {0, 1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("by", ["assignment", "program"])
def test_what_a_handler_writes_is_not_lost_and_loses_no_step(kind, by):
    counting = Counting(kind)

    def assign():
        for state in counting.states:
            state.value = bg.realize(state.value * 0 + 10**6)

    with handling(assign if by == "assignment" else counting.step):
        for moment in moments_of(counting.step):
            counting.step.reset()
            counting.step()
            if signalled_at(moment, counting.step):
                assert whole(read_together(counting.states)) in ((10**6, 10**6 + 1) if by == "assignment" else (3,))


class Training:
    def __init__(self):
        nn.seed(0)
        self.model = nn.Sequential(nn.Linear(3, 3), bg.relu, nn.Linear(3, 1))
        self.optimiser = bg.optim.AdamW(self.model.parameters(), lr=0.1)

    def step(self):
        x = bg.asarray(np.float32([[1, 2, 3], [3, -1, 0]]))
        self.optimiser.step(nn.value_and_grad(self.model, lambda: (self.model(x) ** 2).mean())()[1])

    def save(self, path):
        nn.save_checkpoint(path, self.model, self.optimiser)
        return {name: tensor.numpy().tobytes() for name, tensor in bg.load_weights(path).items()}


@pytest.mark.parametrize("how", ["jitted", "eager", "unjitted", "first call"])
def test_save_checkpoint_in_a_handler_saves_one_whole_step(how, tmp_path):
    run, path, start, saved = Training(), tmp_path / "saved.safetensors", tmp_path / "start.safetensors", []
    jitted = bg.jit(run.step)
    # Its states are assigned by its last calls, whose number varies a little.
    unjitted = lambda: (run.step(), [same(each) for each in range(1000)])  # noqa: E731
    step = {"unjitted": unjitted, "first call": lambda: bg.jit(run.step)()}.get(how, jitted)

    def handler():
        saved.append(run.save(path))
        if len(saved) % 2:
            sys.exit()

    with bg.options(eager=how == "eager"), handling(handler):
        run.save(start)
        steps = [(step(), run.save(path))[1] for _ in range(2)]
        # A step takes more calls after a save or a load, so it is counted as it is then run.
        nn.load_checkpoint(start, run.model, run.optimiser)
        step()
        for moment in moments_of(step, at_most=60):
            nn.load_checkpoint(start, run.model, run.optimiser)
            step()
            with contextlib.suppress(SystemExit):
                signalled_at(moment, step)
            assert run.save(path) in steps
    assert {steps.index(each) for each in saved} == {0, 1}


@pytest.mark.parametrize("wrap", [bg.jit, bg.compile])
def test_a_handler_neither_sees_nor_joins_a_trace(wrap):
    total, other, seen = bg.State(1), bg.State(0), []
    count = bg.compile(lambda: setattr(other, "value", other.value + 1))

    def handler():
        seen.append(total.value.item())
        count()

    def step():
        total.value += 1
        signal.raise_signal(signal.SIGTERM)

    with handling(handler):
        program = wrap(step)
        program()
        program()
    assert (seen, total.value.item(), other.value.item()) == ([1], 3, 1)


def test_a_handler_computes_a_pending_state_while_what_depends_on_it_is_realized():
    state, seen, results = bg.State(np.zeros(3, np.float32)), set(), set()

    def step():
        state.value = np.zeros(3, np.float32)
        state.value = (state.value.reshape((3, 1)) + 1).reshape((3,))
        results.add((state.value * 2).sum().item())

    step()
    with handling(lambda: seen.add(whole([state.value]))):
        for moment in moments_of(step, at_most=1000):
            signalled_at(moment, step)
    assert (seen, results) == ({0, 1}, {6})


def test_a_handler_reads_a_pending_tensor_while_what_depends_on_it_is_realized():
    losses, seen, results = [bg.asarray(3.0)], set(), set()

    def step():
        losses.append((bg.asarray(np.zeros(3, np.float32)).reshape((3, 1)) + 1).sum())
        results.add((losses[-1] * 2).item())

    step()
    with handling(lambda: seen.add(losses[-1].item())):
        for moment in moments_of(step, at_most=1000):
            signalled_at(moment, step)
    assert (seen, results) == ({3}, {6})


def test_a_handler_completes_a_long_call_that_has_begun_to_write():
    first, second = bg.State(np.zeros(2**21, np.int64)), bg.State(np.int64(0))

    def step(limit):
        first.value += 1
        start = first.value.min() * 0
        second.value += bg.while_loop(lambda count: count < limit, lambda count: count + 1, start) // limit

    program, limit, seen = bg.compile(step, np.int64(1)), 2**18, []

    def handler(_, frame):
        if frame.f_code.co_name == "resume" and not seen:
            seen.append(None)
            seen.append(read_together([first, second]))

    with after_working(0.01, handler, every=0.01):
        for calls in itertools.count(1):
            program(np.int64(limit << calls))
            if seen:
                break
    program(np.int64(1))
    assert (whole(seen[1]), whole([first.value, second.value])) == (calls, calls + 1)


def test_a_handler_and_a_reading_thread_do_not_wait_for_each_other():
    other, stepped = sorted((bg.State(np.int32(0)) for _ in range(2)), key=lambda state: id(state._lock))
    reader, seen = threading.Thread(target=read_together, args=([other, stepped],), daemon=True), []

    def meanwhile(x):
        reader.start()
        while other._lock.acquire(blocking=False):  # Until the reader has one lock, and waits for this call's.
            other._lock.release()
            time.sleep(0.001)
        signal.raise_signal(signal.SIGTERM)
        return x + 1

    def step():
        stepped.value = bg.custom_op(meanwhile, lambda spec: spec)(stepped.value)

    with handling(lambda: seen.extend(read_together([other, stepped]))):
        bg.jit(step)()
    reader.join()
    assert (whole(seen), stepped.value.item()) == (0, 1)


@pytest.mark.parametrize("eager", [False, True])
def test_a_custom_op_that_fails_or_assigns_leaves_the_states_alone(eager):
    state, actions = bg.State(np.zeros(LARGE, np.int32)), []

    def step():
        state.value += 1
        return bg.custom_op(lambda x: actions.pop()() or x[0], lambda _: bg.Spec((), "int32"))(state.value)

    with bg.options(eager=eager):
        program = bg.compile(step)
    actions.append(lambda: None)
    assert program().item() == 1
    actions.append(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        program()
    actions.extend([lambda: setattr(state, "value", np.ones(LARGE, np.int32) * 9)] * 2)
    with pytest.raises(RuntimeError, match="custom_op cannot assign"):
        program()
    assert whole([state.value]) == 1


def test_every_handler_waits_for_an_import_or_llvm_and_is_then_put_back():
    calls = []
    with handling(sys.exit), handling(lambda: calls.append("handler"), SPARE_SIGNAL):
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, SPARE_SIGNAL)]
        with pytest.raises(SystemExit), uninterrupted():
            for number in (SPARE_SIGNAL, signal.SIGTERM, SPARE_SIGNAL):
                signal.raise_signal(number)
            calls.append("block")
        assert [signal.getsignal(number) for number in (signal.SIGTERM, SPARE_SIGNAL)] == handlers
    assert calls == ["block", "handler"]
