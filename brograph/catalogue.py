"""The public ops and transforms. `brograph` takes them from here when one is first used, which loading an artifact
does not need.
"""

from brograph.formats.weights import load_weights as load_weights, save_weights as save_weights
from brograph.ops.array.arranging import (
    broadcast_arrays as broadcast_arrays,
    meshgrid as meshgrid,
    moveaxis as moveaxis,
    roll as roll,
    tile as tile,
    unstack as unstack,
)
from brograph.ops.array.complex import (
    angle as angle,
    complex as complex,
    conj as conj,
    imag as imag,
    polar as polar,
    real as real,
)
from brograph.ops.array.contractions import einsum as einsum, tensordot as tensordot, vecdot as vecdot
from brograph.ops.array.creation import (
    arange as arange,
    empty as empty,
    empty_like as empty_like,
    eye as eye,
    from_dlpack as from_dlpack,
    full as full,
    full_like as full_like,
    linspace as linspace,
    one_hot as one_hot,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from brograph.ops.array.cumulative import (
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
)
from brograph.ops.array.elementwise import (
    abs as abs,
    add as add,
    astype as astype,
    atan2 as atan2,
    bitcast as bitcast,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    cos as cos,
    divide as divide,
    equal as equal,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    remainder as remainder,
    round as round,
    rsqrt as rsqrt,
    sin as sin,
    sqrt as sqrt,
    square as square,
    stop_gradient as stop_gradient,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from brograph.ops.array.functions import (
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atanh as atanh,
    copysign as copysign,
    cosh as cosh,
    hypot as hypot,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    nextafter as nextafter,
    reciprocal as reciprocal,
    sign as sign,
    signbit as signbit,
    sinh as sinh,
)
from brograph.ops.array.gather import (
    embedding as embedding,
    index_add as index_add,
    index_copy as index_copy,
    measure as measure,
    nonzero as nonzero,
    scatter as scatter,
    slice_scatter as slice_scatter,
    take as take,
    take_along_axis as take_along_axis,
)
from brograph.ops.array.namespace import (
    can_cast as can_cast,
    finfo as finfo,
    iinfo as iinfo,
    isdtype as isdtype,
    result_type as result_type,
)
from brograph.ops.array.products import indexed_linear as indexed_linear, linear as linear, matmul as matmul
from brograph.ops.array.quantized import (
    dequantize as dequantize,
    from_blocks as from_blocks,
    from_codes as from_codes,
    quantize as quantize,
    to_blocks as to_blocks,
    to_codes as to_codes,
)
from brograph.ops.array.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    count_nonzero as count_nonzero,
    logsumexp as logsumexp,
    masked_mean as masked_mean,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    topk as topk,
    var as var,
)
from brograph.ops.array.shapes import (
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flatten as flatten,
    flip as flip,
    matrix_transpose as matrix_transpose,
    permute_dims as permute_dims,
    repeat as repeat,
    reshape as reshape,
    split as split,
    squeeze as squeeze,
    stack as stack,
    tril as tril,
    triu as triu,
)
from brograph.ops.array.sorting import (
    argsort as argsort,
    searchsorted as searchsorted,
    sort as sort,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from brograph.ops.layers.activations import (
    elu as elu,
    geglu as geglu,
    gelu as gelu,
    leaky_relu as leaky_relu,
    relu as relu,
    sigmoid as sigmoid,
    silu as silu,
    snake as snake,
    softplus as softplus,
    swiglu as swiglu,
)
from brograph.ops.layers.attention import (
    attention_weights as attention_weights,
    scaled_dot_product_attention as scaled_dot_product_attention,
)
from brograph.ops.layers.attention_maps import (
    attention_moments as attention_moments,
    rel_pos_bias_1d as rel_pos_bias_1d,
    rel_pos_bias_2d as rel_pos_bias_2d,
)
from brograph.ops.layers.convolutions import (
    causal_conv1d as causal_conv1d,
    conv1d as conv1d,
    conv2d as conv2d,
    conv3d as conv3d,
    conv_transpose1d as conv_transpose1d,
    conv_transpose2d as conv_transpose2d,
    conv_transpose3d as conv_transpose3d,
    deform_conv2d as deform_conv2d,
)
from brograph.ops.layers.interpolation import interpolate as interpolate
from brograph.ops.layers.kv_cache import kv_cache_update as kv_cache_update
from brograph.ops.layers.losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
    cross_entropy as cross_entropy,
    log_softmax as log_softmax,
    mse_loss as mse_loss,
    segment_softmax_stats as segment_softmax_stats,
    softmax as softmax,
)
from brograph.ops.layers.multi_head import multi_head_attention as multi_head_attention
from brograph.ops.layers.norms import (
    batch_norm as batch_norm,
    batch_norm_train as batch_norm_train,
    group_norm as group_norm,
    layer_norm as layer_norm,
    normalize as normalize,
    rms_norm as rms_norm,
)
from brograph.ops.layers.optim import adam_step as adam_step, sgd_step as sgd_step, xavier_uniform as xavier_uniform
from brograph.ops.layers.pooling import (
    adaptive_avg_pool2d as adaptive_avg_pool2d,
    avg_pool2d as avg_pool2d,
    max_pool2d as max_pool2d,
)
from brograph.ops.layers.recurrent import gated_delta_rule as gated_delta_rule, lstm as lstm
from brograph.ops.layers.rope import apply_rope as apply_rope, rope as rope
from brograph.ops.layers.spatial import (
    convex_upsample as convex_upsample,
    pad as pad,
    pixel_shuffle as pixel_shuffle,
    pixel_unshuffle as pixel_unshuffle,
    unfold as unfold,
)
from brograph.ops.models.codebooks import (
    finite_scalar_quantize as finite_scalar_quantize,
    vector_quantize as vector_quantize,
)
from brograph.ops.models.detection import nms as nms
from brograph.ops.models.diffusion import (
    ddim_step as ddim_step,
    dpmpp_2m_step as dpmpp_2m_step,
    euler_step as euler_step,
    resblock as resblock,
    timestep_embedding as timestep_embedding,
)
from brograph.ops.models.grids import grid_sample as grid_sample
from brograph.ops.models.masked_diffusion import (
    masked_diffusion_commit as masked_diffusion_commit,
    masked_diffusion_scores as masked_diffusion_scores,
)
from brograph.ops.models.sampling import sample_logits as sample_logits
from brograph.ops.models.spectrograms import istft as istft, stft as stft
from brograph.ops.models.stylegan import (
    bias_act as bias_act,
    modulated_conv2d as modulated_conv2d,
    upfirdn2d as upfirdn2d,
)
from brograph.programs.inspection import dump as dump, label as label, stats as stats
from brograph.system.names import publish as _publish
from brograph.transforms.checkpoint import checkpoint as checkpoint
from brograph.transforms.control import cond as cond, scan as scan, while_loop as while_loop
from brograph.transforms.custom import custom_op as custom_op
from brograph.transforms.custom_vjp import custom_vjp as custom_vjp
from brograph.transforms.gradients import grad as grad, value_and_grad as value_and_grad, vjp as vjp
from brograph.transforms.jacobians import hessian as hessian, jacfwd as jacfwd, jacrev as jacrev, jvp as jvp
from brograph.transforms.jit import jit as jit
from brograph.transforms.mapping import tree_map as tree_map, vmap as vmap
from brograph.transforms.printing import debug_print as debug_print

_publish("brograph", [value for name, value in globals().items() if name[0] != "_"])
