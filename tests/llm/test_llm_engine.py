"""Generations that run together: shared steps, shared prefixes, memory, and the sampler."""

import concurrent.futures
import itertools
import random

import numpy as np
import pytest
from gguf_models import TOKENS, random_weights, reference_logits, with_experts, write_model

import brograph as bg
from brograph import llm
from brograph.llm.engine import scheduler
from brograph.llm.engine.cache import Cache
from brograph.llm.engine.sampler import Sampler, Sampling

WEIGHTS, CONTEXT, PAGE = random_weights(), 200, 8
RANDOM = np.random.default_rng(1)


def prompt(length):
    return RANDOM.integers(0, 256, length).tolist()


def logits_after(ids):
    return reference_logits(WEIGHTS, ids, window=CONTEXT)


def assert_greedy(ids, made):
    rows = logits_after(ids + made)[len(ids) - 1 : -1]
    assert made and np.all(rows[range(len(made)), made] > rows.max(-1) - 1e-4)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    file = write_model(tmp_path_factory.mktemp("llm") / "m.gguf", WEIGHTS, changes={"llama.context_length": CONTEXT})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "PAGE_LENGTH", PAGE)
        return llm.load(file, parallel=4)


@pytest.fixture
def model(loaded, monkeypatch):
    """With an empty cache, and no work counted."""
    monkeypatch.setattr(scheduler, "PROMPT_CHUNK", 16)
    loaded._scheduler._cache, loaded._scheduler.steps, loaded._scheduler.tokens_read = None, 0, 0
    return loaded


def generate(model, ids, count, **options):
    return model.generate_ids(ids, max_tokens=count, stop=(), **options)


def test_interleaved_generations_share_steps_and_read_nothing_twice(model):
    prompts = [prompt(length) for length in (5, 30, 11, 16)]
    made = np.transpose(list(zip(*(generate(model, ids, 40) for ids in prompts), strict=True))).tolist()
    for ids, tokens in zip(prompts, made, strict=True):
        assert_greedy(ids, tokens)
    assert model._scheduler.tokens_read == sum(map(len, prompts)) + 4 * 39
    assert model._scheduler.steps < 50


@pytest.mark.parametrize("threads", [1, 12])
def test_more_generations_than_places(model, threads):
    shared = prompt(21)
    prompts = [shared[: 2 * number] + prompt(1 + number) for number in range(12)]
    generations = [generate(model, ids, 170) for ids in prompts]
    if threads == 1:
        made = np.transpose([[next(each) for each in generations] for _ in range(160)]).tolist()
    else:
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            made = list(pool.map(list, generations))
    for ids, tokens in zip(prompts, made, strict=True):
        assert_greedy(ids, tokens)


def test_the_tenth_turn_reads_only_what_follows_the_longest_cached_prefix(model):
    history, cached = [], 0
    for turn in range(10):
        history += prompt(7)
        before, answer = model._scheduler.tokens_read, generate(model, history, 9)
        made = list(answer)
        assert_greedy(history, made)
        assert answer.usage == (len(history), cached, 9)
        assert model._scheduler.tokens_read - before == len(history) - cached + 8
        # A template may leave out the end of an answer. Its last token was never read.
        kept = made[: 9 if turn % 2 else 5]
        history, cached = [*history, *kept, (made[5] + 1) % 256], len(history) + min(len(kept), 8)


def test_a_prefix_is_shared_with_a_generation_that_goes_on(model):
    first = prompt(2 * PAGE + 3)
    running = generate(model, first, 30)
    start, second = next(running), [*first[:-1], (first[-1] + 1) % 256, 7]
    other = generate(model, second, 30)
    assert_greedy(second, list(other))
    assert other.usage.cached_tokens == len(first) - 1
    assert_greedy(first, [start, *running])


def test_memory_follows_the_tokens_in_use(model):
    list(generate(model, prompt(10), 5))
    assert model._scheduler._cache.touched == 2
    for _ in range(60):
        next(generate(model, prompt(20), 100))
    list(generate(model, prompt(3), 1))
    assert len(model._scheduler._requests) == 1
    assert model._scheduler._cache.touched <= CONTEXT // PAGE + 10


def test_a_closed_generation_frees_its_place_and_one_that_is_not_read_holds_nobody_up(model):
    waiting = [generate(model, prompt(4), 100) for _ in range(6)]
    for each in waiting:
        next(each)
    waiting[0].close()
    assert (list(waiting[0]), waiting[0].finish_reason) == ([], "cancelled")
    ids = prompt(5)
    assert_greedy(ids, list(generate(model, ids, 50)))
    assert len(model._scheduler._requests) == 6
    assert model._scheduler.tokens_read <= 6 * (4 + 4) + 5 + 49


