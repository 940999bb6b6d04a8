"""Layers that hold their parameters as states, with PyTorch's arguments, key names and weight layouts."""

from brograph.nn.attention import MultiheadAttention
from brograph.nn.checkpoints import load_checkpoint, save_checkpoint
from brograph.nn.convolution import Conv1d, Conv2d
from brograph.nn.layers import Dropout, Embedding, Linear
from brograph.nn.module import Module, Sequential, value_and_grad
from brograph.nn.norms import BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from brograph.nn.randomness import seed
from brograph.nn.recurrent import LSTM
from brograph.system.names import publish as _publish
from brograph.tensor.restore import Unmatched

__all__ = [
    "LSTM",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
    "load_checkpoint",
    "save_checkpoint",
    "seed",
    "value_and_grad",
]
_publish(__name__, [*map(globals().get, __all__), Unmatched])
