"""Every elementwise primitive in every dtype against its reference. test_math.py looks closer at the inexact ones."""

import contextlib
import functools
import itertools
import math

import numpy as np
import pytest
from elementwise_harness import RUNNABLE_TARGETS, TARGETS, Case, Compiled, module_text, require, same_bits, ulp_error

from brograph.codegen.llvm import object_code
from brograph.ir import dtypes
from brograph.ir.node import PRIMITIVES, Float, Primitive, full
from brograph.ir.primitives import elementwise
from brograph.system.errors import CompilerError

# Kernels deal with these themselves.
NOT_INSTRUCTIONS = {"copy", "check"}
DEFINED = [each.name for each in vars(elementwise).values() if isinstance(each, Primitive)]
OPERATIONS = [name for name in DEFINED if name not in NOT_INSTRUCTIONS]
INEXACT = {"power", "exp", "exp_nonpositive", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "gelu"}
INEXACT |= {"sin", "cos", "tan", "atan2"}


def by_name(target):
    return target.name


@functools.cache
def nodes_of(operation):
    """A node for each combination of dtypes that the primitive accepts."""
    primitive, nodes = PRIMITIVES[operation], []
    has_dtype = primitive.attributes is elementwise.ToDType
    for dtype in dtypes.BY_NAME.values():
        x, condition = full(0, (), dtype), full(False, (), dtypes.bool_)
        choices = [{"dtype": wanted} for wanted in dtypes.BY_NAME.values()] if has_dtype else [{}]
        for operands, attributes in itertools.product(
            [(condition, x, x)] if operation == "where" else [(x,), (x, x)], choices
        ):
            with contextlib.suppress(TypeError, ValueError):
                nodes.append(primitive(*operands, **attributes))
    assert nodes
    return nodes


def scalar_and_vector(node, target):
    operands = tuple(operand.dtype for operand in node.operands)
    lanes = min(target.lanes(dtype) for dtype in (*operands, node.dtype))
    return [Case(node.name, operands, node.dtype, count) for count in (1, lanes)]


def cases_of(operation, target):
    return [case for node in nodes_of(operation) for case in scalar_and_vector(node, target)]


