"""`.bgx` files, whose format is described in `docs/artifact-format.md`.

The manifest, the graph and the weights are a promise: every later release must read them. A plan and its code only save
compiling, and are used only by a runtime that is the same as the one that they were made for.
"""
