"""Optimisers with PyTorch's arguments and arithmetic. Under `jit`, each parameter's update is one kernel, in place."""

from brograph.optim.adam import Adam, AdamW
from brograph.optim.clipping import clip_grad_norm
from brograph.optim.sgd import SGD
from brograph.system.names import publish as _publish

__all__ = ["SGD", "Adam", "AdamW", "clip_grad_norm"]
_publish(__name__, map(globals().get, __all__))
