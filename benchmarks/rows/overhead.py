"""The cost of a call, and of a lazy expression, on so few floats that the arithmetic is free."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Row, Run

X = np.linspace(-2, 2, 64, dtype=np.float32)
ONNX_TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
scaled_relu (float[64] x) => (float[64] y) <float two = {2}, float one = {1}> {
    doubled = Mul(x, two)
    shifted = Add(doubled, one)
    y = Relu(shifted)
}
"""


def _brograph(threads: int) -> Run:
    import brograph as bg

    program = bg.compile(lambda x: bg.relu(x * 2 + 1), X)
    return lambda: program(X).numpy()


def _jitted(threads: int) -> Run:
    import brograph as bg

    function = bg.jit(lambda x: bg.relu(x * 2 + 1))
    return lambda: function(X).numpy()


def _onnxruntime(threads: int) -> Run:
    import onnx.parser

    return peers.onnxruntime_run(onnx.parser.parse_model(ONNX_TEXT).SerializeToString(), {"x": X}, threads)


def _ten_ops(ops: Any, x: Any, y: Any) -> Any:
    gated = ops.relu(x * 2 + 1) * ops.sigmoid(y)
    return ops.tanh(gated - y) / (ops.exp(x) + 0.5)


def _lazy(threads: int) -> Run:
    import brograph as bg

    x, y = bg.asarray(X), bg.asarray(X[::-1])
    return lambda: _ten_ops(bg, x, y).realize()


def _eager_torch(threads: int) -> Run:
    torch = peers.torch_for_inference(threads)
    return partial(_ten_ops, torch, torch.tensor(X), torch.tensor(X[::-1].copy()))


ROWS = [
    # `relu(x * 2 + 1)`, NumPy in and out.
    Row("call/relu-64", lambda: {OURS: _brograph, "onnxruntime": _onnxruntime}, goal=1.5),
    Row("call/relu-64-jit", lambda: {OURS: _jitted, "onnxruntime": _onnxruntime}),
    Row("call/lazy-ten-ops", lambda: {OURS: _lazy, "torch": _eager_torch}, goal=0.7),
]
