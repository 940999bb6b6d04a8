"""What a model is made of, and how each op is imported."""

from collections import Counter
from typing import Any

from brograph.onnx.definitions import is_function, schema_of
from brograph.onnx.model import Model
from brograph.onnx.support import all_graphs, converter_for


def summary(model: Model) -> dict[str, Any]:
    """Counts take in subgraphs and functions, and leave out what no output needs."""
    graphs = list(all_graphs(model._graph))
    nodes = [node for graph in graphs for node in graph.nodes if node.function is None]
    constants = [each for graph in graphs for each in graph.constants.values()]
    evaluated = {node.op for node in nodes if converter_for(node) is None and not is_function(schema_of(node))}
    return {
        "opsets": {node.domain or "ai.onnx": node.opset for node in nodes},
        "ops": dict(Counter(node.op for node in nodes).most_common()),
        "evaluated": sorted(evaluated),
        "elements": sum(each.size for each in constants),
    }
