"""Optimisers with PyTorch's arguments and arithmetic. Under `jit`, each parameter's update is one kernel, in place."""

from brograph.optim import lr_scheduler
from brograph.optim.accumulation import Accumulator
from brograph.optim.adam import Adam, AdamW
from brograph.optim.clipping import clip_grad_norm
from brograph.optim.groups import ParameterGroup
from brograph.optim.sgd import SGD
from brograph.system.names import publish as _publish

__all__ = ["SGD", "Accumulator", "Adam", "AdamW", "clip_grad_norm", "lr_scheduler"]
_publish(__name__, [SGD, Accumulator, Adam, AdamW, clip_grad_norm, ParameterGroup])
