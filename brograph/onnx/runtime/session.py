"""A model that is ready to run, with ONNX Runtime's interface."""

import contextlib
import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

import brograph as bg
from brograph.onnx.model import general_program, model_of, opened
from brograph.onnx.runtime.binding import IOBinding, OrtValue
from brograph.onnx.runtime.description import Description, ModelMetadata, NodeArg
from brograph.onnx.runtime.options import RunOptions, SessionOptions
from brograph.onnx.runtime.zip_maps import as_maps, maps_type, take_zip_maps

PROVIDER = "CPUExecutionProvider"
_NO_CHANGE = contextlib.nullcontext()


class InferenceSession:
    """Compiles the model once, with the file's symbolic lengths. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"InferenceSession: needs a path or bytes, but got {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"InferenceSession: needs this module's SessionOptions, but got {type(sess_options)}")
        self._options = options = copy.deepcopy(sess_options) or SessionOptions()
        _warn_of_unwritten_files(options)
        self.set_providers(providers, provider_options)
        with opened(path_or_bytes) as (proto, path):
            _override_lengths(proto.graph, options)
            self._labels = take_zip_maps(proto.graph)
            self._model = model = model_of(proto, path)
            self._description = Description(proto, model)
        del proto  # It holds the whole file, and compiling needs room.
        self._specs = {str(spec.name): spec for spec in (*model.inputs, *model.optional_inputs)}
        self._required = {str(spec.name) for spec in model.inputs}
        self._positions = {name: position for position, name in enumerate(self._description.output_names)}
        with self._threads():
            self._program = general_program(model)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or else all, as new NumPy arrays."""
        if run_options is not None and run_options.terminate:
            raise RuntimeError("run: its options have `terminate` set")
        names = output_names or self._description.output_names
        for name in output_names or ():
            if name not in self._positions:
                raise ValueError(f"run: the model has no output {name!r}: it gives {list(self._positions)}")
        with self._threads():
            results = self._results(input_feed)
            return [self._output(name, results[self._positions[name]]) for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        if maps := self._labels.keys() & (output_names or self._positions):
            raise NotImplementedError(f"an OrtValue cannot hold the dicts of {min(maps)!r}: use run")
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.outputs:
            raise ValueError("run_with_iobinding: no output is bound")
        results = self.run_with_ort_values(list(iobinding.outputs), iobinding.inputs, run_options)
        pairs = list(zip(iobinding.outputs.values(), results, strict=True))
        for bound, result in pairs:
            if bound is not None:
                bound.update_inplace(result.numpy())
        iobinding.results = [bound or result for bound, result in pairs]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs in a new thread, which then calls `callback(results, user_data, error)`. No error is an empty string."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], f"{type(error).__name__}: {error}"
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._description.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._description.optional_inputs)

    def get_outputs(self) -> list[NodeArg]:
        return [
            NodeArg(each.name, maps_type(self._labels[each.name]), []) if each.name in self._labels else each
            for each in copy.deepcopy(self._description.outputs)
        ]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._description.metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """A list of providers is one of preferences, so as in ONNX Runtime those that are absent give a warning."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f"the provider {name!r} is not available, so {PROVIDER} is used", stacklevel=2)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty since none is written."""
        return ""

    def _threads(self) -> contextlib.AbstractContextManager[None]:
        count = self._options.intra_op_num_threads
        return bg.options(threads=count) if count > 0 else _NO_CHANGE

    def _results(self, feed: Mapping[str, Any]) -> Any:
        if self._program is not None and {np.ndarray}.issuperset(map(type, feed.values())):
            # The model would get to the same program, after checks that take longer than a small one runs.
            try:
                return self._program(**feed)
            except (ValueError, TypeError):
                pass
        if unknown := [name for name in feed if name not in self._specs]:
            raise ValueError(f"run: the model has no input {unknown[0]!r}: it takes {list(self._specs)}")
        if missing := self._required - feed.keys():
            raise ValueError(f"run: the inputs {sorted(missing)} are missing from the feed {list(feed)}")
        return self._model(**{name: x.numpy() if isinstance(x, OrtValue) else x for name, x in feed.items()})

    def _output(self, name: str, tensor: bg.Tensor) -> Any:
        # A copy, since a tensor may be a weight, an input or another output.
        return as_maps(self._labels[name], tensor.numpy()) if name in self._labels else tensor.numpy().copy()


def _warn_of_unwritten_files(options: SessionOptions) -> None:
    if options.enable_profiling:
        warnings.warn("enable_profiling writes no file: use `brograph profile`", stacklevel=3)
    if options.optimized_model_filepath:
        warnings.warn("optimized_model_filepath writes no file: use `brograph compile`", stacklevel=3)


def _override_lengths(graph: onnx.GraphProto, options: SessionOptions) -> None:
    for each in graph.input:
        for dim in each.type.tensor_type.shape.dim:
            by_denotation = options.lengths_by_denotation.get(dim.denotation.lower())
            if (length := options.lengths_by_name.get(dim.dim_param, by_denotation)) is None:
                continue
            if length < 0 or (dim.HasField("dim_value") and 0 <= dim.dim_value != length):
                raise ValueError(f"InferenceSession: a length of the input {each.name!r} cannot be set to {length}")
            dim.dim_value = length
