"""The pieces of diffusion models: time features, sampler steps and the residual block.

A schedule value is a number, or a tensor that broadcasts to the sample so that one program serves every step. It has
no gradient.
"""

import math

from brograph.ir import build, dtypes
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites
from brograph.ir.primitives.elementwise import is_zero, log, sqrt
from brograph.ir.requirements import require_equal
from brograph.ops.array.quantized import weight_node
from brograph.ops.layers.activations import silu
from brograph.ops.layers.convolutions import conv2d
from brograph.ops.layers.norms import group_norm
from brograph.ops.layers.rope import cos_and_sin, geometric_frequencies
from brograph.ops.support.arguments import as_float, as_int, refusing_as
from brograph.ops.support.broadcasting import align, aligned_to, shaped_as
from brograph.ops.support.images import require_images
from brograph.ops.support.operands import TensorLike, as_node, as_operand, computable, float_node, rounded
from brograph.tensor.tensor import Tensor


def timestep_embedding(t: TensorLike, embedding_dim: int, *, max_period: float = 10000.0) -> Tensor:
    """`float32` features of each time: all `cos(t * f)`, all `sin(t * f)`, and a 0 if `embedding_dim` is odd.

    `f[j] = max_period ** (-j / half)` for `j` below `half = embedding_dim // 2`.
    """
    op = "timestep_embedding"
    times = as_node(op, t)
    if times.dtype == dtypes.bool_:
        raise TypeError(f"{op}: t must be an integer or float tensor, but got bool")
    if as_int(op, "embedding_dim", embedding_dim) < 1:
        raise ValueError(f"{op}: embedding_dim must be at least 1, but got {embedding_dim}")
    if not 0 < as_float(op, "max_period", max_period) < math.inf:
        raise ValueError(f"{op}: max_period must be positive and finite, but got {max_period}")
    half, odd = divmod(int(embedding_dim), 2)
    column = build.reshape(build.convert(times, dtypes.float64), (*times.shape, 1))
    angles = column * align(geometric_frequencies(float(max_period), half), (*times.shape, half))
    return Tensor(build.pad(build.concat(cos_and_sin(angles, dtypes.float32), -1), -1, 0, odd))


class _Step:
    """The arguments of a sampler step, in the dtype to compute in."""

    def __init__(self, op: str, x: TensorLike) -> None:
        node = float_node(op, "x", x)
        self.op, self.dtype, self.x = op, node.dtype, build.widen(node)

    def like_x(self, name: str, value: TensorLike) -> Node:
        return build.convert(shaped_as(self.op, name, float_node(self.op, name, value), self.x.shape), self.x.dtype)

    def schedule(self, name: str, value: TensorLike) -> Node:
        node = computable(self.op, as_operand(self.op, value), self.x.dtype)
        return composites.stop_gradient(aligned_to(self.op, name, node, self.x.shape))


def _root(x: Node) -> Node:
    return sqrt(elementwise("maximum", x, 0))


def ddim_step(
    x: TensorLike,
    eps: TensorLike,
    alpha: TensorLike,
    alpha_next: TensorLike,
    *,
    sigma: TensorLike = 0.0,
    noise: TensorLike = None,
) -> Tensor:
    """A DDIM step between cumulative alphas, given the predicted noise `eps`. Any `noise` is scaled by `sigma`."""
    step = _Step("ddim_step", x)
    predicted = step.like_x("eps", eps)
    now, then = step.schedule("alpha", alpha), step.schedule("alpha_next", alpha_next)
    spread = step.schedule("sigma", sigma)
    signal = (step.x - _root(1 - now) * predicted) / sqrt(build.where(is_zero(now), 1, now))
    result = _root(then) * build.where(is_zero(now), 0, signal) + _root(1 - then - spread * spread) * predicted
    return rounded(result if noise is None else result + spread * step.like_x("noise", noise), step.dtype)


def euler_step(x: TensorLike, eps: TensorLike, sigma: TensorLike, sigma_next: TensorLike) -> Tensor:
    """`x + (sigma_next - sigma) * eps`, where `eps` is predicted noise or a flow's velocity."""
    step = _Step("euler_step", x)
    change = step.schedule("sigma_next", sigma_next) - step.schedule("sigma", sigma)
    return rounded(step.x + change * step.like_x("eps", eps), step.dtype)


