"""All that touches the process or the operating system. It knows nothing of tensors."""
