"""A whole sentence encoder, all-MiniLM-L6-v2: its speed, its memory and the time to compile it.

Every side takes ids, a mask and token types, and gives the last hidden state, all as NumPy arrays.
"""

import functools
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Metric, Row, Run, Setup, Work

LAYERS, WIDTH, INNER, VOCABULARY = 6, 384, 1536, 30522
Shape = tuple[int, int]


def _inputs(shape: Shape) -> dict[str, np.ndarray]:
    # No padding, so that a side that skips masked tokens gains nothing by it.
    return {
        "input_ids": np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int64),
        "attention_mask": np.ones(shape, np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


def minilm_work(shape: Shape) -> Work:
    batch, seq = shape
    weights = LAYERS * (4 * WIDTH * WIDTH + 2 * WIDTH * INNER)
    attention = LAYERS * 2 * seq * WIDTH
    return Work(flops=2 * batch * seq * (weights + attention), weight_bytes=4 * weights)


def _brograph(folder: Path, shape: Shape, threads: int) -> Run:
    import brograph as bg
    from examples.minilm import TOKENS, Bert

    program = bg.compile(Bert.load(folder).hidden_states, TOKENS, TOKENS, TOKENS)
    inputs = tuple(_inputs(shape).values())
    return lambda: program(*inputs).numpy()


def _brograph_compile(folder: Path, shape: Shape, threads: int) -> Run:
    import brograph as bg
    from examples.minilm import TOKENS, Bert

    model, inputs = Bert.load(folder), tuple(_inputs(shape).values())
    return lambda: bg.compile(model.hidden_states, TOKENS, TOKENS, TOKENS)(*inputs).numpy()


def _onnxruntime(file: Path, shape: Shape, threads: int) -> Run:
    return peers.onnxruntime_run(file, _inputs(shape), threads)


def _openvino(file: Path, shape: Shape, threads: int) -> Run:
    return peers.openvino_run(file, _inputs(shape), threads)


def _torch_compile(folder: Path, shape: Shape, threads: int) -> Run:
    torch = peers.torch_for_inference(threads)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
    inputs = {name: torch.from_numpy(array) for name, array in _inputs(shape).items()}
    return lambda: torch.compile(model)(**inputs).last_hidden_state.numpy()


@functools.cache
def _checkpoint() -> Path:
    from huggingface_hub import hf_hub_download

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    hf_hub_download(repository, "config.json")
    return Path(hf_hub_download(repository, "model.safetensors")).parent


@functools.cache
def _onnx_file() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _speed_sides(shape: Shape) -> dict[str, Setup]:
    return _memory_sides(shape) | {"openvino": partial(_openvino, _onnx_file(), shape)}


def _memory_sides(shape: Shape) -> dict[str, Setup]:
    return {OURS: partial(_brograph, _checkpoint(), shape), "onnxruntime": partial(_onnxruntime, _onnx_file(), shape)}


def _compile_sides(shape: Shape) -> dict[str, Setup]:
    return {
        OURS: partial(_brograph_compile, _checkpoint(), shape),
        "torch.compile": partial(_torch_compile, _checkpoint(), shape),
    }


ROWS = [
    *(
        Row(f"minilm/{shape[0]}x{shape[1]}", partial(_speed_sides, shape), goal=1.25, work=minilm_work(shape))
        for shape in [(1, 16), (1, 128), (8, 128)]
    ),
    Row("memory/encoder-8x128", partial(_memory_sides, (8, 128)), goal=1 / 1.3, metric=Metric.PEAK_MEMORY),
    Row("compile/encoder", partial(_compile_sides, (1, 128)), goal=10, metric=Metric.FIRST_CALL),
]
