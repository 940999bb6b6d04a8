"""Where each file comes from: a model hub, its maker's package, or a tool that is run once."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.deployed import media
from benchmarks.onnx_models import Inputs, cached, resnet_50

PIPER_VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER_DECODER = ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")  # From Optimum's exporter.


def from_hub(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def from_package(distribution: str, name: str) -> Path:
    """A file of an installed package, which is not imported. Raises `ImportError` if there is no such package."""
    return Path(str(importlib.metadata.distribution(distribution).locate_file(name)))


def _quantize(source: Path, file: Path, samples: list[Inputs], form: str, activations: str) -> None:
    """ONNX Runtime's static quantisation, with a scale for each channel of a weight."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter(samples)

        def get_next(self) -> Inputs | None:
            return next(self.batches, None)

    prepared = file.with_suffix(".prepared.onnx")
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    types = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(prepared, file, Calibration(), per_channel=True, **types)


def _calibration_photos() -> list[Inputs]:
    return [{"pixel_values": media.imagenet_photos(1, seed=100 + seed)} for seed in range(8)]


@cached
def resnet_50_qdq(file: Path) -> None:
    _quantize(resnet_50(), file, _calibration_photos(), "QDQ", "QInt8")


@cached
def resnet_50_qoperator(file: Path) -> None:
    # The quantiser warns that signed activations are slow in this form.
    _quantize(resnet_50(), file, _calibration_photos(), "QOperator", "QUInt8")


@cached
def resnet_50_float16(file: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(resnet_50()), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, file)


def _build_smollm2(file: Path, precision: str) -> None:
    import onnx
    from huggingface_hub import snapshot_download

    source = snapshot_download(SMOLLM2, allow_patterns=["config.json", "*token*", "generation*", "model.safetensors"])
    built = file.parent / "built"
    options = ["-i", source, "-o", built, "-c", file.parent / "cache", "-p", precision, "-e", "cpu"]
    # Run as a script, it does not load its package's native library, which has telemetry.
    builder = from_package("onnxruntime_genai", "onnxruntime_genai/models/builder.py")
    subprocess.run(
        [sys.executable, builder, *options, "--extra_options", "hf_token=false"], check=True, stdout=subprocess.DEVNULL
    )
    onnx.save(onnx.load(built / "model.onnx"), file)  # With its weights inside.


@cached
def smollm2_int4(file: Path) -> None:
    _build_smollm2(file, "int4")


@cached
def smollm2_float(file: Path) -> None:
    _build_smollm2(file, "fp32")


def _save_classifier(classifier: Any, file: Path) -> None:
    """Fitted to scikit-learn's digits, and written with skl2onnx's defaults, which end in a `ZipMap`."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits

    rows, labels = load_digits(return_X_y=True)
    rows = rows.astype(np.float32)
    file.write_bytes(to_onnx(classifier.fit(rows, labels), rows[:1]).SerializeToString())


@cached
def random_forest(file: Path) -> None:
    from sklearn.ensemble import RandomForestClassifier

    _save_classifier(RandomForestClassifier(random_state=0), file)


@cached
def logistic_regression(file: Path) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    _save_classifier(make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)), file)
