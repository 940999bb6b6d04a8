"""The primitives, a file for each family. Importing this package fills `node.PRIMITIVES`."""

from brograph.ir.primitives import (
    composites,
    custom,
    elementwise,
    leaves,
    products,
    reductions,
    tiles,
    updates,
    views,
    windows,
)

__all__ = [
    "composites",
    "custom",
    "elementwise",
    "leaves",
    "products",
    "reductions",
    "tiles",
    "updates",
    "views",
    "windows",
]
