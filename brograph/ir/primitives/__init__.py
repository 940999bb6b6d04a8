"""The primitives, a file for each family. Importing this package fills `node.PRIMITIVES`."""

from brograph.ir.primitives import (
    attention,
    complex,
    composites,
    control,
    custom,
    elementwise,
    fourier,
    functions,
    leaves,
    philox,
    products,
    quantized,
    reductions,
    running,
    updates,
    views,
)
from brograph.ir.primitives.convolutions import convolution, depthwise, tiles, windows

__all__ = [
    "attention",
    "complex",
    "composites",
    "control",
    "convolution",
    "custom",
    "depthwise",
    "elementwise",
    "fourier",
    "functions",
    "leaves",
    "philox",
    "products",
    "quantized",
    "reductions",
    "running",
    "tiles",
    "updates",
    "views",
    "windows",
]
