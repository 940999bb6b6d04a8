"""A file for each family of models, with its settings, the names of its weights and its forward pass."""

from brograph.llm.families.decoder import Decoder
from brograph.llm.families.experts import Experts
from brograph.llm.families.gemma2 import Gemma2
from brograph.llm.families.gemma3 import Gemma3, Gemma3WithImages
from brograph.llm.families.gpt2 import GPT2
from brograph.llm.families.granite import Granite
from brograph.llm.families.granite_moe import GraniteMoe
from brograph.llm.families.llama import Llama
from brograph.llm.families.mistral import Mistral
from brograph.llm.families.mixtral import Mixtral
from brograph.llm.families.phi3 import Phi3
from brograph.llm.families.qwen2 import Qwen2
from brograph.llm.families.qwen3 import Qwen3
from brograph.llm.families.qwen3_moe import Qwen3Moe
from brograph.llm.families.smollm3 import SmolLM3

FAMILIES: tuple[type[Decoder], ...] = (
    *(Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3Moe, Gemma2, Gemma3, Gemma3WithImages),
    *(Phi3, SmolLM3, GPT2, Granite, GraniteMoe),
)


def for_folder(model_type: str) -> type[Decoder]:
    return _only({family.model_type: family for family in FAMILIES}, model_type)


def for_gguf(architecture: str, has_experts: bool) -> type[Decoder]:
    """Of the families that share an architecture, the first that agrees about experts."""
    by_name: dict[str, type[Decoder]] = {}
    for family in sorted(FAMILIES, key=lambda family: issubclass(family, Experts) != has_experts):
        by_name.setdefault(family.architecture, family)
    return _only({family.architecture: by_name[family.architecture] for family in FAMILIES}, architecture)


def _only(families: dict[str, type[Decoder]], name: str) -> type[Decoder]:
    if name not in families:
        raise ValueError(f"its architecture, {name!r}, is not one of {', '.join(families)}")
    return families[name]
