"""Every public op against NumPy or its formula, at odd and empty sizes, both known and symbolic."""

import inspect
import warnings

import model_size_cases
import numpy as np
import pytest
import size_cases
from op_harness import draw, exact

import brograph as bg

CASES = [*size_cases.CASES, *model_size_cases.CASES]
TRACEABLE = [case for case in CASES if not case.realizes]
# The modules whose own tests vary the sizes, and that of the questions about dtypes, which have none.
TESTED_APART = {"models.codebooks", "models.detection", "models.spectrograms"}
TESTED_APART |= {"array.complex", "array.fourier", "array.namespace"}
SIZES = [{"n": 3, "m": 5}, {"n": 5, "m": 19}, {"n": 0, "m": 5}, {"n": 3, "m": 0}, {"n": 0, "m": 0}]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def check_every_size(case, function):
    for size in SIZES:
        arrays = [
            draw(tuple(size.get(length, length) for length in shape), dtype, low, high, seed)
            for seed, (shape, dtype, low, high) in enumerate(case.operands)
        ]
        tensors = [bg.asarray(array) for array in arrays]
        if any(size[length] == 0 for length in case.never_empty):
            with pytest.raises(ValueError):
                function(*tensors)
            continue
        # NumPy warns of the mean of nothing.
        with warnings.catch_warnings(action="ignore"):
            expected = as_tuple(case.reference(*map(exact, arrays)))
        for tensor, wanted in zip(as_tuple(function(*tensors)), map(np.asarray, expected), strict=True):
            got = tensor.numpy()
            assert got.shape == wanted.shape, size
            assert got.dtype == (np.float32 if wanted.dtype.kind == "f" else wanted.dtype), size
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, err_msg=str(size))


def test_no_op_is_left_out():
    ops = {name: getattr(bg, name) for name in bg.__all__}
    ops |= {f"random.{name}": getattr(bg.random, name) for name in bg.random.__all__}
    homes = {name: inspect.unwrap(op).__globals__["__name__"] for name, op in ops.items() if inspect.isfunction(op)}
    modules = {name: home.partition("brograph.ops.")[2] for name, home in homes.items()}
    wanted = {name for name, module in modules.items() if module and module not in TESTED_APART}
    assert "add" in wanted and not wanted - {case.name for case in CASES}


@each_of(CASES)
def test_known_lengths(case, eager):
    check_every_size(case, case.function)


@each_of(TRACEABLE)
def test_one_compiled_program_for_every_length(case):
    specs = [bg.Spec(operand.shape, operand.dtype) for operand in case.operands]
    before = bg.stats().eager_ops
    check_every_size(case, bg.compile(lambda *operands: case.function(*operands), *specs))
    assert bg.stats().eager_ops == before
