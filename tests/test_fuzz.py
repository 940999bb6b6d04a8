"""Random programs, compiled against eager. `FUZZ_SEEDS=1000:6000 pytest tests/test_fuzz.py` runs more of them."""

import os
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
from guards import guarded, guarded_runtime
from random_programs import LONGEST
from random_steps import random_program

import brograph as bg
from brograph.codegen import lower
from brograph.codegen.target import parse_target
from brograph.ir import dtypes

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:75").split(":")))
TARGETS = [name for name in ("host", "host", "x86-64-v3", "x86-64-v2") if parse_target(name).runs_here()]
BINDINGS = [LONGEST, {"n": 16, "m": 5}, {"n": 1, "m": 2}, {"n": 6, "m": 1}, {"n": 0, "m": 6}, {"n": 6, "m": 0}]


class EverythingHasChanged(OrderedDict):
    """In the place of what is remembered of sizes, it makes `jit` specialise on none."""

    def pop(self, key, default):
        return {}


class Run:
    """A program with weights and states of its own, which are the same for the same seed."""

    def __init__(self, program, seed, wrap=None):
        rng = np.random.default_rng(seed)
        self.initial = {leaf.name: leaf.draw(rng, {}) for leaf in program.leaves if leaf.role != "input"}
        self.states = {leaf.name: bg.State(self.initial[leaf.name]) for leaf in program.leaves if leaf.role == "state"}
        weights = {name: bg.asarray(guarded(array), copy=False) for name, array in self.initial.items()}
        function = program.function(weights | self.states)
        self.function, self.is_traced = wrap(function) if wrap else function, wrap is not None

    def __call__(self, arrays, **options):
        """The type of the refusal if there is one, and otherwise the results and then the states."""
        for name, state in self.states.items():
            state.value = self.initial[name]
        try:
            with bg.options(**options):
                results = bg.realize(self.function(*arrays))
                return [tensor.numpy() for tensor in (*results, *(state.value for state in self.states.values()))]
        except (IndexError, ValueError) as error:
            if self.is_traced:
                for name, state in self.states.items():
                    assert state.value.numpy().tobytes() == self.initial[name].tobytes(), "a refused call wrote a state"
            return type(error)


def assert_close(got, wanted, errors):
    """An error of None is that of a gradient."""
    if isinstance(got, type) or isinstance(wanted, type):
        assert got is wanted
        return
    for number, (actual, expected, error) in enumerate(zip(got, wanted, errors, strict=True)):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if error is None:
            error = 1e-4 * (1 + np.abs(expected[np.isfinite(expected)]).max(initial=0))
        if actual.dtype in dtypes.FLOATS:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0, error, err_msg=f"#{number}")
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=f"#{number}")


def bits(outcome):
    """Which NaN an operation gives is LLVM's to choose."""
    if isinstance(outcome, type):
        return outcome
    return [(np.where(array != array, array.dtype.type(1), array).tobytes()) for array in outcome]


def check(program, seed):
    specs = [
        bg.Spec([each if isinstance(each, int) else str(each) for each in leaf.shape], leaf.dtype)
        for leaf in program.inputs
    ]
    is_symbolic = any(isinstance(length, str) for spec in specs for length in spec.shape)
    states = [program.assigned.get(leaf.name) for leaf in program.leaves if leaf.role == "state"]
    errors = [0 if value is None else program.error(value) for value in (*program.outputs, *states)]
    with bg.options(eager=True):
        eager = Run(program, seed, lambda function: bg.compile(function, *specs))
    compiled = Run(program, seed, lambda function: bg.compile(function, *specs))
    rng = np.random.default_rng(seed + 1)
    for symbols in BINDINGS if is_symbolic else [{}]:
        arrays = [guarded(leaf.draw(rng, symbols), at_end=seed % 4) for leaf in program.inputs]
        with guarded_runtime(at_end=seed % 4):
            expected, alone = eager(arrays), compiled(arrays, threads=1)
            assert_close(alone, expected, errors)
            assert bits(compiled(arrays, threads=3)) == bits(alone), "the threads change the bits"
            if is_symbolic:
                continue
            if seed % 3:
                with mock.patch.object(lower, "_steady", EverythingHasChanged()):
                    assert bits(Run(program, seed, bg.jit)(arrays)) == bits(alone), "jit and compile differ"
            elif expected is not IndexError:
                assert_close(Run(program, seed)(map(bg.asarray, arrays)), expected, errors)


def fails(program, seed):
    try:
        check(program, seed)
    except Exception:
        return True
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed, monkeypatch):
    monkeypatch.setenv("BROGRAPH_TARGET", TARGETS[seed % 7 % len(TARGETS)])
    program = random_program(seed)
    if fails(program, seed):
        while smaller := next((each for each in program.smaller() if fails(each, seed)), None):
            program = smaller
        print(program)
        check(program, seed)
        pytest.fail("it failed, but not every time")
