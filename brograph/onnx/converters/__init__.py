"""Importing this package fills the tables of `brograph.onnx.registry`. There is a module for each family of ops."""

from brograph.onnx.converters import (  # noqa: F401
    elementwise,
    folding,
    indexing,
    norms,
    products,
    reductions,
    selection,
    shapes,
)
