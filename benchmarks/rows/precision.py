"""Whole models under `matmul_precision="high"` and `quantize`, and in `float32` beside them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import onnx_models, peers
from benchmarks.deployed import files
from benchmarks.onnx_models import Inputs, image_inputs, token_inputs
from benchmarks.row import OURS, Row, Run, Setup
from benchmarks.rows import training
from benchmarks.rows.onnx import MODELS, brograph_run

HIGH = {"matmul_precision": "high"}
_GOAL = 1.6 if peers.HAS_VNNI else 1.45


def _under(options: dict[str, Any], setup: Setup, threads: int) -> Run:
    import brograph as bg

    with bg.options(**options):
        run = setup(threads)

    def run_under() -> Any:
        with bg.options(**options):
            return run()

    return run_under


def _ours(options: dict[str, Any], file: Path, inputs: Inputs) -> dict[str, Setup]:
    return {OURS: partial(_under, options, partial(brograph_run, file, inputs))}


def _against_float32(file: Callable[[], Path], inputs: Callable[[], Inputs]) -> dict[str, Setup]:
    runs = {"onnxruntime": peers.onnxruntime_run, "openvino": peers.openvino_run}
    return _ours(HIGH, file(), inputs()) | {name: partial(run, file(), inputs()) for name, run in runs.items()}


def _against_bfloat16(file: Callable[[], Path], inputs: Callable[[], Inputs]) -> dict[str, Setup]:
    return _ours(HIGH, file(), inputs()) | {"openvino": partial(peers.openvino_run, file(), inputs(), precision="bf16")}


def _quantized(name: str, file: Callable[[], Path], theirs: Callable[[], Path], inputs: Callable[[], Inputs]) -> Row:
    def sides() -> dict[str, Setup]:
        peer = partial(peers.onnxruntime_run, theirs(), inputs())
        return _ours({"quantize": "q8_0"}, file(), inputs()) | {"onnxruntime": peer}

    # The peers' tests compare the errors of the two.
    return Row(f"q8_0/{name}", sides, goal=1.2, tolerance=0.5, rounds=9)


def _training_sides(size: training.Size) -> dict[str, Setup]:
    step = training.speed_sides(size)[OURS]
    return {OURS: partial(_under, HIGH, step), "float32": step}


ROWS = [
    *(
        Row(f"high/{name}", partial(_against_float32, file, inputs), goal=_GOAL, tolerance=5e-3, rounds=9)
        for name, (file, inputs, _) in MODELS.items()
    ),
    *(
        Row(f"high-bfloat16/{name}", partial(_against_bfloat16, file, inputs), tolerance=0.2, rounds=9)
        for name, (file, inputs, _) in MODELS.items()
        if "avx512_bf16" in peers.CPU_FEATURES
    ),
    *(
        Row(f"high/train-{size.name}", partial(_training_sides, size), goal=1.4, tolerance=1e-3, rounds=9)
        for size in (training.MAIN, training.LARGE)
    ),
    _quantized("minilm/8x128", onnx_models.minilm_xenova, onnx_models.minilm_quantized, partial(token_inputs, 8, 128)),
    _quantized("resnet-50", onnx_models.resnet_50, files.resnet_50_qdq, partial(image_inputs, 1)),
]
