"""Language models against llama.cpp, on the same GGUF files. `benchmarks/gguf_models.py` says how to get them.

Both sides round activations to 8 bits, take token ids, and give the likeliest next token. The text repeats, so that
the model is sure of each token and the sides can be required to agree exactly.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import gguf_models
from benchmarks.row import OURS, Row, Run, Setup, Work

CONTEXT, PROMPT, DECODED = 2048, 128, 8
# Few different tokens would reach only some of the experts.
PERIODS = {gguf_models.GRANITE: 41}

Feed = Callable[[list[int], int], int]
"""Reads tokens that follow so many in the cache, and gives the next."""


def repeating(period: int) -> list[int]:
    return [1000 + number % period for number in range(CONTEXT)]


def _brograph(file: Path, threads: int) -> Feed:
    from brograph import llm
    from brograph.llm.engine.cache import Held, Page
    from brograph.llm.engine.network import Network
    from brograph.llm.engine.scheduler import PAGE_LENGTH

    # What each step of a generation calls. Unlike that, it can go back to a position.
    pages = [Page(number, None) for number in range(CONTEXT // PAGE_LENGTH)]
    network = Network(llm.load(file)._decoder, len(pages), PAGE_LENGTH, int8_activations=True)
    return lambda ids, position: network.read([ids], [Held(0, pages, position)], [len(ids) - 1])[1][0]


def _llama_cpp(file: Path, threads: int) -> Feed:
    import llama_cpp

    model = llama_cpp.Llama(
        str(file), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )
    vocabulary = model.n_vocab()

    def feed(ids: list[int], position: int) -> int:
        model.n_tokens = position
        model.eval(ids)
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (vocabulary,)).argmax())

    return feed


def _prefill(side: Callable[[Path, int], Feed], file: Path, text: list[int], threads: int) -> Run:
    feed = side(file, threads)
    return lambda: feed(text[:PROMPT], 0)


def _decode(known: int, side: Callable[[Path, int], Feed], file: Path, text: list[int], threads: int) -> Run:
    feed = side(file, threads)
    feed(text[:known], 0)
    return lambda: [feed([text[position]], position) for position in range(known, known + DECODED)]


def _sides(task: Callable[..., Run], model: str, kind: str) -> dict[str, Setup]:
    file, text = gguf_models.model_file(kind, model), repeating(PERIODS.get(model, 7))
    return {OURS: partial(task, _brograph, file, text), "llama.cpp": partial(task, _llama_cpp, file, text)}


def _rows(name: str, model: str, kind: str, weight_bytes: int, prefill_goal: float, decode_goal: float) -> list[Row]:
    # Integer products have no limit, and each decoded token reads every weight that it uses.
    work = Work(flops=0, weight_bytes=DECODED * weight_bytes)
    early, late = (partial(_sides, partial(_decode, known), model, kind) for known in (PROMPT, 2000))
    return [
        Row(f"llm/{name}/prefill-{PROMPT}", partial(_sides, _prefill, model, kind), prefill_goal),
        Row(f"llm/{name}/decode-{DECODED}", early, decode_goal, work=work),
        Row(f"llm/{name}/decode-{DECODED}-at-2000", late, work=work),
    ]


ROWS = [
    *_rows("smollm2-q8_0", gguf_models.SMOLLM2, "Q8_0", 143_000_000, 2.5, 2),
    *_rows("smollm2-q4_k_m", gguf_models.SMOLLM2, "Q4_K_M", 103_700_000, 2.5, 2),
    *_rows("random-1b-q4_k", gguf_models.RANDOM, "Q4_K", 585_000_000, 1, 1),
    *_rows("random-1b-q8_0", gguf_models.RANDOM, "Q8_0", 1_105_000_000, 1, 1),
    *_rows("granite-experts-q8_0", gguf_models.GRANITE, "Q8_0", 458_000_000, 2, 1.3),
    *_rows("granite-experts-q4_k_m", gguf_models.GRANITE, "Q4_K_M", 275_000_000, 2, 1.3),
]
