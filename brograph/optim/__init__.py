"""Optimisers with PyTorch's arguments and arithmetic. Under `jit`, each parameter's update is one kernel, in place."""

from brograph.optim.adam import Adam, AdamW
from brograph.optim.clipping import clip_grad_norm
from brograph.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "clip_grad_norm"]
