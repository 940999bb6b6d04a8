"""Recurrent layers, as scans. Each returns its outputs and then its last state, which the next call can start from."""

from collections.abc import Sequence

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node, elementwise, full
from brograph.ops.array.elementwise import tanh
from brograph.ops.array.products import linear
from brograph.ops.layers.activations import sigmoid
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, float_node, parameter, require_rank, rounded
from brograph.tensor.tensor import Tensor
from brograph.transforms.control import scan


def lstm(
    x: TensorLike,
    weight_ih: TensorLike,
    weight_hh: TensorLike,
    bias_ih: TensorLike = None,
    bias_hh: TensorLike = None,
    h0: TensorLike = None,
    c0: TensorLike = None,
    *,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(y, h, c)` of one layer and one direction of PyTorch's LSTM, with its weight layout.

    `x` is `(T, B, I)`, with `batch_first` `(B, T, I)`, or `(T, I)`. The states are `(B, H)` or `(H,)`, and start as
    zeros unless they are given.
    """
    return lstm_layer("lstm", x, weight_ih, weight_hh, bias_ih, bias_hh, h0, c0, batch_first)


def lstm_layer(
    op: str,
    x: TensorLike,
    weight_ih: TensorLike,
    weight_hh: TensorLike,
    bias_ih: TensorLike,
    bias_hh: TensorLike,
    h0: TensorLike,
    c0: TensorLike,
    batch_first: bool,
    reverse: bool = False,
    projection: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `lstm`, in either direction, and with a matrix that narrows `h` at each step."""
    (node, time_axis), recurrent = _time_first(op, x, batch_first), float_node(op, "weight_hh", weight_hh)
    if recurrent.ndim != 2:
        raise ValueError(f"{op}: weight_hh must be (4 * H, H), but got shape {recurrent.shape}")
    dtype, width = node.dtype, recurrent.shape[1]
    hidden = width if projection is None else projection._node.shape[1]

    def checked(name: str, value: TensorLike, *shape: Length) -> Node:
        return _fitted(op, name, value, shape, dtype)

    # The inputs' share of the gates is one large product, outside the loop.
    biases = [(name, each) for name, each in (("bias_ih", bias_ih), ("bias_hh", bias_hh)) if each is not None]
    shares = linear(Tensor(build.widen(node)), Tensor(checked("weight_ih", weight_ih, 4 * hidden, node.shape[-1])))
    for name, bias in biases:
        shares = shares + Tensor(build.widen(checked(name, bias, 4 * hidden)))
    weight = Tensor(checked("weight_hh", weight_hh, 4 * hidden, width))

    def step(state: tuple[Tensor, Tensor], share: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = state
        gates = (share + linear(h, weight))._node
        admit, keep, candidate, emit = (Tensor(build.narrow(gates, -1, n * hidden, hidden)) for n in range(4))
        c = sigmoid(keep) * c + sigmoid(admit) * tanh(candidate)
        h = sigmoid(emit) * tanh(c)
        if projection is not None:
            h = linear(h, projection)
        return (h, c), rounded(h._node, dtype)

    batch = node.shape[1:-1]
    first = _first_state(op, "h0", h0, (*batch, width), dtype), _first_state(op, "c0", c0, (*batch, hidden), dtype)
    (h, c), y = scan(step, first, shares, reverse=reverse)
    return Tensor(build.move_axis(y._node, 0, time_axis)), rounded(h._node, dtype), rounded(c._node, dtype)


def gru_layer(
    op: str,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    h0: TensorLike,
    batch_first: bool,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """`(y, h)` of one layer and one direction of PyTorch's GRU. The weights and biases are those of `x` and of `h`."""
    node, time_axis = _time_first(op, x, batch_first)
    dtype, hidden = node.dtype, weights[1]._node.shape[1]
    _fitted(op, "weight_ih", weights[0], (3 * hidden, node.shape[-1]), dtype)
    shares = linear(Tensor(build.widen(node)), weights[0], biases[0])

    def thirds(gates: Tensor) -> list[Tensor]:
        return [Tensor(build.narrow(gates._node, -1, n * hidden, hidden)) for n in range(3)]

    def step(h: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        given, remembered = thirds(share), thirds(linear(h, weights[1], biases[1]))
        reset, keep = sigmoid(given[0] + remembered[0]), sigmoid(given[1] + remembered[1])
        candidate = tanh(given[2] + reset * remembered[2])
        h = candidate + keep * (h - candidate)
        return h, rounded(h._node, dtype)

    h, y = scan(step, _first_state(op, "h0", h0, (*node.shape[1:-1], hidden), dtype), shares, reverse=reverse)
    return Tensor(build.move_axis(y._node, 0, time_axis)), rounded(h._node, dtype)


def _time_first(op: str, x: TensorLike, batch_first: bool) -> tuple[Node, int]:
    """`x` with the steps along its first axis, and the axis that they were along."""
    node = float_node(op, "x", x)
    if node.ndim not in (2, 3):
        raise ValueError(f"{op}: x must be 2-d or 3-d, but got shape {node.shape}")
    axis = int(bool(batch_first) and node.ndim == 3)
    return build.move_axis(node, axis, 0), axis


def gated_delta_rule(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    g: TensorLike,
    beta: TensorLike,
    state: TensorLike = None,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`(y, state)` of Gated DeltaNet's linear attention. For each head, and each position `t` in turn:

        S = exp(g[t]) * S
        S = S + beta[t] * outer(k[t], v[t] - k[t] @ S)
        y[t] = scale * (q[t] @ S)

    `q` and `k` are `(..., H, L, Dk)`, `v` is `(..., H, L, Dv)`, `g` and `beta` are `(..., H, L)`, and `state` is
    `(..., H, Dk, Dv)`. `scale` defaults to `1 / sqrt(Dk)`. With 16-bit floats, the state is `float32`.
    """
    op = "gated_delta_rule"
    queries, values = float_node(op, "q", q), float_node(op, "v", v)
    require_rank(op, "q", queries, 3)
    require_rank(op, "v", values, 3)
    *heads, length, depth = queries.shape
    dtype, wide, width = queries.dtype, dtypes.computed_in(queries.dtype), values.shape[-1]
    factor = 1 / elementwise("sqrt", full(depth, (), wide)) if scale is None else parameter(op, "scale", scale, wide)

    def by_position(node: Node, rows: Length, columns: Length) -> Tensor:
        """At each position, a matrix for each head that broadcasts against its state."""
        return Tensor(build.reshape(build.move_axis(node, len(heads), 0), (length, *heads, rows, columns)))

    def step(memory: Tensor, token: list[Tensor]) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, strength = (build.widen(each._node) for each in token)
        decayed = memory._node * elementwise("exp", log_decay)
        new = decayed + key * (strength * (value - build.reduce(key * decayed, "add", [-2])))
        read = build.reshape(build.reduce(query * new, "add", [-2]), (*heads, width))
        return Tensor(new), rounded(read * factor, dtype)

    tokens = [
        by_position(queries, depth, 1),
        by_position(_fitted(op, "k", k, queries.shape, dtype), depth, 1),
        by_position(_fitted(op, "v", v, (*heads, length, width), dtype), 1, width),
        by_position(_fitted(op, "g", g, (*heads, length), dtype, wide), 1, 1),
        by_position(_fitted(op, "beta", beta, (*heads, length), dtype, wide), 1, 1),
    ]
    first = _first_state(op, "state", state, (*heads, depth, width), wide)
    if length == 1:  # Without a loop, decoding fuses with the work around it.
        last, y = step(first, [each[0] for each in tokens])
        return y[..., None, :], last
    last, y = scan(step, first, tokens)
    return Tensor(build.move_axis(y._node, 0, -2)), last


def _fitted(op: str, name: str, value: TensorLike, shape: Shape, *allowed: DType) -> Node:
    node = float_node(op, name, value)
    if node.dtype not in allowed:
        raise TypeError(f"{op}: {name} must be {' or '.join(dict.fromkeys(map(str, allowed)))}, but got {node.dtype}")
    return shaped_as(op, name, node, shape)


def _first_state(op: str, name: str, value: TensorLike, shape: Shape, dtype: DType) -> Tensor:
    return Tensor(build.widen(full(0, shape, dtype) if value is None else _fitted(op, name, value, shape, dtype)))
