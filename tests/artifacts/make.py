"""Makes an artifact for the suite to keep. Run `python make.py format-N.bgx` here when the format gains something.

Never make a kept file again: each stands for the files that users have saved. Its expected results come from NumPy.
"""

import sys
from collections import namedtuple

import numpy as np

import brograph as bg

Result = namedtuple("Result", ["scores", "extra"])


def _values(*shape):
    """The same in every release of NumPy, which its random numbers are not."""
    count = int(np.prod(shape))
    return ((np.arange(count) * 37 % 101 - 50) / 64).astype(np.float32).reshape(shape)


TABLE, POSITIONS, MATRIX, SCALE = _values(10, 8), _values(6, 8), _values(20, 8), _values(20)


def expected(ids, bias, calls):
    x = (TABLE[ids] + POSITIONS[: ids.shape[1]]).astype(np.float64)
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    powers = np.exp(x @ MATRIX.T * (SCALE * 2) + bias)
    return powers / powers.sum(-1, keepdims=True), 3 + calls * ids.size


def program():
    table, positions, scale = map(bg.asarray, (TABLE, POSITIONS, SCALE))
    matrix, tokens = bg.State(MATRIX, name="matrix"), bg.State(np.int64(3), name="tokens")
    last = bg.State(np.zeros(20, np.float32))

    def model(ids, options):
        x = bg.layer_norm(bg.embedding(ids, table) + positions[: ids.shape[1]], 8)
        scores = bg.softmax(bg.linear(x, matrix.value) * (scale * 2) + options["bias"])
        tokens.value += ids.size
        last.value = scores.sum(axis=(0, 1))
        return Result(scores, {"tokens": tokens.value, "nothing": None})

    return bg.compile(model, bg.Spec(("batch", "seq"), "int64"), {"bias": bg.Spec((20,), "float32")})


if __name__ == "__main__":
    program().save(sys.argv[1], targets=["x86-64-v3"])
