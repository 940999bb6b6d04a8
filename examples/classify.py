"""Labels a photo with an ONNX image classifier.

    python examples/classify.py cat.jpg
    python examples/classify.py cat.jpg --model exported/ --top 3

A model is a folder, or a repository on the Hugging Face hub, as Optimum exports them: `model.onnx` or
`onnx/model.onnx`, with `config.json` for the labels and `preprocessor_config.json`.

Needs the `examples` extra: pip install '.[examples]'.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from hub import find_model

import brograph as bg

MODEL = "Xenova/resnet-50"
NETWORKS = ["model.onnx", "onnx/model.onnx"]
MODEL_FILES = ["config.json", "preprocessor_config.json", *NETWORKS, *(f"{name}_data" for name in NETWORKS)]


def read_photo(path: Path, settings: dict[str, Any]) -> np.ndarray:
    """`(height, width, 3)` bytes, scaled and cropped as the model's preprocessor would."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file).convert("RGB")
    size, resample = settings.get("size", 224), settings.get("resample", Image.Resampling.BICUBIC)
    if isinstance(size, dict) and "height" in size:
        return np.asarray(photo.resize((size["width"], size["height"]), resample))
    edge = size["shortest_edge"] if isinstance(size, dict) else size
    crop = settings.get("crop_size", edge)
    width, height = (crop["width"], crop["height"]) if isinstance(crop, dict) else (crop, crop)
    edge = int(edge / settings.get("crop_pct", 1))
    photo = photo.resize([length * edge // min(photo.size) for length in photo.size], resample)
    left, top = (photo.width - width) // 2, (photo.height - height) // 2
    return np.asarray(photo.crop((left, top, left + width, top + height)))


def classify(photo: Path, folder: Path, top: int) -> list[tuple[float, str]]:
    import brograph.onnx

    network = next((folder / name for name in NETWORKS if (folder / name).exists()), None)
    if network is None:
        raise ValueError(f"{folder} holds neither {' nor '.join(NETWORKS)}")
    labels = json.loads((folder / "config.json").read_bytes()).get("id2label", {})
    settings = json.loads((folder / "preprocessor_config.json").read_bytes())
    mean, spread = (np.array(settings.get(name, 0.5), np.float32) for name in ("image_mean", "image_std"))
    pixels, model = read_photo(photo, settings), brograph.onnx.load(network)

    # The model is a function of tensors, so the steps before and after it compile into the same program.
    @bg.jit
    def best(pixels: bg.Tensor) -> tuple[bg.Tensor, bg.Tensor]:
        logits = model(bg.moveaxis((pixels / 255 - mean) / spread, -1, 0)[None])[0][0]
        return bg.topk(bg.softmax(logits), min(top, logits.size))

    chances, classes = best(pixels)
    return [(p, labels.get(str(n), f"class {n}")) for p, n in zip(chances.tolist(), classes.tolist(), strict=True)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    parser.add_argument("--top", type=int, default=5, help="how many labels to show (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        if args.top < 1:
            raise ValueError(f"--top must be at least 1, not {args.top}")
        args.photo.open("rb").close()  # Before a download.
        found = classify(args.photo, find_model(args.model, MODEL_FILES), args.top)
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: {error.name} is missing: pip install 'brograph[examples]'\n")
    except (OSError, ValueError, TypeError) as error:
        parser.exit(2, f"error: {error}\n")
    for chance, label in found:
        print(f"{chance:6.1%}  {label}")


if __name__ == "__main__":
    main()
