"""As `size_cases`, for the ops of whole models. Most references are those of each family's own tests."""

import functools

import gguf
import image_references as images
import numpy as np
from op_harness import draw, log_softmax, softmax
from size_cases import POSITIVE, Operand, X, case, replaced, standardized, then
from test_ops_decoding import rope, turned
from test_ops_elementwise import sigmoid
from test_ops_generative import ddim, dpmpp, upfirdn
from test_ops_optim import split_mix
from test_ops_random import normal, philox, uniforms
from test_ops_recurrent import numpy_delta_rule, numpy_lstm

import brograph as bg


def by_sample(reference, batched=1, **options):
    """Adds a sample to the first `batched` operands and drops its results, so that `reference` sees no empty batch."""

    def wrapped(*operands):
        grown = [np.concat([each, np.ones((1, *each.shape[1:]))]) for each in operands[:batched]]
        result = reference(*grown, *operands[batched:], **options)
        return tuple(each[:-1] for each in result) if isinstance(result, tuple) else result[:-1]

    return wrapped


def on_images(name, reference, *operands, batched=1, **options):
    """The reference takes the op's options. An image may not be empty, though a batch may."""
    return case(name, by_sample(reference, batched, **options), *operands, never_empty="m", **options)


def grid_sample(x, grid):
    """Each pixel counts by how near it is to the point."""
    sides = zip(np.moveaxis(grid, -1, 0), x.shape[:1:-1], strict=True)
    across, down = (np.maximum(1 - abs(((at[..., None] + 1) * n - 1) / 2 - np.arange(n)), 0) for at, n in sides)
    return np.einsum("nchw,nijh,nijw->ncij", x, down, across)


def causal_conv1d(x, weight):
    line = np.pad(x, [(0, 0), (0, 0), (2, 0)])
    return images.conv(line, weight), line[..., -2:]


def unfold(x, kernel_size):
    patches = np.lib.stride_tricks.sliding_window_view(x, (kernel_size, kernel_size), (2, 3))
    return patches.transpose(0, 1, 4, 5, 2, 3).reshape(len(x), x.shape[1] * kernel_size**2, -1)


