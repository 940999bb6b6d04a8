"""Turns fused groups into kernel specs, LLVM IR and object code."""
