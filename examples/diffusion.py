"""Draws pictures from noise with a diffusion model, and saves them side by side.

    python examples/diffusion.py picture.png
    python examples/diffusion.py sheet.png --count 16 --steps 100 --seed 7

The default model draws 32 x 32 photos of animals and vehicles. Another is a folder, or a repository on the Hugging Face
hub, with the `config.json`, the weights and the `scheduler_config.json` of a `UNet2DModel` of diffusers.

Needs the `examples` extra: pip install '.[examples]'.
"""

import argparse
import collections
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from hub import find_model
from rich.console import Console
from rich.progress import track
from unet import UNet, read_settings

import brograph as bg

MODEL = "google/ddpm-cifar10-32"
MODEL_FILES = ["config.json", "diffusion_pytorch_model.safetensors", "scheduler_config.json"]
FIXED_SCHEDULE = {
    "beta_schedule": "linear",
    "clip_sample": True,
    "clip_sample_range": 1,
    "prediction_type": "epsilon",
    "rescale_betas_zero_snr": False,
    "trained_betas": None,
}


class Sampler:
    """DDIM sampling of `count` images at once. The network and the update are one compiled call a step."""

    def __init__(self, folder: Path, count: int) -> None:
        try:
            self.model = UNet.load(folder)
            schedule = read_settings(folder / "scheduler_config.json", FIXED_SCHEDULE)
            betas = np.linspace(schedule["beta_start"], schedule["beta_end"], schedule["num_train_timesteps"])
            self.shape = (count, *self.model.image_shape)
            # The share of the variance that is signal at each time. At time -1, the last entry, all of it is.
            self.alphas = bg.asarray(np.append(np.cumprod(1 - betas), 1), dtype=bg.float32)
            self.times = len(betas)
            time = bg.Spec((), "int64")
            self.program = bg.compile(self._step, bg.Spec(self.shape, "float32"), time, time)
        except KeyError as error:
            raise ValueError(f"the model in {folder} has no weight or setting named {error}") from None

    def denoise(self, images: np.ndarray | bg.Tensor, steps: int) -> Iterator[bg.Tensor]:
        """The images after each step, starting from pure noise."""
        if not 1 <= steps <= self.times:
            raise ValueError(f"the number of steps must be from 1 to {self.times}, not {steps}")
        times = np.arange(steps, -1, -1) * self.times // steps - 1
        for now, then in itertools.pairwise(times):
            images = self.program(images, np.array(now), np.array(then))
            yield images

    def _step(self, images: bg.Tensor, now: bg.Tensor, then: bg.Tensor) -> bg.Tensor:
        alpha = self.alphas[now]
        signal, spread = bg.sqrt(alpha), bg.sqrt(1 - alpha)
        clean = bg.clip((images - spread * self.model.predict_noise(images, now)) / signal, -1, 1)
        return bg.ddim_step(images, (images - signal * clean) / spread, alpha, self.alphas[then])


def save_sheet(images: np.ndarray, path: Path, zoom: int) -> None:
    """Writes `(count, channels, height, width)` values from -1 to 1 as one picture, as nearly square as can be."""
    from PIL import Image

    pixels = np.rint((np.moveaxis(images, 1, -1).clip(-1, 1) + 1) * 127.5).astype(np.uint8)
    count, height, width, channels = pixels.shape
    columns = math.ceil(math.sqrt(count))
    sheet = Image.new("RGB", (columns * width, math.ceil(count / columns) * height))
    for index, each in enumerate(pixels):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(each[..., 0] if channels == 1 else each), (column * width, row * height))
    sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST).save(path)


def check_destination(path: Path) -> None:
    from PIL import Image

    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{path} must end in the extension of a picture format, such as .png")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path, help="the file to write")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    parser.add_argument("--count", type=int, default=4, help="how many images to draw (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=50, help="more are slower and sharper (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the noise (default: %(default)s)")
    parser.add_argument("--zoom", type=int, default=4, help="how many times to enlarge (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        for name, least in {"count": 1, "steps": 1, "seed": 0, "zoom": 1}.items():
            if getattr(args, name) < least:
                raise ValueError(f"--{name} must be at least {least}, not {getattr(args, name)}")
        check_destination(args.picture)  # Before the long work.
        sampler = Sampler(find_model(args.model, MODEL_FILES), args.count)
        noise = np.random.default_rng(args.seed).standard_normal(sampler.shape, np.float32)
        steps = track(sampler.denoise(noise, args.steps), "Denoising", args.steps, console=Console(stderr=True))
        (images,) = collections.deque(steps, maxlen=1)
        save_sheet(images.numpy(), args.picture, args.zoom)
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: {error.name} is missing: pip install 'brograph[examples]'\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
