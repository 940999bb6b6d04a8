"""Where the examples find their models."""

from pathlib import Path


def find_model(name: str, files: list[str]) -> Path:
    """The folder of that name, or else a download of those files from the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{name} is not a folder, and cannot be fetched from the hub: {reason}") from None
