"""Inputs as each file's application would make them, with any noise turned off."""

import functools
import json
from pathlib import Path

import numpy as np

from benchmarks import onnx_models, peers
from benchmarks.deployed import files, media
from benchmarks.onnx_models import Inputs


def _outputs(file: Path, inputs: Inputs) -> Inputs:
    session = peers.onnxruntime_session(file)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def imagenet(batch: int) -> Inputs:
    return {"pixel_values": media.normalised(media.photos(batch, 224, 224))}


def ocr(batch: int, height: int, width: int) -> Inputs:
    return {"x": 2 * media.pages(batch, height, width) - 1}


def _phonemes(words: int) -> list[str]:
    from piper.phonemize_espeak import EspeakPhonemizer

    sentences = EspeakPhonemizer().phonemize("en-us", media.words(words))
    return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]


def piper(words: int) -> Inputs:
    from piper.phoneme_ids import phonemes_to_ids

    repository, name = files.PIPER_VOICE
    settings = json.loads(files.from_hub(repository, f"{name}.json").read_text())
    ids = np.int64([phonemes_to_ids(_phonemes(words), settings["phoneme_id_map"])])
    # The scales are of the audio's noise, the durations and the durations' noise.
    return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}


def kokoro(words: int) -> Inputs:
    """The style is drawn, and is not one of the published voices."""
    vocabulary = json.loads(files.from_hub(files.KOKORO, "tokenizer.json").read_text())["model"]["vocab"]
    ids = [0, *(vocabulary[each] for each in _phonemes(words) if each in vocabulary), 0]
    style = np.random.default_rng(5).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": np.int64([ids]), "style": style, "speed": np.float32([1])}


@functools.cache
def speech(rate: int) -> np.ndarray:
    """About six seconds of it."""
    import soxr

    return soxr.resample(_outputs(files.from_hub(*files.PIPER_VOICE), piper(19))["output"].ravel(), 22050, rate)


def silero(batch: int, rate: int) -> Inputs:
    """32 ms, after the 4 ms before them."""
    samples = rate * 36 // 1000
    audio = speech(rate)[rate // 4 :][: batch * samples].reshape(batch, samples)
    return {"input": audio, "state": np.zeros((2, batch, 128), np.float32), "sr": np.array(rate, np.int64)}


def recordings(batch: int, samples: int) -> Inputs:
    """At 16 kHz. Each is a little shorter than the last, and is padded."""
    lengths = samples - 100 * np.arange(batch, dtype=np.int64)
    audio = np.resize(speech(16000), (batch, samples)) * (np.arange(samples) < lengths[:, None])
    return {"waveforms": audio, "waveforms_lens": lengths}


def dnsmos(batch: int) -> Inputs:
    """The file fixes the length, at about nine seconds."""
    return {"input_1": recordings(batch, 144160)["waveforms"]}


def _tokens(repository: str, batch: int, count: int) -> np.ndarray:
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(files.from_hub(repository, "tokenizer.json"))).encode(media.words(count)).ids
    return np.int64([ids[:count]] * batch)


def _as_past(outputs: Inputs) -> Inputs:
    return {name.replace("present", "past_key_values"): each for name, each in outputs.items() if "present" in name}


def whisper_prompt(batch: int, tokens: int) -> Inputs:
    """For the branch that starts with no cache."""
    (encoded,) = _outputs(onnx_models.whisper_encoder(), onnx_models.audio_inputs(batch)).values()
    parts = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
    empty = np.zeros((batch, 6, 0, 64), np.float32)
    return {
        "input_ids": _tokens("openai/whisper-tiny", batch, tokens),
        "encoder_hidden_states": encoded,
        **{f"past_key_values.{layer}.{part}": empty for layer in range(4) for part in parts},
        "use_cache_branch": np.array([False]),
    }


def whisper_step(batch: int, past: int) -> Inputs:
    inputs = whisper_prompt(batch, past + 1)
    earlier, last = np.hsplit(inputs["input_ids"], [past])
    cache = _as_past(_outputs(files.from_hub(*files.WHISPER_DECODER), inputs | {"input_ids": earlier.copy()}))
    return inputs | cache | {"input_ids": last.copy(), "use_cache_branch": np.array([True])}


def smollm2_prompt(tokens: int) -> Inputs:
    empty = np.zeros((1, 3, 0, 64), np.float32)
    cache = {f"past_key_values.{layer}.{part}": empty for layer in range(30) for part in ("key", "value")}
    return {"input_ids": _tokens(files.SMOLLM2, 1, tokens), "attention_mask": np.ones((1, tokens), np.int64), **cache}


def smollm2_step(past: int) -> Inputs:
    inputs = smollm2_prompt(past + 1)
    cache = _as_past(_outputs(files.smollm2_int4(), smollm2_prompt(past)))
    return inputs | cache | {"input_ids": inputs["input_ids"][:, past:]}


def digits(rows: int) -> Inputs:
    """With noise, since the models were fitted to these rows."""
    from sklearn.datasets import load_digits

    rng = np.random.default_rng(0)
    return {"X": (rng.choice(load_digits().data, rows) + rng.normal(0, 2, (rows, 64))).astype(np.float32)}


def layout(letter: int) -> Inputs:
    """A page of text with a photo on it. The file fixes its size, but the number of boxes found varies."""
    page = media.pages(1, 800, 608, letter)
    page[..., 300:560, 120:480] = media.photos(1, 260, 360)
    return {"image": media.normalised(page)}


def magika(batch: int) -> Inputs:
    """The first and last kilobyte of modules of the standard library."""
    sources = sorted(path for path in Path(json.__file__).parent.parent.glob("*.py") if path.stat().st_size > 2048)
    ends = [list(data[:1024] + data[-1024:]) for data in map(Path.read_bytes, sources[:batch])]
    return {"bytes": np.int32(ends)}


def hebrew(batch: int, letters: int) -> Inputs:
    """Drawn from the letters' numbers, which this model takes as floats."""
    return {"input_1": np.random.default_rng(0).integers(16, 43, (batch, letters)).astype(np.float32)}


def arabic(batch: int, letters: int) -> Inputs:
    """Drawn letters with no hints. Each row is one shorter than the last, and is padded."""
    lengths = letters - np.arange(batch, dtype=np.int64)
    ids = np.random.default_rng(0).integers(18, 54, (batch, letters)) * (np.arange(letters) < lengths[:, None])
    return {"char_inputs": ids, "diac_inputs": np.zeros_like(ids), "input_lengths": lengths}
