"""Importing this package fills the tables of `brograph.onnx.registry`. There is a module for each family of ops."""

# ruff: noqa: F401
from brograph.onnx.converters import (
    control,
    elementwise,
    folding,
    indexing,
    products,
    random,
    reductions,
    selection,
    sequences,
    shapes,
    signal,
)
from brograph.onnx.converters.classical import encoders, linear, trees
from brograph.onnx.converters.layers import (
    attention,
    convolution,
    microsoft,
    microsoft_attention,
    microsoft_quantized,
    norms,
    pooling,
    quantization,
    recurrent,
    regions,
    resize,
)
