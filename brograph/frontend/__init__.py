"""Tensors, state and tracing: drives the IR, the code generator and the runtime."""
