"""A graph-compiling tensor runtime for CPUs. The public API is what `__all__` lists."""

import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e, inf, nan, pi

from brograph import system  # noqa: F401
from brograph.compiler.options import get_options, options
from brograph.formats.bgx.manifest import NotSavable as _NotSavable
from brograph.formats.weights import load_weights, save_weights
from brograph.ir.dtypes import (
    bfloat16,
    complex64,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from brograph.ir.dtypes import bool_ as bool
from brograph.ops.array import methods as _methods
from brograph.ops.array import namespace as _namespace
from brograph.ops.array import sorting as _sorting
from brograph.ops.array.arranging import broadcast_arrays, meshgrid, moveaxis, roll, tile, unstack
from brograph.ops.array.complex import angle, complex, conj, imag, polar, real
from brograph.ops.array.contractions import einsum, tensordot, vecdot
from brograph.ops.array.creation import (
    arange,
    empty,
    empty_like,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from brograph.ops.array.cumulative import cumulative_prod, cumulative_sum, diff
from brograph.ops.array.elementwise import (
    abs,
    add,
    astype,
    atan2,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    remainder,
    round,
    rsqrt,
    sin,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from brograph.ops.array.functions import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    copysign,
    cosh,
    hypot,
    log2,
    log10,
    logaddexp,
    nextafter,
    reciprocal,
    sign,
    signbit,
    sinh,
)
from brograph.ops.array.gather import embedding, index_add, index_copy, nonzero, slice_scatter, take, take_along_axis
from brograph.ops.array.namespace import can_cast, finfo, iinfo, isdtype, result_type
from brograph.ops.array.products import linear, matmul
from brograph.ops.array.quantized import dequantize, from_blocks, from_codes, quantize, to_blocks, to_codes
from brograph.ops.array.reductions import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    masked_mean,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    topk,
    var,
)
from brograph.ops.array.shapes import (
    broadcast_to,
    concat,
    expand_dims,
    flatten,
    flip,
    matrix_transpose,
    permute_dims,
    repeat,
    reshape,
    split,
    squeeze,
    stack,
    tril,
    triu,
)
from brograph.ops.array.sorting import (
    argsort,
    searchsorted,
    sort,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from brograph.ops.layers.activations import elu, geglu, gelu, leaky_relu, relu, sigmoid, silu, snake, softplus, swiglu
from brograph.ops.layers.attention import attention_weights, scaled_dot_product_attention
from brograph.ops.layers.attention_maps import attention_moments, rel_pos_bias_1d, rel_pos_bias_2d
from brograph.ops.layers.convolutions import (
    causal_conv1d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    deform_conv2d,
)
from brograph.ops.layers.interpolation import interpolate
from brograph.ops.layers.kv_cache import kv_cache_update
from brograph.ops.layers.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    log_softmax,
    mse_loss,
    segment_softmax_stats,
    softmax,
)
from brograph.ops.layers.multi_head import multi_head_attention
from brograph.ops.layers.norms import batch_norm, batch_norm_train, group_norm, layer_norm, normalize, rms_norm
from brograph.ops.layers.optim import adam_step, sgd_step, xavier_uniform
from brograph.ops.layers.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from brograph.ops.layers.recurrent import gated_delta_rule, lstm
from brograph.ops.layers.rope import apply_rope, rope
from brograph.ops.layers.spatial import convex_upsample, pad, pixel_shuffle, pixel_unshuffle, unfold
from brograph.ops.models.codebooks import finite_scalar_quantize, vector_quantize
from brograph.ops.models.diffusion import ddim_step, dpmpp_2m_step, euler_step, resblock, timestep_embedding
from brograph.ops.models.masked_diffusion import masked_diffusion_commit, masked_diffusion_scores
from brograph.ops.models.sampling import sample_logits
from brograph.ops.models.spectrograms import istft, stft
from brograph.ops.models.stylegan import bias_act, modulated_conv2d, upfirdn2d
from brograph.programs.inspection import dump, stats
from brograph.programs.program import Program, compile, load
from brograph.runtime.counters import Counters as _Counters
from brograph.system.errors import CompilerError as _CompilerError
from brograph.system.errors import FormatError
from brograph.system.interrupts import uninterrupted as _uninterrupted
from brograph.system.names import publish as _publish
from brograph.tensor.capture import TracerError
from brograph.tensor.dim import Dim
from brograph.tensor.quantized import QuantizedTensor
from brograph.tensor.spec import Spec
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, asarray, realize
from brograph.transforms.control import cond, scan, while_loop
from brograph.transforms.custom import custom_op
from brograph.transforms.custom_vjp import custom_vjp
from brograph.transforms.gradients import grad, value_and_grad, vjp
from brograph.transforms.jit import jit

if _typing.TYPE_CHECKING:
    from brograph import fft as fft
    from brograph import nn as nn
    from brograph import optim as optim
    from brograph import random as random

_methods.attach()

# Imported when they are first used, which keeps `import brograph` quick.
_LAZY_MODULES = ("fft", "nn", "optim", "random")
# The types of results and errors that have no name in the API, but need a lasting one in pickles.
_UNLISTED = {
    each.__name__: each
    for each in (
        *(_sorting.UniqueAll, _sorting.UniqueCounts, _sorting.UniqueInverse),
        *(_namespace.FloatLimits, _namespace.IntegerLimits, _namespace.NamespaceInfo),
        *(_Counters, _CompilerError, _NotSavable),
    )
}


class _OldPickles:
    """The last finder of modules, so it is asked only for those that do not exist."""

    @staticmethod
    def find_spec(name: str, path: _typing.Any = None, target: _typing.Any = None) -> _typing.Any:
        if not name.startswith("brograph."):
            return None
        return _importlib.import_module("brograph.programs.old_pickles").old_module(name)


_sys.meta_path.append(_OldPickles)


def __getattr__(name: str) -> _typing.Any:
    if name in _UNLISTED:
        return _UNLISTED[name]
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _uninterrupted():
        return _importlib.import_module(f"{__name__}.{name}")


newaxis = None
__array_api_version__ = _namespace.API_VERSION
__array_namespace_info__ = _namespace.NamespaceInfo

__all__ = [
    "Dim",
    "FormatError",
    "Program",
    "QuantizedTensor",
    "Spec",
    "State",
    "Tensor",
    "TracerError",
    "abs",
    "acos",
    "acosh",
    "adam_step",
    "adaptive_avg_pool2d",
    "add",
    "all",
    "angle",
    "any",
    "apply_rope",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "attention_moments",
    "attention_weights",
    "avg_pool2d",
    "batch_norm",
    "batch_norm_train",
    "bfloat16",
    "bias_act",
    "binary_cross_entropy_with_logits",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_to",
    "can_cast",
    "causal_conv1d",
    "ceil",
    "clip",
    "compile",
    "complex",
    "complex64",
    "concat",
    "cond",
    "conj",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "convex_upsample",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cross_entropy",
    "cumulative_prod",
    "cumulative_sum",
    "custom_op",
    "custom_vjp",
    "ddim_step",
    "deform_conv2d",
    "dequantize",
    "diff",
    "divide",
    "dpmpp_2m_step",
    "dump",
    "e",
    "einsum",
    "elu",
    "embedding",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "euler_step",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "finfo",
    "finite_scalar_quantize",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_blocks",
    "from_codes",
    "from_dlpack",
    "full",
    "full_like",
    "gated_delta_rule",
    "geglu",
    "gelu",
    "get_options",
    "grad",
    "greater",
    "greater_equal",
    "group_norm",
    "hypot",
    "iinfo",
    "imag",
    "index_add",
    "index_copy",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "interpolate",
    "isdtype",
    "isfinite",
    "isinf",
    "isnan",
    "istft",
    "jit",
    "kv_cache_update",
    "layer_norm",
    "leaky_relu",
    "less",
    "less_equal",
    "linear",
    "linspace",
    "load",
    "load_weights",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lstm",
    "masked_diffusion_commit",
    "masked_diffusion_scores",
    "masked_mean",
    "matmul",
    "matrix_transpose",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "modulated_conv2d",
    "moveaxis",
    "mse_loss",
    "multi_head_attention",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nextafter",
    "nonzero",
    "normalize",
    "not_equal",
    "ones",
    "ones_like",
    "options",
    "pad",
    "permute_dims",
    "pi",
    "pixel_shuffle",
    "pixel_unshuffle",
    "polar",
    "positive",
    "pow",
    "prod",
    "quantize",
    "real",
    "realize",
    "reciprocal",
    "rel_pos_bias_1d",
    "rel_pos_bias_2d",
    "relu",
    "remainder",
    "repeat",
    "resblock",
    "reshape",
    "result_type",
    "rms_norm",
    "roll",
    "rope",
    "round",
    "rsqrt",
    "sample_logits",
    "save_weights",
    "scaled_dot_product_attention",
    "scan",
    "searchsorted",
    "segment_softmax_stats",
    "sgd_step",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinh",
    "slice_scatter",
    "snake",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stats",
    "std",
    "stft",
    "stop_gradient",
    "subtract",
    "sum",
    "swiglu",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "timestep_embedding",
    "to_blocks",
    "to_codes",
    "topk",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unfold",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "upfirdn2d",
    "value_and_grad",
    "var",
    "vecdot",
    "vector_quantize",
    "vjp",
    "where",
    "while_loop",
    "xavier_uniform",
    "zeros",
    "zeros_like",
]
_publish(__name__, [*map(globals().get, __all__), *_UNLISTED.values()])
