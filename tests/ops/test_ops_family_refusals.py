"""A rule that holds for a whole family is enforced by each of its ops: a good call, with one argument spoilt."""

import inspect

import numpy as np
import pytest

import brograph as bg


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def named(**shapes):
    return {name: ones(*shape) for name, shape in shapes.items()}


def convolution(rank):
    return named(x=(1, 4, *[5] * rank), weight=(4, 4, *[3] * rank), bias=(4,))


IMAGE, GRID = named(x=(1, 4, 6, 6)), ones(2, 3, dtype="int64")
BLOCK = named(x=(2, 2, 3, 3), emb=(4,), norm1_weight=(2,), norm1_bias=(2,), conv1_weight=(4, 2, 3, 3), conv1_bias=(4,))
BLOCK |= named(norm2_weight=(4,), norm2_bias=(4,), conv2_weight=(4, 4, 3, 3), conv2_bias=(4,))
BLOCK |= named(skip_weight=(4, 2, 1, 1), skip_bias=(4,))
CHANNELS = named(x=(2, 3), running_mean=(3,), running_var=(3,), weight=(3,), bias=(3,))
PROJECTIONS = named(q_weight=(4, 3), k_weight=(4, 5), v_weight=(4, 5), out_weight=(3, 4))
PROJECTIONS |= named(q_bias=(4,), k_bias=(4,), v_bias=(4,), out_bias=(3,))
NOISES = named(uncond_logits=(2, 3, 4), class_noise=(2, 3, 4), position_noise=(2, 3))
NOISES |= {"guidance_scale": 1, "class_temperature": 1, "position_temperature": 1}

