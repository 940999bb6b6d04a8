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
TEXT = [1000 + number % 7 for number in range(CONTEXT)]

Feed = Callable[[list[int], int], int]
"""Reads tokens that follow so many in the cache, and gives the next."""


def _brograph(file: Path, threads: int) -> Feed:
    from brograph.llm.programs import Sampling

    from brograph import llm

    # What `generate_ids` calls for each token. Unlike that, it can go back to a position.
    programs = llm.load(file, context=CONTEXT)._programs
    return lambda ids, position: programs.next_token(ids, position, Sampling(), 0)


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


def _prefill(side: Callable[[Path, int], Feed], file: Path, threads: int) -> Run:
    feed = side(file, threads)
    return lambda: feed(TEXT[:PROMPT], 0)


def _decode(known: int, side: Callable[[Path, int], Feed], file: Path, threads: int) -> Run:
    feed = side(file, threads)
    feed(TEXT[:known], 0)
    return lambda: [feed([TEXT[position]], position) for position in range(known, known + DECODED)]


def _sides(task: Callable[..., Run], model: str) -> dict[str, Setup]:
    file = gguf_models.model_file(model)
    return {OURS: partial(task, _brograph, file), "llama.cpp": partial(task, _llama_cpp, file)}


def _rows(name: str, model: str, weight_bytes: int, prefill_goal: float, decode_goal: float) -> list[Row]:
    # Integer products have no limit, and each decoded token reads every weight.
    work = Work(flops=0, weight_bytes=DECODED * weight_bytes)
    return [
        Row(f"llm/{name}/prefill-{PROMPT}", partial(_sides, _prefill, model), prefill_goal),
        Row(f"llm/{name}/decode-{DECODED}", partial(_sides, partial(_decode, PROMPT), model), decode_goal, work=work),
        Row(f"llm/{name}/decode-{DECODED}-at-2000", partial(_sides, partial(_decode, 2000), model), work=work),
    ]


ROWS = [
    *_rows("smollm2-q8_0", "Q8_0", 143_000_000, 2.5, 2),
    *_rows("smollm2-q4_k_m", "Q4_K_M", 103_700_000, 2.5, 2),
    *_rows("random-1b-q4_k", f"{gguf_models.RANDOM}Q4_K", 585_000_000, 1, 1),
    *_rows("random-1b-q8_0", f"{gguf_models.RANDOM}Q8_0", 1_105_000_000, 1, 1),
]
