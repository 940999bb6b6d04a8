"""What symbolic lengths cost: a file compiled as it is, against the same file compiled for its inputs' shapes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import onnx_models
from benchmarks.deployed import FILES
from benchmarks.onnx_models import Inputs, image_inputs, token_inputs
from benchmarks.row import OURS, Row, Run, Setup
from benchmarks.rows.onnx import brograph_run

_DEPLOYED = "ocr-detector", "ocr-classifier", "ocr-recogniser", "smollm2-int4"


def _fixed_run(file: Path, inputs: Inputs, threads: int) -> Run:
    import brograph.onnx

    program = brograph.onnx.load(file).compile(**inputs)
    arrays = [inputs[str(spec.name)] for spec in program.inputs]
    return lambda: program(*arrays)[0].numpy()


def _sides(file: Callable[[], Path], inputs: Callable[[], Inputs]) -> dict[str, Setup]:
    return {name: partial(run, file(), inputs()) for name, run in {OURS: brograph_run, "fixed": _fixed_run}.items()}


def _row(name: str, file: Callable[[], Path], inputs: Callable[[], Inputs], tolerance: float = 1e-3) -> Row:
    return Row(f"symbolic/{name}", partial(_sides, file, inputs), goal=1 / 1.1, tolerance=tolerance)


ROWS = [
    _row("minilm/1x16", onnx_models.minilm_xenova, partial(token_inputs, 1, 16)),
    _row("minilm/8x128", onnx_models.minilm_xenova, partial(token_inputs, 8, 128)),
    _row("resnet-50/1", onnx_models.resnet_50, partial(image_inputs, 1)),
    *(
        # In a quantised model, a last bit can round an activation to the next of its levels.
        _row(f"{name}/{size}", FILES[name].file, inputs, 0.15 if FILES[name].original else 1e-3)
        for name in _DEPLOYED
        for size, inputs in list(FILES[name].sizes.items())[:2]
    ),
]