# Each tensor's shape here is tied to another's, so none may change alone.
GOOD_CALLS = {
    **{f"conv{rank}d": convolution(rank) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": convolution(rank) for rank in (1, 2)},
    "causal_conv1d": convolution(1) | named(state=(1, 4, 2)),
    "deform_conv2d": convolution(2) | named(offset=(1, 18, 3, 3), mask=(1, 9, 3, 3)),
    "modulated_conv2d": named(x=(1, 4, 5, 5), weight=(4, 4, 3, 3), styles=(1, 4)),
    **{name: IMAGE | {"kernel_size": 3} for name in ("unfold", "max_pool2d", "avg_pool2d")},
    "adaptive_avg_pool2d": IMAGE | {"output_size": 2},
    "interpolate": IMAGE | {"size": 3},
    "pixel_shuffle": IMAGE | {"upscale_factor": 2},
    "pixel_unshuffle": IMAGE | {"downscale_factor": 2},
    "convex_upsample": IMAGE | named(logits=(1, 9, 6, 6)),
    "upfirdn2d": IMAGE | named(kernel=(3,)),
    "bias_act": named(x=(2, 3), bias=(3,)),
    "resblock": BLOCK | {"num_groups": 2},
    "ddim_step": named(x=(2, 3), eps=(2, 3), alpha=(3,), alpha_next=(3,), sigma=(3,), noise=(2, 3)),
    "euler_step": named(x=(2, 3), eps=(2, 3), sigma=(3,), sigma_next=(3,)),
    "dpmpp_2m_step": named(x=(2, 3), eps=(2, 3), sigma=(3,), sigma_next=(3,), denoised_prev=(2, 3), sigma_prev=(3,)),
    "lstm": named(
        x=(6, 2, 3), weight_ih=(20, 3), weight_hh=(20, 5), bias_ih=(20,), bias_hh=(20,), h0=(2, 5), c0=(2, 5)
    ),
    "gated_delta_rule": named(q=(2, 5, 4), k=(2, 5, 4), v=(2, 5, 3), g=(2, 5), beta=(2, 5), state=(2, 4, 3)),
    "sgd_step": named(param=(3,), grad=(3,), velocity=(3,)),
    "adam_step": named(param=(3,), grad=(3,), m=(3,), v=(3,)) | {"step": 1},
    "snake": named(x=(2, 3), alpha=(3,), beta=(3,)),
    "layer_norm": named(x=(2, 3), weight=(3,), bias=(3,)) | {"normalized_shape": 3},
    "rms_norm": named(x=(2, 3), weight=(3,)) | {"normalized_shape": 3},
    "group_norm": named(x=(2, 3), weight=(3,), bias=(3,)) | {"num_groups": 1},
    "batch_norm": CHANNELS,
    "batch_norm_train": CHANNELS,
    "cross_entropy": named(logits=(2, 3), target=(2, 3), weight=(3,)),
    "mse_loss": named(x=(2, 3), target=(2, 3)),
    "binary_cross_entropy_with_logits": named(logits=(2, 3), target=(2, 3), weight=(3,), pos_weight=(3,)),
    "scaled_dot_product_attention": named(q=(2, 3, 4), k=(2, 5, 4), v=(2, 5, 4), attn_mask=(3, 5)),
    "attention_weights": named(q=(2, 3, 4), k=(2, 5, 4), attn_mask=(3, 5)),
    "multi_head_attention": named(x=(2, 6, 3), context=(2, 9, 5)) | PROJECTIONS | {"num_heads": 2},
    "rel_pos_bias_2d": named(q=(6, 4), table_h=(3, 4), table_w=(5, 4)),
    "masked_diffusion_scores": named(logits=(2, 3, 4)) | {"tokens": GRID, "mask_id": 0} | NOISES,
    "masked_diffusion_commit": {"tokens": GRID, "pred": GRID, "scores": ones(2, 3), "count": 1},
}

CONVOLUTIONS = [name for name in GOOD_CALLS if "conv" in name and name != "convex_upsample"]
POOLS, ATTENTION = ["max_pool2d", "avg_pool2d"], ["scaled_dot_product_attention", "attention_weights"]
WINDOWED, SHUFFLES = [*CONVOLUTIONS, *POOLS, "unfold"], ["pixel_shuffle", "pixel_unshuffle"]
LOSSES, CUTS = ["cross_entropy", "mse_loss", "binary_cross_entropy_with_logits"], np.array([0, 3])

# Of the ops in a row, each is tried with every change whose parameters it has.
RULES = [
    (WINDOWED, [{"stride": 0}, {"dilation": 0}, {"padding": -1}, {"kernel_size": 0}, {"kernel_size": 7}]),
    (CONVOLUTIONS, [{"groups": 3}, {"groups": 0}, {"output_padding": -1}, {"output_padding": 1}]),
    (["conv1d", "conv2d", "conv3d", "deform_conv2d", "max_pool2d", "unfold"], [{"dilation": 3}]),
    (["conv1d", "conv2d", "conv3d"], [{"padding": "same", "stride": 2}, {"padding": "full"}]),
    (["conv_transpose1d", "conv_transpose2d"], [{"padding": 4}]),
    (["deform_conv2d"], [named(x=(4, 5, 5))]),
    (["modulated_conv2d"], [named(x=(1, 4, 2, 5))]),
    (POOLS, [{"padding": 2}]),
    (SHUFFLES, [{"order": "whc"}, {"upscale_factor": 0}, {"downscale_factor": 0}]),
    (
        [*POOLS, *SHUFFLES, "unfold", "adaptive_avg_pool2d", "interpolate"],
        [named(x=(1, 4, 0, 6)), named(x=(1, 4, 6, 0))],
    ),
    (["interpolate"], [{"size": 0}, {"mode": "area"}, {"mode": "nearest-exact", "align_corners": True}]),
    (["interpolate"], [{"mode": "trilinear"}, {"mode": "bicubic", "x": ones(1, 4, 6)}]),
    (["convex_upsample"], [{"pad_mode": "reflect"}, named(logits=(1, 0, 6, 6))]),
    (["upfirdn2d"], [{"down": 0}, {"up": (1, 0)}, {"padding": (1, 1)}, {"padding": -2}]),
    (["resblock"], [{"num_groups": 4}]),
    (["dpmpp_2m_step"], [{"sigma_prev": None}, {"denoised_prev": None}]),
    (["sgd_step", "adam_step"], [{"lr": -1.0}, {"momentum": -1.0}, {"eps": -1.0}, {"weight_decay": -1.0}]),
    (["adam_step"], [{"betas": (1.0, 0.9)}, {"betas": (-0.1, 0.9)}]),
    (LOSSES, [{"reduction": "max"}, {"label_smoothing": -0.1}]),
    (ATTENTION, [{"softcap": -1.0}, {"window_size": (0, -2)}, named(q=(2, 3, 0), k=(2, 5, 0))]),
    (ATTENTION, [{"enable_gqa": True, "q": ones(3, 3, 4)}, {"enable_gqa": True, "q": ones(3, 4)}]),
    (ATTENTION, [{"cu_seqlens_k": CUTS}, {"cu_seqlens_q": CUTS, "kv_len": 1}, {"cu_seqlens_q": CUTS, "q_offset": 1}]),
    (["masked_diffusion_scores"], [{"class_temperature": -1}, {"position_noise": None}]),
]
BAD_OPTIONS = [
    pytest.param(name, change, id=f"{name} {' '.join(change)}")
    for names, changes in RULES
    for name in names
    for change in changes
    if set(change) <= set(inspect.signature(getattr(bg, name)).parameters)
]


def tensors_of(name):
    return {key: value for key, value in GOOD_CALLS[name].items() if isinstance(value, np.ndarray)}


def assert_refused(error, name, change):
    op = getattr(bg, name)
    op(**GOOD_CALLS[name])
    with pytest.raises(error, match=f"^{name}: "):
        op(**GOOD_CALLS[name] | change)
        pytest.fail(f"{name} took another {' and '.join(change)}")


@pytest.mark.parametrize(("name", "change"), BAD_OPTIONS)
def test_a_bad_option(name, change):
    assert_refused(ValueError, name, change)


@pytest.mark.parametrize("name", [name for name in GOOD_CALLS if len(tensors_of(name)) > 1 and name != "upfirdn2d"])
def test_each_tensor_must_fit_the_others(name):
    for key, value in tensors_of(name).items():
        assert_refused(ValueError, name, {key: np.ones([length + 3 for length in value.shape], value.dtype)})


@pytest.mark.parametrize("name", sorted(set(GOOD_CALLS) - {*SHUFFLES, "unfold", "interpolate", "max_pool2d"}))
def test_the_first_tensor_must_be_of_its_kind(name):
    key, value = next(iter(tensors_of(name).items()))
    assert_refused(TypeError, name, {key: value.astype("int32" if value.dtype.kind == "f" else "float32")})


@pytest.mark.parametrize(
    "name", ["relu", "sigmoid", "silu", "softplus", "leaky_relu", "elu", "gelu", "geglu", "swiglu"]
)
def test_an_activation_takes_floats(name):
    with pytest.raises(TypeError, match=f"^{name}: .*int64"):
        getattr(bg, name)(GRID.T)


def test_what_else_must_be_floats():
    assert_refused(TypeError, "interpolate", {"x": IMAGE["x"].astype("uint8"), "mode": "bilinear"})
    for name in ATTENTION:
        assert_refused(TypeError, name, {"attn_mask": ones(3, 5, dtype="int32")})


def test_a_deformable_convolution_takes_no_named_padding():
    assert_refused(TypeError, "deform_conv2d", {"padding": "valid"})


def test_geglu_needs_two_halves():
    with pytest.raises(ValueError, match=r"^geglu: .*\(2, 3\)"):
        bg.geglu(ones(2, 3))
