"""Makes the files in which the suite keeps what a release stored. Run `python make.py FOLDER` with that release.

Never make a folder again: it stands for the files that users have saved. Its `expected.npz` holds what the functions
here gave, in that release, for the objects before they were stored.
"""

import gzip
import math
import pickle
import sys
from pathlib import Path

import numpy as np

import brograph as bg
from brograph import nn, optim

FORMATS = ["int8", "fp8_e4m3", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]


def values(*shape):
    """The same in every release of NumPy, which its random numbers are not."""
    return ((np.arange(math.prod(shape)) * 37 % 101 - 50) / 64).astype(np.float32).reshape(shape)


ROWS, SEQUENCE, IMAGES, IDS = values(5, 4), values(2, 3, 4), values(2, 4, 5, 5), np.array([[1, 0, 5]])
# What each module is called with.
ARGUMENTS = {
    "Linear": [ROWS],
    "Embedding": [IDS],
    "Dropout": [ROWS],
    "Conv1d": [SEQUENCE],
    "Conv2d": [IMAGES],
    "LayerNorm": [ROWS],
    "RMSNorm": [ROWS],
    "GroupNorm": [IMAGES],
    "BatchNorm2d": [IMAGES],
    "LSTM": [SEQUENCE],
    "MultiheadAttention": [SEQUENCE] * 3,
    "Sequential": [ROWS],
    "evaluating": [IMAGES],
    "frozen": [ROWS],
    **{name: [SEQUENCE] for name in ("BatchNorm1d", "ConvTranspose1d", "GRU", "TransformerEncoderLayer")},
    **{f"{kind}Pool1d": [SEQUENCE] for kind in ("Max", "Avg", "AdaptiveAvg")},
    **{f"{kind}Pool2d": [IMAGES] for kind in ("Max", "Avg", "AdaptiveAvg")},
    "ConvTranspose2d": [IMAGES],
    "TransformerDecoderLayer": [SEQUENCE] * 2,
    "TransformerEncoder": [SEQUENCE],
}


def perceptron():
    return nn.Sequential(nn.Linear(4, 6), bg.relu, nn.Dropout(0.25), nn.Linear(6, 3), bg.tanh)


def modules():
    evaluating = nn.Sequential({"norm": nn.BatchNorm2d(4), "drop": nn.Dropout(0.75), "act": bg.gelu})
    evaluating(IMAGES)
    frozen = perceptron()
    frozen[0].freeze()
    return {
        "Linear": nn.Linear(4, 3, bias=False),
        "Embedding": nn.Embedding(6, 4, padding_idx=1, dtype="bfloat16"),
        "Dropout": nn.Dropout(0.3),
        "Conv1d": nn.Conv1d(3, 2, 3, padding="same", dilation=2),
        "Conv2d": nn.Conv2d(4, 2, (3, 2), stride=2, padding=1, groups=2),
        "LayerNorm": nn.LayerNorm(4, eps=0.1),
        "RMSNorm": nn.RMSNorm(4, eps=0.2),
        "GroupNorm": nn.GroupNorm(2, 4, eps=0.3),
        "BatchNorm2d": nn.BatchNorm2d(4, eps=0.4, momentum=0.3),
        "LSTM": nn.LSTM(4, 3, num_layers=2, batch_first=True, dropout=0.2, bidirectional=True, proj_size=2),
        "MultiheadAttention": nn.MultiheadAttention(4, 2, dropout=0.4, add_bias_kv=True, batch_first=True),
        "Sequential": perceptron(),
        "evaluating": evaluating.eval(),
        "frozen": frozen,
        "BatchNorm1d": nn.BatchNorm1d(3, eps=0.4, momentum=0.3),
        "ConvTranspose1d": nn.ConvTranspose1d(3, 2, 3, stride=2, padding=1, output_padding=1),
        "ConvTranspose2d": nn.ConvTranspose2d(4, 2, (3, 2), stride=2, groups=2),
        "GRU": nn.GRU(4, 3, num_layers=2, batch_first=True, dropout=0.2, bidirectional=True),
        "MaxPool1d": nn.MaxPool1d(3, 2, ceil_mode=True),
        "MaxPool2d": nn.MaxPool2d(2, padding=1, dilation=2),
        "AvgPool1d": nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        "AvgPool2d": nn.AvgPool2d((2, 3), ceil_mode=True),
        "AdaptiveAvgPool1d": nn.AdaptiveAvgPool1d(3),
        "AdaptiveAvgPool2d": nn.AdaptiveAvgPool2d((2, 3)),
        "TransformerEncoderLayer": nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", norm_first=True),
        "TransformerDecoderLayer": nn.TransformerDecoderLayer(4, 2, 6, batch_first=True),
        "TransformerEncoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6), 2, nn.LayerNorm(4)),
    }


