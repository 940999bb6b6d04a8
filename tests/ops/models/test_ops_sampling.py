import numpy as np
import pytest
from op_harness import assert_matches, draw, log_softmax, softmax

import brograph as bg
from brograph.ops.support.ranking import level_reaching

# A comparison of masses this close may go either way.
ROUNDING = 1e-6


def allowed_tokens(row, u, temperature=1.0, top_k=None, top_p=None, filter_order="top_k_first"):
    order = np.argsort(-row, kind="stable")[:top_k]
    mass = np.cumsum(softmax((row - row.max()) / temperature)[order])
    allowed = set()
    for nudge in (-ROUNDING, ROUNDING):
        kept = mass
        if top_p is not None and top_p < 1:
            kept = mass[: np.searchsorted(mass, (top_p + nudge) * (1 if filter_order == "joint" else mass[-1])) + 1]
        first, last = np.searchsorted(kept, (u + np.array([-ROUNDING, ROUNDING])) * kept[-1], side="right")
        allowed.update(token for token in order[first : min(last + 1, len(kept))] if row[token] > -np.inf)
    return allowed


def logits_of(vocabulary, dtype="float32"):
    """Rows that are smooth, peaked, full of ties and signed zeros, mostly banned, and best at the very end."""
    x = draw((5, 3, vocabulary), "float64")
    x[1] *= 20
    x[2] = np.round(x[2] / 2)
    x[3, :, 1:] = np.where(x[3, :, 1:] > 2.9, x[3, :, 1:] - 100, -np.inf)
    x[3, :, 0] -= 100
    x[4, :, -3:] = 9
    return x.astype(dtype)


def assert_drawn(tokens, logits, key, counter, **options):
    assert (tokens.shape, tokens.dtype) == (logits.shape[:-1], bg.int64)
    with bg.options(eager=True):
        draws = bg.random.uniform(key, tokens.shape, counter=counter).numpy()
    for at in np.ndindex(tokens.shape):
        assert tokens.numpy()[at] in allowed_tokens(logits[at].astype(float), float(draws[at]), **options), at


OPTIONS = [
    {},
    {"temperature": 0.7, "top_p": 0.8},
    {"top_p": 0.0},
    {"top_k": 5, "temperature": 3.0},
    {"top_k": 4, "top_p": 0.6},
    {"top_k": 4, "top_p": 0.004, "filter_order": "joint"},
    {"top_k": 900, "top_p": 1.0},
    {"temperature": 1e-60},
]


@pytest.mark.parametrize("options", OPTIONS, ids=" ".join)
def test_sampling(options, eager):
    for vocabulary, dtype in [
        (1, "float32"),
        (37, "float16"),
        (1283, "bfloat16"),
        (1344, "float64"),
        (2051, "float32"),
    ]:
        logits = logits_of(vocabulary, dtype)
        assert_drawn(bg.sample_logits(logits, 5, counter=9, **options), logits, 5, 9, **options)
    assert bg.sample_logits(draw((0, 2051)), 0, **options).numpy().shape == (0,)


@pytest.mark.parametrize(("vocabulary", "options"), [(2051, OPTIONS[1]), (2051, OPTIONS[4]), ("v", OPTIONS[0])])
def test_compiled_sampling(vocabulary, options):
    specs = bg.Spec(("rows", 3, vocabulary), "float32"), bg.Spec((), "int64")
    program = bg.compile(lambda logits, counter: bg.sample_logits(logits, 1, counter=counter, **options), *specs)
    for counter, length in enumerate([2051] * 3 if vocabulary == 2051 else [1, 64, 1283]):
        logits = logits_of(length)
        assert_drawn(program(logits, np.array(counter * 15)), logits, 1, counter * 15, **options)
        assert program(logits[:0], np.array(0)).shape == (0, 3)
        logits[0, 0], logits[0, 1], logits[0, 2, 0], logits[1, 0, -1] = np.nan, -np.inf, np.inf, np.nan
        broken = program(logits, np.array(0)).numpy()
        assert ((broken >= 0) & (broken < length)).all()


