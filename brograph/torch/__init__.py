"""PyTorch's models: the back end of `torch.compile(model, backend="brograph")`, and `export`."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("brograph.torch needs PyTorch: pip install 'brograph[torch]'", name="torch") from None

from brograph.torch.dynamo import backend
from brograph.torch.exporting import export

__all__ = ["backend", "export"]
