"""Mixtral: Mistral with experts."""

from brograph.llm.families.experts import Experts
from brograph.llm.families.mistral import Mistral


class Mixtral(Experts, Mistral):
    model_type, class_name, architecture = "mixtral", "Mixtral", "llama"
    absent = {"eos_token_id": 2, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
