"""Runs a case compiled and eagerly, with its buffers against guard pages and the arena poisoned, and compares."""

import zlib
from unittest import mock

import ml_dtypes
import numpy as np
from guards import guarded, guarded_runtime

import brograph as bg
from brograph.compiler import driver
from brograph.ir import dtypes
from brograph.system.recent import Recent


class _EverythingHasChanged(Recent):
    """In the place of what is remembered of sizes, it makes `jit` specialise on none."""

    def use(self, key):
        return {}


def _data(case, leaf, symbols):
    return leaf.draw(np.random.default_rng([case.data_seed, zlib.crc32(leaf.name.encode())]), symbols)


class _Run:
    """A program with weights and states of its own."""

    def __init__(self, case, mode):
        program, self.mode = case.program, mode
        self.initial = {leaf.name: _data(case, leaf, {}) for leaf in program.leaves if leaf.role != "input"}
        self.states = {leaf.name: bg.State(self.initial[leaf.name]) for leaf in program.leaves if leaf.role == "state"}
        weights = {
            name: bg.asarray(guarded(array, case.guards_the_end), copy=False) for name, array in self.initial.items()
        }
        function = program.function(weights | self.states)
        if mode == "compile":
            shapes = ([each if isinstance(each, int) else str(each) for each in leaf.shape] for leaf in program.inputs)
            self.function = bg.compile(function, *map(bg.Spec, shapes, (leaf.dtype for leaf in program.inputs)))
        elif mode == "jit":
            self.function = bg.jit(function)
        else:
            self.function = lambda *arrays: function(*(bg.asarray(array, copy=False) for array in arrays))

    def __call__(self, arrays, threads=1):
        """The refusal if there is one, and otherwise the results and then the states."""
        for name, state in self.states.items():
            state.value = self.initial[name]
        # What is remembered of sizes would make a case depend on those before it.
        steady = (_EverythingHasChanged if self.mode == "jit" else Recent)(4096)
        try:
            with bg.options(threads=threads), mock.patch.object(driver, "_steady", steady):
                results = bg.realize(self.function(*arrays))
                return [tensor.numpy() for tensor in (*results, *(state.value for state in self.states.values()))]
        except (IndexError, ValueError) as error:
            if self.mode != "lazy":
                for name, state in self.states.items():
                    assert state.value.numpy().tobytes() == self.initial[name].tobytes(), "a refused call wrote a state"
            return error


def _eager(case):
    with bg.options(eager=True):
        return _Run(case, "compile")


def graph_of(case):
    return _eager(case).function.graph


def _wrong_elements(actual, expected, value, is_gradient):
    """`value` is None for a state that is not assigned."""
    if actual.dtype == dtypes.complex64:
        parts = (np.stack([array.real, array.imag]) for array in (actual, expected))
        return _wrong_elements(*parts, value, is_gradient).any(axis=0)
    if actual.dtype not in dtypes.FLOATS:
        return actual != expected
    smallest, is_double = float(ml_dtypes.finfo(actual.dtype).smallest_normal), actual.dtype == dtypes.float64
    actual, expected = actual.astype(float), expected.astype(float)
    error, relative_error = (0, 0) if value is None else value.known[2:]
    if is_gradient:
        error = 1e-4 * (1 + np.abs(expected[np.isfinite(expected)]).max(initial=0))
    elif relative_error:
        error = max(error, smallest)
    wrong = ~np.isclose(actual, expected, relative_error, error, equal_nan=True)
    if not error and (value is None or value.has_signed_zeros):
        wrong |= (expected == 0) & (np.signbit(actual) != np.signbit(expected))
    elif not is_double:
        # What is fused into a product may flush subnormals.
        wrong &= (actual != 0) | ~(np.abs(expected) < np.finfo(np.float32).smallest_normal)
    return wrong


def _assert_close(got, wanted, program):
    if isinstance(got, Exception) or isinstance(wanted, Exception):
        compiled, eager = (repr(each) if isinstance(each, Exception) else "values" for each in (got, wanted))
        assert type(got) is type(wanted), f"compiled it gives {compiled}, and eagerly {eager}"
        return
    values = [*program.outputs, *(program.assigned.get(leaf.name) for leaf in program.leaves if leaf.role == "state")]
    for number, (actual, expected, value) in enumerate(zip(got, wanted, values, strict=True)):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"result {number} has another type"
        with np.errstate(all="ignore"):
            wrong = _wrong_elements(actual, expected, value, str(value) in program.gradients)
        assert not wrong.any(), (
            f"result {number} is wrong in {wrong.sum()} of {wrong.size} places, first at {np.argwhere(wrong)[0]}: "
            f"compiled {actual[wrong][:4].tolist()}, eager {expected[wrong][:4].tolist()}"
        )


def _bits(outcome):
    """Which NaN an operation gives is LLVM's to choose."""
    if isinstance(outcome, Exception):
        return type(outcome)
    with np.errstate(invalid="ignore"):
        return [np.where(array != array, array.dtype.type(1), array).tobytes() for array in outcome]


def check(case):
    """Returns whether values were compared, and not only refusals."""
    eager, has_compared = _eager(case), False
    with bg.options(target=case.target):
        first, *others = (_Run(case, mode) for mode in case.mode.split(" and "))
        for symbols in case.bindings:
            arrays = [guarded(_data(case, leaf, symbols), case.guards_the_end) for leaf in case.program.inputs]
            expected = eager(arrays)
            # Lazy code checks only the indices of what is read, and may have assigned a state by then.
            if isinstance(expected, IndexError) and case.mode == "lazy":
                continue
            with guarded_runtime(case.guards_the_end):
                alone = first(arrays)
                _assert_close(alone, expected, case.program)
                if symbols is case.bindings[0]:
                    assert _bits(first(arrays, threads=3)) == _bits(alone), "the threads change the bits"
                for other in others:
                    assert _bits(other(arrays)) == _bits(alone), "jit and compile differ"
            has_compared |= not isinstance(expected, Exception)
    return has_compared
