"""The primitives, a file for each family. Importing this package fills `node.PRIMITIVES`."""

# ruff: noqa: F401
from brograph.ir.primitives import (
    attention,
    bytes,
    complex,
    complex_functions,
    composites,
    control,
    custom,
    elementwise,
    fourier,
    functions,
    indexed,
    leaves,
    philox,
    products,
    quantized,
    recomputed,
    reductions,
    running,
    shorts,
    updates,
    views,
)
from brograph.ir.primitives.convolutions import convolution, depthwise, planar, pools, tiles, windows
