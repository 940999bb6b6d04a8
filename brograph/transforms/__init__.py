"""From function to function: tracing, `jit`, gradients, control flow and custom ops."""
