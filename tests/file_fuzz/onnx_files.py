"""ONNX models. Whether a node's inputs fit each other is known only once they have shapes, so each is also traced."""

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx_models import one_node, parse, random as normal

import brograph as bg
import brograph.onnx
from brograph.cli.info import _onnx_report
from brograph.onnx.registry import CONVERTERS
from file_fuzz.damage import FLOATS, STRINGS, damaged_bytes, other_integer, rewritten
from file_fuzz.text_files import assert_computes_its_types

IMAGE, MATRIX, WORDS = normal(1, 4, 4, 4), normal(4, 4), normal(1, 3, 4)
CODES, SCALE, ZERO = np.ones((4, 4), np.uint8), np.float32(0.5), np.uint8(1)
WINDOWS = {"kernel_shape": [2, 2], "strides": [1, 2], "pads": [0, 1, 1, 0], "dilations": [1, 1]}
NODES = [
    ("Conv", [IMAGE, normal(2, 2, 2, 2), normal(2)], {"group": 2, **WINDOWS}),
    ("ConvTranspose", [IMAGE, normal(4, 1, 2, 2)], {"group": 1, "output_padding": [0, 1], **WINDOWS}),
    ("MaxPool", [IMAGE], {"ceil_mode": 1, "outputs": 2, **WINDOWS}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ("Gemm", [MATRIX, MATRIX, normal(4)], {"alpha": 0.5, "transB": 1}),
    ("Einsum", [MATRIX, MATRIX], {"equation": "ij,jk->ik"}),
    ("Resize", [IMAGE, None, np.float32([1, 1, 2, 2])], {"mode": "linear", "nearest_mode": "floor"}),
    ("Resize", [IMAGE, None, None, [3, 5]], {"axes": [2, 3], "coordinate_transformation_mode": "align_corners"}),
    ("Pad", [MATRIX, [1, 0, 0, 2]], {"mode": "reflect"}),
    ("Slice", [IMAGE, [0, 3], [2, 0], [1, 2], [1, -1]], {}),
    ("Split", [IMAGE], {"axis": 1, "num_outputs": 2, "outputs": 2}),
    ("Tile", [MATRIX, [2, 1]], {}),
    ("Transpose", [WORDS], {"perm": [2, 0, 1]}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "CRD"}),
    ("GatherND", [IMAGE, [[0, 1]]], {"batch_dims": 0}),
    ("ScatterElements", [MATRIX, [[0, 1]], normal(1, 2)], {"axis": 1, "reduction": "add"}),
    ("OneHot", [np.int64([0, 1]), 3, np.float32([0, 1])], {"axis": -1}),
    ("TopK", [MATRIX, [2]], {"axis": 0, "outputs": 2}),
    ("ReduceMean", [WORDS, [1]], {"keepdims": 0}),
    ("LayerNormalization", [WORDS, normal(4)], {"axis": -1, "epsilon": 1e-5}),
    ("GroupNormalization", [IMAGE, normal(4), normal(4)], {"num_groups": 2}),
    ("LRN", [IMAGE], {"size": 3}),
    ("GRU", [WORDS, normal(1, 6, 4), normal(1, 6, 2)], {"hidden_size": 2, "activations": ["Sigmoid", "Tanh"]}),
    ("Attention", [WORDS] * 3, {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1, "opset": 23}),
    ("DequantizeLinear", [CODES, normal(4, 2), CODES[:, :2]], {"axis": 1, "block_size": 2}),
    ("QLinearMatMul", [CODES, SCALE, ZERO, CODES, SCALE, ZERO, SCALE, ZERO], {}),
    ("Cast", [MATRIX], {"to": 6}),
    ("Celu", [MATRIX], {"alpha": 2.0}),
    ("Det", [MATRIX], {}),
    ("LpPool", [IMAGE], {"p": 2, **WINDOWS, "dilations": [2, 1]}),
    ("MaxUnpool", [normal(1, 1, 2), np.int64([[[0, 3]]])], {"kernel_shape": [2], "strides": [2]}),
    ("Col2Im", [normal(1, 4, 4), [3, 3], [2, 2]], {"strides": [1, 1], "pads": [0, 0, 0, 0]}),
    ("GridSample", [IMAGE, normal(1, 2, 2, 2)], {"mode": "linear", "padding_mode": "border"}),
    ("Resize", [IMAGE, None, np.float32([1, 1, 0.5, 1])], {"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5}),
    ("RoiAlign", [IMAGE, np.float32([[0, 0, 2, 2]]), [0]], {"output_height": 2, "sampling_ratio": 1}),
    ("ScatterND", [MATRIX, [[1]], normal(1, 4)], {}),
    ("STFT", [normal(1, 8, 1), 2, None, 4], {"onesided": 1}),
    ("DFT", [normal(1, 4, 1), 4, 1], {"inverse": 0, "onesided": 1}),
    ("RotaryEmbedding", [WORDS, normal(1, 3, 1), normal(1, 3, 1)], {"num_heads": 2, "opset": 23}),
    ("com.microsoft.MultiHeadAttention", [WORDS] * 3, {"num_heads": 2, "scale": 0.5}),
    (
        "com.microsoft.MatMulNBits",
        [normal(1, 32), np.ones((2, 1, 16), np.uint8), normal(2)],
        {"K": 32, "N": 2, "bits": 4, "block_size": 32},
    ),
]
SHAPES = """g (float[n, 4] x) => (float[n, 2, 2] y, int64[3] z, float[2, 3] w) {
    shape = Shape <end = 1> (x)
    rest = Constant <value_ints = [2, 2]> ()
    both = Concat <axis = 0> (shape, rest)
    y = Reshape(x, both)
    z = Range(zero, three, one)
    ones = ConstantOfShape <value = float[1] {1}> (sizes)
    w = Expand(ones, sizes)
}"""
BODIES = """g (float[2] x, bool c) => (float[2] y, float[2] z, float[3] sums) {
    y = If (c) <then_branch = a () => (float[2] t) { t = local.Scaled <by = 2.0> (x) },
                else_branch = b () => (float[2] e) { e = Neg(x) }>
    parts = SplitToSequence <axis = 0, keepdims = 0> (x)
    more = SequenceInsert(parts, first)
    first = SequenceAt(parts, zero)
    joined = ConcatFromSequence <axis = 0, new_axis = 1> (more)
    total, sums = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = s (float a, float b) => (p, q) {
        p = Add(a, b)
        q = Identity(p)
    }> (first, joined)
    z = Loop (three, c, x) <body = l (int64 i, bool go, float[2] v) => (bool on, float[2] u) {
        on = Identity(go)
        u = Add(v, x)
    }>
}
<domain: "local", opset_import: ["": 21]>
Scaled <by> (p) => (q) { k = Constant <value_float: float = @by> () q = Mul(p, k) }"""


def _models(folder):
    models = [one_node(op, inputs, **attributes)[0] for op, inputs, attributes in NODES]
    stored = parse("g (float[4] x) => (float[4] y) { p = MatMul(x, w) y = Add(p, s) }", w=MATRIX)
    values, indices = onnx.numpy_helper.from_array(normal(2), "s"), onnx.numpy_helper.from_array(np.int64([0, 3]))
    stored.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    onnx.save(stored, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return models + [stored, parse(SHAPES, zero=0, one=1, three=3, sizes=[2, 3]), parse(BODIES, zero=0, three=3)] * 3


class OnnxFiles:
    def __init__(self, folder):
        self._path = folder / "model.onnx"
        self._originals = [model.SerializeToString() for model in _models(folder)]
        for content in self._originals:
            assert self.read(rewritten(self._path, content))

    def damaged(self, random):
        content = random.choice(self._originals)
        if random.random() < 0.25:
            return rewritten(self._path, damaged_bytes(random, content))
        model = onnx.ModelProto.FromString(content)
        for _ in range(random.choice([1, 1, 1, 2])):
            _damage(random, model)
        return rewritten(self._path, model.SerializeToString())

    def read(self, path):
        """Whether the model could be traced."""
        with bg.options(eager=True):
            model = brograph.onnx.load(path)
            try:
                program = model.compile()
            except (ValueError, TypeError, IndexError) as error:
                if " node " not in str(error) and not str(error).startswith("compile: "):
                    raise
                _onnx_report(str(path))
                return False
            assert_computes_its_types(program.graph)
            return True


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in value if field.is_repeated else [value]:
                yield from _messages(each)


def _damage(random, model):
    messages = list(_messages(model))
    kind = random.choice([onnx.AttributeProto, onnx.AttributeProto, onnx.TensorProto, onnx.NodeProto, object, object])
    message = random.choice([each for each in messages if isinstance(each, kind)] or messages)
    if isinstance(message, onnx.TensorProto) and len(message.raw_data) >= 8 and random.random() < 0.5:
        is_float = message.data_type == onnx.TensorProto.FLOAT
        values = np.frombuffer(message.raw_data[: len(message.raw_data) // 8 * 8], "f" if is_float else "q").copy()
        values[random.randrange(len(values))] = random.choice(FLOATS) if is_float else other_integer(random, 2)
        message.raw_data = values.tobytes()
        return
    if isinstance(message, onnx.NodeProto) and random.random() < 0.25:
        message.op_type = random.choice(sorted(CONVERTERS)).rpartition(".")[2]
        del message.attribute[:]
        return
    present = [field for field, _ in message.ListFields() if field.name != "name" or random.random() < 0.3]
    field = random.choice(present if present and random.random() < 0.9 else list(message.DESCRIPTOR.fields))
    value, choice = getattr(message, field.name), random.random()
    names = [name for each in messages if isinstance(each, onnx.NodeProto) for name in (*each.input, *each.output)]
    if choice < 0.1 or (field.message_type is not None and not field.is_repeated):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, _other_value(random, field, value, names))
    elif value and choice < 0.25:
        del value[random.randrange(len(value))]
    elif value and (choice < 0.4 or field.message_type is not None):
        value.extend([random.choice(value)] * random.choice([1, 1, 1, 70]))
    elif value:
        at = random.randrange(len(value))
        value[at] = _other_value(random, field, value[at], names)


def _other_value(random, field, value, names):
    if field.enum_type is not None:
        return random.choice(field.enum_type.values).number
    if field.type == FieldDescriptor.TYPE_STRING:
        return random.choice(STRINGS + [name for name in names if isinstance(name, str)] * 2)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return damaged_bytes(random, value) if random.random() < 0.7 else random.choice(STRINGS).encode()
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return random.choice(FLOATS)
    if field.type == FieldDescriptor.TYPE_INT32:
        return random.choice([-1, 2**31 - 1, *range(28)])
    return min(
        max(other_integer(random, value), 0 if field.type == FieldDescriptor.TYPE_UINT64 else -(2**63)), 2**63 - 1
    )
