"""A contract for import-linter, whose own looks for circles only between the members of one folder."""

import networkx as nx
from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    """Imports inside functions, and those that are only for annotations, count too."""

    def check(self, graph, verbose):
        imports = nx.DiGraph((a, b) for a in graph.modules for b in graph.find_modules_directly_imported_by(a))
        circles = [sorted(modules) for modules in nx.strongly_connected_components(imports) if len(modules) > 1]
        return ContractCheck(kept=not circles, metadata={"circles": circles})

    def render_broken_contract(self, check):
        for modules in check.metadata["circles"]:
            output.print_error(f"These import each other: {', '.join(modules)}")
