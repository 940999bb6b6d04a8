"""Layers that hold their parameters as states, with PyTorch's arguments, key names and weight layouts."""

from brograph.nn.attention import MultiheadAttention
from brograph.nn.checkpoints import load_checkpoint, save_checkpoint
from brograph.nn.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from brograph.nn.layers import Dropout, Embedding, Linear
from brograph.nn.module import Module, Sequential, value_and_grad
from brograph.nn.module_list import ModuleList
from brograph.nn.norms import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from brograph.nn.pooling import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from brograph.nn.randomness import seed
from brograph.nn.recurrent import GRU, LSTM
from brograph.nn.transformer import TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer
from brograph.system.names import publish as _publish
from brograph.tensor.restore import Unmatched

__all__ = [
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "load_checkpoint",
    "save_checkpoint",
    "seed",
    "value_and_grad",
]
_publish(__name__, [*map(globals().get, __all__), Unmatched])

# PyTorch's layers that have no state, and the ops that do their work.
_FUNCTIONS = {
    "CrossEntropyLoss": "cross_entropy",
    "Flatten": "flatten",
    "GELU": "gelu",
    "LeakyReLU": "leaky_relu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "Tanh": "tanh",
}


def __getattr__(name: str) -> object:
    advice = f". A layer with no state is a function: use bg.{_FUNCTIONS[name]}" if name in _FUNCTIONS else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
