"""The primitives, a file for each family. Importing this package fills `node.PRIMITIVES`."""

from brograph.ir.primitives import (
    attention,
    composites,
    convolution,
    custom,
    depthwise,
    elementwise,
    functions,
    leaves,
    products,
    quantized,
    reductions,
    running,
    tiles,
    updates,
    views,
    windows,
)

__all__ = [
    "attention",
    "composites",
    "convolution",
    "custom",
    "depthwise",
    "elementwise",
    "functions",
    "leaves",
    "products",
    "quantized",
    "reductions",
    "running",
    "tiles",
    "updates",
    "views",
    "windows",
]
