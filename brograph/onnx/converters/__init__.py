"""Importing this package fills the tables of `brograph.onnx.registry`. There is a module for each family of ops."""

from brograph.onnx.converters import (  # noqa: F401
    attention,
    control,
    convolution,
    elementwise,
    folding,
    indexing,
    microsoft,
    microsoft_attention,
    norms,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    regions,
    resize,
    selection,
    sequences,
    shapes,
    signal,
)
