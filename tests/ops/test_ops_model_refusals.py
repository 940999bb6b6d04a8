"""The ops of language and image models refuse at the call, with their own name and what was wrong."""

import re

import numpy as np
import pytest

import brograph as bg


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


x, grid, images = ones(2, 3, 4), ones(2, 3, dtype="int64"), ones(2, 4, 3, 3)
square = [ones(4, 4)] * 4
block = {f"norm{number}_{part}": ones(4) for number in (1, 2) for part in ("weight", "bias")}
block |= {"conv1_weight": ones(4, 4, 3, 3), "conv2_weight": ones(4, 4, 3, 3), "num_groups": 2}

BAD_VALUES = [
    (bg.attention_weights, (x, ones(2, 3, 5)), {}, "(2, 3, 5)"),
    (bg.attention_weights, (x, ones(3, 3, 4)), {"enable_gqa": True}, "divide"),
    (bg.attention_weights, (x, x), {"softcap": 0}, "softcap"),
    (bg.attention_weights, (x, x), {"cu_seqlens_q": [0, 3], "kv_len": 1}, "kv_len"),
    (bg.multi_head_attention, (x, *square), {"num_heads": 3}, "q_weight"),
    (bg.multi_head_attention, (x, *square), {"num_heads": 0}, "num_heads"),
    (bg.multi_head_attention, (x, ones(4, 4), ones(3, 4), *square[2:]), {"num_heads": 2}, "k_weight"),
    (bg.multi_head_attention, (x, *square[:2], ones(3, 4), ones(4, 4)), {"num_heads": 2}, "v_weight"),
    (bg.multi_head_attention, (x, ones(4, 4), ones(6, 4), ones(6, 4), ones(4, 4)), {"num_heads": 2}, "divide"),
    (bg.multi_head_attention, (x, *square[:3], ones(4, 5)), {"num_heads": 2}, "out_weight"),
    (bg.multi_head_attention, (x, *square, ones(7)), {"num_heads": 2}, "attn_mask"),
    (bg.multi_head_attention, (ones(4), *square), {"num_heads": 2}, "2-d"),
    (bg.kv_cache_update, (x, ones(1, 1, 4), 0), {}, "(1, 1, 4)"),
    (bg.kv_cache_update, (ones(4), ones(4), 0), {}, "2-d"),
    (bg.kv_cache_update, (x, x, [0, 0]), {}, "offset"),
    (bg.rel_pos_bias_1d, (x, ones(2, 4)), {}, "3 queries"),
    (bg.rel_pos_bias_1d, (x, ones(5, 3)), {}, "features"),
    (bg.rel_pos_bias_1d, (x, ones(3, 5, 4)), {}, "broadcast"),
    (bg.rel_pos_bias_2d, (x, ones(2, 4), ones(5, 4)), {}, "odd"),
    (bg.rel_pos_bias_2d, (x, ones(3, 4), ones(3, 4)), {}, "2 x 2"),
    (bg.attention_moments, (ones(0, 3, 4),), {}, "empty"),
    (bg.attention_moments, (ones(3, 4),), {}, "3-d"),
    (bg.rope, (ones(3, 5),), {}, "got 5"),
    (bg.rope, (ones(4),), {}, "2-d"),
    (bg.rope, (x,), {"rotary_dim": 0}, "got 0"),
    (bg.rope, (x,), {"rotary_dim": 6}, "3 pairs"),
    (bg.rope, (x,), {"base": 0}, "base"),
    (bg.rope, (x,), {"rotary_dim": 4, "inv_freq": ones(2)}, "inv_freq"),
    (bg.rope, (x,), {"inv_freq": ones(1, 2)}, "1-d"),
    (bg.rope, (x, [1, 2]), {}, "offset"),
    (bg.apply_rope, (x, ones(3, 4), ones(3, 4)), {}, "4 pairs"),
    (bg.apply_rope, (x, ones(3, 2), ones(1, 2)), {}, "sin"),
    (bg.apply_rope, (x, ones(5, 2), ones(5, 2)), {}, "broadcast"),
    (bg.sample_logits, (ones(2, 0), 0), {}, "empty"),
    (bg.sample_logits, (x, 0), {"temperature": -1}, "-1"),
    (bg.sample_logits, (x, 0), {"temperature": np.nan}, "nan"),
    (bg.sample_logits, (x, 0), {"top_k": 0}, "top_k"),
    (bg.sample_logits, (x, 0), {"top_p": 1.5, "temperature": 0}, "1.5"),
    (bg.sample_logits, (x, 0), {"filter_order": "top_p_first"}, "top_p_first"),
    (bg.sample_logits, (x, [1, 2]), {}, "key"),
    (bg.masked_diffusion_scores, (x, grid, 4), {}, "mask_id"),
    (bg.masked_diffusion_scores, (x, grid, -1), {}, "mask_id"),
    (bg.masked_diffusion_scores, (x, grid.T, 0), {}, "tokens"),
    (bg.masked_diffusion_scores, (x, grid, 0), {"guidance_scale": 1}, "uncond_logits"),
    (bg.masked_diffusion_scores, (x, grid, 0), {"class_temperature": 1}, "class_noise"),
    (bg.masked_diffusion_scores, (x, grid, 0), {"position_temperature": 1, "position_noise": x}, "position_noise"),
    (bg.masked_diffusion_scores, (x, grid, 0), {"position_temperature": -1}, "negative"),
    (bg.masked_diffusion_scores, (x, grid, 0), {"class_top_k": 0}, "class_top_k"),
    (bg.masked_diffusion_commit, (grid, grid, x, 1), {}, "scores"),
    (bg.masked_diffusion_commit, (grid, grid, ones(2, 3), [1, 2]), {}, "count"),
    (bg.timestep_embedding, (x, 0), {}, "embedding_dim"),
    (bg.timestep_embedding, (x, 4), {"max_period": 0}, "max_period"),
    (bg.ddim_step, (x, x, 0.5, 0.6), {"noise": ones(4)}, "noise"),
    (bg.euler_step, (x, ones(4), 1, 0), {}, "eps"),
    (bg.euler_step, (x, x, ones(2), 0), {}, "sigma"),
    (bg.dpmpp_2m_step, (x, x, 2, 1), {"sigma_prev": 3}, "together"),
    (bg.resblock, (x,), block, "(N, C, H, W)"),
    (bg.resblock, (images, ones(1, 4)), block, "emb"),
    (bg.resblock, (images,), block | {"num_groups": 3}, "num_groups"),
    (bg.resblock, (images,), block | {"conv2_weight": ones(4, 4, 1, 1)}, "conv2_weight"),
    (bg.resblock, (images,), block | {"skip_bias": ones(4)}, "skip_weight"),
    (bg.resblock, (ones(2, 2, 3, 3),), block | {"conv1_weight": ones(4, 2, 3, 3)}, "skip_weight"),
    (bg.bias_act, (x, ones(4)), {}, "bias"),
    (bg.bias_act, (x,), {"activation": "relu"}, "'relu'"),
    (bg.bias_act, (x,), {"clamp": -1}, "clamp"),
    (bg.upfirdn2d, (x, ones(2)), {"up": 0}, "up"),
    (bg.upfirdn2d, (x, ones(2)), {"padding": (1,)}, "padding"),
    (bg.upfirdn2d, (x, ones(4)), {}, "does not fit"),
    (bg.upfirdn2d, (x, ones(0)), {}, "kernel"),
    (bg.modulated_conv2d, (images, ones(5, 4, 1, 1), ones(1, 4)), {}, "styles"),
    (bg.modulated_conv2d, (images, ones(5, 3, 1, 1), ones(2, 4)), {}, "channels"),
]
BAD_TYPES = [
    (bg.attention_weights, (x, x.astype("float16")), {}, "float16"),
    (bg.multi_head_attention, (x, *square), {"num_heads": 2, "context": x.astype("float64")}, "float64"),
    (bg.kv_cache_update, (x, x.astype("float16"), 0), {}, "float16"),
    (bg.kv_cache_update, (x, x, 0.0), {}, "offset"),
    (bg.rel_pos_bias_1d, (x, ones(5, 4, dtype="float64")), {}, "float64"),
    (bg.rope, (grid,), {}, "int64"),
    (bg.rope, (x, 1.5), {}, "offset"),
    (bg.rope, (x,), {"inv_freq": ones(2, dtype="float16")}, "float16"),
    (bg.apply_rope, (x, ones(2, dtype="float16"), ones(2)), {}, "float16"),
    (bg.sample_logits, (grid, 0), {}, "int64"),
    (bg.sample_logits, (x, 0), {"top_k": 2.0}, "top_k"),
    (bg.masked_diffusion_scores, (x, grid.astype("int8"), 0), {}, "int8"),
    (bg.masked_diffusion_commit, (grid, grid.astype("int32"), ones(2, 3), 1), {}, "int32"),
    (bg.timestep_embedding, (x > 0, 4), {}, "bool"),
    (bg.euler_step, (grid, grid, 1, 0), {}, "int64"),
]
CASES = [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES]


@pytest.mark.parametrize(("error", "op", "arguments", "options", "shown"), CASES, ids=[c[1].__name__ for c in CASES])
def test_refusal(error, op, arguments, options, shown):
    with pytest.raises(error, match=f"^{op.__name__}: .*{re.escape(shown)}"):
        op(*arguments, **options)
