"""What the tests of ops share: seeded operands, and a comparison with a reference computed in float64."""

import numpy as np

import brograph as bg

FLOATS = ["float16", "bfloat16", "float32", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
ALL = ["bool", *INTEGERS, *FLOATS]

# Relative and absolute. A 16-bit result is rounded once, so it may be off by half a unit in the last place, no more.
TOLERANCES = {
    "float16": (2**-11 + 1e-5, 1e-5),
    "bfloat16": (2**-8 + 1e-5, 1e-5),
    "float32": (1e-5, 1e-5),
    "float64": (1e-12, 1e-12),
}


def draw(shape, dtype="float32", low=-3, high=3, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.6)
    if dtype in FLOATS:
        return np.asarray(generator.uniform(low, high, shape)).astype(dtype)
    return np.asarray(generator.integers(max(low, np.iinfo(dtype).min), high, shape, endpoint=True)).astype(dtype)


def exact(value):
    """A float array as float64, and anything else as it is."""
    return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.name in FLOATS else value


def assert_matches(tensor, expected, dtype):
    expected = np.asarray(expected)
    assert isinstance(tensor, bg.Tensor)
    assert (tensor.shape, tensor.dtype.name) == (expected.shape, dtype)
    actual = tensor.numpy()
    assert (actual.shape, actual.dtype.name) == (expected.shape, dtype)
    if dtype in FLOATS:
        np.testing.assert_allclose(exact(actual), expected.astype(np.float64), *TOLERANCES[dtype])
    else:
        np.testing.assert_array_equal(actual, expected)


def check(op, reference, *operands, dtype=None):
    """`op` of the operands, as tensors, is `reference` of them, by default in the dtype of the first."""
    result = op(*(bg.asarray(each) if isinstance(each, np.ndarray) else each for each in operands))
    with np.errstate(all="ignore"):
        expected = reference(*map(exact, operands))
    several = isinstance(result, tuple)
    for tensor, array in zip(result if several else [result], expected if several else [expected], strict=True):
        assert_matches(tensor, array, dtype or operands[0].dtype.name)


def softmax(x, axis=-1):
    with np.errstate(all="ignore"):
        return np.exp(log_softmax(x, axis))


def log_softmax(x, axis=-1):
    with np.errstate(all="ignore"):
        normaliser = np.logaddexp.reduce(x, axis, keepdims=True)
        return np.where(x == -np.inf, x, x - normaliser)
