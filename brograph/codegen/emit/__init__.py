"""Writes the elementwise work of any kernel as LLVM IR."""
