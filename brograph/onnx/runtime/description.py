"""A model's inputs, outputs and metadata, in the form in which ONNX Runtime reports them."""

import contextlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from brograph.onnx.model import Model, as_text
from brograph.onnx.validation import messages
from brograph.onnx.values import SMALL

_NO_VERSION = 2**63 - 1
# Before it, every initialiser had to be listed as an input.
_FIRST_WITH_OPTIONAL_INPUTS = 4
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


@dataclass
class NodeArg:
    """A length is a number, a name, or None. The shape is empty where the rank is unknown."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


def type_text(code: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


class Description:
    """It takes the weights out of `proto`, which `model` must have been made from."""

    def __init__(self, proto: onnx.ModelProto, model: Model) -> None:
        graph = proto.graph
        declared = {each.name: each for each in graph.input}
        optional = model.optional_inputs if proto.ir_version >= _FIRST_WITH_OPTIONAL_INPUTS else ()
        self.inputs = [_argument(declared[spec.name]) for spec in model.inputs]
        self.optional_inputs = [_argument(declared[spec.name]) for spec in optional]
        self.output_names = [each.name for each in graph.output]
        texts = proto.doc_string, proto.domain, graph.doc_string, graph.name, proto.producer_name
        description, domain, graph_description, graph_name, producer = map(as_text, texts)
        version = proto.model_version if proto.HasField("model_version") else _NO_VERSION
        self.metadata = ModelMetadata(
            model.metadata, description, domain, graph_description, graph_name, producer, version
        )
        self._model, self._outline = model, _outline(proto)

    @cached_property
    def outputs(self) -> list[NodeArg]:
        """As the file declares them, with what ONNX's shape inference adds."""
        proto = onnx.ModelProto.FromString(self._outline)
        names = {each.dim_param for each in messages(proto) if isinstance(each, onnx.TensorShapeProto.Dimension)}
        names |= {dim.dim_param for each in proto.graph.value_info for dim in each.type.tensor_type.shape.dim}
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            proto = onnx.shape_inference.infer_shapes(proto)
        for position, output in enumerate(proto.graph.output):
            tensor = output.type.tensor_type
            if not tensor.elem_type:
                tensor.elem_type = onnx.helper.np_dtype_to_tensor_dtype(self._model.outputs[position].dtype)
            # Inference makes up a name for each length that it does not know.
            for dim in tensor.shape.dim:
                if dim.HasField("dim_param") and dim.dim_param not in names:
                    dim.ClearField("dim_param")
        return list(map(_argument, proto.graph.output))


def _outline(proto: onnx.ModelProto) -> bytes:
    """All that shape inference reads. A message, even once cleared, would keep the whole file in memory."""
    for message in messages(proto):
        if isinstance(message, onnx.TensorProto) and math.prod(message.dims) > SMALL:
            for name in _DATA_FIELDS:
                message.ClearField(name)
        elif isinstance(message, onnx.TensorShapeProto.Dimension) and message.dim_value < 0:
            message.ClearField("dim_value")
    return proto.SerializeToString()


def _argument(info: onnx.ValueInfoProto) -> NodeArg:
    tensor = info.type.tensor_type
    return NodeArg(info.name, type_text(tensor.elem_type), list(map(_length, tensor.shape.dim)))


def _length(dim: Any) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
