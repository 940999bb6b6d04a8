"""The cost of a call: `relu(x * 2 + 1)` on so few floats that the arithmetic is free, NumPy in and out."""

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


def _onnxruntime(threads: int) -> Run:
    import onnx.parser

    return peers.onnxruntime_run(onnx.parser.parse_model(ONNX_TEXT).SerializeToString(), {"x": X}, threads)


ROWS = [Row("call/relu-64", lambda: {OURS: _brograph, "onnxruntime": _onnxruntime})]