def around(values, dtype):
    """The floats nearest to `values`, and their neighbours."""
    bits = np.array(values, np.float64).astype(dtype).view(f"i{dtype.itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(dtype)


@functools.cache
def edge_values(dtype):
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        low, high = dtypes.extremes(dtype)
        sizes = [0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 256, 2**32, high // 2, high - 1, high]
        return np.array([n for n in (low, *sizes, *(-size for size in sizes)) if low <= n <= high], dtype)
    info = np.finfo(dtype if dtype in dtypes.WIDE_FLOATS else dtypes.float16)
    sizes = [0, info.smallest_subnormal, info.smallest_normal / 2, info.smallest_normal, 1e-20, 0.1, 0.25, 0.5, 1]
    sizes += [1 - info.epsneg, 1 + info.eps, 1.5, 2, 2.5, 3, math.pi, 7, 88.5, 100, 1e4, 2**23 - 0.5, 2**23 + 1]
    sizes += [2**24, 2**31, 2**52 + 1, 1e20, info.max, math.inf, math.nan]
    return np.array([float(size) * sign for size in sizes for sign in (1, -1)]).astype(dtype)


def random_values(dtype, rng, count=1000):
    """Any bit pattern, and then ordinary numbers."""
    if dtype == dtypes.bool_:
        return rng.random(2 * count) < 0.5
    ordinary = rng.normal(0, 4, count) if dtype in dtypes.FLOATS else rng.integers(-40, 40, count)
    values = np.concatenate([np.frombuffer(rng.bytes(count * dtype.itemsize), dtype), ordinary.astype(dtype)])
    # Signalling NaNs are made quiet: C libraries disagree about such as pow(1, one of them).
    return np.where(values != values, -values * values, values) if dtype in dtypes.WIDE_FLOATS else values


@functools.cache
def conversion_values(dtype):
    """All values of a short dtype. Of a long one, those at and beside the ties and limits of every other dtype."""
    if dtype == dtypes.bool_:
        return edge_values(dtype)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    usual = [edge_values(dtype), random_values(dtype, np.random.default_rng(0))]
    precisions = (8, 11, 24, 53)
    if dtype in dtypes.INTEGERS:
        ties = [2**top + (odd << top - bits) for bits in precisions for top in range(bits, 64) for odd in (1, 3)]
        low, high = dtypes.extremes(dtype)
        near = [sign * (tie + step) for tie in [*ties, 65520] for step in (-1, 0, 1) for sign in (1, -1)]
        return np.concatenate([*usual, np.array([n for n in near if low <= n <= high], dtype)])
    # Subnormals have every precision below that of their dtype.
    steps = [1, *(1 + odd * 2.0**-bits for bits in range(1, 26) for odd in (1, 3)), *(2 - 2.0**-p for p in precisions)]
    sizes = np.outer(steps, 2.0 ** np.arange(-151, 129)).ravel()
    return np.concatenate([*usual, around([*sizes, *-sizes], dtype)])


def fits(values, dtype):
    """Where a float's whole part is a value of an integer dtype. Elsewhere the result is unspecified."""
    low, high = dtypes.extremes(dtype)
    whole = np.trunc(values.astype(np.float64))
    return (whole >= float(low)) & (whole < float(high + 1))


def operands_of(node):
    source = node.operands[0].dtype
    if node.name == "convert":
        values = conversion_values(source)
        return [
            values[fits(values, node.dtype)] if source in dtypes.FLOATS and node.dtype in dtypes.INTEGERS else values
        ]
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*(edge_values(operand.dtype) for operand in node.operands))
    columns = [np.concatenate([grid.ravel(), random_values(grid.dtype, rng)]) for grid in grids]
    return [-np.abs(columns[0])] if node.name == "exp_nonpositive" else columns


def agrees(node, target, found, operands):
    expected = np.asarray(node.primitive.reference(node.attributes, *operands))
    assert expected.dtype == node.dtype
    if node.name in ("bitcast", "where"):
        return found.view(f"u{found.itemsize}") == expected.view(f"u{found.itemsize}")
    if node.dtype not in dtypes.WIDE_FLOATS or node.name not in INEXACT | {"maximum", "minimum"}:
        return same_bits(found, expected)
    if node.name in ("maximum", "minimum"):
        return same_bits(found, extreme(node.name, target, expected, *operands))
    close = ulp_error(found, expected.astype(np.float64)) <= 4
    if node.name == "exp_nonpositive":
        return (ulp_error(found, expected.astype(np.float64)) <= 6) | (expected < 2e-38) & (found == 0)
    if node.name == "gelu" and node.dtype == dtypes.float32:
        return close | (np.abs(found - expected) <= 1e-6 * np.minimum(np.abs(operands[0]), 1))
    if node.name in ("gelu", "sigmoid") and node.dtype == dtypes.float64:
        # Both sides round an argument on the way, which the steep tail magnifies.
        return close | np.isclose(found, expected, rtol=1e-12, atol=1e-320)
    return close


def extreme(name, target, expected, x, y):
    """`expected`, but with the choice between two zeros that is usual on the target's architecture."""
    tied = y if target.arch == "x86_64" else np.where(np.signbit(x) == (name == "minimum"), x, y)
    return np.where(x == y, tied, expected)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("target", RUNNABLE_TARGETS, ids=by_name)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_scalars_and_vectors_match_the_reference(operation, target):
    compiled = Compiled(cases_of(operation, target), target)
    for node in nodes_of(operation):
        operands = operands_of(node)
        scalar, vector = scalar_and_vector(node, target)
        alone, together = compiled.run(scalar, *operands), compiled.run(vector, *operands)
        require(agrees(node, target, together, operands), vector, *operands, together)
        require(same_bits(alone, together), scalar, *operands, alone, together)


@pytest.mark.parametrize("target", [target for target in TARGETS if target not in RUNNABLE_TARGETS], ids=by_name)
def test_everything_compiles_for_other_targets(target):
    cases = [case for operation in OPERATIONS for case in cases_of(operation, target)]
    code = object_code(module_text(cases, target), target)
    assert all(case.symbol.encode() in code for case in cases)
    # The helpers of compiler-rt, such as __truncsfbf2, are not there to link with.
    assert b"__trunc" not in code
    assert b"__extend" not in code


@pytest.mark.parametrize("target", RUNNABLE_TARGETS, ids=by_name)
def test_a_constant_operand_gives_what_a_variable_would(target):
    constants = {dtypes.float32: [Float(c) for c in (0.0, -0.0, 1.0, math.nan)], dtypes.int32: [0, -1, 7, 32]}
    operations = {
        dtypes.float32: ["add", "multiply", "divide", "maximum", "minimum", "power"],
        dtypes.int32: ["floor_divide", "remainder", "power", "shift_left", "shift_right"],
    }
    pairs = [
        (Case(name, (dtype,), dtype, lanes, constant), Case(name, (dtype, dtype), dtype, lanes))
        for dtype in constants
        for name, constant, lanes in itertools.product(operations[dtype], constants[dtype], [1, target.lanes(dtype)])
    ]
    compiled = Compiled(list(dict.fromkeys(itertools.chain(*pairs))), target)
    for fixed, variable in pairs:
        x = edge_values(fixed.result)
        found, expected = compiled.run(fixed, x), compiled.run(variable, x, np.full_like(x, fixed.constant))
        require(same_bits(found, expected), fixed, x, found, expected)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS, ids=by_name)
def test_a_float_that_does_not_fit_spoils_no_other_lane(target):
    x = np.array([math.nan, 1.5, math.inf, 2.5, -1e30, 3.5, 1e30, 100.0])
    nodes = [n for n in nodes_of("convert") if n.operands[0].dtype in dtypes.WIDE_FLOATS and n.dtype in dtypes.INTEGERS]
    cases = [scalar_and_vector(node, target)[1] for node in nodes]
    compiled = Compiled(cases, target)
    for case in cases:
        assert compiled.run(case, x.astype(case.operands[0]))[1::2].tolist() == [1, 2, 3, 100]


@pytest.mark.parametrize(
    ("operation", "dtype", "message"),
    [("add", dtypes.float16, "storage format"), ("exp", dtypes.int32, "no elementwise operation 'exp' on int32")],
)
def test_an_operation_that_does_not_exist_is_a_compiler_error(operation, dtype, message):
    with pytest.raises(CompilerError, match=message):
        module_text([Case(operation, (dtype,), dtype, 1)], TARGETS[0])
