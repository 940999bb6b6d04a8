"""Whole requests to a language model: one, eight at once, and one through the server.

Each reads a prompt that no cache has, and makes its tokens greedily. The text repeats, as in `language.py`.
"""

import atexit
import http.client
import itertools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import gguf_models
from benchmarks.row import OURS, Row, Run, Setup

PROMPT, MADE, CONTEXT = 28, 64, 512


def _prompts(count: int) -> Iterator[list[list[int]]]:
    """Their first tokens differ, from each other and from call to call."""
    for call in itertools.cycle(range(100)):
        yield [[3000 + call * count + n, *(1000 + 7 * n + i % 7 for i in range(1, PROMPT))] for n in range(count)]


def _brograph(count: int, at_once: int, file: Path, threads: int) -> Run:
    from brograph import llm

    model, prompts, readers = llm.load(file, context=CONTEXT), _prompts(count), ThreadPoolExecutor(at_once)
    return lambda: list(readers.map(list, [model.generate_ids(ids, max_tokens=MADE, stop=()) for ids in next(prompts)]))


def _llama_cpp(count: int, file: Path, threads: int) -> Run:
    """As its server does: all the prompts in one batch, and then a token of each sequence in each."""
    import llama_cpp as ll

    quiet = ll.Llama(str(file), n_ctx=CONTEXT, verbose=False)
    settings = ll.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max, settings.n_threads, settings.n_threads_batch = (
        CONTEXT * count,
        count,
        threads,
        threads,
    )
    settings.flash_attn_type = ll.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context, batch = ll.llama_init_from_model(quiet.model, settings), ll.llama_batch_init(PROMPT * count, 0, 1)
    prompts = _prompts(count)

    def step(ids: list[list[int]], position: int) -> list[int]:
        length = len(ids[0])
        for at, (sequence, offset) in enumerate(itertools.product(range(count), range(length))):
            batch.token[at], batch.pos[at], batch.logits[at] = (
                ids[sequence][offset],
                position + offset,
                offset == length - 1,
            )
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        batch.n_tokens = count * length
        assert ll.llama_decode(context, batch) == 0
        rows = (ll.llama_get_logits_ith(context, at) for at in range(length - 1, count * length, length))
        return [int(np.ctypeslib.as_array(row, (quiet.n_vocab(),)).argmax()) for row in rows]

    def run() -> np.ndarray:
        ll.llama_memory_clear(ll.llama_get_memory(context), False)
        made = [step(next(prompts), 0)]
        for position in range(PROMPT, PROMPT + MADE - 1):
            made.append(step([[token] for token in made[-1]], position))
        return np.transpose(made)

    return run


def _generate(file: Path, threads: int) -> Run:
    from brograph import llm

    model, prompts = llm.load(file, context=CONTEXT), _prompts(1)
    return lambda: list("".join(model.generate(next(prompts)[0], max_tokens=MADE)).encode())


def _server(file: Path, threads: int) -> Run:
    """The client shares the server's cores."""
    command = [sys.executable, "-m", "brograph", "serve", str(file), "--port", "0", "--context", str(CONTEXT)]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    port = int(server.stderr.readline().rpartition(":")[2].partition("/")[0])
    prompts = _prompts(1)

    def run() -> list[int]:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        body = {"prompt": next(prompts)[0], "max_tokens": MADE, "temperature": 0, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        chunks = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
        connection.close()
        server.stderr.readline()
        return list("".join(chunk["choices"][0]["text"] for chunk in chunks).encode())

    return run


def _first_tokens(made: np.ndarray) -> np.ndarray:
    """Sooner or later a near tie parts two right continuations."""
    return made[..., :4]


def _sides(model: str, kind: str, setups: dict[str, Callable[[Path, int], Run]]) -> dict[str, Setup]:
    return {side: partial(setup, gguf_models.model_file(kind, model)) for side, setup in setups.items()}


def _row(name: str, goal: float, model: str, kind: str, setups: dict[str, Callable[[Path, int], Run]]) -> Row:
    return Row(f"serving/{name}", partial(_sides, model, kind, setups), goal, summary=_first_tokens, rounds=5)


_ONE = {OURS: partial(_brograph, 1, 1), "llama.cpp": partial(_llama_cpp, 1)}
_EIGHT = {OURS: partial(_brograph, 8, 8), "llama.cpp": partial(_llama_cpp, 8)}
_IN_TURN = {OURS: partial(_brograph, 8, 8), "one at a time": partial(_brograph, 8, 1)}
_TASKS = [("1", 1, _ONE), ("8", 2, _EIGHT), ("8-or-in-turn", 2.5, _IN_TURN)]
_TASKS.append(("server", 0.9, {OURS: _server, "generate": _generate}))

ROWS = [
    *(
        _row(f"smollm2-{kind.lower()}/{task}", goal, gguf_models.SMOLLM2, kind, setups)
        for kind in ("Q8_0", "Q4_K_M")
        for task, goal, setups in _TASKS
    ),
    *(_row(f"random-1b-{kind.lower()}/8", 2, gguf_models.RANDOM, kind, _EIGHT) for kind in ("Q4_K", "Q8_0")),
]
