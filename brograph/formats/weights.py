"""Reading and writing files of named tensors."""

import ctypes
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from brograph import limits
from brograph.formats.gguf_file import GGUFFile, is_gguf
from brograph.ir import dtypes
from brograph.ir.buffer import Buffer
from brograph.ir.node import Array
from brograph.system.errors import FormatError
from brograph.system.files import leaves_folder, misnamed, replacing
from brograph.system.interrupts import uninterrupted
from brograph.system.mapping import map_file, reading, refuse_lfs_pointer
from brograph.tensor.arrays import to_array
from brograph.tensor.tensor import Tensor, asarray, constant_node, realize

_SAFETENSORS_DTYPES = {
    "BOOL": dtypes.bool_,
    "BF16": dtypes.bfloat16,
    **{f"{dtype.kind.upper()}{dtype.itemsize * 8}": dtype for dtype in dtypes.ALL - {dtypes.bool_, dtypes.bfloat16}},
}
# A safetensors file is the length of its header in this many bytes, the header in JSON, and then the data.
_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The tensors in safetensors, an index of shards (`*.json`), a folder that holds either, a GGUF file or an `.npz`.

    Safetensors are mapped, not read: only the parts that are used take memory. While its tensors are in use, such a
    file may be deleted or replaced, as `save_weights` does. If it is written into, using them raises `FormatError`, as
    loading a damaged file does.
    The same goes for a GGUF file, except that its block formats are read at once, each as a `QuantizedTensor`.
    """
    path = Path(path)
    if is_gguf(path):
        return GGUFFile(path).tensors()
    arrays = _read_folder(path) if path.is_dir() else _read_index(path) if path.suffix == ".json" else _read_file(path)
    return {name: Tensor(constant_node(Buffer(_canonical(array), reusable=True))) for name, array in arrays.items()}


def save_weights(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes named tensors or NumPy arrays as safetensors. If that fails, a file already at `path` stays whole."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save_weights: takes a path and then a dict of tensors, but got {type(tensors).__name__}")
    if cause := misnamed(path, ".safetensors"):
        raise ValueError(f"save_weights: {cause}")
    write_safetensors(path, tensors)


def write_safetensors(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    checked = {name: _savable(name, value) for name, value in tensors.items()}
    realize(list(checked.values()))
    arrays = {name: tensor._node.attributes.buffer.borrow() for name, tensor in checked.items()}
    with replacing(path) as draft, reading(*arrays.values()):
        try:
            safetensors.numpy.save_file(arrays, draft)
        except safetensors.SafetensorError as error:
            # The library gives the system's error number only as text.
            if found := re.search(r"(?:os error|code:) (\d+)", str(error)):
                number = int(found[1])
                if sys.platform == "win32":
                    raise ctypes.WinError(number) from None
                raise OSError(number, os.strerror(number)) from None
            raise ValueError(f"save_weights: cannot write {os.fspath(path)}: {error}") from None


def _savable(name: Any, value: Any) -> Tensor:
    if not isinstance(name, str):
        raise TypeError(f"save_weights: names must be strings, but got {name!r}")
    if name == _METADATA:
        raise ValueError(f"save_weights: safetensors keeps the name {name!r} for itself")
    if not isinstance(value, Tensor | np.generic) and not hasattr(value, "__dlpack__"):
        raise TypeError(f"save_weights: {name!r} must be a tensor or an array, but got {type(value).__name__}")
    try:
        return asarray(value, copy=False)
    except TypeError as error:
        raise TypeError(f"save_weights: {name!r}: {error}") from None


def _canonical(array: Array) -> Array:
    """Kernels count on a true value being the byte 1, which no file promises."""
    if array.dtype == dtypes.bool_ and array.view(np.uint8).max(initial=0) > 1:
        return array.view(np.uint8).astype(np.bool_)
    return array


def _read_folder(folder: Path) -> dict[str, Array]:
    # The usual names come first, since a folder on the hub often holds variants beside them.
    if (folder / "model.safetensors").exists():
        return _read_file(folder / "model.safetensors")
    indexes = _matching(folder, "model.safetensors.index.json") or _matching(folder, "*.safetensors.index.json")
    if len(indexes) > 1:
        raise FormatError(f"{folder}: holds several indexes, so name one: {', '.join(each.name for each in indexes)}")
    if indexes:
        return _read_index(indexes[0])
    files = _matching(folder, "*.safetensors") or _matching(folder, "*.npz")
    if not files:
        raise FormatError(f"{folder}: holds no .safetensors or .npz file")
    _require_all_shards(folder, [file.name for file in files])
    arrays: dict[str, Array] = {}
    for file in files:
        part = _read_file(file)
        if repeated := arrays.keys() & part.keys():
            raise FormatError(f"{folder}: {min(repeated)!r} is in {file.name} and in another file, so name the file")
        arrays.update(part)
    return arrays


def _matching(folder: Path, pattern: str) -> list[Path]:
    # Archives made on macOS leave a hidden `._name` beside each file.
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _require_all_shards(folder: Path, names: Iterable[str]) -> None:
    """Without an index, only names such as `model-00001-of-00003` can tell that a download is incomplete."""
    shards = [found for name in names if (found := re.search(r"-\d+-of-(\d+)\.", name))]
    if shards and len(shards) < int(shards[0][1]):
        raise FormatError(f"{folder}: holds only {len(shards)} of {int(shards[0][1])} shards")


def _read_index(index: Path) -> dict[str, Array]:
    refuse_lfs_pointer(index)
    try:
        content = json.loads(limits.text_bytes(index))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{index}: not valid JSON: {error}") from None
    placed = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(placed, dict) or not all(isinstance(shard, str) for shard in placed.values()):
        raise FormatError(f"{index}: an index of shards needs a 'weight_map' from tensor names to file names")
    shards = {shard: _read_file(_shard_path(index, shard)) for shard in dict.fromkeys(placed.values())}
    for name, shard in placed.items():
        if name not in shards[shard]:
            raise FormatError(f"{index}: lists {name!r} in {shard}, which does not hold it")
    return {name: shards[shard][name] for name, shard in placed.items()}


def _shard_path(index: Path, shard: str) -> Path:
    # The name is judged, not where it leads: in a Hugging Face cache every file is a symlink out of its folder.
    if leaves_folder(shard):
        raise FormatError(f"{index}: the shard {shard!r} is outside the folder")
    if not os.path.isfile(index.parent / shard):
        raise FormatError(f"{index}: the shard {shard!r} is missing")
    return index.parent / shard


def _read_file(path: Path) -> dict[str, Array]:
    with open(path, "rb") as file:
        start = file.read(32)
        if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{":
            return _map_safetensors(path)
        if start.startswith(b"PK"):
            return _read_npz(path, file)
    refuse_lfs_pointer(path, start)
    cause = f"it starts with {start[:12]!r}" if start else "it is empty"
    raise FormatError(f"{path}: not a safetensors, GGUF or .npz file: {cause}")


def _map_safetensors(path: Path) -> dict[str, Array]:
    mapped = map_file(path)
    data_start = _LENGTH_BYTES + int.from_bytes(mapped[:_LENGTH_BYTES], "little")
    if data_start > len(mapped):
        raise FormatError(f"{path}: the header claims {data_start} bytes, but the file has {len(mapped)}")
    try:
        # The library checks that the tensors fit their shapes and exactly cover the file, but would hand out copies.
        with safetensors.safe_open(path, "numpy"):
            header = json.loads(mapped[_LENGTH_BYTES:data_start])
    except (safetensors.SafetensorError, ValueError) as error:
        raise FormatError(f"{path}: damaged or cut short: {error}") from None
    header.pop(_METADATA, None)
    data = memoryview(mapped).toreadonly()
    arrays: dict[str, Array] = {}
    for name, entry in header.items():
        try:
            dtype = _SAFETENSORS_DTYPES.get(entry["dtype"])
            if dtype is None:
                raise ValueError(f"its dtype, {entry['dtype']}, is not supported")
            limits.require_shape(entry["shape"], "it")
            # Kernels claim no alignment, so the offset may be odd. Unlike `ndarray`, `frombuffer` pins the mapping.
            flat = np.frombuffer(data, dtype, math.prod(entry["shape"]), data_start + entry["data_offsets"][0])
            arrays[name] = flat.reshape(entry["shape"])
        except (ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"{path}: cannot load {name!r}: {error}") from None
    return arrays


def _read_npz(path: Path, file: IO[bytes]) -> dict[str, Array]:
    """Read, not mapped: `np.savez` writes over a file in place, which would destroy the tensors that it is saving."""
    with uninterrupted():
        import zipfile

    arrays = {}
    place = "the archive"
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                place = repr(member.filename)
                if not member.filename.endswith(".npy"):
                    raise ValueError("it is not a NumPy array (convert a PyTorch checkpoint to safetensors first)")
                with archive.open(member) as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
                    # Reaching the end is what tests the checksum.
                    if stream.read(1):
                        raise ValueError("it is longer than its header says")
                arrays[member.filename.removesuffix(".npy")] = to_array(array)
    # Between them, zipfile, its decompressors and NumPy's header parser raise a dozen unrelated kinds of error.
    except Exception as error:
        raise FormatError(f"{path}: cannot read {place}: {str(error) or 'it is cut short'}") from None
    return arrays
