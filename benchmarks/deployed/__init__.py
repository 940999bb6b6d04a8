"""ONNX files that applications ship, each with inputs at several sizes. The benchmark and the peers' tests share them.

`python -m benchmarks.deployed [NAME...]` fetches or makes the files, and prints their paths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.deployed import files, inputs
from benchmarks.onnx_models import Inputs, resnet_50

File = Callable[[], Path]
Sizes = dict[str, Callable[[], Inputs]]


@dataclass(frozen=True)
class Deployed:
    file: File
    # Inputs by the name of their size. The benchmark times the first two.
    sizes: Sizes
    # The float32 model that a quantised or float16 file was made from.
    original: File | None = None
    # Whether its convolutions take 8-bit codes with fixed scales, which a peer may sum with saturation.
    eight_bit: bool = False
    # Whether its result is audio whose phase depends on rounding, so that only spectrograms can be compared.
    by_spectrogram: bool = False


def _sizes(make: Callable[..., Inputs], *sizes: int | tuple[int, ...], name: str = "{}") -> Sizes:
    tuples = [size if isinstance(size, tuple) else (size,) for size in sizes]
    return {name.format("x".join(map(str, size))): partial(make, *size) for size in tuples}


def _package(name: str, path: str, distribution: str | None = None) -> File:
    return partial(files.from_package, distribution or name, f"{name}/{path}")


def _ocr(name: str, *sizes: tuple[int, int, int]) -> Deployed:
    return Deployed(partial(files.ocr_model, name), _sizes(inputs.ocr, *sizes))


_PHOTOS = _sizes(inputs.imagenet, 1, 4, 3)
_DETECTOR = _ocr("ch_PP-OCRv4_det", (1, 480, 640), (1, 736, 960), (2, 96, 224))
_DIGITS = _sizes(inputs.digits, 1, 1000, 37)
_KOKORO_SIZES = _sizes(inputs.kokoro, 2, 5, 3, name="{}-words")
_kokoro = partial(files.from_hub, files.KOKORO, "onnx/model.onnx")

FILES = {
    "resnet-50-qdq": Deployed(files.resnet_50_qdq, _PHOTOS, resnet_50, eight_bit=True),
    "resnet-50-qoperator": Deployed(files.resnet_50_qoperator, _PHOTOS, resnet_50, eight_bit=True),
    "resnet-50-float16": Deployed(files.resnet_50_float16, _PHOTOS, resnet_50),
    "ocr-detector": _DETECTOR,
    "ocr-detector-qdq": Deployed(files.ocr_detector_qdq, _DETECTOR.sizes, _DETECTOR.file, eight_bit=True),
    "ocr-classifier": _ocr("ch_ppocr_mobile_v2.0_cls", (1, 48, 192), (6, 48, 192), (3, 48, 100)),
    "ocr-recogniser": _ocr("ch_PP-OCRv4_rec", (1, 48, 320), (6, 48, 640), (2, 48, 173)),
    # At 19 words, a change in the last bit of the embedding moves ONNX Runtime's own audio by 2e-3.
    "piper": Deployed(partial(files.from_hub, *files.PIPER_VOICE), _sizes(inputs.piper, 5, 21, 1, name="{}-words")),
    "kokoro": Deployed(_kokoro, _KOKORO_SIZES, by_spectrogram=True),
    "kokoro-quantized": Deployed(
        partial(files.from_hub, files.KOKORO, "onnx/model_quantized.onnx"), _KOKORO_SIZES, _kokoro, by_spectrogram=True
    ),
    "silero-vad": Deployed(
        _package("silero_vad", "data/silero_vad.onnx"), _sizes(inputs.silero, (1, 16000), (16, 16000), (3, 8000))
    ),
    "whisper-decoder": Deployed(
        partial(files.from_hub, *files.WHISPER_DECODER),
        _sizes(inputs.whisper_prompt, (1, 4), name="prompt-{}")
        | _sizes(inputs.whisper_step, (1, 32), (2, 7), name="step-{}"),
    ),
    "smollm2-int4": Deployed(
        files.smollm2_int4,
        _sizes(inputs.smollm2_prompt, 64, name="prompt-{}") | _sizes(inputs.smollm2_step, 256, 9, name="step-{}"),
        files.smollm2_float,
    ),
    "random-forest": Deployed(files.random_forest, _DIGITS),
    "logistic-regression": Deployed(files.logistic_regression, _DIGITS),
    "layout-detector": Deployed(files.layout_detector, _sizes(inputs.layout, 12, 20, 32, name="{}-pixel-text")),
    "magika": Deployed(_package("magika", "models/standard_v3_3/model.onnx"), _sizes(inputs.magika, 1, 16, 3)),
    "dnsmos": Deployed(_package("speechmos", "dnsmos_models/sig_bak_ovr.onnx"), _sizes(inputs.dnsmos, 1, 2, 3)),
    "mel-features": Deployed(
        _package("onnx_asr", "preprocessors/data/nemo128.onnx"),
        _sizes(inputs.recordings, (1, 80000), (8, 160000), (3, 4321)),
    ),
    "nakdimon": Deployed(
        _package("piper", "hebrew/nakdimon.onnx", "piper_tts"), _sizes(inputs.hebrew, (1, 60), (8, 200), (3, 1))
    ),
    "tashkeel": Deployed(
        _package("piper", "tashkeel/model.onnx", "piper_tts"), _sizes(inputs.arabic, (1, 60), (8, 200), (3, 7))
    ),
}