@pytest.mark.parametrize("vocabulary", [8, 2048])
def test_top_p_stops_exactly_at_its_mass(vocabulary, eager):
    tokens = bg.sample_logits(np.zeros((50, vocabulary), "float32"), 3, top_p=0.5)
    assert_matches(tokens, (bg.random.uniform(3, 50).numpy() * (vocabulary // 2)).astype(int), "int64")


def test_greedy_takes_the_first_of_equals():
    logits = logits_of(2051)
    assert_matches(bg.sample_logits(logits, 0, temperature=0, top_k=3), logits.argmax(-1), "int64")


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.9}], ids=" ".join)
def test_a_long_row_is_never_ranked_whole(options):
    kernels = bg.dump(bg.sample_logits(draw((50257,)), 0, **options), "kernels")
    assert kernels.count("top_positions(") == kernels.count("k=40,") == (3 if "top_k" in options else 0)


def gumbel(u):
    return -np.log(-np.log(u.astype(float) + 1e-10) + 1e-10)


@pytest.mark.parametrize(("guidance", "temperature", "top_k"), [(0.0, 0.0, None), (1.5, 2.0, 3), (0.0, 0.5, 99)])
def test_masked_diffusion_scores(guidance, temperature, top_k):
    logits, unguided = np.round(draw((2, 3, 5, 11))), draw((2, 3, 5, 11), seed=1)
    tokens = draw((2, 3, 5), "int32", 3, 5)
    class_noise, position_noise = (draw(each.shape, low=0, high=1, seed=2) for each in (logits, tokens))
    lp = log_softmax(logits.astype(float))
    lp = log_softmax(lp + guidance * (lp - log_softmax(unguided.astype(float))))
    lp[..., 4] = -np.inf
    ranks, scores = lp, lp.max(-1) - 0.25 * np.arange(3)[:, None]
    if temperature:
        ranks, scores = lp / temperature + gumbel(class_noise), scores / temperature + gumbel(position_noise)
        np.put_along_axis(ranks, np.argsort(-lp, kind="stable")[..., top_k:], -np.inf, -1)
    options = {"uncond_logits": unguided, "guidance_scale": guidance, "layer_penalty": 0.25, "class_top_k": top_k}
    options |= {"class_temperature": temperature, "class_noise": class_noise}
    options |= {"position_temperature": temperature, "position_noise": position_noise}
    specs = bg.Spec(("batch", 3, "frames", 11), "float32"), bg.Spec(("batch", 3, "frames"), "int32")
    program = bg.compile(lambda logits, tokens: bg.masked_diffusion_scores(logits, tokens, 4, **options), *specs)
    pred, found, confidence = program(logits, tokens)
    assert_matches(pred, ranks.argmax(-1), "int32")
    assert_matches(found, np.where(tokens == 4, scores, -np.inf), "float32")
    assert_matches(confidence, lp.max(-1), "float32")


def test_masked_diffusion_commit():
    grids = [bg.Spec((4, 3, "frames"), dtype) for dtype in ("int64", "int64", "float32")]
    program = bg.compile(bg.masked_diffusion_commit, *grids, bg.Spec((4,), "int32"))
    counts = np.int32([-1, 1, 6, 99])
    for frames in (0, 1, 7):
        tokens, pred = draw((4, 3, frames), "int64"), draw((4, 3, frames), "int64", 5, 9)
        scores = np.where(draw(tokens.shape, "bool"), np.round(draw(tokens.shape, seed=1)), -np.inf)
        ranks = np.argsort(np.argsort(-scores.reshape(4, -1), kind="stable")).reshape(scores.shape)
        expected = (ranks < counts[:, None, None]) & (scores > -np.inf)
        committed, chosen = program(tokens, pred, scores, counts)
        assert_matches(chosen, expected, "bool")
        assert_matches(committed, np.where(expected, pred, tokens), "int64")


def test_a_search_that_falls_short_ends_on_a_token_that_is_not_banned(eager):
    rows, weights = (bg.asarray(each)._node for each in ([2.0, -np.inf, 1.0, 1.0], [1.0, 0.0, 0.5, 0.5]))
    level = level_reaching(rows, weights, lambda mass: mass > 2)
    assert_matches(bg.Tensor(level.members), [False, False, True, True], "bool")
