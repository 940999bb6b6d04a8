"""Granite 3 with experts."""

from dataclasses import dataclass

from brograph.llm.families.experts import Experts
from brograph.llm.families.granite import Granite


@dataclass(frozen=True, kw_only=True, eq=False)
class GraniteMoe(Experts, Granite):
    model_type, class_name, architecture = "granitemoe", "GraniteMoe", "granitemoe"
