"""Language models, from GGUF files, Hugging Face folders or the hub."""

from brograph.llm.engine.sampler import Logprob
from brograph.llm.generation import Generation, Usage
from brograph.llm.loading import load
from brograph.llm.lora import LoRA
from brograph.llm.model import Model
from brograph.llm.text.tools import ToolCall

__all__ = ["Generation", "LoRA", "Logprob", "Model", "ToolCall", "Usage", "load"]
