"""Files that applications ship, each at two sizes. Every side runs a file at its own precision."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.deployed import FILES, Deployed, media
from benchmarks.row import OURS, Row, Setup
from benchmarks.rows.onnx import brograph_run

_SMALL_FILE = 2**24


def _without_zip_map(file: Path) -> Path | bytes:
    """Our program gives a tensor of probabilities, so the peers are spared making a dict of each row too."""
    import onnx

    if file.stat().st_size > _SMALL_FILE:
        return file
    model = onnx.load(file)
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
            output = next(each for each in model.graph.output if each.name in node.output)
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, None]))
    return model.SerializeToString()


def _sides(deployed: Deployed, size: str) -> dict[str, Setup]:
    inputs, theirs = deployed.sizes[size](), _without_zip_map(deployed.file())
    return {
        OURS: partial(brograph_run, deployed.file(), inputs),
        "onnxruntime": partial(peers.onnxruntime_run, theirs, inputs),
        "openvino": partial(peers.openvino_8_bit_run if deployed.eight_bit else peers.openvino_run, theirs, inputs),
    }


def _spectrum(audio: np.ndarray) -> np.ndarray:
    levels = media.spectrogram(audio).mean(0)
    return levels - levels.max() + 60


def _means(result: np.ndarray) -> np.ndarray:
    """Of 1,000 runs of values. In a map of probabilities, a level more or less can move an edge by a pixel."""
    return np.array([each.mean() for each in np.array_split(result.ravel(), 1000)])


def _row(name: str, deployed: Deployed, size: str) -> Row:
    """The tolerances only show that the sides do the same work. The peers' tests hold the results to closer ones."""
    row = partial(Row, f"deployed/{name}/{size}", partial(_sides, deployed, size), optional=("openvino",))
    if deployed.by_spectrogram:
        return row(summary=_spectrum, tolerance=0.15, rounds=5)
    return row(summary=_means, tolerance=0.25, rounds=9) if deployed.original else row(tolerance=1e-3, rounds=9)


ROWS = [_row(name, deployed, size) for name, deployed in FILES.items() for size in list(deployed.sizes)[:2]]
