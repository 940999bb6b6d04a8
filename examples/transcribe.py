"""Speech to text with Whisper.

    python examples/transcribe.py talk.wav
    python examples/transcribe.py interview.flac --language de --model openai/whisper-small

The file may be WAV, FLAC, Ogg or MP3, of any sample rate, width and number of channels. Whisper hears 30 seconds at a
time, so a longer recording is divided at its pauses, and each part is printed as a line.

Needs the `examples` extra: pip install '.[examples]'.
"""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from hub import find_model
from whisper import SAMPLE_RATE, WINDOW_SAMPLES, Recognizer

MODEL = "openai/whisper-tiny"
MODEL_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
# A part ends in the quietest stretch of this length within the last third of its window.
PAUSE_SAMPLES = SAMPLE_RATE // 4


def read_sound(path: Path) -> np.ndarray:
    """The mean of the file's channels, at Whisper's sample rate."""
    import soundfile
    import soxr

    content = path.read_bytes()
    if not content:
        raise ValueError(f"{path} is empty")
    try:
        channels, rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot read {path} as WAV, FLAC, Ogg or MP3: {error.error_string}") from None
    if not np.isfinite(channels).all():
        raise ValueError(f"{path} has samples that are NaN or infinite")
    samples = soxr.resample(channels.mean(axis=1), rate, SAMPLE_RATE)
    if not samples.any():
        raise ValueError(f"{path} holds no sound")
    return samples


def split_at_pauses(samples: np.ndarray) -> Iterator[np.ndarray]:
    """All the samples, in parts that each fit Whisper's window."""
    earliest = WINDOW_SAMPLES * 2 // 3
    while len(samples) > WINDOW_SAMPLES:
        energy = np.cumsum(np.square(samples[earliest:WINDOW_SAMPLES], dtype=np.float64))
        cut = earliest + np.argmin(energy[PAUSE_SAMPLES:] - energy[:-PAUSE_SAMPLES]) + PAUSE_SAMPLES // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


class Transcriber:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing more specific.
            raise ValueError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        try:
            self.recognizer = Recognizer(folder)
        except KeyError as error:
            raise ValueError(f"the model in {folder} has no weight or setting named {error}") from None

    def __call__(self, samples: np.ndarray, language: str | None = None) -> Iterator[str]:
        """The text of each part of a recording."""
        for part in split_at_pauses(samples):
            if part.any():  # Whisper makes up words for silence.
                yield self.tokenizer.decode(list(self.recognizer.tokens(part, language))).strip()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    parser.add_argument("--language", type=str.lower, help="a code such as en or de (default: detected in each part)")
    args = parser.parse_args(argv)
    try:
        samples = read_sound(args.file)
        for line in Transcriber(find_model(args.model, MODEL_FILES))(samples, args.language):
            print(line, flush=True)
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: {error.name} is missing: pip install 'brograph[examples]'\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