def test_an_interrupted_step_leaves_the_others_right(model, monkeypatch):
    ids = prompt(20)
    waiting = generate(model, ids, 12)
    first, (network, _) = next(waiting), model._scheduler._compiled
    program = network.program

    def interrupted(*inputs):
        program(*inputs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(network, "program", interrupted)
        next(generate(model, prompt(3), 5))
    assert_greedy(ids, [first, *waiting])


def test_a_large_cache_is_written_and_copied_in_place(tmp_path):
    model = llm.load(write_model(tmp_path / "m.gguf", WEIGHTS, changes={"llama.context_length": 4096}))
    ids = prompt(20)
    list(generate(model, ids, 2))
    network, _ = model._scheduler._compiled
    memory = [pool._tensor._value for pool in network._pools]
    assert_greedy(ids[:9], list(generate(model, ids[:9], 5)))
    assert all(pool._tensor._value is each for pool, each in zip(network._pools, memory, strict=True))
    for program in (network.program, network._copier):
        assert program.parts.runnable.executable.code.builder.arena_bytes < memory[0].nbytes


def test_pages_hold_what_the_cache_says():
    chance, pages, running = random.Random(0), {}, []

    def copy(source, page, count):
        pages[page] = pages[source][:count]

    cache = Cache(4 * 7, 4, 5, copy)
    for _ in range(3000):
        if len(running) == 3:
            cache.release(running.pop(chance.randrange(3))[0])
        tokens = chance.choices([0, 0, 0, 1], k=chance.randrange(1, 20))
        running.append((cache.longest_prefix(tokens[:-1], 0), tokens))
        held, tokens = chance.choice(running)
        more = [*tokens[held.length :], 1][: chance.randrange(1, 24 - held.length) if held.length < 23 else 0]
        tokens[held.length : held.length + len(more)] = more
        cache.reserve(held, len(more))
        for place in range(held.length, held.length + len(more)):
            number = held.pages[place // 4].number
            # A key depends on every token before it.
            pages[number] = [*pages.get(number, [])[: place % 4], tokens[: place + 1]]
        cache.record(held, more)
        for held, tokens in running:
            stored = [pages[held.pages[place // 4].number][place % 4] for place in range(held.length)]
            assert stored == [tokens[: place + 1] for place in range(held.length)]


def test_no_setting_compiles_anything(model):
    list(generate(model, [1], 1))
    before = bg.stats()
    settings = [{"top_p": 0.3}, {"top_k": 7}, {"min_p": 0.1, "top_k": 200}, {"frequency_penalty": 1, "logprobs": 3}]
    settings += [{"logit_bias": {4: 2}, "repetition_penalty": 1.2}, {"response_format": {"type": "json_object"}}]
    for options in settings:
        assert list(generate(model, [1, 2], 3, temperature=0.7, **options))
    assert (bg.stats().traces, bg.stats().kernels_compiled) == (before.traces, before.kernels_compiled)


def test_a_seed_gives_the_same_tokens_beside_any_neighbour(model):
    ids, options = prompt(9), {"temperature": 1.0, "seed": 5, "top_p": 0.9}
    others = [generate(model, prompt(4), 30, temperature=2) for _ in range(3)]
    beside = [turn[0] for turn in zip(generate(model, ids, 30, **options), *others, strict=True)]
    assert beside == list(generate(model, ids, 30, **options))


def test_penalties_biases_and_log_probabilities(model):
    ids, biases = prompt(6), {3: 1.5, 9: -np.inf}
    answer = generate(model, ids, 40, presence_penalty=0.4, frequency_penalty=-0.3, logit_bias=biases, logprobs=2)
    made = list(answer)
    assert len(answer.logprobs) == 40
    for number, (row, entry) in enumerate(zip(logits_after(ids + made)[5:], answer.logprobs, strict=False)):
        counts = np.bincount(made[:number], minlength=len(TOKENS))
        changed = row + 0.3 * counts - 0.4 * (counts > 0) + [biases.get(token, 0) for token in range(len(TOKENS))]
        exact = row - np.log(np.exp(row).sum())
        assert entry[:2] == (changed.argmax(), pytest.approx(exact[made[number]], abs=1e-4))
        assert entry.top == tuple((best, pytest.approx(exact[best], abs=1e-4)) for best in np.argsort(-row)[:2])


def test_draws_beyond_the_leading_tokens():
    sampler = Sampler(3000)
    for spread, top_k, top_p, min_p in itertools.product((0.5, 4), (None, 5, 700), (None, 0, 0.8), (None, 0.02)):
        logits = spread * RANDOM.standard_normal(3000, np.float32)
        order = np.argsort(-logits)[:top_k]
        weights = np.exp((logits[order].astype(np.float64) - logits.max()) / 0.9)
        is_kept = (weights.cumsum() - weights < (1 if top_p is None else top_p) * weights.sum()) | (weights == 1)
        mass = weights[is_kept & (weights >= (min_p or 0))].cumsum()
        for counter in range(12):
            token = sampler.choose(logits, Sampling(0.9, top_k, top_p, min_p, 7), [0] * counter, counter, None)
            with bg.options(eager=True):
                u = bg.random.uniform(7, (), counter=counter).item()
            assert (
                token in order[np.searchsorted(mass, (u + np.array([-1e-5, 1e-5])) * mass[-1]).clip(0, len(mass) - 1)]
            )


@pytest.mark.parametrize("has_experts", [False, True])
def test_logits_have_the_same_bits_however_the_tokens_are_read(tmp_path, monkeypatch, has_experts):
    """Or else a seed would give another text once its prompt is in the cache, since rounding magnifies a last bit."""
    changes = {
        "llama.context_length": 600,
        "llama.attention.sliding_window": 280,
        "llama.attention.sliding_window_pattern": 2,
    }
    changes |= (
        {"llama.expert_count": 4, "llama.expert_used_count": 2, "llama.feed_forward_length": 64} if has_experts else {}
    )
    file = write_model(tmp_path / "m.gguf", with_experts(WEIGHTS) if has_experts else WEIGHTS, changes=changes)
    model, ids = llm.load(file, quantize="q8_0" if has_experts else None), prompt(600)
    want = model.logits(ids).numpy()
    for chunk in (1, 3, 50):
        monkeypatch.setattr(scheduler, "PROMPT_CHUNK", chunk)
        np.testing.assert_array_equal(model.logits(ids), want)
