"""Whole generative models against eager PyTorch in float32: Whisper from samples to tokens, and a diffusion U-Net."""

import io
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Row, Run, Setup

SPEECH = (
    "The ferry crosses the river twice a day. In the morning it carries the children to school, and in the evening it "
    "brings the farmers home from the market. When the water is high, everyone has to wait."
)
TIME = 500


def _speech() -> np.ndarray:
    import soundfile
    import soxr

    spoken = subprocess.run(["espeak-ng", "--stdout", SPEECH], capture_output=True, check=True).stdout
    return soxr.resample(*soundfile.read(io.BytesIO(spoken), dtype="float32"), 16000)


def _brograph_whisper(folder: Path, samples: np.ndarray, threads: int) -> Run:
    from examples.whisper import Recognizer

    recognizer = Recognizer(folder)
    return lambda: list(recognizer.tokens(samples, "en"))


def _torch_whisper(folder: Path, samples: np.ndarray, threads: int) -> Run:
    peers.torch_for_inference(threads)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    extract = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()

    def run() -> np.ndarray:
        features = extract(samples, sampling_rate=16000, return_tensors="pt").input_features
        # The language is given, because to detect it transformers would run the encoder a second time.
        return model.generate(features, language="en", task="transcribe")[0].numpy()

    return run


def _noise(batch: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((batch, 3, 32, 32), np.float32)


def _brograph_unet(folder: Path, batch: int, threads: int) -> Run:
    import brograph as bg
    from examples.unet import UNet

    inputs = _noise(batch), np.array(TIME)
    return partial(bg.compile(UNet.load(folder).predict_noise, *inputs), *inputs)


def _torch_unet(folder: Path, batch: int, layout: str, threads: int) -> Run:
    torch = peers.torch_for_inference(threads)
    import diffusers

    diffusers.logging.set_verbosity_error()
    memory_format = getattr(torch, layout)
    model = diffusers.UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False).to(memory_format=memory_format)
    images = torch.tensor(_noise(batch)).contiguous(memory_format=memory_format)
    return lambda: model(images, TIME).sample


def _checkpoint(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=["*config.json", "*.safetensors"]))


def _whisper_sides() -> dict[str, Setup]:
    given = _checkpoint("openai/whisper-tiny"), _speech()
    return {OURS: partial(_brograph_whisper, *given), "torch": partial(_torch_whisper, *given)}


def _unet_sides(batch: int) -> dict[str, Setup]:
    given = _checkpoint("google/ddpm-cifar10-32"), batch
    return {
        OURS: partial(_brograph_unet, *given),
        "torch": partial(_torch_unet, *given, "contiguous_format"),
        "torch channels-last": partial(_torch_unet, *given, "channels_last"),
    }


ROWS = [
    Row("whisper-tiny/transcribe", _whisper_sides, goal=1.3, tolerance=0),
    *(Row(f"ddpm-step/{batch}x3x32x32", partial(_unet_sides, batch), goal=1.3) for batch in (1, 4)),
]