def dpmpp_2m_step(
    x: TensorLike,
    eps: TensorLike,
    sigma: TensorLike,
    sigma_next: TensorLike,
    *,
    denoised_prev: TensorLike = None,
    sigma_prev: TensorLike = None,
) -> tuple[Tensor, Tensor]:
    """One step of second-order multistep DPM-Solver++: the next sample, and the denoised one, `x - sigma * eps`.

    That and `sigma` are the following step's `denoised_prev` and `sigma_prev`. Without them, where `sigma_prev` equals
    `sigma` and where `sigma_next` is 0, it is an Euler step.
    """
    step = _Step("dpmpp_2m_step", x)
    if (denoised_prev is None) != (sigma_prev is None):
        raise ValueError("dpmpp_2m_step: denoised_prev and sigma_prev must be given together")
    now, then = step.schedule("sigma", sigma), step.schedule("sigma_next", sigma_next)
    target = denoised = step.x - now * step.like_x("eps", eps)
    if sigma_prev is not None:
        before = step.schedule("sigma_prev", sigma_prev)
        is_euler = elementwise("equal", before, now) | is_zero(then)
        k = build.where(is_euler, 0, log(now / then) / (log(before / now) * 2))
        target = denoised + k * (denoised - step.like_x("denoised_prev", denoised_prev))
    ratio = then / now
    return rounded(ratio * step.x + (1 - ratio) * target, step.dtype), rounded(denoised, step.dtype)


def _output_channels(name: str, weight: TensorLike, outputs: Length | None, inputs: Length, side: int) -> Length:
    node = weight_node("resblock", name, weight)
    require_images("resblock", name, node)
    outputs = node.shape[0] if outputs is None else outputs
    shaped_as("resblock", name, node, (outputs, inputs, side, side))
    return outputs


def resblock(
    x: TensorLike,
    emb: TensorLike = None,
    *,
    norm1_weight: TensorLike,
    norm1_bias: TensorLike,
    conv1_weight: TensorLike,
    conv1_bias: TensorLike = None,
    norm2_weight: TensorLike,
    norm2_bias: TensorLike,
    conv2_weight: TensorLike,
    conv2_bias: TensorLike = None,
    skip_weight: TensorLike = None,
    skip_bias: TensorLike = None,
    num_groups: int = 32,
    eps: float = 1e-5,
) -> Tensor:
    """The residual block of a diffusion U-Net: twice `group_norm`, `silu` and a 3 x 3 `conv2d`, added to `x`.

    `emb`, `(N, C_out)` or `(C_out,)`, is added between the two. `x` first passes the 1 x 1 `skip_weight`, if there is
    one, as there must be where the number of channels changes. The convolutions' weights may be quantised.
    """
    op = "resblock"
    node = float_node(op, "x", x)
    require_images(op, "x", node)
    samples, inputs = node.shape[:2]
    outputs = _output_channels("conv1_weight", conv1_weight, None, inputs, 3)
    _output_channels("conv2_weight", conv2_weight, outputs, outputs, 3)
    if skip_weight is not None:
        _output_channels("skip_weight", skip_weight, outputs, inputs, 1)
    elif skip_bias is not None:
        raise ValueError(f"{op}: skip_bias needs skip_weight")
    else:
        require_equal(inputs, outputs, f"{op}: going from {inputs} to {outputs} channels needs skip_weight")

    def layer(number: int, h: Tensor, *parameters: TensorLike) -> Tensor:
        with refusing_as(f"{op}: norm{number} or conv{number}"):
            return conv2d(silu(group_norm(h, num_groups, *parameters[:2], eps=eps)), *parameters[2:], padding=1)

    skipped = Tensor(build.widen(node))
    h = layer(1, skipped, norm1_weight, norm1_bias, conv1_weight, conv1_bias)
    if emb is not None:
        shift = float_node(op, "emb", emb)
        shift = shaped_as(op, "emb", shift, (outputs,) if shift.ndim == 1 else (samples, outputs))
        h = h + Tensor(build.reshape(build.convert(shift, h.dtype), (*shift.shape, 1, 1)))
    h = layer(2, h, norm2_weight, norm2_bias, conv2_weight, conv2_bias)
    if skip_weight is not None:
        with refusing_as(f"{op}: skip_bias"):
            skipped = conv2d(skipped, skip_weight, skip_bias)
    return rounded((h + skipped)._node, node.dtype)
