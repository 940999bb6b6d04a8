"""Whole models from ONNX files. Every side loads the same file, and takes and gives NumPy arrays."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import onnx_models, peers
from benchmarks.onnx_models import Inputs, audio_inputs, image_inputs, token_inputs
from benchmarks.row import OURS, Row, Run, Setup, Work
from benchmarks.rows.encoder import minilm_work

# The multiply-adds of its convolutions and classifier for one image, and their weights.
_RESNET = Work(flops=2 * 4_089_184_256, weight_bytes=4 * 25_502_912)


def _whisper_work() -> Work:
    layers, width, mels, frames = 4, 384, 80, 1500
    first, rest = 3 * mels * width, 3 * width**2 + layers * 12 * width**2
    attention = layers * 2 * frames * width
    return Work(flops=2 * frames * (2 * first + rest + attention), weight_bytes=4 * (first + rest))


def _dinov2_work() -> Work:
    layers, width, tokens = 12, 384, 257
    weights = layers * 12 * width**2 + 3 * 14**2 * width
    return Work(flops=2 * tokens * (weights + layers * 2 * tokens * width), weight_bytes=4 * weights)


# The file, the inputs and the work of each model that is also timed at other precisions.
MODELS: dict[str, tuple[Callable[[], Path], Callable[[], Inputs], Work]] = {
    "minilm-xenova/8x128": (onnx_models.minilm_xenova, partial(token_inputs, 8, 128), minilm_work((8, 128))),
    "resnet-50": (onnx_models.resnet_50, partial(image_inputs, 1), _RESNET),
    "whisper-encoder": (onnx_models.whisper_encoder, partial(audio_inputs, 1), _whisper_work()),
    "dinov2-small": (onnx_models.dinov2_small, partial(image_inputs, 1), _dinov2_work()),
}


def brograph_run(file: Path, inputs: Inputs, threads: int) -> Run:
    """Compiled with the file's own symbolic lengths."""
    import brograph.onnx

    program = brograph.onnx.load(file).compile()
    arrays = [inputs[str(spec.name)] for spec in program.inputs]
    return lambda: program(*arrays)[0].numpy()


def _sides(file: Callable[[], Path], inputs: Callable[[], Inputs], with_openvino: bool = True) -> dict[str, Setup]:
    runs = {OURS: brograph_run, "onnxruntime": peers.onnxruntime_run}
    if with_openvino:
        runs["openvino"] = peers.openvino_run
    return {name: partial(run, file(), inputs()) for name, run in runs.items()}


def _row(name: str, file: Callable[[], Path], inputs: Callable[[], Inputs], work: Work) -> Row:
    return Row(f"onnx/{name}", partial(_sides, file, inputs), goal=1.2, work=work, tolerance=1e-3)


def _minilm(name: str, file: Callable[[], Path], batch: int, seq: int, with_openvino: bool = True) -> Row:
    sides = partial(_sides, file, partial(token_inputs, batch, seq), with_openvino)
    return Row(f"onnx/minilm-{name}/{batch}x{seq}", sides, goal=1.25, work=minilm_work((batch, seq)), tolerance=1e-3)


def _quantized(batch: int, seq: int) -> Row:
    sides = partial(_sides, onnx_models.minilm_quantized, partial(token_inputs, batch, seq), with_openvino=False)
    # A last bit can round an activation to the next of its 256 levels, and the layers that follow magnify that.
    return Row(f"onnx/minilm-quantized/{batch}x{seq}", sides, goal=1.25, tolerance=0.15)


ROWS = [
    *(_row(name, *model) for name, model in MODELS.items()),
    _minilm("xenova", onnx_models.minilm_xenova, 1, 128),
    _minilm("exported", onnx_models.minilm_exported, 1, 128),
    _minilm("optimized", onnx_models.minilm_optimized, 1, 128),
    _quantized(1, 16),
    _quantized(8, 128),
]
