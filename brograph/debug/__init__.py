"""The debugger: what each kernel costs, where compiled and eager results part, and pictures of the graph."""
