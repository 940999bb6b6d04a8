"""The accuracy of the float32 vector maths, against float64."""

import functools
import math

import numpy as np
import pytest
from elementwise_harness import RUNNABLE_TARGETS, Case, Compiled, require, same_bits, ulp_error

from brograph.ir.dtypes import float32
from brograph.ir.node import NoAttributes
from brograph.ir.primitives import elementwise

# Users are promised the bounds of 4.
ULP_BOUNDS = {"exp": 4, "log": 4, "tanh": 4, "erf": 4, "sigmoid": 4, "sin": 4, "cos": 4, "expm1": 2, "log1p": 2}
EXP_NONPOSITIVE_ULP = 6
POWER_ULP = 1
# GELU's error is absolute, so its negative tail has few right digits. Below 1 it shrinks with the argument.
GELU_ERROR = 1e-6

UNARY = [*ULP_BOUNDS, "exp_nonpositive", "gelu"]


@pytest.fixture(params=RUNNABLE_TARGETS, ids=lambda target: target.name)
def target(request):
    with np.errstate(all="ignore"):
        yield request.param


def case_of(name, lanes):
    return Case(name, (float32,) * (2 if name == "power" else 1), float32, lanes)


@functools.cache
def compiled(target):
    return Compiled([case_of(name, target.lanes(float32)) for name in (*UNARY, "power")], target)


def run(name, target, *operands):
    case = case_of(name, target.lanes(float32))
    return case, compiled(target).run(case, *operands)


def reference(name, *operands):
    return getattr(elementwise, name).reference(NoAttributes(), *(operand.astype(np.float64) for operand in operands))


@functools.cache
def arguments():
    """A spread of all floats, more where the functions bend, and runs around each point where a method changes."""
    spread = np.arange(0, 2**31, 30011, dtype=np.uint32).view(np.float32)
    bending = np.concatenate([np.linspace(0, 4, 60_001), np.linspace(4, 110, 30_001)])
    interval_edges = np.arange(1, 160) / 16
    half_octaves = np.arange(1, 310) * math.log(2) / 2
    # Those floats below 2^20 that lie nearest to a multiple of pi / 2 lose the most digits.
    turns = np.arange(1, 2**20 / (math.pi / 2)) * (math.pi / 2)
    closest = turns[np.argsort(np.abs(turns - turns.astype(np.float32)))[:200]]
    octaves = 2.0 ** np.arange(-149, 128, 0.5)
    points = np.concatenate([interval_edges, half_octaves, turns[:100], turns[:100] / 2, closest, octaves])
    runs = (points.astype(np.float32).view(np.int32)[:, None] + np.arange(-8, 9, dtype=np.int32)).view(np.float32)
    sizes = np.concatenate([spread, bending, runs.ravel(), [np.inf]], dtype=np.float32)
    return np.concatenate([sizes, -sizes])


@functools.cache
def exact(name):
    return reference(name, arguments())


@pytest.mark.parametrize(("name", "bound"), ULP_BOUNDS.items())
def test_the_error_in_ulp(name, bound, target):
    case, found = run(name, target, arguments())
    error = ulp_error(found, exact(name))
    require(error <= bound, case, arguments(), found, error)


def test_exp_nonpositive(target):
    allowed = ~(arguments() > 0)
    x, expected = arguments()[allowed], exact("exp")[allowed]
    case, found = run("exp_nonpositive", target, x)
    require((ulp_error(found, expected) <= EXP_NONPOSITIVE_ULP) | (found == 0) & (expected < 2e-38), case, x, found)
    # A masked score must weigh nothing, and the largest exactly 1.
    x = np.array([-np.inf, np.finfo(np.float32).min, -1e9, -1e4, -0.0, 0.0], np.float32)
    assert run("exp_nonpositive", target, x)[1].tolist() == [0, 0, 0, 0, 1, 1]


def test_gelu(target):
    x, expected = arguments(), exact("gelu")
    case, found = run("gelu", target, x)
    allowed = GELU_ERROR * np.minimum(np.abs(x), 1) + np.finfo(np.float32).smallest_subnormal
    require(
        (np.abs(found - expected) <= allowed) | same_bits(found, expected.astype(np.float32)), case, x, found, expected
    )
    require(~(x < 0) | (found <= 0), case, x, found)
    require(~(np.abs(x) > 6) | (found == np.maximum(x, 0)), case, x, found)


def test_power(target):
    rng, count = np.random.default_rng(0), 50_000
    # Each exponent is chosen to bring the result within, or just outside, the range of float32.
    bases = np.concatenate(
        [2 ** rng.uniform(-149, 128, count), 1 + rng.normal(size=count) * 2 ** rng.uniform(-24, -2, count)]
    )
    bases = bases.astype(np.float32)
    exponents = (rng.uniform(-155, 130, len(bases)) / np.log2(bases)).astype(np.float32)
    x, y = np.concatenate([bases, -bases, -bases]), np.concatenate([exponents, np.rint(exponents), exponents])
    case, found = run("power", target, x, y)
    require(ulp_error(found, reference("power", x, y)) <= POWER_ULP, case, x, y, found)


def test_a_power_that_float32_can_hold_is_exact(target):
    triples = [(x, y, x**y) for x in range(-300, 300) for y in range(25) if abs(x**y) <= 2**24]
    triples += [(x * x, 0.5, x) for x in range(4096)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = np.array(triples, np.float32).T
    case, found = run("power", target, x, y)
    require(found == expected, case, x, y, found)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("tanh", -1, 1), ("erf", -1, 1), ("sin", -1, 1), ("cos", -1, 1), ("sigmoid", 0, 1)]
)
def test_a_bounded_function_reaches_its_bounds_and_stays_within_them(name, low, high, target):
    _, found = run(name, target, arguments())
    assert (np.nanmin(found), np.nanmax(found)) == (low, high)


def test_the_values_that_programs_rely_on_are_exact(target):
    points = {"exp": (0, 1), "log": (1, 0), "cos": (0, 1), "sigmoid": (0, 0.5), "expm1": (-200, -1), "gelu": (0, 0)}
    for name, (x, expected) in points.items():
        assert run(name, target, np.array([x], np.float32))[1][0] == expected


def test_any_number_of_lanes_gives_the_same_bits(target):
    # Shuffled, so that a lane's neighbours take other paths.
    x = np.random.default_rng(0).choice(arguments(), 20_000)
    cases = [case_of(name, lanes) for name in ("exp", "tanh", "gelu", "sin") for lanes in (1, 2, 8, 32)]
    widths = Compiled(cases, target)
    for case in cases:
        require(same_bits(widths.run(case, x), run(case.operation, target, x)[1]), case, x)
