"""Photos, pages and text for the models to work on. They are the same at every call."""

import textwrap

import numpy as np

TEXT = (
    "The weather is fine today. Shall we walk down to the river, and come back before it gets dark? We could take "
    "the path through the orchard, where the apples are nearly ripe, and stop at the mill for a loaf of bread. "
)


def words(count: int) -> str:
    return " ".join((TEXT.split() * count)[:count])


def photos(batch: int, height: int, width: int, seed: int = 0) -> np.ndarray:
    """Crops of scikit-learn's two sample photos, from 0 to 1, as `(batch, 3, height, width)`."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    sources, crops = load_sample_images().images, []
    for number in range(seed, seed + batch):
        rng, source = np.random.default_rng(number), Image.fromarray(sources[number % 2])
        edge = int(rng.integers(source.height // 2, source.height))
        left, top = (int(rng.integers(length - edge)) for length in source.size)
        crops.append(source.resize((width, height), box=(left, top, left + edge, top + edge)))
    return _channels_first(crops)


def normalised(images: np.ndarray) -> np.ndarray:
    """By ImageNet's mean and deviation."""
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / deviation


def pages(batch: int, height: int, width: int, letter: int = 32) -> np.ndarray:
    """Lines of black text on white, from 0 to 1, as `(batch, 3, height, width)`."""
    from PIL import Image, ImageDraw, ImageFont

    lines, images = textwrap.wrap(TEXT * 40, 2 * width // letter), []
    for number in range(batch):
        images.append(Image.new("RGB", (width, height), "white"))
        text, font = "\n".join(lines[number : number + height // letter]), ImageFont.load_default(letter)
        ImageDraw.Draw(images[-1]).text((4, 4), text, "black", font, spacing=letter)
    return _channels_first(images)


def spectrogram(audio: np.ndarray, frames: int = 64, bands: int = 32) -> np.ndarray:
    """Decibels, from a floor 60 below the loudest. The frames are spread over the audio, whatever its length."""
    audio, size = audio.ravel(), 2048
    starts = np.linspace(0, audio.size - size, frames).astype(int)
    power = np.abs(np.fft.rfft(audio[starts[:, None] + np.arange(size)] * np.hanning(size))[:, 1:]) ** 2
    power = power.reshape(frames, bands, -1).mean(-1)
    return 10 * np.log10(power + 1e-6 * power.max())


def _channels_first(images: list) -> np.ndarray:
    return np.ascontiguousarray(np.float32(images).transpose(0, 3, 1, 2)) / 255
