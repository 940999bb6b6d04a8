"""Where the examples find their models."""

from pathlib import Path
from typing import Any


def find_model(name: str, files: list[str]) -> Path:
    """The folder of that name, or else a download of those files from the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows nothing if the files are in the cache."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    try:
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=LateBar))
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{name} is not a folder, and cannot be fetched from the hub: {reason}") from None
