"""Draws ONNX graphs of one layer, at the shapes that real models use and at odd ones."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = tuple[int | str, ...]

MOST_ELEMENTS = 2_500_000
MOST_MULTIPLICATIONS = 600_000_000
"""A layer past either limit is drawn again, so that a sweep takes minutes."""

CHANNELS = (1, 2, 3, 4, 8, 12, 16, 17, 24, 32, 40, 48, 64, 72, 80, 96, 128, 144, 160, 192, 256, 384, 512)
FEATURES = (1, 2, 10, 17, 32, 64, 80, 97, 120, 128, 192, 256, 312, 384, 512, 768, 1000, 1024, 1536, 2048, 3072)
SQUARES = (7, 10, 13, 14, 19, 20, 26, 28, 32, 38, 40, 52, 56, 64, 80, 112, 128, 160, 224)
OBLONGS = ((15, 20), (30, 40), (45, 80), (60, 80), (120, 160), (23, 37), (75, 51), (240, 320))
STRIPS = ((3, 80), (6, 160), (12, 160), (24, 96), (48, 320), (2, 96), (1, 200), (8, 500), (300, 8), (100, 40))
SAMPLES = (16, 50, 87, 128, 200, 333, 512, 1000, 1500, 3000, 8000, 16000)
TOKENS = (1, 4, 7, 16, 33, 49, 64, 77, 128, 197, 256, 384, 512)


@dataclass
class Layer:
    """A graph as it is drawn. A length that may be symbolic has a name, and its value is in `lengths`."""

    rng: random.Random
    lengths: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, Shape] = field(default_factory=dict)
    weights: dict[str, tuple[int, ...] | np.ndarray] = field(default_factory=dict)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    multiplications: float = 0
    result_size: float = 0

    def pick(self, *choices: Any) -> Any:
        return self.rng.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def channels(self) -> int:
        return self.rng.randint(1, 256) if self.chance(0.2) else self.pick(*CHANNELS)

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.lengths[each] if isinstance(each, str) else each for each in shape)

    def input(self, *shape: int | str) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = shape
        self.words.append("x".join(map(str, self.sizes(shape))))
        return name

    def image(self, channels: int, rank: int) -> tuple[str, tuple[int, ...]]:
        """An input of `(batch, channels, *sizes)`, and those sizes."""
        side = self.pick(*SQUARES)
        plane = self.pick((side, side), (side, side), self.pick(*OBLONGS), self.pick(*STRIPS))
        sizes = plane if rank == 2 else (self.pick(*SAMPLES),)
        names = ("height", "width")[-rank:]
        self.lengths.update(zip(names, sizes, strict=True), batch=self.pick(1, 1, 1, 1, 1, 2, 4, 6))
        return self.input("batch", channels, *names), sizes

    def weight(self, *shape: int) -> str:
        self.weights[name := f"w{len(self.weights)}"] = shape
        return name

    def constant(self, value: Any, dtype: type) -> str:
        self.weights[name := f"w{len(self.weights)}"] = np.array(value, dtype)
        return name

    def node(self, op: str, *operands: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, operands, [name := f"y{len(self.nodes)}"], **attributes))
        self.words += [op, *(f"{key}={value}".replace(" ", "") for key, value in attributes.items())]
        return name


def _convolve(layer: Layer, rank: int, ins: int, outs: int, groups: int, kernel: tuple[int, ...]) -> str | None:
    x, sizes = layer.image(ins, rank)
    stride = layer.pick(1, 1, 1, 2)
    strides = [2, 1] if rank == 2 and layer.chance(0.05) else [stride] * rank
    dilation = layer.pick(2, 3, 4, 6) if max(strides) == 1 and max(kernel) > 1 and layer.chance(0.15) else 1
    spans = [(each - 1) * dilation + 1 for each in kernel]
    pads = [(span - 1) // 2 for span in spans] if layer.chance(0.85) else [0] * rank
    if any(size + 2 * pad < span for size, pad, span in zip(sizes, pads, spans, strict=True)):
        return None
    layer.result_size = layer.lengths["batch"] * outs * math.prod(sizes) / math.prod(strides)
    layer.multiplications = layer.result_size * ins // groups * math.prod(kernel)
    operands = [x, layer.weight(outs, ins // groups, *kernel)] + ([layer.weight(outs)] if layer.chance(0.8) else [])
    layer.words.append(f"to {outs}")
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}
    attributes |= {"dilations": [dilation] * rank} if dilation > 1 else {}
    return layer.node("Conv", *operands, **attributes, **({"group": groups} if groups > 1 else {}))


def conv2d(layer: Layer) -> str | None:
    kernel = layer.pick(*[(1, 1)] * 4, *[(3, 3)] * 6, (5, 5), (7, 7), (1, 3), (3, 1), (1, 7), (2, 2))
    return _convolve(layer, 2, layer.channels(), layer.channels(), 1, kernel)


def conv1d(layer: Layer) -> str | None:
    return _convolve(layer, 1, layer.channels(), layer.channels(), 1, (layer.pick(1, 3, 3, 5, 7, 11),))


def grouped(layer: Layer) -> str | None:
    groups, ins = layer.pick(2, 3, 4, 8, 16, 32), layer.pick(2, 4, 8, 16, 24, 32)
    outs, rank = layer.pick(ins, ins, ins * 2, ins // 2), layer.pick(1, 2, 2, 2)
    return _convolve(layer, rank, groups * ins, groups * outs, groups, (layer.pick(1, 3, 3, 3, 5),) * rank)


def depthwise(layer: Layer) -> str | None:
    channels, rank = layer.channels(), layer.pick(1, 2, 2, 2)
    side = layer.pick(3, 3, 3, 5, 5, 7) if rank == 2 else layer.pick(3, 5, 7, 15, 31)
    return _convolve(layer, rank, channels, channels * (2 if layer.chance(0.08) else 1), channels, (side,) * rank)


def transposed(layer: Layer) -> str | None:
    rank, ins, outs = layer.pick(1, 2, 2), layer.channels(), layer.channels()
    forms = [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1)]
    forms += [(3, 1, 1, 0), (2, 2, 0, 0)] if rank == 2 else [(16, 8, 4, 0), (8, 4, 2, 0)]
    kernel, stride, pad, extra = layer.pick(*forms)
    x, sizes = layer.image(ins, rank)
    positions = layer.lengths["batch"] * math.prod(sizes)
    layer.result_size, layer.multiplications = positions * outs * stride**rank, positions * ins * outs * kernel**rank
    layer.words.append(f"to {outs}")
    attributes = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    attributes |= {"output_padding": [extra] * rank} if extra else {}
    return layer.node("ConvTranspose", x, layer.weight(ins, outs, *[kernel] * rank), layer.weight(outs), **attributes)


def product(layer: Layer) -> str | None:
    depth, columns = layer.pick(*FEATURES[2:]), layer.pick(*FEATURES)
    layer.lengths.update(batch=layer.pick(1, 1, 1, 2, 8), rows=layer.pick(*TOKENS, 1500))
    layer.result_size = layer.lengths["batch"] * layer.lengths["rows"] * columns
    layer.multiplications = layer.result_size * depth
    form = layer.pick("linear", "linear", "gemm", "activations")
    if form == "activations":
        return layer.node("MatMul", layer.input("batch", "rows", depth), layer.input("batch", depth, columns))
    x = layer.input("rows", depth) if form == "gemm" else layer.input("batch", "rows", depth)
    layer.words.append(f"to {columns}")
    if form == "gemm":
        return layer.node("Gemm", x, layer.weight(columns, depth), layer.weight(columns), transB=1)
    return layer.node("Add", layer.node("MatMul", x, layer.weight(depth, columns)), layer.weight(columns))


def attention(layer: Layer) -> str | None:
    """In pieces, as exporters write it."""
    heads, size, keys = (
        layer.pick(1, 2, 4, 6, 8, 12, 16),
        layer.pick(15, 32, 40, 64, 64, 80, 96, 128),
        layer.pick(*TOKENS[2:], 1500),
    )
    layer.lengths.update(
        batch=layer.pick(1, 1, 1, 2, 4), keys=keys, queries=layer.pick(keys, keys, 1, layer.pick(*TOKENS))
    )
    layer.result_size = layer.lengths["batch"] * heads * layer.lengths["queries"] * keys
    layer.multiplications = 2 * layer.result_size * size
    q, k, v = (layer.input("batch", heads, length, size) for length in ("queries", "keys", "keys"))
    scores = layer.node("MatMul", q, layer.node("Transpose", k, perm=[0, 1, 3, 2]))
    scores = layer.node("Mul", scores, layer.constant(size**-0.5, np.float32))
    if layer.chance(0.4):
        scores = layer.node("Add", scores, layer.input("batch", 1, 1, "keys"))
    return layer.node("MatMul", layer.node("Softmax", scores), v)


def pool(layer: Layer) -> str | None:
    rank, op = layer.pick(1, 2, 2, 2, 2), layer.pick("MaxPool", "AveragePool")
    x, sizes = layer.image(layer.channels(), rank)
    window = layer.pick(2, 2, 3, 3, 3, 4, 5, 5, 7, 9, 13)
    stride = layer.pick(1, 2, 2, window)
    pad = (window - 1) // 2 if layer.chance(0.7) else 0
    if min(sizes) + 2 * pad < window:
        return None
    attributes: dict[str, Any] = {"kernel_shape": [window] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    if op == "AveragePool" and layer.chance(0.4):
        attributes["count_include_pad"] = 1
    elif layer.chance(0.15):
        attributes["ceil_mode"] = 1
    return layer.node(op, x, **attributes)


def global_pool(layer: Layer) -> str | None:
    x, _ = layer.image(layer.channels(), layer.pick(1, 2, 2, 2))
    return layer.node(layer.pick("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"), x)


def resize(layer: Layer) -> str | None:
    rank, channels = layer.pick(1, 2, 2, 2, 2, 2), layer.channels()
    x, sizes = layer.image(channels, rank)
    scale = layer.pick(2, 2, 2, 2, 4, 8, 3, 0.5, 1.5)
    mode = layer.pick(*["nearest"] * 4, *["linear"] * 4, "cubic" if rank == 2 else "linear")
    if min(sizes) * scale < 1:
        return None
    layer.result_size = layer.lengths["batch"] * channels * math.prod(sizes) * scale**rank
    attributes = {"coordinate_transformation_mode": layer.pick("half_pixel", "pytorch_half_pixel", "align_corners")}
    if mode == "nearest":
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    layer.words.append(f"by {scale}")
    return layer.node("Resize", x, "", layer.constant([1, 1, *[scale] * rank], np.float32), mode=mode, **attributes)


def _tokens_or_image(layer: Layer) -> tuple[str, list[int]]:
    """An input, and axes of it that a model would reduce."""
    if layer.chance(0.5):
        return layer.image(layer.channels(), 2)[0], layer.pick([1], [1], [2, 3], [2, 3], [3], [2], [0, 2, 3], [1, 2, 3])
    layer.lengths.update(batch=layer.pick(1, 1, 2, 8), rows=layer.pick(*TOKENS, 1500, 8400))
    return layer.input("batch", "rows", layer.pick(*FEATURES[1:])), layer.pick([2], [2], [1])


def reduction(layer: Layer) -> str | None:
    x, axes = _tokens_or_image(layer)
    op = layer.pick("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ArgMax", "Softmax", "Softmax")
    if op in ("ArgMax", "Softmax"):
        return layer.node(op, x, axis=axes[-1])
    layer.words.append(f"over {axes}")
    return layer.node(op, x, layer.constant(axes, np.int64), keepdims=layer.pick(0, 1))


def norm(layer: Layer) -> str | None:
    op = layer.pick("InstanceNormalization", "LayerNormalization", "BatchNormalization")
    if op == "LayerNormalization":
        layer.lengths.update(batch=layer.pick(1, 1, 2, 8), rows=layer.pick(*TOKENS, 1500, 3136))
        size = layer.pick(*FEATURES[3:])
        return layer.node(op, layer.input("batch", "rows", size), layer.weight(size), layer.weight(size))
    channels = layer.channels()
    operands = [layer.image(channels, layer.pick(1, 2, 2))[0], layer.weight(channels), layer.weight(channels)]
    if op == "BatchNormalization":
        operands += [layer.weight(channels), layer.constant(np.linspace(0.5, 2, channels), np.float32)]
    return layer.node(op, *operands)


_SHARES: dict[Callable[[Layer], str | None], int] = {
    conv2d: 5, conv1d: 2, grouped: 1, depthwise: 3, transposed: 2, product: 3, attention: 1,
    pool: 3, global_pool: 1, resize: 2, reduction: 2, norm: 1,
}  # fmt: skip
KINDS = {make.__name__: make for make in _SHARES}


@dataclass(frozen=True)
class Draw:
    index: int
    kind: str
    symbolic: bool
    layer: Layer

    def __str__(self) -> str:
        return f"#{self.index} {self.kind}: {' '.join(self.layer.words)}, {'symbolic' if self.symbolic else 'fixed'}"

    def feed(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(self.index)
        return {
            name: rng.standard_normal(self.layer.sizes(shape), np.float32) for name, shape in self.layer.inputs.items()
        }

    def model(self) -> onnx.ModelProto:
        layer, rng = self.layer, np.random.default_rng([self.index, 1])
        inputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape if self.symbolic else layer.sizes(shape))
            for name, shape in layer.inputs.items()
        ]
        weights = [
            numpy_helper.from_array(rng.standard_normal(each, np.float32) if isinstance(each, tuple) else each, name)
            for name, each in layer.weights.items()
        ]
        result = helper.make_empty_tensor_value_info(layer.nodes[-1].output[0])
        graph = helper.make_graph(layer.nodes, self.kind, inputs, [result], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        model = onnx.shape_inference.infer_shapes(model)
        # With `ceil_mode`, ONNX may infer a window too many.
        del model.graph.value_info[:]
        for dim in model.graph.output[0].type.tensor_type.shape.dim:
            dim.Clear()
        return model


def draw(seed: int, index: int) -> Draw:
    """Depends on nothing but its arguments, so one draw of a sweep can be repeated by itself."""
    rng = random.Random(f"{seed} {index}")
    (make,) = rng.choices(list(_SHARES), list(_SHARES.values()))
    while True:
        layer = Layer(rng)
        result = make(layer)
        sizes = [layer.result_size, *(math.prod(layer.sizes(shape)) for shape in layer.inputs.values())]
        if result and max(sizes) <= MOST_ELEMENTS and layer.multiplications <= MOST_MULTIPLICATIONS:
            break
    if layer.nodes[-1].op_type not in ("ArgMax", "Softmax") and make is not attention and layer.chance(0.6):
        layer.node("Relu", result)
    return Draw(index, make.__name__, layer.chance(0.5), layer)


def draws(seed: int, kinds: list[str] | None = None) -> Iterator[Draw]:
    return (each for index in count() if (each := draw(seed, index)).kind in (kinds or KINDS))