def use_module(name, module):
    nn.seed(1)
    result = module(*ARGUMENTS[name])
    facts = [np.array(module.training), np.array(sorted(module.parameters()), str)]
    return [result[0] if isinstance(result, tuple) else result, *facts, *module.state_dict().values()]


OPTIMISERS = {
    "SGD": lambda params: optim.SGD(params, 0.1, momentum=0.8, weight_decay=0.05, nesterov=True),
    "damped SGD": lambda params: optim.SGD(params, 0.1, momentum=0.5, dampening=0.3, maximize=True),
    "Adam": lambda params: optim.Adam(params, 0.05, (0.7, 0.8), 1e-2, weight_decay=0.1, amsgrad=True),
    "AdamW": lambda params: optim.AdamW(params, 0.03, (0.6, 0.9), 1e-3, weight_decay=0.3, maximize=True),
}


def train(model, optimiser):
    for _ in range(2):
        optimiser.step(nn.value_and_grad(model, lambda: bg.mean(model(ROWS) ** 2))()[1])
    return [np.array(optimiser.steps), *model.state_dict().values(), *optimiser.state_dict().values()]


def trainer(name):
    model = perceptron()
    return model, OPTIMISERS[name](model.parameters())


def training_kit():
    """Groups, a chain of schedules, and an accumulator that holds a batch."""
    model, schedules = perceptron(), optim.lr_scheduler
    first, last = ({key: p for key, p in model.parameters().items() if key[0] == digit} for digit in "03")
    optimiser = optim.AdamW([{"params": first, "lr": 0.05}, {"params": last, "weight_decay": 0.2}], 0.02)
    chained = [
        schedules.StepLR(optimiser, 2, 0.5),
        schedules.MultiStepLR(optimiser, [3], 0.7),
        schedules.ExponentialLR(optimiser, 0.9),
        schedules.ConstantLR(optimiser, 0.8, 3),
        schedules.LinearLR(optimiser, 0.5),
        schedules.CosineAnnealingLR(optimiser, 9),
    ]
    kit = model, optimiser, chained, optim.Accumulator(model.parameters())
    use_training_kit(kit)
    return kit


def use_training_kit(kit):
    model, optimiser, schedules, accumulator = kit
    nn.seed(3)
    for batch in (ROWS, ROWS[:2]):
        gradients = nn.value_and_grad(model, lambda x: bg.mean(model(x) ** 2))(batch)[1]
        accumulator.add(gradients)
        optimiser.step(accumulator.take())
        accumulator.add(gradients, len(batch))
        for schedule in schedules:
            schedule.step()
    return [np.array([group["lr"] for group in optimiser.param_groups]), *model.state_dict().values()]


def program():
    model, total = perceptron().eval(), bg.State(np.ones(3, np.float32), name="total")

    def accumulate(x):
        total.value += bg.sum(model(x), axis=0)
        return {"total": total.value}

    compiled = bg.compile(accumulate, bg.Spec(("rows", 4), "float32"))
    compiled(ROWS)
    return compiled


def use_program(compiled):
    continued = compiled(ROWS[:2])["total"]
    compiled.reset()
    return [continued, compiled(x=ROWS[:1])["total"]]


def make_objects(folder):
    expected, pickles = {}, {}

    def keep(name, stored, use):
        pickles[name] = pickle.dumps(stored)
        expected.update({f"{name}/{number}": as_stored(each) for number, each in enumerate(use(stored))})

    nn.seed(0)
    keep("tensors", [bg.asarray(ROWS, dtype=each) for each in ("float32", "bfloat16", "int8", "bool")], list)
    keep("quantized", [bg.quantize(values(3, 256), each) for each in FORMATS], lambda qs: map(bg.dequantize, qs))
    keep("state", bg.State(ROWS, name="rows"), lambda state: [state.value])
    keep("spec", bg.Spec(("batch", 4), "float16", "x"), lambda spec: [])
    keep("program", program(), use_program)
    keep("kit", training_kit(), use_training_kit)
    for name, module in modules().items():
        keep(name, module, lambda module, name=name: use_module(name, module))
    for name in OPTIMISERS:
        train(*(pair := trainer(name)))
        nn.seed(2)
        keep(name, pair, lambda pair: train(*pair))
    for name, content in pickles.items():
        (folder / f"{name.replace(' ', '-')}.pickle.gz").write_bytes(gzip.compress(content, mtime=0))

    train(*(pair := trainer("Adam")))
    nn.save_checkpoint(folder / "checkpoint.safetensors", *pair)
    expected.update({f"checkpoint/{number}": as_stored(each) for number, each in enumerate(train(*pair))})
    return expected


def public_names():
    """Every public function and class."""
    spaces = {"bg": bg, "fft": bg.fft, "random": bg.random, "nn": nn, "optim": optim}
    named = {(prefix, name): getattr(space, name) for prefix, space in spaces.items() for name in space.__all__}
    return {key: value for key, value in named.items() if callable(value)}


def error_of(action):
    try:
        action()
    except Exception as error:
        return error


