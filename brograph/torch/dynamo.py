"""The back end. AOTAutograd takes Dynamo's graph to ATen's ops, with no writes but to its inputs, at the end."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

import brograph as bg
from brograph.runtime.counters import counters
from brograph.torch.errors import UnsupportedError
from brograph.torch.inference import Inference
from brograph.torch.training import Training
from brograph.torch.translation import Settings


def _settings(options: Mapping[str, Any]) -> Settings:
    given = dict(options)
    freeze = given.pop("freeze", False)
    if freeze not in (True, False):
        raise ValueError(f"options: freeze must be true or false, but got {freeze!r}")
    with bg.options(**given):
        chosen = bg.get_options()
    if given.get("quantize") and not freeze:
        raise ValueError('options: quantize encodes the weights once, so it needs "freeze": True')
    threads = chosen.pop("threads")
    return Settings(chosen, bool(freeze), threads if "threads" in given else None)


def _boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    @torch.compiler.disable
    def call(values: list[Any]) -> Any:
        return function(values)

    call._boxed_call = True
    return call


def _all_in_pytorch(module: GraphModule) -> Callable[[list[Any]], Any]:
    def run(values: list[Any]) -> Any:
        counters.eager_ops += 1
        return module(*values)

    return _boxed(run)


def _warn_of_whole_graph(error: UnsupportedError) -> None:
    warnings.warn(f"{error}, so the whole graph around it runs in PyTorch", stacklevel=2)


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """What `torch.compile(backend="brograph")` finds.

    `options` has brograph's, and `freeze`, the word that parameters and buffers will not change. `mode` is ignored.
    """
    settings = _settings(options or {})

    def for_inference(graph: GraphModule, _: Any) -> Any:
        context = TracingContext.try_get()
        parameters = context.fw_metadata.static_input_indices if context and context.fw_metadata else ()
        try:
            return Inference(graph, parameters, settings)
        except UnsupportedError as error:
            _warn_of_whole_graph(error)
            return _all_in_pytorch(graph)

    def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        try:
            return Training(joint, num_fwd_outputs, settings).stand_ins()
        except UnsupportedError as error:
            _warn_of_whole_graph(error)
            return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)

    def for_training(half: GraphModule, _: Any) -> Any:
        return _boxed(half.meta["brograph"]) if "brograph" in half.meta else _all_in_pytorch(half)

    compiled = aot_module_simplified(
        module,
        example_inputs,
        fw_compiler=for_training,
        bw_compiler=torch.compiler.disable(for_training),
        partition_fn=partition,
        inference_compiler=for_inference,
        keep_inference_input_mutations=True,
    )
    return torch.compiler.disable(compiled)
