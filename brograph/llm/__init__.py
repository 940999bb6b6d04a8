"""Language models of the Llama and Qwen families, from GGUF files, Hugging Face folders or the hub."""

from brograph.llm.loading import load
from brograph.llm.model import Model

__all__ = ["Model", "load"]