def results():
    """What functions give that is no tensor."""
    unsavable = bg.compile(bg.custom_op(np.sin, lambda x: x), ROWS)
    failing = [lambda: pickle.dumps(unsavable), lambda: bg.compile(bg.Tensor.numpy, ROWS)]
    return {
        "jitted": bg.jit(nn.Sequential(bg.gelu, bg.fft.rfft, bg.abs)),
        "custom_vjp": bg.custom_vjp(bg.relu),
        "unique": [each(IDS) for each in (bg.unique_all, bg.unique_counts, bg.unique_inverse)],
        "limits": [bg.finfo(bg.float16), bg.iinfo(bg.int8)],
        "info": bg.__array_namespace_info__(),
        "unmatched": nn.Linear(1, 1, bias=False).load_state_dict({}, strict=False),
        "stats": bg.stats(),
        "errors": [bg.FormatError("cut"), *map(error_of, failing)],
    }


def onnx_model():
    """`relu(x @ w)`, after a call."""
    from onnx import helper, numpy_helper

    import brograph.onnx

    nodes = [helper.make_node("MatMul", ["x", "w"], ["a"]), helper.make_node("Relu", ["a"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, 1, ["rows", 4]) for name in "xy")
    graph = helper.make_graph(nodes, "layer", [x], [y], [numpy_helper.from_array(values(4, 4), "w")])
    model = brograph.onnx.load(helper.make_model(graph))
    model(ROWS)
    return model


def make_others(folder):
    """These need nothing in `expected.npz`."""
    for name, stored in {"names": public_names(), "results": results(), "onnx": onnx_model()}.items():
        (folder / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))


def as_stored(value):
    """An `.npz` cannot hold `bfloat16`."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == bg.bfloat16 else array


def make_graph(folder):
    """Text IR with every primitive that text can hold. Only this part needs the release's internals."""
    from brograph.ir import dtypes
    from brograph.ir.graph import in_order
    from brograph.ir.node import PRIMITIVES
    from brograph.ir.primitives import leaves
    from brograph.ir.text import print_graph
    from brograph.runtime.eager import Interpreted
    from brograph.tensor.capture import capture

    def draw(shape, dtype="float32", low=-2, high=2):
        dtype, fractions = dtypes.as_dtype(dtype), (np.arange(math.prod(shape)) + next(offsets)) * 37 % 101 / 101
        if dtype in dtypes.INEXACT:
            array = (low + (high - low) * fractions) * (1 + 0.5j if dtype == dtypes.complex64 else 1)
        else:
            low, high = low if dtype in dtypes.SIGNED else 0, 1 if dtype == dtypes.bool_ else high
            array = np.floor(low + (high - low + 0.99) * fractions)
        return bg.asarray(array.astype(dtype).reshape(shape))._node

    def size(node):
        return sum(math.prod(each.shape) for each in in_order([node]))

    offsets, nodes = iter(range(1, 10**6)), []
    for primitive in PRIMITIVES.values():
        # The smallest sample, and the small ones with other attributes.
        samples = sorted(primitive.samples(draw) if primitive.samples else [], key=size)
        small = {each.attributes: each for each in samples if size(each) < 2000}
        nodes += list(small.values())[:8] or samples[:1]

    x, doubled = bg.asarray(ROWS), bg.custom_vjp(lambda x: x * 2)
    doubled.defvjp(lambda x: (x * 2, None), lambda _, cotangent: (cotangent,))
    with bg.options(int8_activations=True):
        rounded = bg.linear(bg.asarray(values(2, 32)), bg.quantize(values(3, 32), "q8_0"))
    others = [
        rounded,
        bg.scan(lambda total, row: (total + row, total), x[0], x, reverse=True)[1],
        bg.cond(x[0, 0] < 0, bg.exp, bg.sin, x),
        bg.while_loop(lambda y: bg.sum(y) < 100, lambda y: abs(y) * 2, x),
        bg.vjp(doubled, x)[0],
        bg.vjp(bg.checkpoint(bg.sin), x)[0],
        bg.scan(lambda total, row: (total + bg.sum(row[row > 0]), total), x[0], x)[0],
        bg.Tensor(leaves.empty(shape=(0, 2), dtype=dtypes.float32)),
    ]
    graph, buffers = capture([*nodes, *(each._node for each in others)], is_weight=lambda _: False)
    (folder / "primitives.ir.gz").write_bytes(gzip.compress(print_graph(graph).encode(), mtime=0))
    inputs = [buffer.array for buffer in buffers]
    outputs = Interpreted(graph, []).bind({}).run(inputs, 1)
    return {
        f"{kind}/{number}": as_stored(array)
        for kind, arrays in (("inputs", inputs), ("outputs", outputs))
        for number, array in enumerate(arrays)
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    make_others(folder)
    np.savez_compressed(folder / "expected.npz", **make_objects(folder), **make_graph(folder))
