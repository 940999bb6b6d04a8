"""Runs an application that was written for ONNX Runtime: `python onnx_applications.py NAME RUNTIME OUT.npz`.

The module RUNTIME takes the place of `onnxruntime` before the application is imported.
"""

import importlib
import sys

import numpy as np

LINES = ["Invoice 20417", "The quick brown fox", "Total due: 86.50"]
SENTENCES = "The weather is fine today. Shall we walk down to the river, and come back before it gets dark?"


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    engine, found = RapidOCR(), []
    for size, lines in ((640, 320), LINES), ((480, 200), LINES[:1]):
        page = Image.new("RGB", size, "white")
        for number, line in enumerate(lines):
            ImageDraw.Draw(page).text((30, 40 + 80 * number), line, "black", ImageFont.load_default(40))
        found += engine(np.array(page))[0]
    return dict(zip(("boxes", "texts", "scores"), zip(*found, strict=True), strict=True))


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", each) for each in (name, f"{name}.json")))
    chunks = voice.synthesize(SENTENCES, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    return {f"sentence{number}": chunk.audio_float_array for number, chunk in enumerate(chunks)}


def silero(speech_file):
    import soxr
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, results = load_silero_vad(onnx=True), {}
    for rate in 16000, 8000:
        pause = np.zeros(rate, np.float32)
        first, second = (soxr.resample(each, 22050, rate) for each in np.load(speech_file).values())
        audio = torch.from_numpy(np.concatenate([pause, first, pause, second, pause]))
        spans = get_speech_timestamps(audio, model, sampling_rate=rate)
        results[f"spans{rate}"] = [(each["start"], each["end"]) for each in spans]
        results[f"probabilities{rate}"] = model.audio_forward(torch.stack([audio, audio.flip(0)]), rate).numpy()
    return results


if __name__ == "__main__":
    application, runtime, out, *arguments = sys.argv[1:]
    sys.modules["onnxruntime"] = importlib.import_module(runtime)
    np.savez(out, **globals()[application](*arguments))
    assert runtime == "onnxruntime" or "onnxruntime.capi" not in sys.modules
