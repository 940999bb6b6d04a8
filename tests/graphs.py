"""Makes and runs graphs below the public API."""

import numpy as np

from brograph.compiler.driver import build
from brograph.ir import dtypes
from brograph.ir.primitives import leaves
from brograph.runtime.eager import Interpreted


class Draw:
    """Makes input nodes, and keeps a random array for each."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.arrays = {}

    def __call__(self, shape, dtype="float32", low=-2, high=2):
        dtype = dtypes.as_dtype(dtype)
        node = leaves.input_(name=f"x{len(self.arrays)}", shape=shape, dtype=dtype)
        if dtype in dtypes.FLOATS:
            values = self.rng.uniform(low, high, shape)
        elif dtype == dtypes.complex64:
            values = self.rng.uniform(low, high, shape) + 1j * self.rng.uniform(low, high, shape)
        else:
            values = self.rng.integers(
                low if dtype in dtypes.SIGNED else 0, 1 if dtype == dtypes.bool_ else high, shape, endpoint=True
            )
        self.arrays[node] = np.asarray(values).astype(dtype)
        return node


def run_compiled(graph, arrays, symbols=None, threads=2):
    return build(graph, []).bind(symbols or {}).run(arrays, threads)


def run_eager(graph, arrays, symbols=None):
    return Interpreted(graph, []).bind(symbols or {}).run(arrays, 1)


def assert_same(actual, expected, tolerance=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if got.dtype in dtypes.INEXACT - dtypes.HALVES:
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)