def shuffled(x):
    n, channels, height, width = x.shape
    blocks = x.reshape(n, channels // 9, 3, 3, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(n, channels // 9, 3 * height, 3 * width)


def convex_upsample(x, logits):
    neighbours = unfold(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"), 3).reshape(*x.shape[:2], 9, *x.shape[2:])
    return (neighbours * softmax(logits, 1)[:, None]).sum(2)


def modulated_conv2d(x, styles, weight):
    scaled = weight * styles[:, None, :, None, None]
    scaled /= np.sqrt((scaled**2).sum((2, 3, 4), keepdims=True) + 1e-8)
    return np.concat([images.conv(sample[None], own) for sample, own in zip(x, scaled, strict=True)])


BLOCK = {f"norm{number}_{part}": draw((3,), seed=number) / 3 for number in (1, 2) for part in ("weight", "bias")}
BLOCK |= {f"conv{number}_weight": draw((3, 3, 3, 3), seed=number) / 9 for number in (1, 2)}


def resblock(x):
    h = x
    for number in (1, 2):
        weight, bias = (BLOCK[f"norm{number}_{part}"][:, None, None] for part in ("weight", "bias"))
        h = standardized(h, (1, 2, 3)) * weight + bias
        h = images.conv(h * sigmoid(h), BLOCK[f"conv{number}_weight"], padding=1)
    return x + h


LINE, IMAGE, FILTERS = ("n", 3, "m"), ("n", 3, 7, "m"), (5, 3, 3, 3)
IMAGES = [
    on_images("conv1d", images.conv, LINE, FILTERS[:3], stride=2),
    on_images("conv2d", images.conv, IMAGE, FILTERS, (5,), padding=1),
    on_images("conv3d", images.conv, ("n", 3, 3, 5, "m"), (*FILTERS, 3), stride=(1, 2, 1)),
    on_images("conv_transpose1d", images.conv_transpose, LINE, (3, 5, 3), stride=2),
    on_images("conv_transpose2d", images.conv_transpose, IMAGE, (3, 5, 3, 3), stride=2, padding=1),
    on_images("conv_transpose3d", images.conv_transpose, ("n", 3, 2, 3, "m"), (3, 5, 2, 3, 3), stride=2, padding=1),
    on_images("grid_sample", grid_sample, ("n", 3, 7, "m"), ("n", 4, "m", 2), batched=2),
    on_images("causal_conv1d", causal_conv1d, LINE, FILTERS[:3]),
    on_images(
        "deform_conv2d", images.deform_conv2d, ("n", 1, 1, "m"), ("n", 18, 1, "m"), (5, 1, 3, 3), batched=2, padding=1
    ),
    on_images("unfold", unfold, IMAGE, kernel_size=3),
    case(
        "max_pool2d",
        by_sample(images.max_pool2d, kernel_size=3),
        IMAGE,
        kernel_size=3,
        return_indices=True,
        never_empty="m",
    ),
    on_images("avg_pool2d", images.avg_pool2d, IMAGE, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    on_images("adaptive_avg_pool2d", images.adaptive_avg_pool2d, IMAGE, output_size=3),
    on_images("interpolate", images.interpolate, IMAGE, size=(5, 9), mode="bilinear"),
    on_images("convex_upsample", convex_upsample, IMAGE, ("n", 9, 7, "m"), batched=2),
    on_images("upfirdn2d", upfirdn, IMAGE, (3,), up=(1, 2), down=(2, 1)),
    case("pad", lambda x: np.pad(x, [(1, 0), (2, 3)], constant_values=7), X, call=then((2, 3, 1, 0)), value=7),
    case("pixel_shuffle", shuffled, ("n", 9, 3, "m"), call=then(3), never_empty="m"),
    case(
        "pixel_unshuffle",
        lambda x: x,
        ("n", 9, 3, "m"),
        call=lambda op, x: op(bg.pixel_shuffle(x, 3), 3),
        never_empty="m",
    ),
    case("resblock", by_sample(resblock), IMAGE, num_groups=1, never_empty="m", **BLOCK),
    case(
        "modulated_conv2d",
        by_sample(modulated_conv2d, 2),
        *(IMAGE, ("n", 3), FILTERS),
        call=lambda op, x, styles, weight: op(x, weight, styles),
        never_empty="m",
    ),
    case("bias_act", lambda x, bias: np.clip(x + bias, -1, 1), X, ("m",), clamp=1),
]


def weights(q, k):
    return softmax(q @ k.mT / q.shape[-1] ** 0.5)


def multi_head_attention(x, context, wq, wk, wv, wo):
    q, k, v = (each.reshape(len(each), 3, 3).swapaxes(0, 1) for each in (x @ wq.T, context @ wk.T, context @ wv.T))
    return (weights(q, k) @ v).swapaxes(0, 1).reshape(len(x), 9) @ wo.T


def rel_pos_bias_1d(q, table):
    i, j = np.ogrid[:3, : table.shape[1] - 2]
    return np.einsum("nid,nijd->nij", q, table[:, 2 - i + j])


def rel_pos_bias_2d(q, by_row, by_column):
    y, x = np.divmod(np.arange(15), 5)
    return np.einsum("nid,ijd->nij", q, by_row[y[:, None] - y + 2] + by_column[x[:, None] - x + 4])


def attention_moments(attn):
    mass = attn.sum((0, 1))
    return mass, np.einsum("yxk,cyx->kc", attn, np.indices(attn.shape[:2])) / mass[:, None]


def sample_logits(logits):
    order = np.argsort(-logits)
    mass = np.take_along_axis(softmax(logits), order, 1).cumsum(1)
    return order[np.arange(len(order)), (mass <= uniforms(5, 0, len(logits))[:, None]).sum(1)]


def masked_diffusion_scores(logits, tokens):
    lp = replaced(log_softmax(logits), np.s_[..., 1], -np.inf)
    return lp.argmax(-1), np.where(tokens == 1, lp.max(-1), -np.inf), lp.max(-1)


def masked_diffusion_commit(tokens, pred, scores):
    chosen = np.argsort(np.argsort(-scores, None)).reshape(scores.shape) < 3
    return np.where(chosen, pred, tokens), chosen


def delta_rule(q, k, v, g, beta):
    return numpy_delta_rule(q, k, v, g, beta, np.zeros((len(q), 3, 5)))


QUERIES, KEYS, TOKENS = (3, "n", 5), (3, "m", 5), Operand(X, "int64", 0, 4)
SEQUENCES = [
    case("scaled_dot_product_attention", lambda q, k, v: weights(q, k) @ v, QUERIES, KEYS, (3, "m", 7)),
    case("attention_weights", weights, QUERIES, KEYS),
    case(
        "multi_head_attention",
        multi_head_attention,
        *(("n", 5), ("m", 7), (9, 5), (9, 7), (9, 7), (5, 9)),
        call=lambda op, x, context, *matrices: op(x, *matrices, num_heads=3, context=context),
    ),
    case(
        "kv_cache_update",
        lambda cache, new: replaced(cache, np.s_[:, 1 : 1 + new.shape[1]], new),
        ("n", 23, 5),
        (*X, 5),
        call=then(1),
    ),
    case("rel_pos_bias_1d", rel_pos_bias_1d, ("n", 3, 5), (*X, 5), never_empty="m"),
    case("rel_pos_bias_2d", rel_pos_bias_2d, ("n", 15, "m"), (5, "m"), (9, "m")),
    case("attention_moments", attention_moments, Operand((3, "m", "n"), low=0), never_empty="m"),
    case("rope", functools.partial(rope, offset=3, rotary_dim=6), (*X, 7), offset=3, rotary_dim=6),
    case("apply_rope", turned, (*X, 7), ("m", 3), ("m", 3)),
    case("sample_logits", sample_logits, X, call=then(5), never_empty="m"),
    case("masked_diffusion_scores", masked_diffusion_scores, (*X, 5), TOKENS, call=then(1)),
    case("masked_diffusion_commit", masked_diffusion_commit, TOKENS, TOKENS, X, call=then(3)),
    case("lstm", numpy_lstm, ("m", "n", 3), (20, 3), (20, 5), (20,), (20,), ("n", 5), ("n", 5)),
    case("gated_delta_rule", delta_rule, (*X, 3), (*X, 3), (*X, 5), Operand(X, high=0), Operand(X, low=0)),
]


def timestep_embedding(t):
    angles = t[..., None] * 10000 ** -(np.arange(3) / 3)
    return np.concat([np.cos(angles), np.sin(angles), 0 * angles[..., :1]], -1)


def adam_step(param, grad, m, v):
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
    return param - 0.5 * m / (1 - 0.9**3) / (np.sqrt(v / (1 - 0.999**3)) + 1e-8), m, v


def xavier_uniform(x):
    tops = np.reshape([split_mix(5, i) >> 40 for i in range(x.size)], x.shape)
    return (tops / 2**23 - 1) * np.sqrt(6 / max(sum(x.shape), 1))


def truncated_normal(x):
    attempts = ((normal(5, i + attempt * x.size) for attempt in range(64)) for i in range(x.size))
    return np.reshape([next(z for z in draws if -1 <= z <= 1) for draws in attempts], x.shape)


def words(count):
    return np.array([low | high << 32 for low, high, *_ in (philox(5, i) for i in range(count))], np.uint64)


def drawn(*arguments):
    return lambda op, x: op(5, *arguments, x.shape)


STEPS = [
    case("timestep_embedding", timestep_embedding, X, call=then(7)),
    case("euler_step", lambda x, eps: x - 1.5 * eps, X, X, call=then(2.0, 0.5)),
    case(
        "ddim_step",
        lambda *tensors: ddim(*tensors, 0.25, 0.5),
        *(X, X, X),
        call=lambda op, x, eps, noise: op(x, eps, 0.25, 0.5, sigma=0.5, noise=noise),
    ),
    case(
        "dpmpp_2m_step",
        lambda *tensors: dpmpp(*tensors, 3, 2, 1),
        *(X, X, X),
        call=lambda op, x, eps, previous: op(x, eps, 2, 1, denoised_prev=previous, sigma_prev=3),
    ),
    case("sgd_step", lambda p, grad, v: (p - (v / 2 + grad) / 4, v / 2 + grad), X, X, X, lr=0.25, momentum=0.5),
    case("adam_step", adam_step, X, X, X, POSITIVE, call=then(3), lr=0.5),
    case("xavier_uniform", xavier_uniform, X, call=drawn()),
    case("random.fresh_key", np.ones_like, X, call=lambda op, x: x * 0 + (bg.random.uniform(op(), x.shape) < 1)),
    case("random.uniform", lambda x: uniforms(5, 0, x.size).reshape(x.shape), X, call=drawn()),
    case("random.normal", lambda x: np.reshape([normal(5, i) for i in range(x.size)], x.shape), X, call=drawn()),
    case("random.bernoulli", lambda x: uniforms(5, 0, x.size).reshape(x.shape) < 0.25, X, call=drawn(0.25)),
    case(
        "random.randint",
        lambda x: (words(x.size) % 7).astype(np.int64).reshape(x.shape) - 2,
        X,
        call=lambda op, x: op(5, x.shape, -2, 5),
    ),
    case("random.permutation", lambda x: x[np.argsort(words(len(x)))], X, call=lambda op, x: op(5, x)),
    case("random.truncated_normal", truncated_normal, X, call=drawn(-1, 1)),
]


def q8_0_bytes(w):
    rows = [gguf.quantize(row.astype(np.float32), gguf.GGMLQuantizationType.Q8_0) for row in w.reshape(-1, 96)]
    return np.array(rows, np.uint8).reshape(*w.shape[:-1], 102)


def row_codes(w):
    scales = np.abs(w).max(1, initial=0) / 127
    return np.rint(w / scales[:, None]).astype(np.int8), scales


def scaled_rows(codes, scales):
    return codes * scales[:, None]


CODES, BYTES = (Operand(X, "int8", -128, 127), ("n",)), Operand((*X, 102), "uint8", 0, 255)
on_weights = functools.partial(case, realizes=True)
QUANTIZED = [
    on_weights("quantize", q8_0_bytes, (*X, 96), call=lambda op, w: bg.to_blocks(op(w, "q8_0"))),
    on_weights(
        "to_blocks", lambda raw: raw, BYTES, call=lambda op, raw: op(bg.from_blocks(raw, "q8_0", (*raw.shape[:2], 96)))
    ),
    on_weights(
        "from_blocks", lambda raw: raw, BYTES, call=lambda op, raw: bg.to_blocks(op(raw, "q8_0", (*raw.shape[:2], 96)))
    ),
    on_weights("to_codes", row_codes, X, call=lambda op, w: op(bg.quantize(w, "int8"))),
    on_weights("from_codes", scaled_rows, *CODES, call=lambda op, *parts: bg.dequantize(op(*parts, "int8"))),
    on_weights("dequantize", scaled_rows, *CODES, call=lambda op, *parts: op(bg.from_codes(*parts, "int8"))),
]

CASES = [*IMAGES, *SEQUENCES, *STEPS, *QUANTIZED]
