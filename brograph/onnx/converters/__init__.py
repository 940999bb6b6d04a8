"""Importing this package fills the tables of `brograph.onnx.registry`. There is a module for each family of ops."""

from brograph.onnx.converters import (  # noqa: F401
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
from brograph.onnx.converters.layers import (
    attention,  # noqa: F401
    convolution,  # noqa: F401
    microsoft,  # noqa: F401
    microsoft_attention,  # noqa: F401
    norms,  # noqa: F401
    pooling,  # noqa: F401
    quantization,  # noqa: F401
    recurrent,  # noqa: F401
    regions,  # noqa: F401
    resize,  # noqa: F401
)
