"""Reads a model from a GGUF file, which may be in parts."""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path

from brograph import limits
from brograph.formats.gguf_file import GGUFFile, is_gguf
from brograph.llm import families, known_keys
from brograph.llm.checkpoint import Checkpoint, Defaults
from brograph.llm.settings import Settings
from brograph.llm.text.vocabulary import end_tokens, read_text
from brograph.llm.weights import Weight
from brograph.system.mapping import refuse_lfs_pointer

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def part_names(name: str) -> list[str]:
    """Those of all the parts of a split file, from that of any. Of a whole file, its own."""
    found = _PART.fullmatch(name)
    if found is None or not 0 < int(found[2]) <= limits.MAX_PARTS:
        return [name]
    return [f"{found[1]}-{number + 1:05}-of-{found[2]}.gguf" for number in range(int(found[2]))]


def read_gguf(path: Path, ignore: Collection[str]) -> Checkpoint:
    files = _parts(path)
    metadata = files[0].metadata
    general = Settings(metadata, ignore=ignore)
    if (kind := general.get("general.type", str, "model")) in ("adapter", "imatrix", "mmproj"):
        raise ValueError(f"is no language model: its general.type is {kind!r}")
    architecture = general.get("general.architecture", str)
    settings = Settings(metadata, f"{architecture}.", ignore)
    family = families.for_gguf(architecture, bool(general.get(f"{architecture}.expert_count", int, 0)))
    # Of the keys outside the groups that are read here, llama.cpp acts only on these. The rest describe the file.
    for key in general:
        if key.startswith(("adapter.", "prism.hadamard.")):
            general.refuse(key, "which is not supported")
    tokenizer = Settings(metadata, "tokenizer.", ignore)
    defaults = _defaults(Settings(metadata, "general.sampling.", ignore), tokenizer)
    weights: dict[str, Weight] = {}
    for file in files:
        if twice := weights.keys() & file.entries:
            raise ValueError(f"has the tensor {min(twice)} in two of its parts")
        weights |= file.tensors()
    decoder = family(**family.from_gguf(settings, weights))
    settings.refuse_unread(known_keys.GGUF_NETWORK, known_keys.NEUTRAL_GGUF_NETWORK)
    decoder = dataclasses.replace(decoder, weights=decoder.separated(weights))
    text = functools.partial(read_text, tokenizer, general.get("general.name", str, ""))
    return Checkpoint(decoder, defaults, text, tokenizer.get("ggml.model", str, "none") not in ("none", "no_vocab"))


def _parts(path: Path) -> list[GGUFFile]:
    named = GGUFFile(path)
    if (count := Settings(named.metadata).get("split.count", int, 1)) <= 1:
        return [named]
    if len(names := part_names(path.name)) != count:
        raise ValueError(f"is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf")
    files = []
    for number, part in enumerate(map(path.with_name, names)):
        if not is_gguf(part):
            if part.is_file():
                refuse_lfs_pointer(part)
            raise ValueError(f"is one of {count} parts, of which {part.name} is missing or no GGUF file")
        files.append(file := GGUFFile(part))
        split = Settings(file.metadata, "split.")
        if (split.get("no", int), split.get("count", int)) != (number, count):
            raise ValueError(f"is one of {count} parts, but {part.name} is not part {number + 1} of as many")
    return files


def _defaults(sampling: Settings, tokenizer: Settings) -> Defaults:
    top_k, window = sampling.number_or_off("top_k"), sampling.get("penalty_last_n", int, 64)
    penalty = sampling.number("penalty_repeat", None)
    defaults = Defaults(
        end_tokens=end_tokens(tokenizer),
        top_k=top_k and max(int(top_k), 1),
        top_p=sampling.number_or_off("top_p", 1),
        min_p=sampling.number_or_off("min_p", 1),
        repetition_penalty=penalty if window else None,
        penalty_window=window if penalty and window > 0 else None,
        suppressed=tokenizer.token_ids("ggml.suppress_tokens"),
    )
    sampling.refuse_unread(known_keys.GGUF_SAMPLING, known_keys.NEUTRAL_GGUF_SAMPLING)
    return defaults
